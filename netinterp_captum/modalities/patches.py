"""Which part of a picture each of a layer's positions stands for."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional

from ..data.batch import Batch
from ..model.hook_point import HookPoint
from ..model.model import Model

MAX_PREFIX = 8  # Class, distillation and register tokens.
MIN_CONTRAST, CLEARLY_BETTER = 1.3, 1.15

Grid = tuple[int, int, int, int]  # Rows, columns, and the other tokens before and after them.


def rows_and_columns(n_patches: int, height: float, width: float) -> tuple[int, int] | None:
    """The grid of so many square patches on a picture of these proportions. Its edges may be dropped or padded."""
    for rows in range(1, n_patches + 1):
        columns, rest = divmod(n_patches, rows)
        if rest:
            continue
        may_drop = rows * width < (columns + 1) * height and columns * height < (rows + 1) * width
        may_pad = (rows - 1) * width < columns * height and (columns - 1) * height < rows * width
        if may_drop or may_pad:
            return rows, columns
    return None


def patch_size(model: Model) -> tuple[int, int] | None:
    """A patch's height and width, if the model's first convolution cuts the picture into patches."""
    modules = () if model.root is None else model.root.modules()
    first = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
    if first is not None and first.kernel_size == first.stride and first.padding in ((0, 0), "valid"):
        return first.stride[0], first.stride[1]
    size = getattr(model.config, "patch_size", None)
    if isinstance(size, int):
        return size, size
    return (size[0], size[-1]) if size else None


def _candidates(positions: tuple[int, ...], height: int, width: int, model: Model) -> Iterator[Grid]:
    if len(positions) == 2:
        yield positions[0], positions[1], 0, 0
    if len(positions) != 1:
        return
    shapes = [rows_and_columns(positions[0] - extra, height, width) for extra in range(MAX_PREFIX + 1)]
    patch = patch_size(model)
    if patch is not None:
        shapes.insert(0, (height // patch[0], width // patch[1]))
    for rows, columns in filter(None, dict.fromkeys(shapes)):
        extra = positions[0] - rows * columns
        if extra >= 0 and rows * columns:
            for before in dict.fromkeys((extra, min(1, extra), 0)):
                yield rows, columns, before, extra - before


def find_grid(hook_point: HookPoint, batch: Batch) -> Grid | None:
    """Put noise into two parts of a picture, and take the grid on which the layer changes where the picture did."""
    picture, intact = batch.inputs[batch.main], hook_point.read(batch)[0].float()
    if hook_point.ndim == 4 and hook_point.layout.neuron_axis == 1 and hook_point.layout.folded is None:
        return intact.shape[1], intact.shape[2], 0, 0  # A convolution's map.
    height, width = picture.shape[-2:]
    areas = torch.zeros(2, height, width)
    areas[0, : height // 4 or 1, width // 2 :] = areas[1, height // 2 :, : width // 4 or 1] = 1
    noise = torch.randn(picture.shape, generator=torch.Generator().manual_seed(0)).to(picture)
    noise = picture.mean() + 2 * (picture.std() + 0.1) * noise
    changes = []
    for area in areas.to(picture.device):
        changed = hook_point.read(batch.with_inputs({batch.main: torch.where(area > 0, noise, picture)}))[0]
        turn = functional.normalize(changed.float(), dim=-1) - functional.normalize(intact, dim=-1)
        changes.append(turn.norm(dim=-1).flatten().cpu())
    mirrored = torch.stack([areas, areas.flip(1), areas.flip(2)])

    def contrast(grid: Grid) -> float:
        """The least of the ratios of the change in a noisy part to that in its two mirror images."""
        parts = functional.adaptive_avg_pool2d(mirrored, grid[:2]).flatten(2)
        at_patches = torch.stack(changes)[:, grid[2] : grid[2] + parts.shape[2]]
        means = (at_patches * parts).sum(2) / parts.sum(2)
        return float((means[0] / (means[1:] + 1e-3 * means[0])).nan_to_num(0).min())

    best, to_beat = None, MIN_CONTRAST
    for grid in _candidates(tuple(intact.shape[1:-1]), height, width, hook_point.model):
        if contrast(grid) > to_beat:
            best, to_beat = grid, CLEARLY_BETTER * contrast(grid)
    return best
