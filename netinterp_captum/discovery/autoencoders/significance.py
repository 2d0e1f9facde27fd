"""Dropping the latents and families whose firing together is no more than independent latents would show.

Among rare latents a single shared row makes an edge, so a graph alone has communities in pure noise. Both tests
allow for the search: a latent could have joined any family, and a family could have been any set of latents.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln, xlogy
from scipy.stats import binom

from ..partition import count_units, renumber

BLOCK_FIRINGS = 2**21
MAX_LEVEL = 0.5
MAX_AT_ONCE = 64  # Rows with more of a family's latents count as having this many.


def _cofirings(firings: csr_array, membership: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How often each latent fires with another of its family; and each family's rows with 0, 1, 2, ... members."""
    count = count_units(membership)
    together, histograms = np.zeros(len(membership), int), np.zeros((count, MAX_AT_ONCE + 1), int)
    step = max(1, BLOCK_FIRINGS * firings.shape[0] // firings.nnz)
    for start in range(0, firings.shape[0], step):
        block = firings[start : start + step].tocoo()
        is_member = membership[block.col] >= 0
        latents = block.col[is_member]
        cells = block.row[is_member].astype(np.int64) * count + membership[latents]
        cells, places, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        together += np.bincount(latents[sizes[places] > 1], minlength=len(together))
        np.add.at(histograms, (cells % count, sizes.clip(max=MAX_AT_ONCE)), 1)
    histograms[:, 0] = firings.shape[0] - histograms.sum(1)
    return together, histograms


def _significant_members(
    firings: csr_array, counts: np.ndarray, membership: np.ndarray, alpha: float
) -> np.ndarray:
    members = np.flatnonzero(membership >= 0)
    families, (together, histograms) = membership[members], _cofirings(firings, membership)
    member_counts, together = counts[members], together[members]
    chance = 1 - (histograms[families, 0] + member_counts - together) / firings.shape[0]
    # Each family gets a share of alpha in proportion to its size.
    p_values = binom.sf(together - 1, member_counts, chance) * len(members) / np.bincount(families)[families]
    # Those that fail at alpha are about as many as the strays. Where they are few, a lower bar lets few in.
    odds = np.sum(p_values <= alpha) / max(1, np.sum(p_values > alpha))
    level = np.clip(alpha * odds, alpha, max(alpha, MAX_LEVEL))
    kept = membership.copy()
    kept[members[p_values > level]] = -1
    return renumber(kept, min_size=2)


def _significant_families(
    firings: csr_array, counts: np.ndarray, membership: np.ndarray, alpha: float
) -> np.ndarray:
    """By Sanov's bound on how many of a family's latents fire at once."""
    seen, n_rows = _cofirings(firings, membership)[1], firings.shape[0]
    independent = np.zeros(seen.shape)
    independent[:, 0] = 1
    for latent in np.flatnonzero(membership >= 0):
        shares = independent[membership[latent]]
        moved = shares[:-1] * counts[latent] / n_rows
        shares[:-1] -= moved
        shares[1:] += moved
    surprise = xlogy(seen, seen / n_rows / independent.clip(min=1e-300)).sum(1)
    log_histograms = np.log1p(seen[:, 2:]).sum(1)
    sizes, n_live = np.bincount(membership[membership >= 0]), np.count_nonzero(counts)
    log_sets = gammaln(n_live + 1) - gammaln(sizes + 1) - gammaln(n_live - sizes + 1)
    is_real = np.append(surprise > log_sets + log_histograms - np.log(alpha), False)
    return renumber(np.where(is_real[membership], membership, -1))


def keep_significant(firings: csr_array, membership: np.ndarray, alpha: float) -> np.ndarray:
    """``firings`` is ``(rows, latents)``, with an entry where a latent fires. What is dropped becomes -1."""
    counts = np.bincount(firings.indices, minlength=firings.shape[1])
    for test in (_significant_members, _significant_families):
        if count_units(membership):
            membership = test(firings, counts, membership, alpha)
    return membership
