"""Communities of a sparse graph of latents, each at the scale that fits it best."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.sparse import coo_array, csr_array

from .partition import communities, count_units, renumbered

STEP = 4  # From one resolution to the next.
LEAST_OUTSIDE = 1e-3  # Of the weight, so that a graph in separate pieces has a finite likelihood.


def _weights(edges: coo_array, membership: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each community's share of the edge weight, and the share that its nodes' totals alone would give it."""
    own, count, shares = membership[edges.row], count_units(membership), edges.data / edges.data.sum()
    inside = np.bincount(own, shares * (own == membership[edges.col]), count)
    totals, joined = np.bincount(edges.row, shares, len(membership)), membership >= 0
    own_pairs = np.bincount(membership[joined], totals[joined] ** 2)  # No node has an edge to itself.
    return inside, (np.bincount(own, shares, count) ** 2 - own_pairs).clip(min=1e-30)


def _evidence(edges: coo_array, membership: np.ndarray, outside: float, n_events: float) -> np.ndarray:
    """For each community, the log-likelihood gained by giving it a density of its own, less the cost of naming it."""
    inside, expected = _weights(edges, membership)
    inside = np.maximum(inside, expected := outside * expected)
    gain = inside * np.log(inside / expected) - inside + expected
    sizes = np.bincount(membership[membership >= 0])
    return n_events * gain - sizes * np.log(sizes.sum() / sizes)


def _outside(edges: coo_array, membership: np.ndarray) -> float:
    """The density between communities, as a multiple of that in a graph without any."""
    inside, expected = (max(1 - each.sum(), LEAST_OUTSIDE) for each in _weights(edges, membership))
    return inside / expected


def _better_of(
    fine: np.ndarray, coarse: np.ndarray, evidence: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Each coarse community stays whole if it has more evidence than the pieces that ``fine`` cuts it into."""
    joined = coarse >= 0
    pieces, count = np.full(len(fine), -1), count_units(fine)
    pairs, pieces[joined] = np.unique(coarse[joined] * count + fine[joined], return_inverse=True)
    apart = np.bincount(pairs // count, evidence(pieces))
    is_whole = joined & (evidence(coarse) >= apart)[coarse]
    return renumbered(np.where(is_whole, coarse + count, fine))


def natural_communities(adjacency: csr_array, n_firings: int, seed: int) -> np.ndarray:
    """Leiden's communities at many resolutions, each kept at the one where a block model fits it best.

    One resolution would suit one size of family: it lumps much smaller ones together, and shatters larger ones.
    The likelihood counts firings and not edges, since a strong edge stands for many of them.
    """
    n_joined = np.count_nonzero(np.diff(adjacency.indptr))
    resolutions = [STEP**power for power in range(16) if power < 2 or STEP**power <= n_joined / 16]
    finest, *ladder = (communities(adjacency, "leiden", each, seed) for each in reversed(resolutions))
    edges, membership = adjacency.tocoo(), finest
    for _ in range(2 if n_joined else 0):  # The first round finds the density between communities.
        evidence = partial(_evidence, edges, outside=_outside(edges, membership), n_events=n_firings)
        membership = finest
        for coarse in ladder:
            membership = _better_of(membership, coarse, evidence)
    return membership
