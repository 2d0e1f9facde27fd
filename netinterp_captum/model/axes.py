"""Following the neuron axis through a forward pass.

A ReLU or a block does not say which axis holds its neurons, and sizes can coincide. The operation that made
the tensor does say: a linear map writes the last axis and a convolution the second. The tracer carries that
mark through later operations, and drops it wherever it could be wrong.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..base.failures import call_model
from .selection import candidates

WRITE_LAST = {"linear", "bilinear", "addmm", "embedding", "layer_norm", "rms_norm"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
WRITE_SECOND = ("conv", "batch_norm", "group_norm", "instance_norm")
PRODUCTS = {"matmul", "__matmul__", "bmm", "mm"}
MOVE = {"transpose", "transpose_", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "__get__"}
RESHAPE = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
OPAQUE = {"einsum", "tensordot", "as_strided", "rot90", "unfold", "fold", "__rmatmul__", "baddbmm"}

READ_LAST = (nn.Linear, nn.RNNBase, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
SPATIAL_MODULES = ("conv", "batchnorm", "instancenorm", "pooling")


def axis_by_type(module: nn.Module) -> int | None:
    """The neuron axis that a standard module expects of its input."""
    if isinstance(module, READ_LAST) or (type(module) is nn.LayerNorm and len(module.normalized_shape) == 1):
        return -1
    return 1 if type(module).__module__.removeprefix("torch.nn.modules.") in SPATIAL_MODULES else None


class AxisTracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.axes = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        marked = [(x, x.shape, self.axes[x]) for _, x in candidates((args, kwargs)) if x in self.axes]
        result = call_model(func, *args, **kwargs)
        name = getattr(func, "__name__", "")
        for order, (_, output) in enumerate(candidates(result)):
            axis: int | None
            if name in WRITE_LAST | RECURRENT or (name == "multi_head_attention_forward" and order == 0):
                axis = -1
            elif name.startswith(WRITE_SECOND):
                axis = 1
            elif name in PRODUCTS:
                right = args[-1]
                axis = -1 if right.ndim == 2 or self.axes.get(right) == right.ndim - 1 else None
            elif not marked or name in OPAQUE or name == "multi_head_attention_forward":
                axis = None
            elif name in MOVE:
                axis = _moved(func, args, kwargs, *marked[0][1:])
            elif name in RESHAPE:
                axis = _reshaped(*marked[0][1:], output.shape)
            else:
                axis = _inherited([(shape, axis) for _, shape, axis in marked], output.shape)
            if axis is not None and output.ndim > 1:
                self.axes[output] = axis % output.ndim
        return result


def _moved(func: Callable[..., Any], args: Any, kwargs: Any, shape: torch.Size, axis: int) -> int | None:
    if not args:
        return None
    marker = torch.empty([2 if each == axis else 1 for each in range(len(shape))])
    moved = func(marker, *args[1:], **kwargs)
    return moved.shape.index(2) if isinstance(moved, Tensor) else None


def _reshaped(shape: torch.Size, axis: int, new: torch.Size) -> int | None:
    stride = math.prod(shape[axis + 1 :])
    kept = (i for i, size in enumerate(new) if size == shape[axis] and math.prod(new[i + 1 :]) == stride)
    return next(kept, None)


def _inherited(sources: list[tuple[torch.Size, int]], new: torch.Size) -> int | None:
    """Elementwise operations, pooling and joins keep the axis. Reductions and indexing keep its size."""
    axes = {axis for shape, axis in sources if len(shape) == len(new)}
    if not axes:
        axes = {i for shape, axis in sources for i, size in enumerate(new) if size == shape[axis]}
    return axes.pop() if len(axes) == 1 else None
