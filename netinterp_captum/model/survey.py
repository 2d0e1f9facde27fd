"""A table of a model's layers."""

import itertools
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..base.threads import only_here
from ..data.batch import Batch
from .axes import AxisTracer
from .layout import dense
from .model import Model
from .selection import candidates
from .site import named_layers


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module, between the ticks ``started`` and ``ended``.

    ``takes`` and ``gives`` stand for its first input and output: they are one object for one tensor. ``shape``
    and ``axis`` are those of that output, which ``is_bare`` if it is all that the module returns.
    """

    name: str
    module: nn.Module
    started: int
    ended: int
    takes: object
    gives: object
    shape: tuple[int, ...]
    axis: int | None
    is_bare: bool


def trace_calls(model: Model, batch: Batch) -> list[Call]:
    """Every call of a submodule in one pass, in the order in which they end."""
    layers = {} if model.root is None else named_layers(model.root)
    calls: list[Call] = []
    entered: dict[str, list[tuple[int, object]]] = defaultdict(list)
    tracer, ticks, marks = AxisTracer(), itertools.count(), WeakTensorKeyDictionary()

    def first(value: Any) -> Any:
        return next((tensor for _, tensor in candidates(value)), None)

    def mark(tensor: Any) -> object:
        return marks.setdefault(tensor, object()) if isinstance(tensor, Tensor) else object()

    def enter(name: str, _: nn.Module, args: Any) -> None:
        entered[name].append((next(ticks), mark(first(args))))

    def leave(name: str, _: nn.Module, args: Any, value: Any) -> None:
        (started, takes), output = entered[name].pop(), first(value)
        shape: tuple[int, ...] = ()
        axis = None
        if output is not None:
            tensor = dense(output)[0]
            shape, axis = tuple(tensor.shape), tracer.axes.get(tensor) if tensor is output else -1
        calls.append(
            Call(name, layers[name], started, next(ticks), takes, mark(output), shape, axis, output is value)
        )

    with ExitStack() as stack, torch.no_grad(), tracer:
        for name, module in layers.items():
            if name and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(only_here(partial(enter, name))))
                stack.enter_context(module.register_forward_hook(only_here(partial(leave, name))))
        model(batch)
    return calls


def survey(model: Model, batch: Batch) -> pd.DataFrame:
    if model.root is None:
        raise TypeError("Layers can be listed only for an nn.Module. Pass the model instead of a function.")
    outputs: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
    for call in trace_calls(model, batch):
        outputs[call.name].append((call.shape or None, None if call.axis is None else call.shape[call.axis]))
    rows = [
        (name, type(module).__name__, *(outputs[name] or [(None, None)])[0], len(outputs[name]))
        for name, module in named_layers(model.root).items()
        if name
    ]
    table = pd.DataFrame(rows, columns=["layer", "type", "shape", "neurons", "calls"])
    return table.astype({"neurons": "Int64"}).set_index("layer")
