"""The activations of some examples at their real positions, one row each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from .hashing import content_hashes
from .tensors import on_device_of

POOLS = ("mean", "max", "first", "last")
BLOCK_CELLS = 4096  # The positions, padding included, that later stages work on at once.
BLOCK_VALUES = 2**24  # On a wide layer they are fewer, so that their rows hold no more values than this.


@dataclass(frozen=True, eq=False)
class Rows:
    """``values`` is float32 ``(rows, neurons)``, in the order of the true cells of ``mask``.

    ``mask`` is ``(examples, *positions)``. It stays on the CPU, so that indexing never waits for a device.
    ``roles`` has each row's role, where a modality gives them.

    Attributes:
        others: The same examples' positions that have codes but no scores, such as special tokens.
        contents: ``(examples,)``: a hash of each example's inputs.
        predictions: ``(examples,)``: the predicted classes, where the model ran to its end.
    """

    examples: np.ndarray
    mask: np.ndarray
    values: Tensor
    roles: np.ndarray | None = None
    _: KW_ONLY
    others: "Rows | None" = None
    contents: np.ndarray | None = None
    predictions: np.ndarray | None = None

    @classmethod
    def one_each(cls, examples: np.ndarray, values: Tensor) -> "Rows":
        """For rows that are examples of their own."""
        contents = content_hashes(values.cpu().numpy())
        return cls(examples, np.ones(len(examples), bool), values, contents=contents)

    @classmethod
    def gather(
        cls, examples: np.ndarray, activations: Tensor, mask: np.ndarray, roles: np.ndarray | None = None
    ) -> "Rows":
        values = activations[_cells(activations, mask)].float()
        return cls(examples, mask, values, None if roles is None else roles[mask].reshape(-1))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Several batches' values as one. Their grids must agree, unless they have one axis, which is padded."""
        masks = [part.mask for part in parts]
        if masks[0].ndim == 2:
            length = max(mask.shape[1] for mask in masks)
            masks = [np.pad(mask, ((0, 0), (0, length - mask.shape[1]))) for mask in masks]
        examples = np.concatenate([part.examples for part in parts])
        values = parts[0].values if len(parts) == 1 else torch.cat([part.values for part in parts])
        others = [part.others for part in parts if part.others is not None]
        return cls(examples, np.concatenate(masks), values, others=cls.joined(others) if others else None)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.mask.shape[1:]

    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's example and flat position."""
        owners, positions = self.mask.reshape(len(self.mask), -1).nonzero()
        return self.examples[owners], positions

    def ordinals(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's example's place in the batch, and its own place among that example's real rows."""
        owners = self.mask.reshape(len(self.mask), -1).nonzero()[0]
        return owners, np.arange(len(owners)) - owners.searchsorted(owners)

    def only(self, examples: np.ndarray) -> "Rows":
        kept = np.isin(self.examples, examples)
        kept_rows = np.flatnonzero(np.isin(self.keys()[0], examples))
        return Rows(
            self.examples[kept],
            self.mask[kept],
            self.values[on_device_of(self.values, kept_rows)],
            None if self.roles is None else self.roles[kept_rows],
            others=self.others and self.others.only(examples),
            contents=None if self.contents is None else self.contents[kept],
            predictions=None if self.predictions is None else self.predictions[kept],
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(self.examples, self.mask, change(self.values))

    def padded(self, fill: float) -> Tensor:
        """``(examples, *positions, columns)``, with ``fill`` at the positions that are not real."""
        padded = self.values.new_full((*self.mask.shape, self.values.shape[1]), fill)
        padded[_cells(padded, self.mask)] = self.values
        return padded

    def peaks(self) -> tuple[np.ndarray, Tensor, Tensor]:
        """The examples that have a real position; for each, every column's maximum and its flat position."""
        flat = self._flat()
        best = flat.padded(-torch.inf).max(1)
        return flat.examples, best.values, best.indices

    def at(self, positions: Tensor) -> Tensor:
        """Each column's value at the flat positions that :meth:`peaks` gave."""
        return self._flat().padded(0.0).gather(1, positions[:, None])[:, 0]

    def _flat(self) -> "Rows":
        mask = self.mask.reshape(len(self.mask), -1)
        return Rows(self.examples[mask.any(1)], mask[mask.any(1)], self.values)

    def pooled(self, how: str) -> "Rows":
        """One row for each example."""
        counts = self.mask.reshape(len(self.mask), -1).sum(1)
        lengths = on_device_of(self.values, counts[counts > 0])
        ends = lengths.cumsum(0)
        if how in ("first", "last") or len(lengths) == 0:
            values = self.values[ends - lengths if how == "first" else ends - 1]
        elif how == "max":
            values = self._flat().padded(-torch.inf).amax(1)
        else:
            values = self._flat().padded(0.0).sum(1) / lengths[:, None]
        return Rows(self.examples, counts > 0, values)


def in_blocks(batches: Iterable[Rows]) -> Iterator[Rows]:
    """The same rows in batches that suit a matrix product, however small those are that suit the model."""
    waiting: list[Rows] = []
    n_examples = longest = 0
    for rows in batches:
        size = math.prod(rows.grid)
        n_examples, longest = n_examples + len(rows.examples), max(longest, size)
        most = min(BLOCK_CELLS, BLOCK_VALUES // max(1, rows.values.shape[1]))
        if waiting and (n_examples * longest > most or (len(rows.grid) > 1 and rows.grid != waiting[0].grid)):
            yield Rows.joined(waiting)
            waiting, n_examples, longest = [], len(rows.examples), size
        waiting.append(rows)
    if waiting:
        yield Rows.joined(waiting)


def _cells(tensor: Tensor, mask: np.ndarray) -> tuple[Tensor, ...]:
    return tuple(on_device_of(tensor, axis) for axis in mask.nonzero())
