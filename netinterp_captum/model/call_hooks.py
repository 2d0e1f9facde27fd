"""Hooks that hold for one call of the model, so that an example's result depends on nothing but the example."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from .threads import thread_local


@cache
def _takes_use_cache(forward: Any) -> bool:
    return "use_cache" in inspect.signature(forward).parameters


@contextmanager
def without_cache(core: nn.Module | None) -> Iterator[None]:
    """One pass needs no cache, and one that is updated in place, as RWKV's is, breaks the backward pass."""

    def switch_off(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"use_cache": bool(kwargs.get("use_cache"))}

    with ExitStack() as hooks:
        # peft calls the outer model's forward directly, which passes its hooks by.
        for module in {core, getattr(core, "base_model", None)}:
            kind: Any = type(module)
            if module is not None and hasattr(kind, "main_input_name") and _takes_use_cache(kind.forward):
                hooks.enter_context(
                    module.register_forward_pre_hook(thread_local(switch_off), with_kwargs=True)
                )
        yield


def dynamically_quantised(root: nn.Module | None) -> list[nn.Module]:
    """The modules that round their input on a scale which they take from the whole batch."""
    modules = () if root is None else root.modules()
    return [module for module in modules if ".quantized.dynamic." in type(module).__module__]


@contextmanager
def quantising_each_example(modules: list[nn.Module], n_examples: int) -> Iterator[None]:
    """Give each example the scale that it has alone, in those of the modules that have the examples first."""

    def redo(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if len(args) == 1 and torch.is_tensor(output) and 1 < n_examples == len(output):
            return torch.cat([module.forward(example) for example in args[0].split(1)])
        return output

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(thread_local(redo), prepend=True))
        yield
