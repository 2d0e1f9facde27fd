"""Running one batch again and again from a layer, without the modules below that layer."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.failures import Attempt
from ..base.threads import only_here
from ..data.batch import Batch
from .model import Model
from .outputs import output_tensor
from .selection import candidates
from .tap import Edit, Tap


@dataclass(frozen=True, eq=False)
class _Shortened(Model):
    """The model, run through a shallow copy in which some modules only give back what they gave before."""

    shallow_copy: Any = None

    @property
    def function(self) -> Callable[..., Any]:
        return self.shallow_copy


def _shallow_copy(module: nn.Module) -> nn.Module:
    """It shares the module's weights, children and hooks."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), training=False)
    return twin


def _beside(lineage: list[nn.Module], parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The largest modules that do not hold the layer, and the layer itself, each after its parent."""
    for child in parent.children():
        if child in lineage[:-1] or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _beside(lineage, child)
        elif not isinstance(child, torch.jit.ScriptModule) and getattr(child, "inplace", False) is not True:
            yield parent, child


def _with_outputs(module: nn.Module, outputs: dict[nn.Module, Any]) -> nn.Module:
    if not any(inner in outputs for inner in module.modules()):
        return module
    twin = _shallow_copy(module)
    if module in outputs:
        vars(twin)["forward"] = lambda *_, **__: copy.deepcopy(outputs[module])  # The model may overwrite it.
    else:
        twin._modules.update(
            {
                name: _with_outputs(child, outputs)
                for name, child in twin._modules.items()
                if child is not None
            }
        )
    return twin


@torch.no_grad()
def _record(tap: Tap, batch: Batch) -> tuple[tuple[Any, Tensor, Tensor | None], dict[nn.Module, Any]]:
    """What :meth:`Tap.read_through` gives, and the outputs of the modules that run once, and end by the layer.

    The blocks of one stack all stand for the last of them, since each only feeds the next.
    """
    lineage, outputs, calls = tap.layer.lineage(), dict[nn.Module, Any](), Counter[nn.Module]()
    holders: dict[nn.Module, nn.Module] = {}

    def note(parent: nn.Module, module: nn.Module, _: Any, output: Any) -> None:
        is_early = not calls[lineage[-1]] and not (module is lineage[-1] and tap.layer.site.use_input)
        calls[module] += 1
        if is_early and not any(x.requires_grad for _, x in candidates(output) if isinstance(x, Tensor)):
            holder = parent if isinstance(parent, nn.Sequential | nn.ModuleList) else module
            with suppress(TypeError, copy.Error):  # A module whose output cannot be copied runs again.
                outputs[holder] = copy.deepcopy(output)
                holders[module] = holder

    def start(module: nn.Module, _: Any) -> None:
        """A layer whose input is read, or that is not replaced, marks the end as well."""
        calls[module] += tap.layer.site.use_input or module not in replaceable

    with ExitStack() as hooks:
        replaceable = {child: parent for parent, child in _beside(lineage, lineage[0])}
        for child, parent in replaceable.items():
            hooks.enter_context(child.register_forward_hook(only_here(partial(note, parent)), prepend=True))
        hooks.enter_context(lineage[-1].register_forward_pre_hook(only_here(start)))
        reading = tap.read_through(batch)
    return reading, {module: outputs[holder] for module, holder in holders.items() if calls[module] == 1}


class Replayer:
    """Gives, for a batch, a function that runs it with the layer edited.

    Where it can, that function leaves out the modules below the layer. It is tried on the first batch: the output
    must be the model's own. The user's model is never changed.
    """

    def __init__(self, tap: Tap) -> None:
        self.tap = tap
        is_plain = tap.model.function is tap.model.root and bool(tap.layer.name)
        self._may_skip: bool | None = None if is_plain else False

    @torch.no_grad()
    def start(self, batch: Batch) -> tuple[Any, Tensor, Tensor | None, Callable[[Edit], Any]]:
        """What :meth:`Tap.read_through` gives, and that function."""
        tap = self.tap
        if self._may_skip is False:
            return *tap.read_through(batch), partial(tap.run, batch)
        reading, outputs = _record(tap, batch)
        shallow_copy = _with_outputs(tap.layer.lineage()[0], outputs)
        model = _Shortened(
            **{name: getattr(tap.model, name) for name in Model.__dataclass_fields__},
            shallow_copy=shallow_copy,
        )
        short = replace(tap, layer=replace(tap.layer, model=model))
        if self._may_skip is None:
            self._may_skip = False
            with Attempt():
                again = output_tensor(short.run(batch, lambda values: values))
                self._may_skip = torch.equal(again, output_tensor(reading[0]))
        return *reading, partial((short if self._may_skip else tap).run, batch)
