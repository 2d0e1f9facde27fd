"""What became of an autoencoder's latents in a fit."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Census:
    """What became of every latent. ``dead``, ``rare``, ``alone`` and ``grouped`` are indices, and cover them all.

    Attributes:
        firings: ``(latents,)``: on how many of the ``n_rows`` rows each fired.
        totals: ``(latents,)``: the sum of its values there.
        min_firings: A latent that fired less often is ``rare``, and has no place in the graph.
        explained: The share of the layer's variance that the whole autoencoder explains, on a sample.
        grouped: The latents that are in a family. The others' parts count as remainder.
    """

    firings: np.ndarray
    totals: np.ndarray
    n_rows: int
    min_firings: int
    explained: float
    grouped: np.ndarray

    @property
    def dead(self) -> np.ndarray:
        """The latents that never fired on this data."""
        return np.flatnonzero(self.firings == 0)

    @property
    def rare(self) -> np.ndarray:
        return np.flatnonzero((self.firings > 0) & (self.firings < self.min_firings))

    @property
    def alone(self) -> np.ndarray:
        """The latents that fired often enough, but with no family more than by chance."""
        return np.setdiff1d(np.flatnonzero(self.firings >= self.min_firings), self.grouped)

    def __repr__(self) -> str:
        return (
            f"{len(self.firings):,} latents ({len(self.grouped):,} in families, {len(self.alone):,} alone, "
            f"{len(self.rare):,} rare, {len(self.dead):,} dead)"
        )
