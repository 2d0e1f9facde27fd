"""Sparse rows that resemble an autoencoder's latents, for the sparse benchmark. Seeded and kept on disk."""

from pathlib import Path

import numpy as np
from scipy import sparse

CACHE = Path.home() / ".cache" / "netinterp" / "sparse"
FAMILY, FAMILIES_A_ROW, SHARE, STRAYS = 16, 3, 0.5, 6  # 3 * 16 * 0.5 + 6 = 30 active in a row
BATCH = 50_000


def latents(n_rows: int, n_latents: int, skew: float) -> sparse.csr_array:
    """Each row holds three families, with half of each one's 16 latents, and six stray latents.

    The family of rank r is drawn in proportion to ``r ** -skew``. With a skew of 1, a million rows and 65,536
    latents, the commonest latents fire in a sixth of the rows, and the rarest about 50 times.
    """
    rng, n_families = np.random.default_rng(0), n_latents // FAMILY
    chances = np.arange(1.0, n_families + 1) ** -skew
    chances /= chances.sum()
    members, batches = rng.permutation(n_families * FAMILY).reshape(-1, FAMILY), []
    for start in range(0, n_rows, BATCH):
        n = min(BATCH, n_rows - start)
        families = members[rng.choice(n_families, (n, FAMILIES_A_ROW), p=chances)]
        strays = members[
            rng.choice(n_families, (n, STRAYS), p=chances), rng.integers(FAMILY, size=(n, STRAYS))
        ]
        strength = rng.gamma(4, 0.25, (n, FAMILIES_A_ROW, 1)) * (rng.random(families.shape) < SHARE)
        values = np.hstack([strength.reshape(n, -1), np.ones(strays.shape)])
        values *= rng.gamma(4, 0.25, values.shape)
        columns = np.hstack([families.reshape(n, -1), strays]).astype(np.int32)
        starts = np.arange(n + 1, dtype=np.int32) * columns.shape[1]
        batch = sparse.csr_array((values.astype(np.float32).ravel(), columns.ravel(), starts), (n, n_latents))
        batch.eliminate_zeros()
        batch.sum_duplicates()
        batches.append(batch.copy())
    return sparse.vstack(batches, format="csr")


def saved(n_rows: int, n_latents: int, skew: float) -> Path:
    path = CACHE / f"{n_rows}-{n_latents}-{skew:g}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        sparse.save_npz(path, latents(n_rows, n_latents, skew), compressed=False)
    return path
