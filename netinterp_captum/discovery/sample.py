"""A bounded, uniform sample of rows that does not depend on the order in which they arrive."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..base.roles import ORDINARY
from ..base.tensors import on_device_of
from ..graph.dense import buffer

MAX_ROWS = 65_536
MAX_BYTES = 768 * 2**20


class RowSample:
    """Keeps the rows with the lowest keys, with their roles and their examples' contents, on their device."""

    def __init__(self, like: Tensor, share: float = 1.0) -> None:
        capacity = max(1, int(share * min(MAX_ROWS, MAX_BYTES // (4 * like.shape[1]))))
        self._rows = buffer(capacity, like.shape[1], like)
        self._keys = np.full(capacity, np.iinfo(np.uint64).max)
        self._contents = np.zeros(capacity, np.uint64)
        self._roles = np.full(capacity, ORDINARY)
        self._bar = self._keys[0]
        self._size = 0

    def offer(self, rows: Tensor, keys: np.ndarray, contents: np.ndarray, roles: np.ndarray | None) -> None:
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
        self._keys[slots], self._contents[slots] = keys[entering], contents[entering]
        self._roles[slots] = ORDINARY if roles is None else roles[entering]
        self._rows.index_copy_(
            0, on_device_of(self._rows, slots), rows[on_device_of(rows, entering)].to(self._rows.device)
        )
        self._size = min(capacity, self._size + len(entering))

    def state(self) -> dict[str, np.ndarray]:
        held = slice(self._size)
        return {
            "rows": self._rows[held].cpu().numpy(),
            "keys": self._keys[held],
            "contents": self._contents[held],
            "roles": self._roles[held],
        }

    def _order(self, n_rows: int | None) -> np.ndarray:
        return np.argsort(self._keys[: self._size], kind="stable")[:n_rows]

    def draw(self, n_rows: int | None = None) -> Tensor:
        """A copy of up to ``n_rows`` rows in key order, so that every prefix is a uniform sample too."""
        order = self._order(n_rows)
        drawn = buffer(len(order), self._rows.shape[1], self._rows)
        return torch.index_select(self._rows, 0, on_device_of(drawn, order), out=drawn)


def draw_together(
    samples: Sequence[RowSample], n_rows: int, is_wanted: Callable[[np.ndarray], np.ndarray]
) -> tuple[Tensor, Tensor]:
    """One uniform sample of all that the samples were offered, in key order on the CPU, and its roles.

    ``is_wanted`` says, from their examples' contents, which rows may be drawn.
    """
    bar = min(sample._keys.max() for sample in samples)  # Above it, a full sample has let rows go.
    keys = np.concatenate([sample._keys[: sample._size] for sample in samples])
    contents = np.concatenate([sample._contents[: sample._size] for sample in samples])
    eligible = (keys <= bar) & is_wanted(contents)
    count, slots = min(n_rows, int(eligible.sum())), np.lexsort((keys, ~eligible)).argsort()
    rows, roles = buffer(count, samples[0]._rows.shape[1], samples[0]._rows[:0].cpu()), np.empty(count, int)
    for sample in samples:
        own, slots = slots[: sample._size], slots[sample._size :]
        held = np.flatnonzero(own < count)
        for block in np.array_split(held, 1 + len(held) // 256):
            rows[own[block]] = sample._rows[on_device_of(sample._rows, block)].cpu()
        roles[own[held]] = sample._roles[held]
    return rows, torch.from_numpy(roles)
