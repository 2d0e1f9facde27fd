"""Reading a data set so that an example is the same every time, also under random augmentation."""

import random
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import get_worker_info

from .columns import unbatch

_seeding = threading.RLock()


@contextmanager
def _seeded(index: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch for one example, and restore them afterwards."""
    seed = zlib.crc32(str(index).encode())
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


@dataclass(frozen=True, eq=False)
class Draws:
    """A data set whose random choices depend only on each example's index.

    Attributes:
        collate_fn: A loader's own, which may pad or tokenise. It may also sort, so it gets one example at a time.
        worker_init_fn: A loader's own.
        offset: The index of the first example, where the data set is one shard of several.
    """

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    worker_init_fn: Callable[[int], None] | None = None
    offset: int = 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        with _seeded(self.offset + index):
            item = self.dataset[index]
            if self.collate_fn is None:
                return item
            batch = unbatch(self.collate_fn([item]), 1)
        if len(batch) != 1:
            raise ValueError("The loader's collate_fn must keep one example a row, batch first.")
        return batch[0]

    def start_worker(self, worker: int) -> None:
        """The user's code expects its own data set in ``get_worker_info()``, which is a frozen object."""
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)


def contents(item: Any) -> Iterator[bytes]:
    """The bytes of the numbers, texts, arrays and pictures in an item."""
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, Tensor) and item.layout == torch.strided:
        yield item.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
        yield item.tobytes()
    elif isinstance(item, Image.Image):
        # A picture that comes straight from a file is not decoded here.
        yield repr(item.size).encode() if item.format else item.tobytes()
    elif isinstance(item, str | int | float):
        yield ascii(item).encode()
    elif isinstance(item, list | tuple) and item and isinstance(item[0], int | float):
        yield ascii([part for part in item if isinstance(part, int | float)]).encode()
    elif isinstance(item, list | tuple):
        for part in item:
            yield from contents(part)


def checksum(item: Any) -> int:
    return zlib.crc32(b"".join(contents(item)))
