"""Whether a gradient accounts for changes in the output. A cast, a quantised branch or ``no_grad`` can hide some."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.failures import Attempt, UnsuitableModel, call_model
from ..model.hooks import OperationHook
from ..model.outputs import float_tensors
from .gradients import recording_gradients

STEPS = (0.01, 0.1)  # The small one passes between a router's jumps, and the large one rises above noise.
N_DIRECTIONS = 4
FLAT = re.compile("round|floor|ceil|trunc|sign$|sgn|quantize|^item$|^tolist$|^numpy$")
EXACT, TOLERANCE = 0.0005, 0.02


def _hides_a_change(func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> bool:
    """Whether an operation hides a change from autograd. If none does, the gradient is right, however rough."""
    if not any(tensor.requires_grad for tensor in float_tensors((args, kwargs))):
        return False
    first = result[0] if isinstance(result, tuple) and result else result
    is_lost = isinstance(first, Tensor) and (
        first.grad_fn is None or "NotImplemented" in first.grad_fn.name()
    )
    is_same = any(first is argument for argument in args)
    return (is_lost and not is_same) or bool(FLAT.search(getattr(func, "__name__", "")))


def _by_example(output: Tensor, count: int) -> Tensor:
    if not output.numel() or output.numel() % count:
        raise UnsuitableModel(
            f"The model gives an output of shape {tuple(output.shape)} for {count} examples."
        )
    return output.float().reshape(count, -1)


def _miss(
    run: Callable[[Tensor], Tensor], point: Tensor, step: float, seed: int, rounding: float, is_smooth: bool
) -> float:
    """Along a random line through the point: how far the gradient misses the output's change, over a typical change."""
    random = torch.Generator().manual_seed(seed)
    # Under 1 in every cell, so that a category's number stays within its table.
    reach = step * point.abs().clamp(max=1)
    move = reach * torch.randn(point.shape, generator=random).clamp(-3, 3).to(point)
    points = torch.cat([point - move, point, point + move]).requires_grad_()
    output = _by_example(run(points), 3).nan_to_num(0, 0, 0)
    output = output.where(output.abs() < 1e4, 0)  # Masked logits.
    values = output @ torch.randn(output.shape[1], generator=random).to(output)
    if not values.requires_grad:
        return float("inf") if values[0] != values[2] else 0.0
    (slopes,) = call_model(torch.autograd.grad, values.sum(), points, materialize_grads=True)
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
    hidden: set[bool] = set()

    def watched(trial: int, values: Tensor) -> Tensor:
        with OperationHook(lambda *operation: hidden.add(_hides_a_change(*operation))):
            return run(trial, values)

    def miss(step: float, trial: int, is_smooth: bool = False) -> float:
        point = points(trial).detach()
        point = point.to(torch.promote_types(point.dtype, torch.float32), copy=True)
        return _miss(partial(watched, trial), point, step, trial, rounding, is_smooth)

    with recording_gradients(), Attempt():
        first = miss(STEPS[0], 0, is_smooth=True)
        if (first < EXACT and not thorough) or (first < np.inf and not any(hidden)):
            return True
        return any(
            np.mean([miss(step, trial) for trial in range(N_DIRECTIONS)]) < TOLERANCE for step in STEPS
        )
    return False  # Some operations have no backward pass.


def is_the_same_alone(run: Callable[[int, Tensor], Tensor], point: Tensor) -> bool:
    """Whether one example's gradient is what it is in a batch. On some strides PyTorch's CPU kernels get it wrong."""

    def gradient(count: int) -> Tensor:
        points = torch.cat([point.detach()] * count).requires_grad_()
        output = _by_example(run(0, points), count)
        weights = torch.randn(output.shape[1], generator=torch.Generator().manual_seed(0)).to(output)
        return call_model(torch.autograd.grad, (output @ weights).sum(), points)[0][0].float()

    with recording_gradients(), Attempt():
        alone, together = gradient(1), gradient(2)
        return not (alone - together).norm() > 0.3 * together.norm()
    return True
