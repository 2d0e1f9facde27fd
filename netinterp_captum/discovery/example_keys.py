"""Sampling keys that follow from an example's content, so that no sample depends on the order of the data."""

from collections import Counter

import numpy as np

from ..base.sampling import shuffle_keys

# Each further copy of an example has its keys moved on by the golden ratio of their range, which spreads them evenly.
COPY_STEP = np.uint64(0x9E3779B97F4A7C15)
MIN_HELD_OUT = 24


def row_keys(contents: np.ndarray, copies: np.ndarray, places: np.ndarray | int) -> np.ndarray:
    """A key for each row, from its example's content and copy number and its place among that example's rows."""
    return shuffle_keys(contents, places) + copies * COPY_STEP


class ExampleKeys:
    """Each example's *content*, a 64-bit hash of its inputs, and which copy of that content it is."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._chunks = [np.empty((3, 0), np.uint64)]

    def __len__(self) -> int:
        return self._counts.total()

    def n_copies(self, contents: np.ndarray) -> np.ndarray:
        return np.array([self._counts[content] for content in contents.tolist()], np.uint64)

    def add(self, indices: np.ndarray, contents: np.ndarray) -> np.ndarray:
        """Returns each example's copy number."""
        copies = np.empty(len(contents), np.uint64)
        for place, content in enumerate(contents.tolist()):
            copies[place] = self._counts[content]
            self._counts[content] += 1
        self._chunks.append(np.stack([indices.astype(np.uint64), contents, copies]))
        return copies

    def table(self) -> np.ndarray:
        """``(3, examples)``: the indices in ascending order, the contents, and the copy numbers."""
        if len(self._chunks) > 1:
            table = np.concatenate(self._chunks, 1)
            self._chunks = [table[:, table[0].argsort()]]
        return self._chunks[0]

    def keys(self, indices: np.ndarray) -> np.ndarray:
        """A sampling key for each of these examples."""
        added, contents, copies = self.table()
        places = added.searchsorted(indices.astype(np.uint64))
        return row_keys(contents[places], copies[places], 0)

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices and contents of up to ``count`` distinct examples. Those with the fewest copies come first."""
        indices, contents, _ = self.table()
        contents, firsts, copies = np.unique(contents, return_index=True, return_counts=True)
        chosen = np.lexsort((shuffle_keys(contents, 2**23), copies))[:count]
        return indices[firsts[chosen]].astype(np.int64), contents[chosen]

    @property
    def n_to_hold_out(self) -> int:
        """A tenth of the distinct examples, or up to a fifth of a few."""
        count = len(self._counts)
        return max(count // 10, min(MIN_HELD_OUT, count // 5), int(count > 1))
