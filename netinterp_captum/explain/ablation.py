"""The output's drop when units are taken away, or set to a baseline."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from tqdm.auto import tqdm

from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..data.columns import as_tensor
from ..dictionary import Dictionary
from ..model.layout import Layout
from ..model.tap import Tap
from .targets import Readout

MAX_ABLATIONS = 100_000


def layer_baseline(baselines: Any, layout: Layout, values: Tensor) -> Tensor:
    """A number, one value a neuron, or a layer-shaped tensor, expanded like the canonical ``values``."""
    baselines = baselines[0] if isinstance(baselines, tuple) else baselines
    given = as_tensor(0.0 if baselines is None else baselines).to(values)
    if given.shape in ((), values.shape[-1:]):
        return given.expand_as(values)
    shape = layout.for_user(values).shape
    try:
        given = given.broadcast_to(shape)
    except RuntimeError as error:
        raise ValueError(
            f"For ablation, baselines are the layer's values: a number, one value a neuron, or a tensor that "
            f"broadcasts to {tuple(shape)}. Got shape {tuple(given.shape)}."
        ) from error
    return layout.canonical(given, len(values)) if layout.folded is None else given


@torch.no_grad()
def ablation_drops(
    tap: Tap,
    batch: Batch,
    readout: Readout,
    dictionary: Dictionary,
    grid: tuple[int, ...],
    baseline: Tensor | None,
    max_rows: int,
    show_progress: bool = False,
) -> Tensor:
    """``(batch, *grid, units)``. Several ablations share each call of the model.

    With the layer's positions as ``grid``, a unit goes at one position at a time, and with ``()`` at all at
    once. ``baseline`` is shaped like the activations.
    """
    n_units, n_places = len(dictionary), math.prod(grid)
    if (n_ablations := n_places * n_units) > MAX_ABLATIONS:
        raise ValueError(
            f"This would run the model {n_ablations:,} times an example, and the limit is {MAX_ABLATIONS:,}. "
            'Use per="example", or method="gradient".'
        )
    intact = at_least_float32(readout(tap.model(batch), batch))
    flat = None if baseline is None else baseline.reshape(len(batch), -1, tap.width)

    def drops(numbers: Tensor) -> Tensor:
        removed = (
            one_hot(numbers // n_units, n_places)[:, :, None] * one_hot(numbers % n_units, n_units)[:, None]
        )

        def ablate(values: Tensor) -> Tensor:
            stacked = values.reshape(len(numbers), len(batch), -1, tap.width)
            return dictionary.without(stacked, removed[:, None], flat).reshape(values.shape)

        rows = batch.repeat(len(numbers))
        return intact - readout(tap.run(rows, ablate), rows).view(len(numbers), -1)

    rounds = torch.arange(n_ablations).split(max(1, max_rows // len(batch))) if n_ablations else ()
    parts = [drops(numbers) for numbers in tqdm(rounds, "Ablating", disable=not show_progress, leave=False)]
    return torch.cat([intact.new_empty(0, len(batch)), *parts]).T.reshape(len(batch), *grid, n_units)
