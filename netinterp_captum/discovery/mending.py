"""Joining the pieces of a family that the graph left apart.

A lasso takes one of several latents that say the same, and drops ties that lie near its penalty. So near-twins
can form an island, and a member can have no edge at all.
"""

import numpy as np
from scipy.sparse import csr_array

from .partition import count_units, renumbered

AS_OFTEN = 0.6  # Of the rate at which the tighter piece's own latents meet.
MAX_ROUNDS = 4
CELLS = 2**23


def _partners(rows: csr_array, firings: np.ndarray, pieces: np.ndarray, n_families: int) -> np.ndarray:
    """For each piece, the larger family that it meets most, among those it meets about as its own; else itself.

    ``pieces`` numbers the families from the largest down, and then the latents that are in none.
    """
    members = np.flatnonzero(pieces >= 0)
    own, ones = pieces[members], np.ones(len(members), np.float32)
    at_once = (rows @ csr_array((ones, (members, own)), shape=(len(pieces), count_units(pieces)))).T.tocsr()
    totals, squares = (np.bincount(own, firings[members] ** power) for power in (1, 2))
    inside = (at_once.power(2).sum(axis=1, dtype=float) - totals) / np.maximum(1, totals**2 - squares)
    families, partners, step = (
        at_once[:n_families].T.tocsr(),
        np.arange(len(totals)),
        max(1, CELLS // n_families),
    )
    for start in range(0, len(totals), step):
        met = (at_once[start : start + step] @ families).tocoo()
        piece, family = start + met.row, met.col
        rate = met.data / (totals[piece] * totals[family])
        least = np.maximum(AS_OFTEN * np.maximum(inside[piece], inside[family]), 1 / rows.shape[0])
        fitting = np.flatnonzero((family < piece) & (rate > least))
        fitting = fitting[np.lexsort((family[fitting], -met.data[fitting]))]
        joining, best = np.unique(piece[fitting], return_index=True)
        partners[joining] = family[fitting[best]]
    return partners


def mended(rows: csr_array, membership: np.ndarray) -> np.ndarray:
    """``rows`` is ``(rows, latents)``, with a 1 where a latent fires. Every family of the result has two or more."""
    firings = np.bincount(rows.indices, minlength=rows.shape[1]).astype(float)
    membership = renumbered(membership, min_size=2)
    for _ in range(MAX_ROUNDS if count_units(membership) else 0):
        count, single = count_units(membership), (membership < 0) & (firings > 0)
        ranks = np.argsort(-np.bincount(membership[membership >= 0]), kind="stable").argsort()
        pieces = np.append(ranks, -1)[membership]
        pieces[single] = count + np.arange(single.sum())
        partners = _partners(rows, firings, pieces, count)
        # A piece waits for a round if its partner moves too, since it was compared with the partner alone.
        partners = np.where(partners[partners] == partners, partners, np.arange(len(partners)))
        if (partners == np.arange(len(partners))).all():
            break
        membership = renumbered(np.append(partners, -1)[pieces], min_size=2)
    return membership
