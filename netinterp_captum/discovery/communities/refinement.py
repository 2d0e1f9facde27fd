"""From each community's common signal to a direction that picks out one kind of row.

A direction is held as a *centre*: the mean of the rows that it picks out, in principal coordinates. Divided
by the variances it is a linear discriminant, which is sharp but noisy. Scores lie between the two.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from ...graph.dense import inner
from .settings import SETTINGS

BATCH_ROWS = 4096
FLOOR = 1e-12  # It keeps subnormal numbers, which are very slow, out of matrix products.


def project(rows: Tensor, weights: np.ndarray) -> Tensor:
    """``rows @ weights.T``, on the rows' device."""
    return inner(rows, torch.from_numpy(weights).to(rows))


@dataclass(frozen=True)
class Subspace:
    """Principal axes ``(neurons, components)``, their variances, and those variances with the ridge."""

    axes: np.ndarray
    variances: np.ndarray
    shrunk: np.ndarray

    @classmethod
    def of(cls, correlation: np.ndarray, std: np.ndarray, seed: int) -> "Subspace":
        """The leading axes by subspace iteration, which costs far less than a full decomposition."""
        matrix, scale = torch.from_numpy(correlation), torch.from_numpy(std)[:, None]
        shape = len(std), min(len(std), SETTINGS.n_components)
        basis = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))
        image = scale * inner(matrix, (scale * basis).T)
        for _ in range(3):
            basis = torch.linalg.qr(image).Q
            image = scale * inner(matrix, (scale * basis).T)
        variances, rotation = torch.linalg.eigh(basis.T @ image)
        variances = variances.numpy().clip(min=0)
        return cls((basis @ rotation).numpy(), variances, variances + SETTINGS.ridge * np.square(std).mean())

    def coordinates(self, rows: Tensor) -> Tensor:
        """``(rows, components)``."""
        return project(rows, self.axes.T)

    def _weights(self, centres: np.ndarray, power: float) -> np.ndarray:
        weights = centres * self.shrunk**-power
        return weights / np.sqrt(np.square(weights) @ self.variances).clip(min=1e-20)[:, None]

    def discriminants(self, centres: np.ndarray) -> np.ndarray:
        """Weights on the coordinates, ``(units, components)``, for scores of variance 1."""
        return self._weights(centres, 1)

    def directions(self, centres: np.ndarray) -> np.ndarray:
        """Weights on the neurons, ``(units, neurons)``, for the final scores."""
        return self._weights(centres, SETTINGS.whitening_power) @ self.axes.T


def _normalize(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, eps=1e-20)


def soft_kmeans(space: Subspace, coordinates: Tensor, centres: np.ndarray) -> np.ndarray:
    """New centres ``(units, components)`` by annealed, balanced, spherical k-means on shuffled, whitened rows."""
    stretch = torch.from_numpy(space.shrunk**-0.5).to(coordinates)
    points = (coordinates - coordinates.mean(0)).mul_(stretch)
    start = moving = _normalize(torch.from_numpy(centres).to(stretch) * stretch)
    handicap = points.new_zeros(len(centres))
    batches = itertools.cycle(points.tensor_split(max(1, len(points) // BATCH_ROWS)))
    heats = np.geomspace(SETTINGS.first_temperature, SETTINGS.last_temperature, SETTINGS.cooling_steps)
    cooling = [(next(batches), heat) for heat in heats.tolist()]
    settling = [(points, SETTINGS.last_temperature)] * SETTINGS.settling_steps
    for batch, heat in cooling + settling:
        similarity = inner(batch, moving)
        temperature = max(heat * similarity.amax(1).abs().mean().item(), 1e-20)
        shares = similarity.div_(temperature).sub_(handicap).softmax(1).clamp_(min=FLOOR)
        handicap = SETTINGS.balance * (handicap + (shares.mean(0) * len(centres)).log())
        moving = _normalize(shares.T @ batch)
    # Centres can trade places while it is hot; each goes back to the community most like it.
    partners = linear_sum_assignment((start @ moving.T).cpu().numpy(), maximize=True)[1]
    return _normalize(shares.T @ coordinates).cpu().numpy()[partners]


def sharpen(space: Subspace, coordinates: Tensor, centres: np.ndarray) -> np.ndarray:
    """Move each centre, on its own, to the rows that its discriminant puts in the tail.

    Units may now overlap, so a broad class of rows is no longer cut up among those that shared it.
    """
    for _ in range(SETTINGS.sharpening_steps):
        scores = project(coordinates, space.discriminants(centres))
        tails = (SETTINGS.tail_steepness * (scores - SETTINGS.tail_start)).sigmoid().clamp(min=FLOOR)
        centres = _normalize(tails.T @ coordinates).cpu().numpy()
    return centres
