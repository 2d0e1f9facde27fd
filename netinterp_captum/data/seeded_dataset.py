"""Reading a data set so that an example is the same every time, also under random augmentation."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from ..base.hashing import checksum, content_hash, size_in_bytes
from ..base.sampling import subsample
from .columns import detached, unbatch

N_REREAD = 8
MAX_HELD_BYTES = 2 * 2**30

_seeding = threading.RLock()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and restore them afterwards."""
    # A forked worker has one thread, and may have inherited the lock from a thread that held it.
    with _seeding if get_worker_info() is None else nullcontext():
        states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed ^ 1)  # noqa: NPY002  With one seed, NumPy and PyTorch would draw the same bits.
            torch.default_generator.manual_seed(seed)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            torch.set_rng_state(states[2])


@dataclass(eq=False)
class SeededDataset:
    """A data set whose random choices depend only on each example's index. The next three fields are a loader's.

    Attributes:
        collate_fn: It may pad or tokenise. It may also sort, so it gets one example at a time.
        offset: The index of the first example, where the data set is one shard of several.
    """

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    worker_init_fn: Callable[[int], None] | None = None
    num_workers: int = 0
    offset: int = 0
    _hashes: dict[int, int] = field(default_factory=dict)  # Of the items that have been read so far.

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, place: int) -> Any:
        return self._checked(place, self._draw(place))

    def __getitems__(self, places: Sequence[int]) -> list[Any]:
        """What a loader's worker calls. Only the main process can check the items."""
        return [self._draw(place) for place in places]

    def _draw(self, place: int) -> Any:
        with _seeded(checksum(self.offset + place)):
            item = self.dataset[place]
            if self.collate_fn is None:
                return item
            batch = unbatch(self.collate_fn([item]), 1)
        if len(batch) != 1:
            raise ValueError("The loader's collate_fn must keep one example in each row, batch first.")
        return batch[0]

    def _checked(self, place: int, item: Any) -> Any:
        item_hash = content_hash(item)
        if self._hashes.setdefault(place, item_hash) != item_hash:
            raise self._changing(place)
        return item

    def _changing(self, place: int) -> ValueError:
        return ValueError(
            f"The data set gives another example {self.offset + place} each time it is read, so a prototype would not "
            "be the example that got its score. Turn its augmentation off, or let it draw from the global generator "
            "of random, numpy.random or torch, which are seeded for each example."
        )

    def _start_worker(self, worker: int) -> None:
        """The user's code expects its own data set in ``get_worker_info()``, which is a frozen object."""
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def read_in_workers(self, groups: Sequence[list[int]]) -> Iterator[list[Any]]:
        dataset: Any = self  # A loader needs only its methods, and no base class.
        loader = DataLoader(
            dataset,
            batch_sampler=groups,
            collate_fn=list,
            num_workers=self.num_workers,
            worker_init_fn=self._start_worker,
        )
        for places, items in zip(groups, loader, strict=True):
            yield list(map(self._checked, places, items))

    def repeatable(self, places: np.ndarray) -> Any:
        """Itself or, if it has a random generator of its own, a list with one reading of the items at ``places``."""
        for place in subsample(places, N_REREAD).tolist():
            item = self._draw(place)
            if content_hash(item) != content_hash(self._draw(place)):
                if len(places) * size_in_bytes(item) > MAX_HELD_BYTES:
                    raise self._changing(place)
                held = {place: detached(self._draw(place)) for place in places.tolist()}
                return list(map(held.get, range(len(self))))
        return self
