"""Captum's layer methods over groups of neurons: gradient times activation, conductance and ablation."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..base.progress import tracked
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..data.columns import as_tensor, is_array
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..explain.batches import batch_targets, measure_batches
from ..explain.case import Fitted
from ..explain.gradients import layer_gradients
from ..explain.inputs import Continuous
from ..explain.shares import Shares
from ..explain.targets import ValueFunction
from ..modalities import Modality
from ..model.hook_point import HookPoint

MAX_ABLATIONS = 100_000
MIN_FIRING, FIRING_SHARE = 3, 0.1


def attribute_to_neurons(
    fit: Fitted,
    groups: Dictionary,
    feed: Feed,
    target: Any,
    baselines: Any,
    method: str,
    by_position: bool = False,
    n_steps: int = 50,
) -> list[Tensor]:
    """The groups' shares for all of the feed's examples and then, for conductance, the convergence deltas."""
    hook_point, n_examples = fit.reader.hook_point, len(feed.examples)
    if method == "gradient" and baselines is not None:
        raise ValueError(
            'method="gradient" uses no baselines. Leave them out, or choose method="conductance".'
        )

    def summed(shares: Shares) -> Tensor:
        return shares.units if by_position else shares.totals

    def measure(part: Feed, batch: Batch, value: ValueFunction) -> tuple[Tensor, ...]:
        if method == "gradient":
            return (summed(Shares.at(groups, *layer_gradients(hook_point, batch, value))),)
        if method == "ablation":
            baseline = (
                None if baselines is None else _layer_baseline(hook_point, batch, baselines, n_examples)
            )
            shown = None if feed.show_progress else feed.show_progress  # A bar for each batch must not stay.
            return (
                _ablation(hook_point, groups, batch, value, feed.batch_size, by_position, baseline, shown),
            )
        if baselines is None:
            starts = _blank_inputs(fit.modality, part, batch)
        else:
            starts = [_input_baseline(batch, baselines, n_examples)]
        paths = [_conductance(hook_point, batch, start, value, n_steps, feed.batch_size) for start in starts]
        cells, deltas = (torch.stack(parts).mean(0) for parts in zip(*paths, strict=True))
        return summed(Shares.at(groups, cells, torch.ones_like(cells))), deltas

    # Baselines with a row for each example are shaped like one padded batch of them all.
    pad_together = isinstance(baselines, tuple | Mapping) or getattr(baselines, "ndim", 0) > 1
    return measure_batches(batch_targets(fit, feed, target, pad_together), measure)


def neuron_shares(fit: Fitted, method: str, max_rows: int, batch: Batch, value: ValueFunction) -> Tensor:
    """One batch's ``(batch, units)`` by ``"ablation"``, ``"gradient"`` or ``"firing"``.

    The last counts only the positions where the unit is among the top scorers. After a GELU a quiet unit's neurons
    are slightly negative, and over all positions that adds up to support for the class that the unit opposes.
    """
    hook_point, units = fit.reader.hook_point, fit.units
    if method == "ablation":
        return _ablation(hook_point, units.groups, batch, value, max_rows)
    rows, gradient = layer_gradients(hook_point, batch, value)
    shares = Shares.at(units.groups, rows, gradient)
    if method == "gradient" or units.scores_are_codes:  # A silent family has no share as it is.
        return shares.totals
    scores = units.transform(rows.float())
    count = min(len(units), max(MIN_FIRING, round(FIRING_SHARE * len(units))))
    is_firing = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(count).indices, True)
    return shares.units.where(is_firing, 0)[:, None].flatten(1, -2).sum(1)


def _conductance(
    hook_point: HookPoint, batch: Batch, baseline: Batch, value: ValueFunction, n_steps: int, max_rows: int
) -> tuple[Tensor, Tensor]:
    """Along the straight path from the baseline, each gradient times the activations' next change; and the delta.

    The path's points are Gauss-Legendre nodes, as in Captum's ``LayerConductance``.
    """
    if n_steps < 1:
        raise ValueError(f"n_steps must be at least 1, not {n_steps}.")
    continuous = Continuous.of(hook_point.model, batch)
    ends = list(zip(continuous.values(baseline), continuous.values(batch), strict=True))
    alphas = ((np.polynomial.legendre.leggauss(n_steps + 1)[0] + 1) / 2).tolist()
    at_once = max(1, max_rows // len(batch))

    def path() -> Iterator[tuple[Tensor, Tensor]]:
        for first in range(0, len(alphas), at_once):
            steps = alphas[first : first + at_once]
            points = tuple(
                torch.cat([start + alpha * (end - start) for alpha in steps]) for start, end in ends
            )
            pair = continuous.call(
                lambda rows: layer_gradients(hook_point, rows, value), batch.repeat(len(steps)), points
            )
            yield from zip(*(part.split(len(batch)) for part in pair), strict=True)

    cells = sum((after - before) * gradient for (before, gradient), (after, _) in pairwise(path()))
    assert isinstance(cells, Tensor)
    with torch.no_grad():
        at_end, at_start = (value(hook_point.model(rows), rows).to(cells) for rows in (batch, baseline))
    return cells, cells.flatten(1).sum(1) - (at_end - at_start)


def _blank_inputs(modality: Modality, feed: Feed, batch: Batch) -> list[Batch]:
    """The main input with its features removed, and other floats at 0. Pairs give two, each with one side removed."""
    blank, main = modality.blank(batch), batch.inputs[batch.main]
    first, second = (torch.ones_like(main, dtype=torch.bool) for _ in range(2))
    for row, example in enumerate(() if type(modality) is Modality else feed.examples):
        features = modality.features(example)
        if features.border is not None:
            cells: Any = (row, *map(slice, features.index.shape))
            first[cells], second[cells] = features.index < features.border, features.index >= features.border
    floats = [key for key, x in batch.inputs.items() if isinstance(x, Tensor) and x.is_floating_point()]
    zeros = {key: torch.zeros_like(batch.inputs[key]) for key in floats if "mask" not in str(key)}
    blanks = [blank] if first.all() else [blank.where(side, main) for side in (first, second)]
    return [batch.with_inputs(zeros | {batch.main: side.to(main).expand_as(main)}) for side in blanks]


def _input_baseline(batch: Batch, baselines: Any, n_examples: int) -> Batch:
    """The batch at Captum-style ``baselines``, which may have a row for each of all ``n_examples``."""
    if isinstance(baselines, tuple):
        baselines = dict(zip(batch.inputs, baselines, strict=False))
    changes = {}
    for key, baseline in (baselines if isinstance(baselines, Mapping) else {batch.main: baselines}).items():
        if not (isinstance(baseline, Number | Tensor) or is_array(baseline)):
            raise TypeError(
                f"A baseline is a number or a tensor (of token ids, for text), not {baseline!r:.60}."
            )
        given, inputs = as_tensor(baseline, torch.float64).to(batch.inputs[key]), batch.inputs[key]
        try:
            changes[key] = given.broadcast_to(n_examples, *inputs.shape[1:])[batch.origin]
        except RuntimeError as error:
            raise ValueError(
                f"A baseline of shape {tuple(given.shape)} does not fit an input of shape "
                f"{(n_examples, *inputs.shape[1:])}."
            ) from error
    return batch.with_inputs(changes)


def _layer_baseline(hook_point: HookPoint, batch: Batch, baselines: Any, n_examples: int) -> Tensor:
    """A number, a value for each neuron, or a tensor shaped like the layer, as ``(batch, *positions, neurons)``."""
    activations = hook_point.read(batch)[0]
    given = as_tensor(baselines[0] if isinstance(baselines, tuple) else baselines).to(activations)
    if given.shape in ((), activations.shape[-1:]):
        return given.expand_as(activations)
    shape = hook_point.layout.for_user(activations[:1].expand(n_examples, *activations.shape[1:])).shape
    try:
        given = given.broadcast_to(shape)
    except RuntimeError as error:
        raise ValueError(
            f"For ablation, baselines are the layer's values: a number, one value for each neuron, or a tensor that "
            f"broadcasts to {tuple(shape)}. Got shape {tuple(given.shape)}."
        ) from error
    return (hook_point.layout.canonical(given, n_examples) if hook_point.layout.folded is None else given)[
        batch.origin
    ]


@torch.no_grad()
def _ablation(
    hook_point: HookPoint,
    groups: Dictionary,
    batch: Batch,
    value: ValueFunction,
    max_rows: int,
    by_position: bool = False,
    baseline: Tensor | None = None,
    show_progress: bool | None = False,
) -> Tensor:
    """The target's drop without each group, at all positions at once or at each. Several ablations share a call."""
    grid = tuple(hook_point.read(batch)[0].shape[1:-1]) if by_position else ()
    n_groups, n_places = len(groups), math.prod(grid)
    n_ablations = n_places * n_groups
    if n_ablations > MAX_ABLATIONS:
        raise ValueError(
            f"This would run the model {n_ablations:,} times for each example, and the limit is {MAX_ABLATIONS:,}. "
            'Use per="example", or method="gradient".'
        )
    intact = at_least_float32(value(hook_point.model(batch), batch))
    flat = None if baseline is None else baseline.reshape(len(batch), -1, hook_point.width)

    def drops(numbers: Tensor) -> Tensor:
        removed = (
            one_hot(numbers // n_groups, n_places)[:, :, None]
            * one_hot(numbers % n_groups, n_groups)[:, None]
        )

        def ablate(activations: Tensor) -> Tensor:
            stacked = activations.reshape(len(numbers), len(batch), -1, hook_point.width)
            return groups.without(stacked, removed[:, None], flat).reshape(activations.shape)

        rows = batch.repeat(len(numbers))
        return intact - value(hook_point.run(rows, ablate), rows).view(len(numbers), -1)

    rounds = torch.arange(n_ablations).split(max(1, max_rows // len(batch))) if n_ablations else ()
    parts = [drops(numbers) for numbers in tracked(rounds, "Ablating", show_progress, "calls")]
    return torch.cat([intact.new_empty(0, len(batch)), *parts]).T.reshape(len(batch), *grid, n_groups)
