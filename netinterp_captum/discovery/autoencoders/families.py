"""From which latents fire together to their families: a lasso graph, its communities, and the joining of pieces.

Throughout, ``firings`` is sparse ``(rows, latents)``, with a 1 where a latent fires.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import coo_array, csr_array, diags_array

from ...base.processes import Processes
from ...graph import DependencyGraph, learn_sparse_graph, paper_penalty
from ..activations import shared_graph
from ..partition import count_units, detect_communities, renumber

PENALTY_FLOOR = 0.05
FEW_FIRINGS, FEW_EDGES = 100, 4  # A latent with fewer of either has no floor.
RESOLUTION_STEP = 4
MIN_WEIGHT_BETWEEN = 1e-3  # So that a graph in separate pieces has a finite likelihood.
JOINING_RATE = 0.6  # Of the rate at which the tighter piece's own latents meet.
JOINING_ROUNDS = 4
BLOCK_CELLS = 2**23


def latent_graph(
    firings: csr_array, alpha: float, min_penalty: float | None, processes: Processes
) -> DependencyGraph:
    """Without ``min_penalty`` the floor is 0.05, but none for a latent that seldom fires or that it leaves few edges.

    The floor keeps the graph small, and alike from one sample to the next. But the members of a large family of
    rare latents meet only once or twice, and their edges lie below it.
    """

    def learn(is_wanted: np.ndarray, floor: float) -> DependencyGraph:
        solve = partial(learn_sparse_graph, firings, alpha=alpha, min_penalty=floor)
        return shared_graph(solve, np.flatnonzero(is_wanted), processes)

    counts = np.bincount(firings.indices, minlength=firings.shape[1])
    if min_penalty is not None or paper_penalty(firings.shape[0], len(counts), alpha) >= PENALTY_FLOOR:
        return learn(counts > 0, min_penalty or 0)
    floored = learn(counts >= FEW_FIRINGS, PENALTY_FLOOR)
    is_redone = (counts > 0) & ((floored.coefficients > 0).sum(axis=1) < FEW_EDGES)
    redone = learn(is_redone, 0.0)
    return replace(
        floored,
        coefficients=csr_array(diags_array(1.0 - is_redone) @ floored.coefficients + redone.coefficients),
        penalty=np.where(is_redone, redone.penalty, floored.penalty),
        residuals=np.where(is_redone, redone.residuals, floored.residuals),
    )


def positive_edges(graph: DependencyGraph) -> csr_array:
    """Unrelated latents get negative coefficients by competing for a row, so those are no edges."""
    positive = csr_array(graph.coefficients.multiply(graph.coefficients > 0))
    return csr_array(positive.maximum(positive.T))


def multiscale_communities(adjacency: csr_array, n_firings: int, seed: int) -> np.ndarray:
    """Leiden's communities at many resolutions, each kept at the one where a block model fits it best.

    One resolution would suit one size of family: it lumps much smaller ones together, and shatters larger ones.
    The likelihood counts firings and not edges, since a strong edge stands for many of them.
    """
    n_joined = np.count_nonzero(np.diff(adjacency.indptr))
    highest = max(RESOLUTION_STEP, n_joined / 16)
    resolutions = [RESOLUTION_STEP**power for power in range(15, -1, -1) if RESOLUTION_STEP**power <= highest]
    finest, *coarser = (
        detect_communities(adjacency, "leiden", resolution, seed) for resolution in resolutions
    )
    edges, membership = adjacency.tocoo(), finest
    for _ in range(2 if n_joined else 0):  # The first round finds the density between communities.
        between, expected = (
            max(1 - shares.sum(), MIN_WEIGHT_BETWEEN) for shares in _edge_shares(edges, membership)
        )
        membership = finest
        for coarse in coarser:
            membership = _likelier_communities(edges, membership, coarse, between / expected, n_firings)
    return membership


def _edge_shares(edges: coo_array, membership: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each community's share of the edge weight, and the share that its nodes' degrees alone would give it."""
    sources, count, shares = membership[edges.row], count_units(membership), edges.data / edges.data.sum()
    inside = np.bincount(sources, shares * (sources == membership[edges.col]), count)
    degrees, joined = np.bincount(edges.row, shares, len(membership)), membership >= 0
    loops = np.bincount(membership[joined], degrees[joined] ** 2)  # No node has an edge to itself.
    return inside, (np.bincount(sources, shares, count) ** 2 - loops).clip(min=1e-30)


def _likelier_communities(
    edges: coo_array, fine: np.ndarray, coarse: np.ndarray, density_between: float, n_firings: int
) -> np.ndarray:
    """Each coarse community stays whole if it has more evidence than the pieces that ``fine`` cuts it into."""

    def evidence(membership: np.ndarray) -> np.ndarray:
        """The log-likelihood that each community gains by a density of its own, less the cost of naming it."""
        inside, expected = _edge_shares(edges, membership)
        expected = density_between * expected
        inside = np.maximum(inside, expected)
        gain = inside * np.log(inside / expected) - inside + expected
        sizes = np.bincount(membership[membership >= 0])
        return n_firings * gain - sizes * np.log(sizes.sum() / sizes)

    joined, pieces, count = coarse >= 0, np.full(len(fine), -1), count_units(fine)
    pairs, pieces[joined] = np.unique(coarse[joined] * count + fine[joined], return_inverse=True)
    evidence_apart = np.bincount(pairs // count, evidence(pieces))
    is_whole = joined & (evidence(coarse) >= evidence_apart)[coarse]
    return renumber(np.where(is_whole, coarse + count, fine))


def join_pieces(firings: csr_array, membership: np.ndarray) -> np.ndarray:
    """Join the pieces of a family that the graph left apart. Every family of the result has two or more latents.

    A lasso takes one of several latents that say the same, and drops edges that lie near its penalty. So near-twins
    can form an island, and a member can have no edge at all.
    """
    counts = np.bincount(firings.indices, minlength=firings.shape[1]).astype(float)
    membership = renumber(membership, min_size=2)
    for _ in range(JOINING_ROUNDS if count_units(membership) else 0):
        n_families, is_single = count_units(membership), (membership < 0) & (counts > 0)
        ranks = np.argsort(-np.bincount(membership[membership >= 0]), kind="stable").argsort()
        pieces = np.append(ranks, -1)[membership]
        pieces[is_single] = n_families + np.arange(is_single.sum())
        partners = _partners(firings, counts, pieces, n_families)
        # A piece waits for a round if its partner moves too, since it was compared with the partner alone.
        partners = np.where(partners[partners] == partners, partners, np.arange(len(partners)))
        if (partners == np.arange(len(partners))).all():
            break
        membership = renumber(np.append(partners, -1)[pieces], min_size=2)
    return membership


def _partners(firings: csr_array, counts: np.ndarray, pieces: np.ndarray, n_families: int) -> np.ndarray:
    """For each piece, the larger family that it meets most, among those it meets about as its own; else itself.

    ``pieces`` numbers the families from the largest down, and then the latents that are in none.
    """
    members, n_pieces = np.flatnonzero(pieces >= 0), count_units(pieces)
    cells = members, pieces[members]
    in_piece = csr_array((np.ones(len(members), np.float32), cells), (len(pieces), n_pieces))
    at_once = (firings @ in_piece).T.tocsr()  # (pieces, rows): how many of a piece's latents fire.
    totals, squares = (np.bincount(pieces[members], counts[members] ** power) for power in (1, 2))
    inner_rate = (at_once.power(2).sum(axis=1, dtype=float) - totals) / np.maximum(1, totals**2 - squares)
    families, partners = at_once[:n_families].T.tocsr(), np.arange(n_pieces)
    step = max(1, BLOCK_CELLS // n_families)
    for start in range(0, n_pieces, step):
        meetings = (at_once[start : start + step] @ families).tocoo()
        piece, family = start + meetings.row, meetings.col
        rate = meetings.data / (totals[piece] * totals[family])
        needed = JOINING_RATE * np.maximum(inner_rate[piece], inner_rate[family])
        eligible = np.flatnonzero((family < piece) & (rate > needed) & (rate > 1 / firings.shape[0]))
        eligible = eligible[np.lexsort((family[eligible], -meetings.data[eligible]))]
        joining, best = np.unique(piece[eligible], return_index=True)
        partners[joining] = family[eligible[best]]
    return partners
