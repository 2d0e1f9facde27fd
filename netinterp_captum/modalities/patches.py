"""Which part of a picture each of a layer's positions stands for."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..data.batch import Batch

MAX_PREFIX = 8  # Class, distillation and register tokens.
MIN_CONTRAST, CLEARLY_BETTER = 1.3, 1.15

Grid = tuple[int, int, int, int]  # Rows, columns, and the other tokens before and after them.


def rows_and_columns(n_patches: int, height: float, width: float) -> tuple[int, int] | None:
    """The grid of so many patches that has these proportions."""
    rows = max(1, round(math.sqrt(max(0, n_patches) * height / width)))
    return (rows, n_patches // rows) if rows * round(rows * width / height) == n_patches else None


def _candidates(positions: tuple[int, ...], height: int, width: int, config: Any) -> Iterator[Grid]:
    if len(positions) == 2:
        yield positions[0], positions[1], 0, 0
    if len(positions) != 1:
        return
    shapes = [rows_and_columns(positions[0] - extra, height, width) for extra in range(MAX_PREFIX + 1)]
    if size := getattr(config, "patch_size", None):
        down, across = (size, size) if isinstance(size, int) else (size[0], size[-1])
        shapes.insert(0, (height // down, width // across))
    for rows, columns in filter(None, dict.fromkeys(shapes)):
        if (extra := positions[0] - rows * columns) >= 0 and rows * columns:
            for before in dict.fromkeys((extra, min(1, extra), 0)):
                yield rows, columns, before, extra - before


def find_grid(read: Callable[[Batch], Tensor], batch: Batch, config: Any) -> Grid | None:
    """Put noise into two parts of a picture, and take the grid on which the layer changes where the picture did."""
    picture, intact = batch.inputs[batch.main], read(batch).float()
    height, width = picture.shape[-2:]
    areas = torch.zeros(2, height, width)
    areas[0, : height // 4 or 1, width // 2 :] = areas[1, height // 2 :, : width // 4 or 1] = 1
    noise = torch.randn(picture.shape, generator=torch.Generator().manual_seed(0)).to(picture)
    noise = picture.mean() + 2 * (picture.std() + 0.1) * noise
    changes = []
    for area in areas.to(picture.device):
        changed = read(batch.with_inputs({batch.main: torch.where(area > 0, noise, picture)})).float()
        changes.append(
            (functional.normalize(changed, dim=-1) - functional.normalize(intact, dim=-1)).norm(dim=-1)
        )

    def contrast(grid: Grid) -> float:
        """The least of the ratios of the change in a noisy part to that in its two mirror images."""
        parts = functional.adaptive_avg_pool2d(
            torch.stack([areas, areas.flip(1), areas.flip(2)]), grid[:2]
        ).flatten(2)
        found = torch.stack([each.flatten()[grid[2] : grid[2] + parts.shape[2]] for each in changes]).cpu()
        means = (found * parts).sum(2) / parts.sum(2)
        return float((means[0] / (means[1:] + 1e-3 * means[0])).nan_to_num(0).min())

    best, bar = None, MIN_CONTRAST
    for grid in _candidates(tuple(intact.shape[1:-1]), height, width, config):
        if (found := contrast(grid)) > bar:
            best, bar = grid, CLEARLY_BETTER * found
    return best
