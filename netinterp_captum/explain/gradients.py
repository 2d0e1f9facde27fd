"""A target's gradient at the layer, plain or balanced. Results are ``(batch, *positions, neurons)``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ..base.failures import UnsuitableModel, call_model
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..model.hook_point import Edit, HookPoint
from .balanced import InPlaceInSight, balanced
from .targets import ValueFunction


class NoGradient(UnsuitableModel):
    """Autograd does not join the output to the layer, or to the input."""


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Captum's wrappers call attributions under ``no_grad``, and users under ``inference_mode``."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def differentiate(
    hook_point: HookPoint, run: Callable[[Edit], Tensor], gradient: str = "plain", at: Tensor | None = None
) -> tuple[Tensor, Tensor, Callable[[int], Tensor]]:
    """The values ``(batch, columns)``, the activations or those put in ``at`` their place, and their gradients.

    ``run(edit)`` gives the values with the layer edited. The function that is returned gives one column's
    gradient, by a backward pass that stops at the layer.
    """
    if not hook_point.model.facts.layer_gradient:
        raise NoGradient(
            f"The gradient at layer {hook_point.layer.label} misses changes in the output: a "
            "later part of the model is "
            "quantised, detached, under no_grad or without a sound backward pass. "
            'Use method="ablation", unit_importance or intervene, '
            'or a float copy of the model. To use the gradient anyway, pass facts={"layer_gradient": True}.'
        )
    leaves: list[Tensor] = []

    def cut(activations: Tensor) -> Tensor:
        leaves.append(
            (activations if at is None else at.to(activations, copy=True)).detach().requires_grad_()
        )
        # A packed sequence is only as long as the longest in this call, which may be less than ``at``.
        return leaves[0][tuple(map(slice, activations.shape))]

    with recording_gradients(), InPlaceInSight() if gradient == "balanced" else nullcontext():
        values = run(cut)
        values = values.reshape(len(values), -1)

    @recording_gradients()
    def gradient_of(column: int) -> Tensor:
        total, slopes, is_last = values[:, column].sum(), None, column == values.shape[1] - 1
        if total.requires_grad:
            with balanced(total, leaves[0]) if gradient == "balanced" else nullcontext():
                (slopes,) = call_model(
                    torch.autograd.grad, total, leaves, retain_graph=not is_last, allow_unused=True
                )
        if slopes is None:
            raise NoGradient(
                f"No gradient leads from the output to layer {hook_point.layer.label}. If the model uses another "
                "of the layer's outputs, such as a final state, choose it with Site(layer, output=...). If it detaches "
                'the layer or runs under no_grad, use method="ablation". Of a tuple of outputs, the first is explained.'
            )
        return at_least_float32(slopes)

    return values.detach(), at_least_float32(leaves[0].detach()), gradient_of


def layer_gradients(
    hook_point: HookPoint, batch: Batch, value: ValueFunction, gradient: str = "plain"
) -> tuple[Tensor, Tensor]:
    """The activations, and the gradient of ``value`` at them, from one pass each way."""
    _, rows, gradient_of = differentiate(
        hook_point, lambda edit: value(hook_point.run(batch, edit), batch).sum()[None], gradient
    )
    return rows, gradient_of(0)
