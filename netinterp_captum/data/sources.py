"""Random access to data in any form that users hold it in."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from .columns import Columns, detached, is_array, is_columns, unbatch
from .seeded_dataset import SeededDataset


def indexed_items(data: Any, batched: bool | None, of_lists: bool) -> tuple[Any, np.ndarray]:
    """The data as a sequence of items, and the places of those in use: a loader's sampler may leave some out."""
    if isinstance(data, DataLoader) and data.batch_size is None and isinstance(data.sampler, BatchSampler):
        data = DataLoader(data.dataset, batch_sampler=data.sampler, num_workers=data.num_workers)
    if isinstance(data, DataLoader) and data.batch_sampler is not None and _is_indexed(data.dataset):
        drawn = data.sampler if data.batch_size else itertools.chain.from_iterable(data.batch_sampler)
        collate_fn = None if data.collate_fn is default_collate else data.collate_fn
        items: Any = data.dataset
        if collate_fn is not None or data.num_workers or not _is_only_storage(items):
            items = SeededDataset(items, collate_fn, data.worker_init_fn, data.num_workers)
        return items, np.unique(np.fromiter(drawn, int))
    items = _items(data, batched, of_lists)
    return items, np.arange(len(items))


def _items(data: Any, batched: bool | None, of_lists: bool) -> Any:
    if isinstance(data, Mapping) and any(hasattr(part, "column_names") for part in data.values()):
        raise TypeError(
            f"The data holds the splits {list(data)}. Pass one, as in data[{next(iter(data))!r}]."
        )
    if isinstance(data, pd.DataFrame):
        if not data.columns.is_unique:
            repeated = list(data.columns[data.columns.duplicated()])
            raise ValueError(f"The table has several columns named {repeated}. Give each its own name.")
        return data.to_dict("records")
    if isinstance(data, pd.Series):
        return data.tolist()
    if is_columns(data):
        return Columns(data)
    if hasattr(data, "__len__") and _is_indexed(data):
        return data if _is_only_storage(data) else SeededDataset(data)
    # The rest may be readable only once, or in another order each time. A generator may also refill one buffer.
    items = list(map(detached, data))
    if batched is None and isinstance(data, DataLoader) and data.batch_size is not None:
        batched = True
    elif batched is None:
        batched = bool(items) and not isinstance(data, Dataset) and _looks_batched(items[0], of_lists)
    return [rows[i] for rows in map(unbatch, items) for i in range(len(rows))] if batched else items


def _is_indexed(data: Any) -> bool:
    return hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def _is_only_storage(data: Any) -> bool:
    """Whether reading an example runs none of the user's code."""
    if type(data).__module__ == "datasets.arrow_dataset" and hasattr(data, "format"):
        return bool(data.format["type"] != "custom")  # Hugging Face's data set, unless it has a transform.
    return type(data) in (list, tuple, TensorDataset) or is_array(data)


def are_words(item: Any) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(part, str) for part in item)


def _looks_batched(item: Any, of_lists: bool) -> bool:
    """A generator may yield either. A scalar, a string or a lone vector gives an example away."""
    parts = list(item.values()) if isinstance(item, Mapping) else item if isinstance(item, tuple) else [item]
    if not all(is_array(part) or isinstance(part, list | tuple | Mapping) for part in parts):
        return False
    if of_lists and any(map(are_words, parts[:1])):
        return False
    return any(not is_array(part) or part.ndim > 1 for part in parts)
