"""Hooks that live only inside a ``with``."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ..base.threads import only_here, this_thread

PADDING_ARGUMENT = {
    nn.TransformerEncoder: "src_key_padding_mask",
    nn.TransformerEncoderLayer: "src_key_padding_mask",
    nn.TransformerDecoder: "tgt_key_padding_mask",
    nn.TransformerDecoderLayer: "tgt_key_padding_mask",
    nn.MultiheadAttention: "key_padding_mask",
}


class Reached(BaseException):
    """Ends a forward pass that has got far enough. No ``except Exception`` in a model catches it."""


@contextmanager
def intercept(
    module: nn.Module, use_input: bool, visit: Callable[[Any], Any], is_ours: Callable[[], bool] | None = None
) -> Iterator[None]:
    """Pass the module's output, or its arguments by position and keyword, through ``visit`` at each call.

    Only this thread's calls count, or those of which ``is_ours`` says so.
    """
    is_ours = is_ours or this_thread()

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = visit({**dict(enumerate(args)), **kwargs})
        return tuple(arguments[i] for i in range(len(args))), {key: arguments[key] for key in kwargs}

    # The caller of an in-place module may ignore what it returns and read on from its own tensor. So the
    # module works on a copy, and the visited result is written back.
    own = threading.local()

    def protect(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        own.originals = list(args[:1])
        return (*(tensor.clone() for tensor in own.originals), *args[1:])

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        visited, originals = output if use_input else visit(output), getattr(own, "originals", [])
        return originals.pop().copy_(visited) if originals and output is args[0] else visited

    with ExitStack() as stack:
        if getattr(module, "inplace", False) is True:
            stack.enter_context(module.register_forward_pre_hook(only_here(protect, is_ours)))
        if use_input:
            stack.enter_context(
                module.register_forward_pre_hook(only_here(before, is_ours), with_kwargs=True)
            )
        stack.enter_context(module.register_forward_hook(only_here(after, is_ours)))
        yield


@contextmanager
def padding_seen(modules: list[nn.Module]) -> Iterator[list[Tensor]]:
    """The masks of real positions ``(batch, time)`` that PyTorch's attention layers among these are given."""
    masks: list[Tensor] = []

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(inspect.signature(module.forward).parameters, args, strict=False)), **kwargs}
        padding = next(given.get(name) for kind, name in PADDING_ARGUMENT.items() if isinstance(module, kind))
        if padding is not None and given.get("query") is given.get("key"):
            masks.append(~(padding.isneginf() if padding.is_floating_point() else padding.bool()))

    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, tuple(PADDING_ARGUMENT)):
                stack.enter_context(module.register_forward_pre_hook(only_here(note), with_kwargs=True))
        yield masks
