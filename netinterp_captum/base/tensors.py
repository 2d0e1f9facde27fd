"""Placing and joining tensors."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}  # Apple's GPUs.
SAFE_LENGTH = 1e12  # Up to here, and down to its inverse, float32 holds the squares that make up a length.


def on_device_of(tensor: Tensor, array: np.ndarray) -> Tensor:
    """The array on the tensor's device. A plain copy, or indexing by a CPU array, would wait for a GPU."""
    if array.dtype.kind == "i":  # NumPy 1 on Windows has int32.
        array = array.astype(np.int64, copy=False)
    return torch.from_numpy(array).to(tensor.device, non_blocking=tensor.is_cuda)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def precise_device(like: Tensor) -> torch.device:
    """Where float64 sums of this tensor can be kept."""
    return torch.device("cpu") if like.device.type in WITHOUT_FLOAT64 else like.device


def stack_padded(parts: list[Tensor]) -> Tensor:
    """Join batches whose position axes differ in length, padding with zeros."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    joined = parts[0].new_zeros(sum(map(len, parts)), *shape[1:])
    start = 0
    for part in parts:
        joined[start:][tuple(map(slice, part.shape))] = part
        start += len(part)
    return joined


def in_full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """A user's autocast is meant for the model, and not for our own arithmetic."""
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()


def unit_length(rows: Tensor) -> Tensor:
    """Rows scaled to length 1, without overflow. A row of zeros stays zero, with a finite gradient."""
    if rows.is_cpu and not rows.requires_grad and rows.dtype == torch.float32:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        if ((length > 1 / SAFE_LENGTH) & (length < SAFE_LENGTH)).all():
            return rows / length  # Two passes over the rows, where the general case takes five.
    peak = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).detach()
    scaled = rows / torch.where(peak > 0, peak, 1.0)
    length = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True).clamp(min=1)
    return scaled / length if scaled.requires_grad else scaled.div_(length)
