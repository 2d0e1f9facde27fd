"""Which neurons form a unit: how many communities there are, and where each neuron ends up."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array

from ..partition import count_units, indicator, merge_smallest, renumber, search_resolution
from .settings import SETTINGS

POWER_STEPS = 30
BLOCK = 512  # The neurons whose temporary arrays are held at once.


def default_communities(
    split: Callable[[float], np.ndarray], adjacency: csr_array, correlation: np.ndarray | None
) -> np.ndarray:
    """About as many communities as the width calls for. ``split`` gives the membership at a resolution.

    With the ``correlation``, self-contained communities stay whole, and those that carry one signal are joined.
    """
    width = adjacency.shape[0]
    wanted = round(SETTINGS.units_per_root_neuron * width**0.5)
    # Above 1 on wide layers, where modularity would lump small groups together.
    membership = coarse = split(max(1.0, wanted / 40))
    is_settled = coarse < 0
    if correlation is not None:
        is_settled |= np.append(self_contained(adjacency, correlation, coarse), True)[coarse]

    def split_unsettled(resolution: float) -> np.ndarray:
        parts = split(resolution)
        return renumber(np.where(is_settled, coarse, np.where(parts < 0, -1, parts + width)), min_size=2)

    if width >= SETTINGS.min_width_to_subdivide and count_units(coarse) < wanted and not is_settled.all():
        membership = search_resolution(split_unsettled, wanted)
    if correlation is not None:
        membership = merge_duplicates(correlation, membership)
    return merge_smallest(adjacency, membership, max(wanted, count_units(coarse)))


def first_components(correlation: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Each community's first principal component, ``(units, neurons)``, zero outside the community.

    Anti-correlated members get opposite signs, so they add up where a plain mean would cancel them.
    """
    components = indicator(membership)
    for component in components:
        members = np.flatnonzero(component)
        block = correlation[np.ix_(members, members)]
        parts = np.array_split(block, 1 + len(block) // BLOCK)
        vector = block[np.concatenate([np.square(part).sum(axis=1) for part in parts]).argmax()]
        for _ in range(POWER_STEPS):
            vector = block @ vector
            vector /= np.linalg.norm(vector)
        component[members] = vector
    return components


def merge_duplicates(correlation: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Join communities that carry one signal: their members correlate as well across as within.

    The ratio of the two is the correlation of the two signals with the
    members' own noise taken out, so it rejoins the pieces of a noisy group too.
    """
    signs = np.sign(first_components(correlation, membership))
    sums = (csr_array(signs) @ correlation @ signs.T).astype(np.float64)
    sizes = np.abs(signs).sum(axis=1)
    membership = membership.copy()
    while len(sizes) > 1:
        within = (sums.diagonal() - sizes) / np.maximum(sizes * (sizes - 1), 1)
        strength = np.where(within > 0, sizes * np.sqrt(np.abs(within)), np.inf)
        ratio = np.triu(np.abs(sums) / np.outer(strength, strength), 1)
        kept, gone = np.unravel_index(ratio.argmax(), ratio.shape)
        if ratio[kept, gone] < SETTINGS.same_signal:
            break
        sign = np.sign(sums[kept, gone])
        sums[kept] += sign * sums[gone]
        sums[:, kept] += sign * sums[:, gone]
        sums[gone] = sums[:, gone] = 0
        sizes[kept], sizes[gone] = sizes[kept] + sizes[gone], 0
        membership[membership == gone] = kept
    return renumber(membership)


def self_contained(adjacency: csr_array, correlation: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Which communities are cut off from the rest and carry one dominant signal, ``(units,)``."""
    inside = indicator(membership)
    ties = inside @ adjacency
    whole = (ties * inside).sum(axis=1) / np.maximum(ties.sum(axis=1), 1e-30) >= SETTINGS.min_isolation
    for unit in np.flatnonzero(whole):
        members = np.flatnonzero(membership == unit)
        members = members[:: 1 + len(members) // 512]
        second, first = np.linalg.eigvalsh(correlation[np.ix_(members, members)])[-2:]
        whole[unit] = first >= SETTINGS.min_dominance * second
    return whole


def reassign(
    adjacency: csr_array, membership: np.ndarray, affinity: np.ndarray, signal_kept: np.ndarray
) -> np.ndarray:
    """Give each neuron that has an edge to the unit that suits it best, so that neurons and scores match.

    ``affinity`` ``(neurons, units)`` is how well each neuron follows each unit's score. To it is added a vote
    for the units that hold the neuron's neighbours. In the first round that vote is scaled by ``signal_kept``
    ``(units,)``, how much of its community's signal a unit kept; afterwards neurons move only along edges.
    """
    degree = adjacency.sum(axis=1)
    joined = degree > 0
    divisor = np.where(joined, degree, 1)
    # The two neurons that suit a unit best stay in it, so it never shrinks below a pair.
    slots, anchors = linear_sum_assignment(np.where(joined, affinity.T, -2).repeat(2, axis=0), maximize=True)
    for step in range(SETTINGS.reassignment_rounds):
        inside, best = np.ascontiguousarray(indicator(membership).T, np.float64), np.empty(len(degree), int)
        for start in range(0, len(degree), BLOCK):
            block = slice(start, start + BLOCK)
            votes = SETTINGS.edge_vote * (adjacency[block] @ inside) / divisor[block, None]
            if step == 0:
                merit = affinity[block] + signal_kept * votes
            else:
                merit = np.where(votes + inside[block] > 0, affinity[block] + votes, -np.inf)
            best[block] = merit.argmax(axis=1)
        membership = np.where(joined, best, -1)
        membership[anchors] = slots // 2
    return membership
