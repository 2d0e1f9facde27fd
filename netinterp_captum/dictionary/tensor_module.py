"""The base of the modules that make up a dictionary."""

from typing import Any

import torch
from torch import Tensor, nn


class TensorModule(nn.Module):
    """A module that holds constants. Gradients may pass through them later, whatever mode they were made in."""

    def hold(self, **tensors: Any) -> None:
        with torch.inference_mode(False):
            for name, value in tensors.items():
                tensor = torch.as_tensor(value).detach()
                self.register_buffer(name, tensor.clone() if tensor.is_inference() else tensor)

    def follow(self, rows: Tensor) -> None:
        """Move to the rows' device, as when the model has been moved since the fit."""
        if any(buffer.device != rows.device for buffer in self.buffers()):
            with torch.inference_mode(False):
                self.to(rows.device)
