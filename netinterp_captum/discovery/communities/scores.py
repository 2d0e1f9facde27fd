"""A score for each community: its neurons' common signal, which is then refined on a sample of rows."""

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor

from ...units.scores import Scorer, compressed
from ..activations import Activations
from .membership import first_components, reassign, self_contained
from .refinement import Subspace, project, sharpen, soft_kmeans
from .settings import SETTINGS

SAMPLE_VALUES = 2**27
SKEW_ROWS = 16_384


def compress_if_wide(rows: Tensor) -> Tensor:
    return compressed(rows) if rows.shape[-1] >= SETTINGS.wide_layer else rows


class LayerStatistics:
    """A layer's correlations, and a sample of its prepared rows, centred and at a typical spread of 1."""

    def __init__(self, activations: Activations) -> None:
        self.mean, std = activations.moments.mean, activations.moments.std
        sample = activations.sample(SAMPLE_VALUES // len(std))
        # Scaling the rows makes a constant neuron vary, with nothing of its own to say.
        self.is_live = (sample.amax(0) > sample.amin(0)).cpu().numpy() & (std > 0)
        self.scale = float(np.sqrt(np.square(std).mean())) or 1.0
        self.std = (std / self.scale).astype(np.float32)
        self.correlation = activations.moments.condense().correlation(copy=False)
        mean = torch.from_numpy(self.mean).float().to(sample.device)
        for block in sample.split(256):
            torch.sub(compress_if_wide(block), mean, out=block).div_(self.scale)
        self.rows = sample

    def standardized(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights scaled to scores of variance 1, and each score's correlation with each neuron."""
        spread = weights * self.std
        covariance = spread @ self.correlation
        deviation = np.sqrt((covariance * spread).sum(axis=1, keepdims=True).clip(min=1e-30))
        return weights / deviation, covariance / deviation

    def common_signals(self, membership: np.ndarray) -> np.ndarray:
        """Weights for each community's first component, turned so that its long tail is the positive one."""
        components = first_components(self.correlation, membership)
        weights = components / np.where(self.is_live, self.std, 1)
        scores = project(self.rows[:SKEW_ROWS], weights).cpu().numpy()
        scores /= scores.std(axis=0).clip(min=1e-20)
        skew = (scores * scores * scores).mean(axis=0)
        # Where the skew is within its sampling error, most members keep their own sign.
        lean = np.where(np.abs(skew) > 3 * np.sqrt(6 / len(scores)), skew, components.sum(axis=1))
        return np.where(lean[:, None] < 0, -weights, weights)

    def rows_where_firing(self, unit: Scorer) -> Tensor:
        """The rows of the sample on which a single unit reaches half of its 99th percentile."""
        scores = self.rows @ unit.weights[0].to(self.rows.device)
        return self.rows[scores >= float(np.quantile(scores.cpu().numpy(), 0.99)) / 2]

    def scorer(self, weights: np.ndarray) -> Scorer:
        """Scores of mean 0 and variance 1 over the fitted rows."""
        weights = self.standardized(weights)[0] / self.scale
        bias = torch.from_numpy(-weights @ self.mean).float()
        return Scorer(torch.from_numpy(weights), bias, compress=len(self.std) >= SETTINGS.wide_layer)


def refined_scores(
    layer: LayerStatistics,
    adjacency: csr_array,
    membership: np.ndarray,
    seed: int,
    parent: Scorer | None = None,
) -> tuple[np.ndarray, Scorer]:
    """Memberships and a scorer for the communities; with a ``parent``, to tell apart the rows where it fires."""
    signals, correlations = layer.standardized(layer.common_signals(membership))
    rows = layer.rows if parent is None else layer.rows_where_firing(parent)
    # Self-contained communities are signals already. Competing for rows could only blur them, and a
    # discriminant improves on them only with many rows.
    is_self_contained = self_contained(adjacency, layer.correlation, membership)
    are_entangled = len(signals) > 1 and is_self_contained[membership[membership >= 0]].mean() < 0.5
    min_rows = (
        SETTINGS.rows_per_unit * len(signals) if are_entangled else SETTINGS.rows_per_neuron * len(membership)
    )
    if len(rows) < min_rows:
        return membership, layer.scorer(signals)

    space = Subspace.of(layer.correlation, layer.std, seed)
    coordinates, centres = space.coordinates(rows), (correlations * layer.std) @ space.axes
    if are_entangled:
        centres = soft_kmeans(space, coordinates, centres)
    if parent is None:  # Sharpening would widen each part of a unit to the whole of it again.
        centres = sharpen(space, coordinates, centres)
    weights, correlations = layer.standardized(space.directions(centres))
    if are_entangled:
        signal_kept = np.square((signals * layer.std * correlations).sum(axis=1))
        membership = reassign(adjacency, membership, np.abs(correlations.T), signal_kept)
    return membership, layer.scorer(weights)


def merge_equal_scores(
    layer: LayerStatistics, membership: np.ndarray, scorer: Scorer
) -> tuple[np.ndarray, Scorer]:
    weights, correlations = layer.standardized(scorer.weights.numpy() * layer.scale)
    are_equal = (weights * layer.std) @ correlations.T >= SETTINGS.same_score
    merged_units = csgraph.connected_components(are_equal, directed=False)[1]
    kept = np.unique(merged_units, return_index=True)[1]
    return np.append(merged_units, -1)[membership], scorer.select(kept.tolist())
