"""The coder whose latents are single neurons."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .codes import Coder, Codes


class NeuronCoder(Coder):
    """Latent ``i`` is the positive part of neuron ``neurons[i]``, and the offset is 0.

    Codes are never negative. So with ``signed``, as many latents follow for the neurons' negative parts.
    """

    neurons: Tensor

    def __init__(self, neurons: Any, width: int, signed: bool = True) -> None:
        super().__init__()
        self.hold(neurons=neurons)
        self._width, self.signed, self.offsets = width, signed, None

    @property
    def n_latents(self) -> int:
        return len(self.neurons) * (2 if self.signed else 1)

    @property
    def width(self) -> int:
        return self._width

    @property
    def directions(self) -> Tensor:  # type: ignore[override]
        return self.directions_of(torch.arange(self.n_latents))

    def _signs(self, indices: Tensor) -> Tensor:
        return torch.where(indices < len(self.neurons), 1, -1)

    def directions_of(self, latents: Tensor) -> Tensor:
        latents = latents.to(self.neurons.device)
        axes = functional.one_hot(self.neurons[latents % len(self.neurons)], self.width)
        return (axes * self._signs(latents)[..., None]).float()

    def encode(self, rows: Tensor) -> Codes:
        values = rows[:, self.neurons]
        indices = torch.arange(len(self.neurons), device=rows.device).expand_as(values)
        if self.signed:
            is_negative = values < 0
            indices = indices + len(self.neurons) * is_negative
            values = torch.where(is_negative, -values, values)
        else:
            values = values.clamp(min=0)
        return Codes(indices, values, rows.new_zeros(()).expand_as(rows), rows.new_ones(len(rows), 1))

    def combine(self, indices: Tensor, values: Tensor) -> Tensor:
        rows = values.new_zeros(len(values), self.width)
        return rows.index_add(1, self.neurons, values * self._signs(indices))

    def slopes(self, indices: Tensor, gradient: Tensor) -> Tensor:
        return gradient[:, self.neurons] * self._signs(indices)
