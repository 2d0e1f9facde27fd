"""Shallow copies of a model in which some modules do less. The user's model is never changed."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from .hook_point import HookPoint

Forwards = Mapping[nn.Module, Callable[..., Any]]


def _with_forwards(module: nn.Module, forwards: Forwards) -> nn.Module:
    """The copy has the same weights and hooks. A part without any of these modules is not copied."""
    children = dict(module._modules)
    if module not in forwards:
        children |= {
            name: _with_forwards(child, forwards) for name, child in children.items() if child is not None
        }
        if all(children[name] is child for name, child in module._modules.items()):
            return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=children, training=False)
    if module in forwards:
        vars(twin)["forward"] = forwards[module]
    return twin


def point_with_forwards(point: HookPoint, forwards: Forwards) -> HookPoint:
    """The same layer, in a model whose modules run these functions. The model must be a module."""
    function = point.model.function
    assert isinstance(function, nn.Module)
    model = replace(point.model, stand_in=_with_forwards(function, forwards))
    return replace(point, layer=replace(point.layer, model=model))


def point_on_outputs(point: HookPoint, outputs: Mapping[nn.Module, Any]) -> HookPoint:
    """The same layer, in a model in which these modules only give back their ``outputs``."""

    def give_back(output: Any, /, *_: Any, **__: Any) -> Any:
        return copy.deepcopy(output)  # The model may overwrite it.

    return point_with_forwards(
        point, {module: partial(give_back, output) for module, output in outputs.items()}
    )
