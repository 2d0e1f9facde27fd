"""The activations of some examples at their real positions, one row each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import on_device_of

POOLS = ("mean", "max", "first", "last")


@dataclass(frozen=True, eq=False)
class Rows:
    """``values`` is float32 ``(rows, neurons)``, in the order of the true cells of ``mask``.

    ``mask`` is ``(examples, *positions)``. It stays on the CPU, so that indexing never waits for a device.
    """

    examples: np.ndarray
    mask: np.ndarray
    values: Tensor

    @classmethod
    def gather(cls, examples: np.ndarray, activations: Tensor, mask: np.ndarray) -> "Rows":
        return cls(examples, mask, activations[_cells(activations, mask)].float())

    @property
    def grid(self) -> tuple[int, ...]:
        return self.mask.shape[1:]

    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's example and flat position."""
        owners, positions = self.mask.reshape(len(self.mask), -1).nonzero()
        return self.examples[owners], positions

    def only(self, examples: np.ndarray) -> "Rows":
        kept = np.isin(self.examples, examples)
        values = self.values[on_device_of(self.values, np.flatnonzero(np.isin(self.keys()[0], examples)))]
        return Rows(self.examples[kept], self.mask[kept], values)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(self.examples, self.mask, change(self.values))

    def padded(self, fill: float) -> Tensor:
        """``(examples, *positions, columns)``, with ``fill`` at the positions that are not real."""
        padded = self.values.new_full((*self.mask.shape, self.values.shape[1]), fill)
        padded[_cells(padded, self.mask)] = self.values
        return padded

    def peaks(self) -> tuple[np.ndarray, Tensor, Tensor]:
        """The examples that have a real position; for each, every column's maximum and its flat position."""
        flat = Rows(self.examples, self.mask.reshape(len(self.mask), -1), self.values)
        present = flat.mask.any(1)
        best = Rows(self.examples[present], flat.mask[present], self.values).padded(-torch.inf).max(1)
        return self.examples[present], best.values, best.indices

    def pooled(self, how: str) -> "Rows":
        """One row an example."""
        counts = self.mask.reshape(len(self.mask), -1).sum(1)
        lengths = on_device_of(self.values, counts[counts > 0])
        ends = lengths.cumsum(0)
        if how in ("first", "last") or len(lengths) == 0:
            values = self.values[ends - lengths if how == "first" else ends - 1]
        else:
            values = torch.segment_reduce(self.values, how, lengths=lengths, unsafe=True)
        return Rows(self.examples, counts > 0, values)


def _cells(tensor: Tensor, mask: np.ndarray) -> tuple[Tensor, ...]:
    return tuple(on_device_of(tensor, axis) for axis in mask.nonzero())
