"""Scores for the communities of a graph."""

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor

from ..units.scores import Scorer, compressed
from .activations import Activations
from .members import indicator, loadings, reassign, self_contained
from .refinement import Subspace, compete, sharpen

WIDE = 256
SAMPLE_VALUES = 2**27
TWIN_CORRELATION = 0.995
SKEW_ROWS = 16_384
ROWS_PER_UNIT, ROWS_PER_NEURON = 10, 100


def prepared(rows: Tensor) -> Tensor:
    """Compress wide rows. In narrow ones length is signal, and fixing it would tie the neurons together."""
    return compressed(rows) if rows.shape[-1] >= WIDE else rows


def contrast_scorer(membership: np.ndarray) -> Scorer:
    """The mean activation inside each unit minus the mean outside it."""
    inside = torch.from_numpy(indicator(membership))
    weights = inside / inside.sum(1, True) - (1 - inside) / (1 - inside).sum(1, True).clamp(min=1)
    return Scorer(weights, torch.zeros(len(weights)))


class Statistics:
    """A layer's correlations, and a sample of its prepared rows, centred and at a typical spread of 1."""

    def __init__(self, activations: Activations) -> None:
        self.mean, std = activations.moments.mean, activations.moments.std
        sample = activations.sample(SAMPLE_VALUES // len(std))
        # Scaling the rows makes a constant neuron vary, with nothing of its own to say.
        self.live = (sample.amax(0) > sample.amin(0)).cpu().numpy() & (std > 0)
        self.scale = float(np.sqrt(np.square(std).mean())) or 1.0
        self.std = (std / self.scale).astype(np.float32)
        self.correlation = activations.moments.condense().correlation(copy=False)
        mean = torch.from_numpy(self.mean).float().to(sample.device)
        for block in sample.split(256):
            torch.sub(prepared(block), mean, out=block).div_(self.scale)
        self.rows = sample.cpu().numpy()

    def standardized(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights scaled to scores of variance 1, and each score's correlation with each neuron."""
        spread = weights * self.std
        covariance = spread @ self.correlation
        deviation = np.sqrt((covariance * spread).sum(axis=1, keepdims=True).clip(min=1e-30))
        return weights / deviation, covariance / deviation

    def common_signals(self, membership: np.ndarray) -> np.ndarray:
        """Weights for each community's first component, turned so that its long tail is the positive one."""
        components = loadings(self.correlation, membership)
        weights = components / np.where(self.live, self.std, 1)
        scores = self.rows[:SKEW_ROWS] @ weights.T
        scores /= scores.std(axis=0).clip(min=1e-20)
        skew = (scores * scores * scores).mean(axis=0)
        # Where the skew is within its sampling error, most members keep their own sign.
        lean = np.where(np.abs(skew) > 3 * np.sqrt(6 / len(scores)), skew, components.sum(axis=1))
        return np.where(lean[:, None] < 0, -weights, weights)

    def firing(self, unit: Scorer) -> np.ndarray:
        """The rows of the sample on which a single unit reaches half of its 99th percentile."""
        scores = self.rows @ unit.weights[0].cpu().numpy()
        return self.rows[scores >= np.quantile(scores, 0.99) / 2]

    def scorer(self, weights: np.ndarray) -> Scorer:
        """Scores of mean 0 and variance 1 over the fitted rows."""
        weights = self.standardized(weights)[0] / self.scale
        bias = torch.from_numpy(-weights @ self.mean).float()
        return Scorer(torch.from_numpy(weights), bias, compress=len(self.std) >= WIDE)


def without_twins(layer: Statistics, membership: np.ndarray, scorer: Scorer) -> tuple[np.ndarray, Scorer]:
    """Join units whose scores are all but equal, as when several settle on a causal model's first token."""
    weights, profiles = layer.standardized(scorer.weights.numpy() * layer.scale)
    twins = (weights * layer.std) @ profiles.T >= TWIN_CORRELATION
    families = csgraph.connected_components(twins, directed=False)[1]
    kept = np.unique(families, return_index=True)[1]
    return np.append(families, -1)[membership], scorer.select(kept.tolist())


@torch.autocast("cpu", enabled=False)  # Opening a unit does not go through Activations.units.
def refined_units(
    layer: Statistics, adjacency: csr_array, membership: np.ndarray, seed: int, parent: Scorer | None = None
) -> tuple[np.ndarray, Scorer]:
    """Memberships and a scorer for the communities; with a ``parent``, to tell apart the rows where it fires."""
    signals, profiles = layer.standardized(layer.common_signals(membership))
    rows = layer.rows if parent is None else layer.firing(parent)
    # Self-contained communities are signals already. Competing for rows could only blur them, and a
    # discriminant improves on them only with many rows.
    whole = self_contained(adjacency, layer.correlation, membership)
    entangled = len(signals) > 1 and whole[membership[membership >= 0]].mean() < 0.5
    if len(rows) < (ROWS_PER_UNIT * len(signals) if entangled else ROWS_PER_NEURON * len(membership)):
        return membership, layer.scorer(signals)

    space = Subspace.of(layer.correlation, layer.std, seed)
    coordinates, centres = space.coordinates(rows), (profiles * layer.std) @ space.axes
    if entangled:
        centres = compete(space, coordinates, centres)
    if parent is None:  # Sharpening would widen each part of a unit to the whole of it again.
        centres = sharpen(space, coordinates, centres)
    weights, profiles = layer.standardized(space.directions(centres))
    if entangled:
        loyalty = np.square((signals * layer.std * profiles).sum(axis=1))
        membership = reassign(adjacency, membership, np.abs(profiles.T), loyalty)
    return membership, layer.scorer(weights)
