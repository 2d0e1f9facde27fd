"""The user's data as numbered examples with labels."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ..base.labels import listed, plain
from ..base.processes import ALONE, Processes
from .seeded_dataset import SeededDataset
from .sources import are_words, indexed_items

LABEL_KEYS = ("label", "labels")
SOURCE_KEYS = {"input_ids", "input_features", "input_values", "pixel_values"}  # What an encoder reads.


@dataclass(frozen=True, eq=False)
class Examples:
    """Random access to examples by the index that they have in the user's data.

    Attributes:
        items: An item is an example that may still hold its label.
        indices: The examples in use.
        offset: The index of the first item, where the data is one shard of several.
        labels: One for each item, if they were given apart from the data. They win over those in it.
        last_is_label: Whether a tuple's last part is the label. With None, a ``Feed`` settles that.
        keeps_targets: Whether tokenised ``labels`` stay in their example.
    """

    items: Any
    indices: np.ndarray
    offset: int
    labels: Sequence[Any] | None
    last_is_label: bool | None
    keeps_targets: bool = False

    @classmethod
    def of(
        cls,
        data: Any,
        labels: Any = None,
        of_lists: bool = False,
        last_is_label: bool | None = None,
        batched: bool | None = None,
        processes: Processes = ALONE,
    ) -> "Examples":
        """This rank's data, numbered so that no index is on two ranks. With ``of_lists``, examples are word lists."""
        if isinstance(data, str | os.PathLike) or not (
            isinstance(data, Iterable) or hasattr(data, "__getitem__")
        ):
            data = [data]
        items, places = indexed_items(data, batched, of_lists)
        labels = listed(labels, data, len(items))
        if processes.size > 1 and isinstance(getattr(data, "sampler", None), DistributedSampler):
            # The places are the whole data set's already, but the sampler repeats some to even out the shards.
            earlier = processes.exchange(places)[: processes.rank]
            places, offset = np.setdiff1d(places, np.concatenate([[], *earlier])), 0
        else:
            offset = sum(processes.exchange(len(items))[: processes.rank])
        if not any(processes.exchange(len(places))):
            raise ValueError(
                "The data is empty. Pass at least one example; a generator may be used up already."
            )
        if isinstance(items, SeededDataset):
            items.offset = offset
            items = items.repeatable(places)
        may_hold_labels = isinstance(data, DataLoader | Dataset | Iterator) and len(places)
        if last_is_label is None and (not may_hold_labels or (of_lists and are_words(items[int(places[0])]))):
            last_is_label = False
        return cls(items, places + offset, offset, labels, last_is_label)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, self.indices)

    def __getitem__(self, index: int) -> Any:
        place = int(index) - self.offset
        return self._split(place, self.items[place])[0]

    def given_label(self, index: int) -> Any:
        return None if self.labels is None else self.labels[index - self.offset]

    def read(self, groups: Sequence[np.ndarray]) -> Iterator[tuple[list[Any], list[Any]]]:
        """The examples and the labels of each group of indices."""
        lists = [(group - self.offset).tolist() for group in groups]
        if lists and isinstance(self.items, SeededDataset) and self.items.num_workers:
            fetched = self.items.read_in_workers(lists)
        else:
            fetched = ([self.items[place] for place in places] for places in lists)
        for places, items in zip(lists, fetched, strict=True):
            pairs = list(map(self._split, places, items))
            yield [example for example, _ in pairs], [label for _, label in pairs]

    def _split(self, place: int, item: Any) -> tuple[Any, Any]:
        """An item's example and label."""
        label = None
        if self.last_is_label and isinstance(item, tuple | list) and len(item) > 1:
            item, label = item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
        elif isinstance(item, Mapping) and not (
            self.keeps_targets and "labels" in item and SOURCE_KEYS & set(item)
        ):
            label = next((value for key, value in item.items() if str(key).lower() in LABEL_KEYS), None)
            item = {key: value for key, value in item.items() if str(key).lower() not in LABEL_KEYS}
        return item, plain(label) if self.labels is None else self.labels[place]
