"""Running one batch again and again from a layer, without the modules below that layer."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..base.failures import Attempt
from ..data.batch import Batch
from .hook_point import Edit, HookPoint
from .outputs import children_of, float_tensors, output_tensor, outputs_agree, replace_tensor
from .threads import thread_local

N_COMPARED = 10_007


def _skippable(lineage: list[nn.Module], parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The largest modules that do not hold the layer, and the layer itself, each with its parent."""
    for child in parent.children():
        if child in lineage[:-1] or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _skippable(lineage, child)
        elif not isinstance(child, torch.jit.ScriptModule) and getattr(child, "inplace", False) is not True:
            yield child, parent


def _with_cached_outputs(module: nn.Module, outputs: dict[nn.Module, Any]) -> nn.Module:
    """A shallow copy with the same weights and hooks, in which these modules only give back their ``outputs``."""
    if not any(inner in outputs for inner in module.modules()):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), training=False)
    if module in outputs:
        vars(twin)["forward"] = lambda *_, **__: copy.deepcopy(outputs[module])  # The model may overwrite it.
        return twin
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _with_cached_outputs(child, outputs)
    return twin


def _read_and_cache(
    point: HookPoint, batch: Batch
) -> tuple[tuple[Any, Tensor, Tensor | None], dict[nn.Module, Any]]:
    """What :meth:`HookPoint.read_with_output` gives, and the outputs of the modules that run once and end by the layer.

    The blocks of one stack all stand for the last of them, since each only feeds the next.
    """
    layer, use_input, lineage = point.layer.module, point.layer.site.use_input, point.layer.lineage()
    parents = dict(_skippable(lineage, lineage[0]))
    n_calls = Counter[nn.Module]()
    outputs: dict[nn.Module, Any] = {}
    cached_under: dict[nn.Module, nn.Module] = {}

    def keep(module: nn.Module, _: Any, output: Any) -> None:
        is_below_the_layer = not n_calls[layer]
        n_calls[module] += 1
        if is_below_the_layer and not any(tensor.requires_grad for tensor in float_tensors(output)):
            key = parents[module] if isinstance(parents[module], nn.Sequential | nn.ModuleList) else module
            with suppress(TypeError, copy.Error):  # A module whose output cannot be copied runs again.
                outputs[key] = copy.deepcopy(output)
                cached_under[module] = key

    with ExitStack() as hooks:
        for module in parents:
            hooks.enter_context(module.register_forward_hook(thread_local(keep), prepend=True))
        if (
            use_input or layer not in parents
        ):  # The layer itself must run again, so caching ends at its start.
            hooks.enter_context(
                layer.register_forward_pre_hook(thread_local(lambda *_: n_calls.update([layer])))
            )
        reading = point.read_with_output(batch)
    return reading, {module: outputs[key] for module, key in cached_under.items() if n_calls[module] == 1}


def _sample_of(output: Any) -> Tensor:
    """Evenly spaced values from each row of the output."""
    values = torch.atleast_1d(output_tensor(output))[..., None].flatten(1)
    return values[:, :: 1 + values.shape[1] // N_COMPARED].clone()


def _taken(batch: Batch, rows: Tensor | None) -> Batch:
    return batch if rows is None else batch.take(rows)


def _take_rows(value: Any, rows: Tensor, batch_size: int) -> Any:
    if isinstance(value, Tensor):
        return value[rows] if value.shape[:1] == (batch_size,) else value
    for child in children_of(value).values():
        value = replace_tensor(value, child, _take_rows(child, rows, batch_size))
    return value


class Replayer:
    """Gives, for a batch, a function that runs it with the layer edited.

    Where it can, that function leaves out the modules below the layer. That is tried first: the output must be the
    model's own. The user's model is never changed.
    """

    def __init__(self, point: HookPoint) -> None:
        self.hook_point = point
        is_plain_module = point.model.function is point.model.root and bool(point.layer.name)
        self._may_skip: bool | None = None if is_plain_module else False

    @torch.no_grad()
    def start(self, batch: Batch) -> tuple[Any, Tensor, Tensor | None, Callable[..., Any]]:
        """What :meth:`HookPoint.read_with_output` gives, and the function ``run(edit, rows=None)``.

        It gives the output for the batch, or for ``batch.take(rows)``, in its caller's gradient mode.
        """
        point = self.hook_point
        if self._may_skip is False:
            return *point.read_with_output(batch), lambda edit, rows=None: point.run(
                _taken(batch, rows), edit
            )
        reading, outputs = _read_and_cache(point, batch)
        intact = None
        with Attempt():  # Only a sample is kept, since a language model's whole output is large.
            intact = _sample_of(reading[0])

        def shortcut(rows: Tensor | None) -> HookPoint:
            taken = outputs
            if rows is not None:
                taken = {module: _take_rows(output, rows, len(batch)) for module, output in outputs.items()}
            model = replace(point.model, stand_in=_with_cached_outputs(point.layer.lineage()[0], taken))
            return replace(point, layer=replace(point.layer, model=model))

        @torch.no_grad()
        def is_faithful(rows: Tensor | None) -> bool:
            if intact is None:
                return False
            with Attempt():
                again = _sample_of(shortcut(rows).run(_taken(batch, rows), lambda values: values))
                if rows is None:
                    return torch.equal(again, intact)
                return outputs_agree(again, _take_rows(intact, rows, len(batch)), point.model.rounding)
            return False

        # In this order, rows that were taken along another axis than the examples' change the output.
        may_take_rows = cache(lambda: is_faithful(torch.arange(len(batch) - 1, -2, -1).clamp(min=0)))
        whole_batch = cache(lambda: shortcut(None))

        def run(edit: Edit, rows: Tensor | None = None) -> Any:
            if rows is not None:
                return (shortcut(rows) if may_take_rows() else point).run(batch.take(rows), edit)
            if self._may_skip is None:
                self._may_skip = is_faithful(None)
            return (whole_batch() if self._may_skip else point).run(batch, edit)

        return *reading, run
