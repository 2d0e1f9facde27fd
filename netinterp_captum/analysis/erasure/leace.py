"""Affine edits that take concepts out of a layer's rows, after least-squares erasure (Belrose et al., 2023)."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from ...data.feed import Feed
from ...model.hook_point import HookPoint
from ...model.surgery import Affine
from .pairs import Pairs
from .survey import Survey

RIDGE = 1e-4  # As a share of the median variance, with many rows.


class Eraser:
    """Takes directions out of a row, each times the best linear reading of how much more than usual it holds.

    Attributes:
        slopes: ``(concepts, neurons)``: all that goes with each concept's code, within a class if there are any.
    """

    def __init__(self, survey: Survey) -> None:
        count, width = survey.directions.shape
        covariance, codes = survey.moments.covariance(), slice(width, width + count)
        scale = np.sqrt(covariance.diagonal()[width:, None]).clip(min=1e-30)
        correlation = covariance[width:, width:] / scale / scale.T
        slopes = (linalg.pinvh(correlation, atol=1e-5) @ (covariance[width:, :width] / scale) / scale)[:count]
        shared = covariance[:width, codes] @ slopes
        # The covariance of the rows less what the codes account for.
        noise = covariance[:width, :width] - shared - shared.T + slopes.T @ covariance[codes, codes] @ slopes
        variances = noise.diagonal()[noise.diagonal() > 0]
        ridge = (RIDGE + 0.1 * width / survey.moments.count) * (np.median(variances) if len(variances) else 1)
        self._factors = linalg.lu_factor(noise + ridge * np.eye(width))
        self._mean, self.slopes = survey.moments.mean[:width], torch.from_numpy(slopes).float()

    def lengthened(self, directions: Tensor, concepts: list[int]) -> Tensor:
        """These concepts' directions, each long enough that an edit leaves nothing of it.

        A code often shows only one side of its direction, and so changes less than the row does.
        """
        edit = self.edit(self.slopes[concepts], self.slopes[concepts])
        seen = (edit.reading * directions).sum(1) / self.slopes[concepts].norm(dim=1)
        return directions / seen.nan_to_num(1).clamp(0.5, 1).float()[:, None]

    def edit(self, traces: Tensor, directions: Tensor) -> Affine:
        """Read how much of each of the ``traces`` a row holds, and take away as much of the ``directions``."""
        lengths = traces.double().norm(dim=1, keepdim=True).clamp(min=1e-30)
        removed = directions / lengths
        axes = (traces / lengths).numpy()
        whitened = linalg.lu_solve(self._factors, axes.T)
        reading = torch.from_numpy(linalg.pinvh(axes @ whitened, rtol=1e-8) @ whitened.T)
        return Affine(reading, removed, torch.from_numpy(self._mean) @ reading.T @ removed)


def erase_at_input(point: HookPoint, all_pairs: Iterable[Pairs], data: Feed) -> Affine:
    """Hold at their means the few directions in which the pairs' flat inputs differ, such as a word's column."""

    def rows(feed: Feed) -> Iterator[tuple[np.ndarray, Tensor]]:
        return (
            (indices, point.read(batch)[0].cpu().double()) for indices, batch, _ in feed.batches(title=None)
        )

    def in_order(feed: Feed) -> Tensor:
        indices, parts = zip(*rows(feed), strict=True)
        return torch.cat(parts)[np.concatenate(indices).argsort()]

    directions = []
    for pairs in all_pairs:
        differences = in_order(pairs.examples.only(pairs.training)) - in_order(
            pairs.counterexamples.only(pairs.training)
        )
        _, sizes, axes = torch.linalg.svd(differences, full_matrices=False)
        directions.append(axes[sizes > 0.05 * sizes[0]][: len(pairs.training) // 4])
    removed = torch.from_numpy(linalg.orth(torch.cat(directions).T.numpy(), rcond=1e-4).T)
    mean = torch.stack([values.sum(0) for _, values in rows(data)]).sum(0) / len(data.examples)
    return Affine(removed, removed, mean @ removed.T @ removed)
