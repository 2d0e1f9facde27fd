"""A user's concept as a linear reading of rows, learned from examples that hold it somewhere and others that do not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..base.roles import ORDINARY
from ..dictionary.definition import Definition
from .special_positions import special_means

N_FOLDS, PEAK_ROUNDS = 4, 3
MAX_ROWS = 2048
MIN_SHRINKAGE, MAX_SHRINKAGE = 1e-3, 0.9


@dataclass(frozen=True, eq=False)
class ExampleRows:
    """One example's rows. A concept may lie in any that ``counts``; the others are special tokens."""

    rows: Tensor
    roles: np.ndarray
    counts: np.ndarray

    @property
    def counted(self) -> Tensor:
        return self.rows[self.counts]

    @property
    def ordinary(self) -> Tensor:
        is_ordinary = self.counts & (self.roles == ORDINARY)
        return self.rows[is_ordinary if is_ordinary.any() else self.counts]


Examples = Sequence[ExampleRows]


def _shrinkage(rows: Tensor, gram: Tensor) -> float:
    """Ledoit and Wolf's, from either Gram matrix of the centred rows."""
    if len(rows) <= 2:
        return MAX_SHRINKAGE
    lengths, size = rows.square().sum(1), gram.square().sum() / len(rows) ** 2
    noise, signal = (lengths.square().mean() - size) / len(rows), size - lengths.mean() ** 2 / rows.shape[1]
    return float((noise / signal).nan_to_num(1).clamp(MIN_SHRINKAGE, MAX_SHRINKAGE))


class _Background:
    """The counterexamples' mean row and shrunk covariance, without the axes along which their special tokens lie."""

    def __init__(self, examples: Examples) -> None:
        rows = torch.cat([example.ordinary for example in examples]).double()
        self.mean = rows.mean(0)
        rows = (rows - self.mean)[np.random.default_rng(0).permutation(len(rows))[:MAX_ROWS]]
        roles = torch.from_numpy(np.concatenate([example.roles for example in examples]))
        _, means = special_means(torch.cat([example.rows for example in examples]), roles)
        self.special_axes = rows[:0].T
        if 0 < len(means) < len(self.mean) / 2:
            self.special_axes = torch.linalg.qr((torch.stack(list(means.values())) - self.mean).T).Q
        self.rows = rows = self._without_special_axes(rows)
        self.is_wide = rows.shape[1] > len(rows)
        gram = rows @ rows.T if self.is_wide else rows.T @ rows
        shrinkage = _shrinkage(rows, gram)
        ridge = shrinkage / (1 - shrinkage) * float(rows.square().mean()) * len(rows) or 1.0
        self.factor = torch.linalg.cholesky(gram + ridge * torch.eye(len(gram)))

    def _without_special_axes(self, vectors: Tensor) -> Tensor:
        return vectors - vectors @ self.special_axes @ self.special_axes.T

    def discriminant(self, difference: Tensor) -> Tensor:
        """Fisher's, for a difference of means, at length 1."""
        column = self._without_special_axes(difference.double())[:, None]
        if self.is_wide:
            weights = column - self.rows.T @ torch.cholesky_solve(self.rows @ column, self.factor)
        else:
            weights = torch.cholesky_solve(column, self.factor)
        return normalize(weights[:, 0], dim=0).float()


def _peak_rows(examples: Examples, weights: Tensor) -> Tensor:
    counted = (example.counted for example in examples)
    return torch.stack([rows[(rows @ weights).argmax()] for rows in counted])


def _best_threshold(positive: Tensor, negative: Tensor) -> float:
    """The threshold of the best balanced accuracy, in the widest gap that gives it."""
    values = torch.cat([positive, negative]).unique()
    if len(values) < 2:
        return max(float(values[0]), 1e-12)
    cuts = (values[1:] + values[:-1]) / 2
    missed, rejected = (
        torch.searchsorted(side.sort().values, cuts) / len(side) for side in (positive, negative)
    )
    is_best = rejected - missed >= (rejected - missed).max() - 1e-6
    return max(float(cuts[values.diff().where(is_best, 0).argmax()]), 1e-12)


def _learn(positives: Examples, negatives: Examples) -> Definition:
    """It starts from the examples' mean rows, and moves to the rows where it peaks for as long as that helps."""
    background, sides = _Background(negatives), (positives, negatives)
    mean = background.mean.float()
    averages = [torch.stack([example.counted.mean(0) for example in side]).mean(0) for side in sides]
    candidates = [background.discriminant(averages[0] - averages[1])]
    if any(len(example.counted) > 1 for example in positives):
        for _ in range(PEAK_ROUNDS):
            candidates.append(background.discriminant(_peak_rows(positives, candidates[-1]).mean(0) - mean))

    def separation(weights: Tensor) -> float:
        high, low = (_peak_rows(side, weights) @ weights for side in sides)
        return float(((high.mean() - low.mean()) / (high.var() + low.var()).sqrt()).nan_to_num(0))

    weights = max(candidates, key=separation)
    direction = normalize(_peak_rows(positives, weights).mean(0) - mean, dim=0)
    if not weights @ direction > 0:
        raise ValueError(
            "The layer gives the examples and the counterexamples the same rows. Choose another layer."
        )
    weights = weights / (weights @ direction)
    high, low = ((_peak_rows(side, weights) - mean) @ weights for side in sides)
    spread = max(float((background.rows.float() @ weights).std()), 0.01 * float(high.mean()))
    return Definition(direction, weights, -float(weights @ mean), _best_threshold(high, low), spread)


def learn_definition(positives: Examples, negatives: Examples) -> tuple[Definition, float]:
    """Also its balanced accuracy by cross-validation. The two lists' n-th examples, often twins, share a fold."""
    n_folds, sides = min(N_FOLDS, len(positives), len(negatives)), (positives, negatives)
    high, low, n_found, n_rejected = [], [], 0, 0
    for fold in range(n_folds):
        trained = _learn(*([rows for i, rows in enumerate(side) if i % n_folds != fold] for side in sides))
        peaks = [trained.reading(_peak_rows(side[fold::n_folds], trained.weights))[:, 0] for side in sides]
        n_found += int((peaks[0] > trained.threshold).sum())
        n_rejected += int((peaks[1] <= trained.threshold).sum())
        high.append(peaks[0])
        low.append(peaks[1])
    accuracy = (n_found * len(negatives) + n_rejected * len(positives)) / (
        2 * len(positives) * len(negatives)
    )
    return replace(_learn(*sides), threshold=_best_threshold(torch.cat(high), torch.cat(low))), accuracy
