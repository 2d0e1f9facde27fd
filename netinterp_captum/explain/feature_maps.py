"""From the layer back to an example's features: what makes a unit fire, and what reaches the output through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.rows import Rows
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..dictionary import Dictionary
from .balanced import InPlaceInSight, balanced
from .case import Case
from .games import require_few_players
from .gradients import NoGradient, recording_gradients
from .shares import Shares

MOST_BLANKED = 0.5
NO_WAY = (
    "No gradient leads from the output to the input: the model detaches it, or runs under no_grad. "
    'Use a method that needs none, such as "lime" or "omission".'
)

pull: Callable[..., tuple[Tensor, ...]] = partial(
    torch.autograd.grad, retain_graph=True, materialize_grads=True
)

# From the layer's rows and the target's gradient at them, to shares that are differentiable functions of the rows.
UnitShares = Callable[[Tensor, Tensor], Iterable[Tensor]]


class Stop(NamedTuple):
    """One call of the model: its batch, the continuous main input, and what multiplies the gradient there."""

    batch: Batch
    points: Tensor
    step: Tensor


def blanked_copies(case: Case, seed: int = 0, n_samples: int = 1) -> Iterator[Stop]:
    """The example itself, and then copies that lack more and more of its features."""
    for side in case.sides() if n_samples > 1 else [case]:
        start, end = side.ends()
        # A blank token's vector has a meaning, which only a pass that has seen it can weigh.
        step = end if n_samples == 1 and case.continuous.tables else end - start
        n_blanked = np.round(MOST_BLANKED * side.n_features * np.arange(n_samples) / n_samples)
        keep = np.random.default_rng(seed).permuted(np.arange(side.n_features) >= n_blanked[:, None], axis=1)
        for rows in torch.from_numpy(keep).split(case.batch_size):
            copies = side.variants(rows)
            yield Stop(copies, case.continuous.values(copies)[0], step / n_samples)


def straight_path(case: Case, n_steps: int) -> Iterator[Stop]:
    """The midpoints of equal steps from the blank input to the example."""
    if n_steps < 1:
        raise ValueError(f"n_steps must be at least 1, not {n_steps}.")
    for side in case.sides():
        start, end = side.ends()
        for alphas in ((torch.arange(n_steps) + 0.5) / n_steps).split(case.batch_size):
            points = torch.cat([start + alpha * (end - start) for alpha in alphas.tolist()])
            yield Stop(case.batch.repeat(len(points)), points, (end - start) / n_steps)


def _input_gradients(
    case: Case, stop: Stop, gradient: str, unit_shares: UnitShares | None
) -> tuple[list[Tensor], list[str]]:
    points = stop.points.to(torch.promote_types(stop.points.dtype, torch.float32), copy=True).requires_grad_()
    layers: list[Tensor] = []

    def keep(activations: Tensor) -> Tensor:
        layers.append(activations)
        return activations

    def run(rows: Batch) -> Tensor:
        return case.target.value(case.hook_point.run(rows, keep), rows).sum()

    with InPlaceInSight() if gradient == "balanced" else nullcontext():
        total = case.continuous.call(run, stop.batch, (points,))
    case.meter.forward += len(points)
    with ExitStack() as hooks:
        unknown = hooks.enter_context(balanced(total, points)) if gradient == "balanced" else []
        if unknown is None or not total.requires_grad:
            raise NoGradient(NO_WAY)
        # A layer that reads only the model's other inputs passes nothing on.
        layer = layers[0] if layers[0].requires_grad else layers[0].detach().requires_grad_()
        at_layer, at_input = pull(total, (layer, points))
        case.meter.backward += len(points)
        rows = at_least_float32(layer.detach()).requires_grad_()
        gradients: list[Tensor] = []
        for share in unit_shares(rows, at_least_float32(at_layer)) if unit_shares else ():
            (signal,) = pull(share.sum(), rows)
            if signal.any():
                case.meter.backward += len(points)
                gradients += pull(layer, points, signal.to(layer))
            else:
                gradients.append(torch.zeros_like(points))
    return [*gradients, at_input], unknown


def input_maps(
    case: Case, stops: Iterable[Stop], gradient: str = "balanced", unit_shares: UnitShares | None = None
) -> tuple[np.ndarray, list[str]]:
    """What each feature adds to the target by way of each of the ``unit_shares``, and last by all ways.

    The target's gradient is taken at the layer and goes on to the input through one share at a time, so nothing
    arrives by a skip path or by other units.

    Returns:
        The maps ``(shares + 1, features)``, and the operations for which the balanced gradient has no rule.
    """
    maps, unknown = [], set()
    with recording_gradients():
        for stop in stops:
            gradients, operations = _input_gradients(case, stop, gradient, unit_shares)
            maps.append([case.per_feature(slopes.sum(0) * stop.step[0]) for slopes in gradients])
            unknown.update(operations)
    return np.sum(maps, 0), sorted(unknown)


def through_units(case: Case, units: Sequence[Dictionary], n_steps: int) -> np.ndarray:
    """``(units, features)``: integrated gradients through each unit alone. Each dictionary holds one unit."""
    if not case.has_gradient():
        raise NoGradient(
            "The gradient at the input misses changes in the output, as it does for categories and quantised or "
            'frozen parts. Use to="unit", or compare(..., methods="concepts"), which then remove features instead.'
        )

    def unit_shares(rows: Tensor, gradient: Tensor) -> Iterator[Tensor]:
        return (Shares.at(unit, rows, gradient).totals for unit in units)

    return input_maps(case, straight_path(case, n_steps), "plain", unit_shares)[0][:-1]


@torch.no_grad()
def into_units(case: Case, scorer: Callable[[Tensor], Tensor], special: bool = False) -> np.ndarray:
    """``(units, features)``: the drop in each unit's score without each feature, where the unit peaks.

    Gradients would not do: a score that ignores the row's length is flat along the path from a zero input.
    With ``special``, the peak may lie at a special token.
    """
    require_few_players(case.n_features)
    reader = case.fit.reader
    intact, model_mask = case.hook_point.read(case.batch)
    real = replace(reader, pool=None, special=special).rows(np.arange(1), case.batch, intact, model_mask).mask

    def scores(activations: Tensor) -> Tensor:
        """``(variants, real positions, units)``. A blanked word keeps its position."""
        rows = Rows.gather(np.arange(len(activations)), activations, real.repeat(len(activations), 0))
        rows = rows if reader.pool is None else rows.pooled(reader.pool)
        return scorer(rows.values).unflatten(0, (len(activations), -1))

    if not (real.any() and case.n_features):
        return np.zeros((scorer(intact.reshape(-1, case.hook_point.width).float()).shape[1], case.n_features))
    peaks, places = scores(intact).max(1, keepdim=True)
    drops = [
        peaks - scores(case.hook_point.read(case.variants(keep))[0]).take_along_dim(places, 1)
        for keep in (~torch.eye(case.n_features, dtype=torch.bool)).split(case.batch_size)
    ]
    return torch.cat(drops)[:, 0].T.cpu().double().numpy()
