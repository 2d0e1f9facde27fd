"""A table of a model's layers."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import pandas as pd
import torch

from ..data.batch import Batch
from .axes import AxisTracer
from .hooks import intercept
from .layout import dense
from .model import Model
from .selection import candidates
from .site import named_layers


def survey(model: Model, batch: Batch) -> pd.DataFrame:
    if model.root is None:
        raise TypeError("Layers can be listed only for an nn.Module. Pass the model instead of a function.")
    layers = {name: module for name, module in named_layers(model.root).items() if name}
    outputs: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
    tracer = AxisTracer()

    def note(name: str, value: Any) -> Any:
        shape = width = None
        for _, first in candidates(value):
            tensor = dense(first)[0]
            axis = tracer.axes.get(tensor) if tensor is first else -1
            shape, width = tuple(tensor.shape), None if axis is None else tensor.shape[axis]
            break
        outputs[name].append((shape, width))
        return value

    with ExitStack() as stack, torch.no_grad(), tracer:
        for name, module in layers.items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(intercept(module, False, partial(note, name)))
        model(batch)
    rows = [
        (name, type(module).__name__, *(outputs[name] or [(None, None)])[0], len(outputs[name]))
        for name, module in layers.items()
    ]
    table = pd.DataFrame(rows, columns=["layer", "type", "shape", "neurons", "calls"])
    return table.astype({"neurons": "Int64"}).set_index("layer")
