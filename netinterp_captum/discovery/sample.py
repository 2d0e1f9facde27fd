"""A bounded, uniform sample of rows that does not depend on the order in which they arrive."""

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import on_device_of
from ..graph.dense import buffer

MAX_ROWS = 65_536
MAX_BYTES = 768 * 2**20


class RowSample:
    """Keeps the rows with the lowest keys in one buffer on the rows' device."""

    def __init__(self, like: Tensor) -> None:
        capacity = min(MAX_ROWS, MAX_BYTES // (4 * like.shape[1]))
        self._rows = buffer(capacity, like.shape[1], like)
        self._keys = np.full(capacity, np.iinfo(np.uint64).max)
        self._bar = self._keys[0]
        self._size = 0

    def offer(self, rows: Tensor, keys: np.ndarray) -> None:
        capacity = len(self._keys)
        entering = np.flatnonzero(keys < self._bar)
        if self._size + len(entering) <= capacity:
            slots = np.arange(self._size, self._size + len(entering))
        else:
            pool = np.concatenate([self._keys, keys[entering]])
            order = np.argpartition(pool, capacity - 1)
            winners, losers = order[:capacity], order[capacity:]
            self._bar = pool[winners[-1]]
            entering = entering[winners[winners >= capacity] - capacity]
            slots = losers[losers < capacity]
        self._keys[slots] = keys[entering]
        self._rows.index_copy_(
            0, on_device_of(self._rows, slots), rows[on_device_of(rows, entering)].to(self._rows.device)
        )
        self._size = min(capacity, self._size + len(entering))

    def state(self) -> dict[str, np.ndarray]:
        return {"rows": self._rows[: self._size].cpu().numpy(), "tickets": self._keys[: self._size]}

    def draw(self, n_rows: int | None = None) -> Tensor:
        """A copy of up to ``n_rows`` rows in key order, so that every prefix is a uniform sample too."""
        order = np.argsort(self._keys[: self._size], kind="stable")[:n_rows]
        drawn = buffer(len(order), self._rows.shape[1], self._rows)
        return torch.index_select(self._rows, 0, on_device_of(drawn, order), out=drawn)
