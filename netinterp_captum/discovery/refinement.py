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

from ..graph.dense import inner

N_COMPONENTS = 384
RIDGE = 0.5  # added to each component's variance, in units of the mean variance of a neuron
BATCH_ROWS = 4096
COOLING_STEPS, SETTLING_STEPS = 120, 3
HOT, COLD = 0.25, 0.1  # temperatures, relative to a row's mean likeness to its nearest centre
BALANCE = 0.6
SHARPENING_STEPS = 2
THRESHOLD, STEEPNESS = 2.25, 4.0  # where a score's tail begins, in standard deviations, and how abruptly
SCORING_POWER = 0.4
FLOOR = 1e-12  # keeps subnormal numbers, which are very slow, out of matrix products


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
        shape = len(std), min(len(std), N_COMPONENTS)
        basis = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))
        image = scale * inner(matrix, (scale * basis).T)
        for _ in range(3):
            basis = torch.linalg.qr(image).Q
            image = scale * inner(matrix, (scale * basis).T)
        variances, rotation = torch.linalg.eigh(basis.T @ image)
        variances = variances.numpy().clip(min=0)
        return cls((basis @ rotation).numpy(), variances, variances + RIDGE * np.square(std).mean())

    def coordinates(self, rows: np.ndarray) -> Tensor:
        """``(rows, components)``."""
        return inner(torch.from_numpy(rows), torch.from_numpy(self.axes.T))

    def _weights(self, centres: np.ndarray, power: float) -> np.ndarray:
        weights = centres * self.shrunk**-power
        return weights / np.sqrt(np.square(weights) @ self.variances).clip(min=1e-20)[:, None]

    def discriminants(self, centres: np.ndarray) -> np.ndarray:
        """Weights on the coordinates, ``(units, components)``, for scores of variance 1."""
        return self._weights(centres, 1)

    def directions(self, centres: np.ndarray) -> np.ndarray:
        """Weights on the neurons, ``(units, neurons)``, for the final scores."""
        return self._weights(centres, SCORING_POWER) @ self.axes.T


def _unit(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-20)


def compete(space: Subspace, coordinates: Tensor, centres: np.ndarray) -> np.ndarray:
    """New centres ``(units, components)`` by soft spherical k-means on shuffled, whitened rows.

    Slow cooling, and a handicap for units that take more than their share of the rows, make the result depend
    less on the sample: no unit settles on one odd document.
    """
    stretch = torch.from_numpy(space.shrunk**-0.5)
    points = (coordinates - coordinates.mean(0)).mul_(stretch)
    start = moving = _unit(torch.from_numpy(centres) * stretch)
    handicap = points.new_zeros(len(centres))
    batches = itertools.cycle(points.tensor_split(max(1, len(points) // BATCH_ROWS)))
    cooling = [(next(batches), heat) for heat in np.geomspace(HOT, COLD, COOLING_STEPS).tolist()]
    for batch, heat in cooling + [(points, COLD)] * SETTLING_STEPS:
        likeness = inner(batch, moving)
        temperature = max(heat * likeness.amax(1).abs().mean().item(), 1e-20)
        shares = likeness.div_(temperature).sub_(handicap).softmax(1).clamp_(min=FLOOR)
        handicap = BALANCE * (handicap + (shares.mean(0) * len(centres)).log())
        moving = _unit(shares.T @ batch)
    # Centres can trade places while it is hot; each goes back to the community most like it.
    partners = linear_sum_assignment((start @ moving.T).numpy(), maximize=True)[1]
    return _unit(shares.T @ coordinates).numpy()[partners]


def sharpen(space: Subspace, coordinates: Tensor, centres: np.ndarray) -> np.ndarray:
    """Move each centre, on its own, to the rows that its discriminant puts in the tail.

    Units may now overlap, so a broad class of rows is no longer cut up among those that shared it.
    """
    for _ in range(SHARPENING_STEPS):
        scores = inner(coordinates, torch.from_numpy(space.discriminants(centres)))
        tails = (STEEPNESS * (scores - THRESHOLD)).sigmoid().clamp(min=FLOOR)
        centres = _unit(tails.T @ coordinates).numpy()
    return centres
