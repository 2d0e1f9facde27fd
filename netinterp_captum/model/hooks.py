"""Hooks on modules and on torch operations. Each lives only inside a ``with`` block."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..base.failures import call_model
from .threads import thread_local

PADDING_ARGUMENT = {
    nn.TransformerEncoder: "src_key_padding_mask",
    nn.TransformerEncoderLayer: "src_key_padding_mask",
    nn.TransformerDecoder: "tgt_key_padding_mask",
    nn.TransformerDecoderLayer: "tgt_key_padding_mask",
    nn.MultiheadAttention: "key_padding_mask",
}


class StopForward(BaseException):
    """Ends a forward pass that has got far enough. No ``except Exception`` in a model catches it."""


class OperationHook(TorchFunctionMode):
    """Calls ``hook(func, args, kwargs, result)`` after every torch operation. It may return another result."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        super().__init__()
        self.hook = hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call_model(func, *args, **(kwargs or {}))
        replacement = self.hook(func, args, kwargs or {}, result)
        return result if replacement is None else replacement


@contextmanager
def intercept(
    module: nn.Module,
    use_input: bool,
    visit: Callable[[Any], Any],
    in_scope: Callable[[], bool] | None = None,
) -> Iterator[None]:
    """Pass the module's output, or its arguments by position and keyword, through ``visit`` at each call.

    Only the present thread's calls count, or those that are ``in_scope``.
    """
    # The caller of an in-place module may ignore what it returns and read on from its own tensor. So the
    # module works on a copy, and the visited result is written back.
    state = threading.local()

    def copy_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        state.originals = list(args[:1])
        return (*(tensor.clone() for tensor in state.originals), *args[1:])

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = visit({**dict(enumerate(args)), **kwargs})
        return tuple(arguments[i] for i in range(len(args))), {key: arguments[key] for key in kwargs}

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        visited = output if use_input else visit(output)
        if getattr(state, "originals", None) and output is args[0]:
            return state.originals.pop().copy_(visited)
        return visited

    with ExitStack() as hooks:
        if getattr(module, "inplace", False) is True:
            hooks.enter_context(module.register_forward_pre_hook(thread_local(copy_input, in_scope)))
        if use_input:
            pre_hook = thread_local(before, in_scope)
            hooks.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(thread_local(after, in_scope)))
        yield


@contextmanager
def record_attention_masks(modules: list[nn.Module]) -> Iterator[list[Tensor]]:
    """The masks of real positions ``(batch, time)`` that PyTorch's attention layers among these are given."""
    masks: list[Tensor] = []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(inspect.signature(module.forward).parameters, args, strict=False)), **kwargs}
        padding = next(given.get(name) for kind, name in PADDING_ARGUMENT.items() if isinstance(module, kind))
        if padding is not None and given.get("query") is given.get("key"):
            masks.append(~(padding.isneginf() if padding.is_floating_point() else padding.bool()))

    with ExitStack() as hooks:
        for module in modules:
            if isinstance(module, tuple(PADDING_ARGUMENT)):
                hooks.enter_context(module.register_forward_pre_hook(thread_local(record), with_kwargs=True))
        yield masks
