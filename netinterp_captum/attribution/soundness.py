"""Whether a gradient accounts for changes in the output. A cast, a quantised branch or ``no_grad`` can hide some."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..capture.model import FAILURES
from .gradients import recording_gradients

STEPS = (0.01, 0.1)  # The small one passes between a router's jumps, and the large one rises above noise.
N_DIRECTIONS = 4
EXACT, TOLERANCE = 0.0005, 0.02


def _miss(
    run: Callable[[Tensor], Tensor], point: Tensor, step: float, seed: int, rounding: float, is_smooth: bool
) -> float:
    """Along a random line through the point: how far the gradient misses the output's change, over a typical change."""
    random = torch.Generator().manual_seed(seed)
    # Under 1 in every cell, so that a category's number stays within its table.
    reach = step * point.abs().clamp(max=1)
    move = reach * torch.randn(point.shape, generator=random).clamp(-3, 3).to(point)
    points = torch.cat([point - move, point, point + move]).requires_grad_()
    output = run(points).float().nan_to_num(0, 0, 0).reshape(3, -1)
    output = output.where(output.abs() < 1e4, 0)  # Masked logits.
    values = output @ torch.randn(output.shape[1], generator=random).to(output)
    if not values.requires_grad:
        return float("inf") if values[0] != values[2] else 0.0
    (slopes,) = torch.autograd.grad(values.sum(), points, materialize_grads=True)
    points, values = points.detach(), values.detach()
    change, foreseen = values[2] - values[0], (slopes * (points[2] - points[0])).flatten(1).sum(1)
    if is_smooth:
        error = (change - (foreseen[0] + 4 * foreseen[1] + foreseen[2]) / 6).abs()
    else:  # With kinks on the way, the change may lie anywhere among those that the three slopes foresee.
        error = torch.maximum(foreseen.min() - change, change - foreseen.max())
    error = (error - 30 * rounding * output[1].detach().norm()).clamp(min=0)
    return float((error / (change.abs() + 2 * (slopes[1] * reach).norm())).nan_to_num(0))


def is_sound(
    run: Callable[[int, Tensor], Tensor],
    points: Callable[[int], Tensor],
    rounding: float,
    thorough: bool = False,
) -> bool:
    """``points(trial)`` is one example's values, and ``run(trial, values)`` the output for three variants of them.

    Unless ``thorough``, a first trial that is all but exact settles it.
    """

    def miss(step: float, trial: int, is_smooth: bool = False) -> float:
        point = points(trial).detach()
        point = point.to(torch.promote_types(point.dtype, torch.float32), copy=True)
        return _miss(lambda values: run(trial, values), point, step, trial, rounding, is_smooth)

    with recording_gradients():
        try:
            if not thorough and miss(STEPS[0], 0, is_smooth=True) < EXACT:
                return True
            return any(
                np.mean([miss(step, trial) for trial in range(N_DIRECTIONS)]) < TOLERANCE for step in STEPS
            )
        except FAILURES:  # Some operations have no backward pass.
            return False
