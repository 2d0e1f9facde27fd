"""What a community's own neurons say: their common signal, and which unit each of them belongs to."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array

from .partition import count_units, renumbered

SAME_SIGNAL = 0.9
ISOLATED, DOMINANCE = 0.8, 2.0
POWER_STEPS = 30
MOVING_ROUNDS = 5
EDGE_VOTE = 0.3
BLOCK = 512  # neurons whose temporary arrays are held at once


def indicator(membership: np.ndarray) -> np.ndarray:
    """``(units, neurons)``: 1 where the neuron is in the unit."""
    return (membership == np.arange(count_units(membership))[:, None]).astype(np.float32)


def loadings(correlation: np.ndarray, membership: np.ndarray) -> np.ndarray:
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
    signs = np.sign(loadings(correlation, membership))
    sums = (csr_array(signs) @ correlation @ signs.T).astype(np.float64)
    sizes = np.abs(signs).sum(axis=1)
    membership = membership.copy()
    while len(sizes) > 1:
        within = (sums.diagonal() - sizes) / np.maximum(sizes * (sizes - 1), 1)
        strength = np.where(within > 0, sizes * np.sqrt(np.abs(within)), np.inf)
        ratio = np.triu(np.abs(sums) / np.outer(strength, strength), 1)
        kept, gone = np.unravel_index(ratio.argmax(), ratio.shape)
        if ratio[kept, gone] < SAME_SIGNAL:
            break
        sign = np.sign(sums[kept, gone])
        sums[kept] += sign * sums[gone]
        sums[:, kept] += sign * sums[:, gone]
        sums[gone] = sums[:, gone] = 0
        sizes[kept], sizes[gone] = sizes[kept] + sizes[gone], 0
        membership[membership == gone] = kept
    return renumbered(membership)


def _isolation(adjacency: csr_array, membership: np.ndarray) -> np.ndarray:
    """The share of each community's edge weight that stays inside it, ``(units,)``."""
    inside = indicator(membership)
    ties = inside @ adjacency
    return (ties * inside).sum(axis=1) / np.maximum(ties.sum(axis=1), 1e-30)


def self_contained(adjacency: csr_array, correlation: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Which communities are cut off from the rest and carry one dominant signal, ``(units,)``."""
    whole = _isolation(adjacency, membership) >= ISOLATED
    for unit in np.flatnonzero(whole):
        members = np.flatnonzero(membership == unit)
        members = members[:: 1 + len(members) // 512]
        second, first = np.linalg.eigvalsh(correlation[np.ix_(members, members)])[-2:]
        whole[unit] = first >= DOMINANCE * second
    return whole


def reassign(
    adjacency: csr_array, membership: np.ndarray, affinity: np.ndarray, loyalty: np.ndarray
) -> np.ndarray:
    """Give each neuron that has an edge to the unit that suits it best, so that neurons and scores match.

    ``affinity`` ``(neurons, units)`` is how well each neuron follows each unit's score. To it is added a vote
    for the units that hold the neuron's neighbours. In the first round that vote is scaled by ``loyalty``
    ``(units,)``, how much of its community's signal a unit kept; afterwards neurons move only along edges.
    """
    degree = adjacency.sum(axis=1)
    joined = degree > 0
    # The two neurons that suit a unit best stay in it, so it never shrinks below a pair.
    slots, anchors = linear_sum_assignment(np.where(joined, affinity.T, -2).repeat(2, axis=0), maximize=True)
    for step in range(MOVING_ROUNDS):
        inside, best = np.ascontiguousarray(indicator(membership).T, np.float64), np.empty(len(degree), int)
        for start in range(0, len(degree), BLOCK):
            own = slice(start, start + BLOCK)
            votes = EDGE_VOTE * (adjacency[own] @ inside) / np.where(joined, degree, 1)[own, None]
            if step:
                best[own] = np.where(votes + inside[own] > 0, affinity[own] + votes, -np.inf).argmax(axis=1)
            else:
                best[own] = (affinity[own] + loyalty * votes).argmax(axis=1)
        membership = np.where(joined, best, -1)
        membership[anchors] = slots // 2
    return membership
