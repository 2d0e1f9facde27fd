"""The output's gradient at the layer. Results are ``(batch, *positions, neurons)``."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..base.failures import UnsuitableModel, call_model
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..model.tap import Tap
from .inputs import Continuous
from .targets import Readout


class NoGradient(UnsuitableModel):
    """The output is not joined to the layer by autograd."""


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Captum's wrappers call attributions under ``no_grad``, and users under ``inference_mode``."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def layer_gradients(
    tap: Tap, batch: Batch, readout: Readout, at: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The activations, or those put in ``at`` their place, and the readout's gradient at them.

    The backward pass stops at the layer.
    """
    leaves: list[Tensor] = []
    if not tap.model.facts.layer_gradient:
        raise NoGradient(
            f"The gradient at layer {tap.layer.label} misses changes in the output: a later part of the model is "
            "quantised, detached, under no_grad or without a sound backward pass. "
            'Use method="ablation", unit_importance or intervene, '
            'or a float copy of the model. To use the gradient anyway, pass facts={"layer_gradient": True}.'
        )

    def cut(values: Tensor) -> Tensor:
        leaves.append((values if at is None else at.to(values, copy=True)).detach().requires_grad_())
        return leaves[0]

    with recording_gradients():
        total = readout(tap.run(batch, cut), batch).sum()
        gradient = None
        if total.requires_grad:
            (gradient,) = call_model(torch.autograd.grad, total, leaves, allow_unused=True)
    if gradient is None:
        raise NoGradient(
            f"No gradient leads from the output to layer {tap.layer.label}. If the model uses another of the "
            "layer's outputs, such as a final state, choose it with Site(layer, output=...). If it detaches the "
            'layer or runs under no_grad, use method="ablation". Of a tuple of outputs, the first is explained.'
        )
    return at_least_float32(leaves[0].detach()), at_least_float32(gradient)


def conductance(
    tap: Tap, batch: Batch, baseline: Batch, readout: Readout, n_steps: int, max_rows: int
) -> Tensor:
    """Along the straight path from the baseline, each gradient times the activations' next change.

    The path's points are Gauss-Legendre nodes, as in Captum's ``LayerConductance``.
    """
    continuous = Continuous.of(tap.model, batch)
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
                lambda rows: layer_gradients(tap, rows, readout), batch.repeat(len(steps)), points
            )
            yield from zip(*(part.split(len(batch)) for part in pair), strict=True)

    points = path()
    values, gradient = next(points)
    total = torch.zeros_like(values)
    for next_values, next_gradient in points:
        total += (next_values - values) * gradient
        values, gradient = next_values, next_gradient
    return total
