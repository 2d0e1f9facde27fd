"""Running linear layers at the first position alone, where the output reads no other.

A classifier that reads ``[CLS]`` needs the other positions of its last block only as keys and values. The rest is
five sixths of that block. A gradient suggests which layers those are, and NaN at their other positions proves it.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..base.failures import Attempt, call_model
from ..data.batch import Batch
from .hook_point import Edit, HookPoint
from .outputs import float_tensors
from .stand_in import point_with_forwards
from .threads import thread_local

T = TypeVar("T")

_suggested: WeakKeyDictionary[HookPoint, list[nn.Module]] = WeakKeyDictionary()


@torch.inference_mode(False)
@torch.enable_grad()
def _without_gradient_past_the_first(point: HookPoint, batch: Batch) -> list[nn.Module]:
    """The plain linear layers above the layer whose outputs, on this batch, matter only at the first position."""
    outputs, is_above = defaultdict[nn.Module, list[Tensor]](list), False

    def cut(values: Tensor) -> Tensor:
        nonlocal is_above
        is_above = True
        return values.detach().requires_grad_()

    def keep(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        outputs[module].append(output if is_above else output.detach())
        return output.clone()  # The model may overwrite it.

    with ExitStack() as hooks:
        for module in point.layer.lineage()[0].modules():
            if (
                type(module) is nn.Linear
                and "forward" not in vars(module)
                and module is not point.layer.module
            ):
                hooks.enter_context(module.register_forward_hook(thread_local(keep)))
        results = [result for result in float_tensors(point.run(batch, cut)) if result.requires_grad]
    candidates = {
        module: calls[0]
        for module, calls in outputs.items()
        if len(calls) == 1 and calls[0].requires_grad and calls[0].ndim == 3 and calls[0].shape[1] > 1
    }
    if not (candidates and results):
        return []
    # A plain sum of probabilities is constant.
    total = sum(result.float().sin().sum().cpu() for result in results)
    gradients = call_model(torch.autograd.grad, total, list(candidates.values()), allow_unused=True)
    return [
        module
        for module, gradient in zip(candidates, gradients, strict=True)
        if gradient is not None and gradient[:, 0].any() and not gradient[:, 1:].any()
    ]


def _at_the_first(linear: nn.Module, spoils: bool, rows: Tensor) -> Tensor:
    result = linear.forward(rows[:, 0])[:, None].repeat(1, rows.shape[1], 1)
    if spoils:
        result[:, 1:] = torch.nan
    return result


class FirstPosition:
    """Runs a model, or its stand-in, with the layer at ``point`` edited and the unread positions left out."""

    def __init__(self, point: HookPoint) -> None:
        self._point, model = point, point.model
        is_large_module = point.allows_stand_in and not model.is_tiny
        self._applies = is_large_module and point.ndim == 3 and model.facts.has_one_prediction

    def _linears(self, batch: Batch) -> list[nn.Module]:
        root = self._point.model.root
        # Someone else's hook may read the other positions.
        if root is None or not self._applies or any(map(_has_hooks, root.modules())):
            return []
        if self._point not in _suggested:
            _suggested[self._point] = []
            with Attempt():
                _suggested[self._point] = _without_gradient_past_the_first(self._point, batch.split(1)[0])
        return _suggested[self._point]

    def narrowed(self, point: HookPoint, batch: Batch, spoils: bool = False) -> HookPoint:
        """Unless it ``spoils`` the other positions, it is right only for a batch on which :meth:`tried` succeeds."""
        linears = self._linears(batch)
        forwards = {linear: partial(_at_the_first, linear, spoils) for linear in linears}
        return point_with_forwards(point, forwards) if linears else point

    @torch.no_grad()
    def tried(
        self, point: HookPoint, batch: Batch, run: Callable[[HookPoint], tuple[Any, T]]
    ) -> tuple[Any, T] | None:
        """What ``run`` gives, with the model's output first. None if nothing can be left out for this batch."""
        narrowed = self.narrowed(point, batch, spoils=True)
        if narrowed is not point:
            with Attempt():
                result = run(narrowed)
                if not any(tensor.isnan().any() for tensor in float_tensors(result[0])):
                    return result
            self._applies = False
        return None

    def run(self, point: HookPoint, batch: Batch, edit: Edit) -> Any:
        """``point.run(batch, edit)``. Only a run without gradients is shortened, since NaN would spread in those."""
        result = None
        if not torch.is_grad_enabled():
            result = self.tried(point, batch, lambda narrowed: (narrowed.run(batch, edit), None))
        return point.run(batch, edit) if result is None else result[0]


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
