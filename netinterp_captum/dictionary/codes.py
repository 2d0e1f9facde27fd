"""Sparse codes, and what every way of computing them has in common."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .offsets import Offsets
from .tensor_module import TensorModule

BLOCK_CELLS = 2**22  # The most cells in an array that exists only while a block of rows is worked on.


@dataclass(frozen=True, eq=False)
class Codes:
    """The latents that fire on some rows. A row is about ``offset + scale * sum(values * directions[indices])``.

    Attributes:
        indices: ``(..., slots)``: the latent in each slot. Where the value is 0 the slot is empty.
        values: ``(..., slots)``, never negative.
        offset: ``(..., neurons)``: what each row would be without any latent or remainder.
        scale: ``(..., 1)``. It is 1 unless an autoencoder normalises its rows.
    """

    indices: Tensor
    values: Tensor
    offset: Tensor
    scale: Tensor

    def __getitem__(self, rows: int | Tensor) -> "Codes":
        return Codes(self.indices[rows], self.values[rows], self.offset[rows], self.scale[rows])

    def sparse(self, n_latents: int) -> Tensor:
        """The values as a sparse COO tensor ``(..., latents)``."""
        *rows, slots = self.values.nonzero(as_tuple=True)
        places = torch.stack([*rows, self.indices[(*rows, slots)]])
        shape = *self.values.shape[:-1], n_latents
        values = self.values[(*rows, slots)]
        return torch.sparse_coo_tensor(places, values, shape, check_invariants=False).coalesce()


class Coder(TensorModule):
    """Turns rows ``(rows, neurons)`` into codes, differentiably, and each row on its own.

    ``directions`` is ``(latents, neurons)``. ``offsets`` has the layer's mean rows, unless the latents are its neurons.
    """

    directions: Tensor
    offsets: Offsets | None

    @property
    def n_latents(self) -> int:
        return len(self.directions)

    @property
    def width(self) -> int:
        return self.directions.shape[1]

    def encode(self, rows: Tensor) -> Codes:
        raise NotImplementedError

    def codes_from(self, rows: Tensor, indices: Tensor, values: Tensor) -> Codes:
        """The codes of ``rows`` whose latents are known already. A coder may use those to spare its work."""
        return self.encode(rows)

    def directions_of(self, latents: Tensor) -> Tensor:
        return self.directions[latents.to(self.directions.device)]

    def combine(self, indices: Tensor, values: Tensor) -> Tensor:
        """``(rows, neurons)``: the sum of each row's values times their directions."""
        if not indices.numel():
            return values.new_zeros(len(values), self.width)
        weights = values.to(self.directions.dtype)
        sums = functional.embedding_bag(indices, self.directions, per_sample_weights=weights, mode="sum")
        return sums.to(values.dtype)

    def slopes(self, indices: Tensor, gradient: Tensor) -> Tensor:
        """``(rows, slots)``: each slot's direction, dotted with the gradient at its row."""
        step = max(1, BLOCK_CELLS // max(1, indices.shape[1] * self.width))
        slopes = []
        for latents, block in zip(indices.split(step), gradient.split(step), strict=True):
            slopes.append((self.directions[latents].to(block) @ block[:, :, None])[..., 0])
        return torch.cat(slopes)
