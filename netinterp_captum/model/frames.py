"""From a mask of a signal's samples to one of the frames that a model's convolutions make of them."""

from typing import Any

import torch
from torch import Tensor, nn

from .model import Model


def _output_lengths(module: Any, lengths: Tensor) -> Tensor:
    if module.padding == "same":
        return lengths
    padding = 0 if module.padding == "valid" else module.padding
    settings = (module.kernel_size, module.stride, padding, getattr(module, "dilation", 1))
    kernel, stride, padding, dilation = (x if isinstance(x, int) else x[0] for x in settings)
    return (lengths + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def frame_mask(model: Model, mask: Tensor, n_frames: int) -> Tensor:
    """``(batch, n_frames)`` from ``(batch, samples)``: the frames that each signal would have without its padding.

    The mask comes back as it is unless the convolutions lead from its length to exactly ``n_frames``.
    """
    if mask.ndim != 2 or mask.shape[1] <= n_frames or model.root is None or (mask.long().diff() > 0).any():
        return mask
    lengths = torch.tensor([mask.shape[1], *mask.long().sum(1).tolist()])
    for module in model.root.modules():
        if isinstance(module, nn.Conv1d | nn.MaxPool1d | nn.AvgPool1d):
            lengths = _output_lengths(module, lengths)
            if lengths[0] == n_frames:
                return (torch.arange(n_frames) < lengths[1:, None]).to(mask.device)
    return mask
