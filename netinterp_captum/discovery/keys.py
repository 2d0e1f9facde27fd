"""Random keys that follow from an example's content, so that no sample depends on the order of the data."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from ..base.shuffling import shuffle_keys

# Each further copy of an example has its keys moved on by the golden ratio of their range, which spreads them evenly.
COPY_STEP = np.uint64(0x9E3779B97F4A7C15)
FEWEST_HELD_OUT = 24


class ExampleKeys:
    """Each example's *content*, a 64-bit hash of its inputs, and which copy of that content it is."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._chunks = [np.empty((3, 0), np.uint64)]  # Indices, contents and copies.
        self._is_sorted = True

    def __len__(self) -> int:
        return sum(chunk.shape[1] for chunk in self._chunks)

    def copies_so_far(self, contents: np.ndarray) -> np.ndarray:
        return np.array([self._counts[content] for content in contents.tolist()], np.uint64)

    def add(self, indices: np.ndarray, contents: np.ndarray) -> np.ndarray:
        """Returns each example's copy number."""
        copies = np.empty(len(contents), np.uint64)
        for place, content in enumerate(contents.tolist()):
            copies[place] = self._counts[content]
            self._counts[content] += 1
        self._chunks.append(np.stack([indices.astype(np.uint64), contents, copies]))
        self._is_sorted = False
        return copies

    def _table(self) -> np.ndarray:
        if not self._is_sorted:
            table = np.concatenate(self._chunks, 1)
            self._chunks, self._is_sorted = [table[:, table[0].argsort()]], True
        return self._chunks[0]

    def state(self) -> dict[str, np.ndarray]:
        return {"example_keys": np.ascontiguousarray(self._table()[:2])}

    def absorb(self, state: Mapping[str, np.ndarray]) -> None:
        self.add(*state["example_keys"])

    def lookup(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The contents and copy numbers of examples that have been added."""
        table = self._table()
        return tuple(table[1:, table[0].searchsorted(indices.astype(np.uint64))])

    def order(self, indices: np.ndarray) -> np.ndarray:
        """A key for each example. The lowest keys form a uniform sample."""
        return row_keys(*self.lookup(indices), 0)

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices and contents of up to ``count`` unlike examples. Those with the fewest copies come first."""
        indices, contents, _ = self._table()
        contents, firsts, copies = np.unique(contents, return_index=True, return_counts=True)
        chosen = np.lexsort((shuffle_keys(contents, 2**23), copies))[:count]
        return indices[firsts[chosen]].astype(np.int64), contents[chosen]

    @property
    def n_to_hold_out(self) -> int:
        """A tenth of the unlike examples, or up to a fifth of a few."""
        count = len(self._counts)
        return max(count // 10, min(FEWEST_HELD_OUT, count // 5), int(count > 1))


def row_keys(contents: np.ndarray, copies: np.ndarray, places: np.ndarray | int) -> np.ndarray:
    """A key for each row, from its example's content and copy number and its place among that example's rows."""
    return shuffle_keys(contents, places) + copies * COPY_STEP
