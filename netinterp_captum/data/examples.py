"""Data as users hold it, as numbered examples with labels."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from ..base.labels import listed, plain
from ..base.processes import ALONE, Processes
from .columns import Columns, detached, is_array, is_columns, unbatch
from .draws import Draws, checksum, contents

LABEL_KEYS = ("label", "labels")
N_REREAD = 8
MAX_HELD_BYTES = 2 * 2**30


def _changing(index: int) -> ValueError:
    return ValueError(
        f"The data set gives another example {index} each time it is read, so a prototype would not be the example "
        "that got its score. Turn its augmentation off, or let it draw from the global generator of random, "
        "numpy.random or torch, which are seeded for each example."
    )


def _is_only_storage(data: Any) -> bool:
    """Whether reading an example runs none of the user's code."""
    if type(data).__module__ == "datasets.arrow_dataset" and hasattr(data, "format"):
        return bool(data.format["type"] != "custom")  # Hugging Face's data set, unless it has a transform.
    return type(data) in (list, tuple, TensorDataset) or is_array(data)


def _are_words(item: Any) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(part, str) for part in item)


def _looks_batched(item: Any, of_lists: bool) -> bool:
    """A generator may yield either. A scalar, a string or a lone vector gives an example away."""
    parts = list(item.values()) if isinstance(item, Mapping) else item if isinstance(item, tuple) else [item]
    if not all(is_array(part) or isinstance(part, list | tuple | Mapping) for part in parts):
        return False
    if of_lists and any(map(_are_words, parts[:1])):
        return False
    return any(not is_array(part) or part.ndim > 1 for part in parts)


@dataclass(frozen=True, eq=False)
class Examples:
    """Random access to examples by the index that they have in the user's data.

    Attributes:
        items: Indexed by example; an item may still hold its label.
        indices: The examples in use. A loader's sampler may leave some out.
        last_is_label: Whether a tuple's last part is the label. With None, a ``Feed`` settles that.
        labels: Labels given apart from the data, which win over those in it.
        num_workers: How many processes read a data set.
        offset: The index of the first item, where the data is one shard of several.
        keeps_targets: Whether tokenised ``labels`` stay in their example.
        checksums: Of the examples that a data set has given so far, by their index in it.
    """

    items: Any
    indices: np.ndarray
    last_is_label: bool | None = False
    labels: Sequence[Any] | None = None
    num_workers: int = 0
    offset: int = 0
    keeps_targets: bool = False
    checksums: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Any, labels: Any = None, of_lists: bool = False) -> "Examples":
        return cls.shard(data, labels, ALONE, of_lists=of_lists)

    @classmethod
    def shard(
        cls,
        data: Any,
        labels: Any,
        processes: Processes,
        last_is_label: bool | None = None,
        batched: bool | None = None,
        of_lists: bool = False,
    ) -> "Examples":
        """This rank's data, numbered so that no index is on two processes. ``of_lists``: examples are word lists."""
        own = cls._gather(data, labels, last_is_label, batched, of_lists)
        if processes.size > 1 and isinstance(getattr(data, "sampler", None), DistributedSampler):
            # The indices are the whole data set's already, but the sampler repeats some to even out the shards.
            shards = processes.exchange(own.indices)
            own = replace(
                own, indices=np.setdiff1d(own.indices, np.concatenate([[], *shards[: processes.rank]]))
            )
        else:
            offset = sum(processes.exchange(len(own.items))[: processes.rank])
            own = replace(own, indices=own.indices + offset, offset=offset)
            if isinstance(own.items, Draws):
                own = replace(own, items=replace(own.items, offset=offset))
        if not any(processes.exchange(len(own))):
            raise ValueError(
                "The data is empty. Pass at least one example; a generator may be used up already."
            )
        return own._repeatable()

    def _repeatable(self) -> "Examples":
        """A data set with a random generator of its own is read once and held in memory, as a generator is."""
        if not isinstance(self.items, Draws):
            return self
        places = (self.indices - self.offset).tolist()
        for place in places[:: 1 + len(places) // N_REREAD]:
            item = self.items[place]
            first_reading = checksum(item)
            if checksum(self.items[place]) != first_reading:
                break
        else:
            return self
        if len(places) * sum(map(len, contents(item))) > MAX_HELD_BYTES:
            raise _changing(place + self.offset)
        held: list[Any] = [None] * len(self.items)
        for place in places:
            held[place] = detached(self.items[place])
        return replace(self, items=held, num_workers=0)

    @classmethod
    def _gather(
        cls, data: Any, labels: Any, last_is_label: bool | None, batched: bool | None, of_lists: bool
    ) -> "Examples":
        if isinstance(data, str | os.PathLike) or not (
            isinstance(data, Iterable) or hasattr(data, "__getitem__")
        ):
            data = [data]
        if isinstance(data, Mapping) and any(hasattr(part, "column_names") for part in data.values()):
            raise TypeError(
                f"The data holds the splits {list(data)}. Pass one, as in data[{next(iter(data))!r}]."
            )
        holds_labels = isinstance(data, DataLoader | Dataset | Iterator)
        if (
            isinstance(data, DataLoader)
            and data.batch_size is None
            and isinstance(data.sampler, BatchSampler)
        ):
            data = DataLoader(data.dataset, batch_sampler=data.sampler, num_workers=data.num_workers)
        indices, num_workers = None, 0
        if (
            isinstance(data, DataLoader)
            and data.batch_sampler is not None
            and not isinstance(data.dataset, IterableDataset)
        ):
            drawn = data.sampler if data.batch_size else itertools.chain.from_iterable(data.batch_sampler)
            indices = np.unique(np.fromiter(drawn, int))
            collate_fn = None if data.collate_fn is default_collate else data.collate_fn
            items: Any = data.dataset
            if collate_fn is not None or data.num_workers or not _is_only_storage(items):
                items, num_workers = Draws(items, collate_fn, data.worker_init_fn), data.num_workers
        elif isinstance(data, pd.DataFrame):
            if not data.columns.is_unique:
                repeated = list(data.columns[data.columns.duplicated()])
                raise ValueError(f"The table has several columns named {repeated}. Give each its own name.")
            items = data.to_dict("records")
        elif isinstance(data, pd.Series):
            items = data.tolist()
        elif is_columns(data):
            items = Columns(data)
        elif (
            hasattr(data, "__len__")
            and hasattr(data, "__getitem__")
            and not isinstance(data, IterableDataset)
        ):
            items = data if _is_only_storage(data) else Draws(data)
        else:  # It may be readable only once, or in another order each time, so its items are kept.
            items = list(map(detached, data))  # Copies, since a generator may refill one buffer.
            if batched is None:
                batched = isinstance(data, DataLoader) and data.batch_size is not None
                batched |= (
                    not isinstance(data, Dataset) and bool(items) and _looks_batched(items[0], of_lists)
                )
            if batched:
                items = [rows[i] for rows in map(unbatch, items) for i in range(len(rows))]
        indices = np.arange(len(items)) if indices is None else indices
        if last_is_label is None and not (holds_labels and len(indices)):
            last_is_label = False
        if last_is_label is None and of_lists and _are_words(items[int(indices[0])]):
            last_is_label = False
        return cls(items, indices, last_is_label, listed(labels, data, len(items)), num_workers)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, self.indices)

    def __getitem__(self, index: int) -> Any:
        index = int(index) - self.offset
        return self._separate([index], [self.items[index]])[0][0]

    def read(self, groups: Sequence[np.ndarray]) -> Iterator[tuple[list[Any], list[Any]]]:
        """The examples and the labels of each group of indices."""
        lists = [(group - self.offset).tolist() for group in groups]
        if self.num_workers:
            fetched: Iterable[Any] = DataLoader(
                self.items,
                batch_sampler=lists,
                collate_fn=list,
                num_workers=self.num_workers,
                worker_init_fn=self.items.start_worker,
            )
        else:
            fetched = ([self.items[index] for index in group] for group in lists)
        return map(self._separate, lists, fetched)

    def _separate(self, indices: Sequence[int], items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        examples, labels = [], []
        for row, index in enumerate(indices):
            item, label = items[row], None
            if isinstance(self.items, Draws):
                reading = checksum(item)
                if self.checksums.setdefault(index, reading) != reading:
                    raise _changing(index + self.offset)
            if self.last_is_label and isinstance(item, tuple | list) and len(item) > 1:
                item, label = item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
            elif isinstance(item, Mapping) and not (
                self.keeps_targets and {"input_ids", "labels"} <= set(item)
            ):
                label = next((value for key, value in item.items() if str(key).lower() in LABEL_KEYS), None)
                item = {key: value for key, value in item.items() if str(key).lower() not in LABEL_KEYS}
            examples.append(item)
            labels.append(plain(label) if self.labels is None else self.labels[int(index)])
        return examples, labels
