"""Tracing a forward pass: which modules run, and which axis of each tensor holds the neurons.

A ReLU or a block does not say which axis holds its neurons, and sizes can coincide. The operation that made
the tensor does say: a linear map writes the last axis and a convolution the second. The trace carries that
axis through later operations, and drops it wherever it could be wrong.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..data.batch import Batch
from .hooks import OperationHook
from .model import Model, named_layers
from .outputs import find_tensors, float_tensors, unpack
from .threads import thread_local

WRITE_LAST = {"linear", "bilinear", "addmm", "embedding", "layer_norm", "rms_norm"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
WRITE_SECOND = ("conv", "batch_norm", "group_norm", "instance_norm")
PRODUCTS = {"matmul", "__matmul__", "bmm", "mm"}
MOVE = {"transpose", "transpose_", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "__get__"}
RESHAPE = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
OPAQUE = {"einsum", "tensordot", "as_strided", "rot90", "unfold", "fold", "__rmatmul__", "baddbmm"}


@contextmanager
def trace_neuron_axes() -> Iterator[WeakTensorKeyDictionary]:
    """Yields a mapping from the tensors that are made in the block to their neuron axes, where those are certain."""
    axes = WeakTensorKeyDictionary()
    shapes = WeakTensorKeyDictionary()  # An in-place operation has changed the shape by the time of the hook.

    def follow(func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(func, "__name__", "")
        sources = [(shapes[x], axes[x]) for x in float_tensors((args, kwargs)) if x in axes]
        for place, output in enumerate(float_tensors(result)):
            axis: int | None
            if name in WRITE_LAST or name in RECURRENT:
                axis = -1
            elif name == "multi_head_attention_forward":
                axis = -1 if place == 0 else None
            elif name.startswith(WRITE_SECOND):
                axis = 1
            elif name in PRODUCTS:
                right = args[-1]
                axis = -1 if right.ndim == 2 or axes.get(right) == right.ndim - 1 else None
            elif not sources or name in OPAQUE:
                axis = None
            elif name in MOVE:
                axis = _axis_after_move(func, args, kwargs, *sources[0])
            elif name in RESHAPE:
                axis = _axis_after_reshape(*sources[0], output.shape)
            else:
                axis = _inherited_axis(sources, output.shape)
            if axis is not None and output.ndim > 1:
                axes[output], shapes[output] = axis % output.ndim, output.shape

    with OperationHook(follow):
        yield axes


def _axis_after_move(func: Any, args: Any, kwargs: Any, shape: torch.Size, axis: int) -> int | None:
    if not args:
        return None
    marker = torch.empty([2 if i == axis else 1 for i in range(len(shape))])
    moved = func(marker, *args[1:], **kwargs)
    return moved.shape.index(2) if isinstance(moved, Tensor) else None


def _axis_after_reshape(shape: torch.Size, axis: int, new: torch.Size) -> int | None:
    stride = math.prod(shape[axis + 1 :])
    kept = (i for i, size in enumerate(new) if size == shape[axis] and math.prod(new[i + 1 :]) == stride)
    return next(kept, None)


def _inherited_axis(sources: list[tuple[torch.Size, int]], new: torch.Size) -> int | None:
    """Elementwise operations, pooling and joins keep the axis. Reductions and indexing keep its size."""
    axes = {axis for shape, axis in sources if len(shape) == len(new)}
    if not axes:
        axes = {i for shape, axis in sources for i, size in enumerate(new) if size == shape[axis]}
    return axes.pop() if len(axes) == 1 else None


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of a module, between the ticks ``started`` and ``ended``.

    ``takes`` and ``gives`` identify its first input and output: they are one object for one tensor. ``shape``
    and the neuron ``axis`` are those of that output, which ``is_bare`` if it is all that the module returns.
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


def trace_calls(model: Model, batch: Batch) -> list[ModuleCall]:
    """Every call of a submodule in one pass, in the order in which they end."""
    layers = {} if model.root is None else named_layers(model.root)
    calls: list[ModuleCall] = []
    open_calls: dict[str, list[tuple[int, object]]] = defaultdict(list)
    ticks, identities = itertools.count(), WeakTensorKeyDictionary()

    def first_tensor(value: Any) -> Any:
        return next((tensor for _, tensor in find_tensors(value)), None)

    def identity(tensor: Any) -> object:
        return identities.setdefault(tensor, object()) if isinstance(tensor, Tensor) else object()

    def enter(name: str, module: nn.Module, args: Any) -> None:
        open_calls[name].append((next(ticks), identity(first_tensor(args))))

    def leave(name: str, module: nn.Module, args: Any, value: Any) -> None:
        started, takes = open_calls[name].pop()
        output = first_tensor(value)
        shape = () if output is None else tuple(unpack(output)[0].shape)
        axis = axes.get(output) if isinstance(output, Tensor) else -1 if shape else None
        gives, is_bare = identity(output), output is value
        calls.append(ModuleCall(name, module, started, next(ticks), takes, gives, shape, axis, is_bare))

    with ExitStack() as hooks, torch.no_grad(), trace_neuron_axes() as axes:
        for name, module in layers.items():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(thread_local(partial(enter, name))))
                hooks.enter_context(module.register_forward_hook(thread_local(partial(leave, name))))
        model(batch)
    return calls
