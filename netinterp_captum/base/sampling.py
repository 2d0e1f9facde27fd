"""The one way to draw a sample: give each entry a fixed pseudo-random key, and take those with the lowest keys.

A sample is then the same for any batching, resumption or number of processes. Where the keys come from the
examples' content, it is also the same for any order of the data.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import on_device_of

MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
LARGEST_KEY = np.uint64(2**64 - 1)


def shuffle_keys(examples: np.ndarray, positions: np.ndarray | int = 0) -> np.ndarray:
    """A fixed pseudo-random key for each (example, position)."""
    keys = (np.asarray(examples, np.uint64) << np.uint64(24)) + np.asarray(positions, np.uint64)
    for odd in MULTIPLIERS:
        keys = (keys + np.uint64(1)) * np.uint64(odd)
        keys ^= keys >> np.uint64(31)
    return keys


def examples_of(keys: np.ndarray) -> np.ndarray:
    """The examples for which :func:`shuffle_keys` gave these keys."""
    for odd in reversed(MULTIPLIERS):
        keys = keys ^ (keys >> np.uint64(31)) ^ (keys >> np.uint64(62))
        keys = keys * np.uint64(pow(odd, -1, 2**64)) - np.uint64(1)
    return keys >> np.uint64(24)


def shuffled(indices: Any) -> np.ndarray:
    """The indices in a fixed pseudo-random order, so that every prefix is a uniform sample."""
    indices = np.array(indices, np.int64)
    return indices[shuffle_keys(indices).argsort()]


def subsample(indices: Any, count: int) -> np.ndarray:
    """A uniform sample of up to ``count`` of the indices, in ascending order."""
    return np.sort(shuffled(indices)[:count])


def empty_rows(count: int, like: Any) -> Any:
    """An array or tensor of ``count`` rows like those of ``like``, not yet filled."""
    shape = count, *like.shape[1:]
    if isinstance(like, np.ndarray):
        return np.empty(shape, like.dtype)
    if like.is_cpu and like.dtype == torch.float32:
        return torch.from_numpy(np.empty(shape, np.float32))  # NumPy's huge pages are far quicker to fill.
    return like.new_empty(shape)


class Reservoir:
    """Of a stream of entries, keeps the ``capacity`` that have the lowest keys.

    An entry is one row of each of some named columns, which are arrays or tensors. Tensors stay on their device.

    Example:
        >>> reservoir = Reservoir(2)
        >>> reservoir.offer(np.array([7, 3], np.uint64), letters=np.array(["a", "b"]))
        >>> reservoir.offer(np.array([5], np.uint64), letters=np.array(["c"]))
        >>> reservoir.draw("letters").tolist()
        ['b', 'c']
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self._size = capacity, 0
        self._columns: dict[str, Any] = {"keys": np.full(capacity, LARGEST_KEY)}
        self.threshold = LARGEST_KEY  # Every entry with a key up to this one has been kept.

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Any:
        """A column of the kept entries, or their ``"keys"``, in no particular order. It is not a copy."""
        return self._columns[name][: self._size]

    def offer(self, keys: np.ndarray, **columns: Any) -> None:
        entering = np.flatnonzero(keys < self.threshold)
        if self._size + len(entering) <= self.capacity:
            slots = np.arange(self._size, self._size + len(entering))
        else:
            contenders = np.concatenate([self._columns["keys"], keys[entering]])
            winners, losers = np.split(np.argpartition(contenders, self.capacity - 1), [self.capacity])
            entering = entering[winners[winners >= self.capacity] - self.capacity]
            slots = losers[losers < self.capacity]
        for name, column in {"keys": keys, **columns}.items():
            if name not in self._columns:
                self._columns[name] = empty_rows(self.capacity, column)
            kept = self._columns[name]
            if isinstance(kept, Tensor) and kept.is_cpu:  # The first rows may have come from a checkpoint.
                kept = self._columns[name] = kept.to(column.device)
            if isinstance(kept, Tensor):
                kept.index_copy_(
                    0, on_device_of(kept, slots), column[on_device_of(column, entering)].to(kept)
                )
            else:
                kept[slots] = column[entering]
        self._size = min(self.capacity, self._size + len(entering))
        if len(entering) and self._size == self.capacity:
            self.threshold = self._columns["keys"].max()

    def draw(self, name: str, count: int | None = None) -> Any:
        """A copy of a column's first ``count`` rows in the order of the keys, which is a uniform sample too."""
        column, order = self[name], self["keys"].argsort(kind="stable")[:count]
        if isinstance(column, np.ndarray):
            return column[order]
        return torch.index_select(column, 0, on_device_of(column, order), out=empty_rows(len(order), column))

    def state(self) -> dict[str, Any]:
        """The kept entries on the CPU. ``other.offer(**state)`` merges them into another reservoir."""
        columns = {name: self[name] for name in self._columns}
        return {name: rows.cpu() if isinstance(rows, Tensor) else rows for name, rows in columns.items()}
