"""Taking batches apart into examples, and putting examples together into batches."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor


class DifferentShapes(ValueError):
    """The examples cannot be stacked into one batch."""


def is_array(value: Any) -> bool:
    return value.ndim > 0 if isinstance(value, (Tensor, np.ndarray)) else bool(sparse.issparse(value))


def with_arrays(item: Any) -> Any:
    """A tuple's lists of numbers, such as token ids and their mask, as arrays."""
    if not isinstance(item, tuple):
        return item
    return tuple(
        np.array(part) if isinstance(part, list) and all(isinstance(x, Number) for x in part) else part
        for part in item
    )


def is_columns(value: Any) -> bool:
    """Whether ``value`` holds the examples along its arrays, as opposed to listing them one by one."""
    if isinstance(value, tuple):
        return bool(value) and all(is_array(part) or isinstance(part, Mapping) for part in value)
    return is_array(value) or isinstance(value, Mapping)


def _length(column: Any) -> int:
    if isinstance(column, Mapping):
        return len(Columns(column))
    return int(column.shape[0]) if is_array(column) else len(column)


def _row(column: Any, index: int) -> Any:
    if isinstance(column, Mapping):
        return {key: _row(part, index) for key, part in column.items()}
    if sparse.issparse(column):
        return column[[index]].toarray()[0]
    return column[index] if is_array(column) or isinstance(column, Sequence) else column


class Columns(Sequence[Any]):
    """An array, or a tuple or mapping of columns, as a sequence of examples. Scalars go to every example."""

    def __init__(self, columns: Any) -> None:
        self.columns = columns
        parts = columns if isinstance(columns, tuple) else [columns]
        parts = list(columns.values()) if isinstance(columns, Mapping) else parts
        lengths = [_length(part) for part in parts if is_array(part) or isinstance(part, Sequence | Mapping)]
        if len(set(lengths)) != 1:
            raise ValueError(
                f"The inputs have different lengths, {lengths}. Each must have one example in each row; pass "
                "what all examples share as additional_forward_args."
            )
        self.length = lengths[0]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.columns, tuple):
            return tuple(_row(column, index) for column in self.columns)
        return _row(self.columns, index)


def unbatch(batch: Any, size: int | None = None) -> Sequence[Any]:
    """The examples in what a loader or a generator yields."""
    if isinstance(batch, tuple | list) and all(
        is_array(x) or isinstance(x, Mapping | tuple | list) for x in batch
    ):
        parts = [Columns(x) if is_columns(x) else x for x in batch]
        if size is None or all(len(part) == size for part in parts):
            return Columns(tuple(parts))
    return Columns(batch) if is_columns(batch) else batch


def is_table_row(example: Any) -> bool:
    """Whether the example is a record of single numbers."""
    if isinstance(example, pd.Series):
        example = example.to_dict()
    return isinstance(example, Mapping) and all(
        isinstance(value, Number | np.bool_) for value in example.values()
    )


def as_tensor(value: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor stays as it is. NumPy's and Python's float64 becomes ``dtype``, by default PyTorch's."""
    if isinstance(value, Tensor):
        return value
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The model needs tensors, but an example is a {type(value).__name__}. Pass a modality that encodes "
            "it: Text(tokenizer), BagOfWords(vectorizer), Images(preprocess), Tabular(names) or your own."
        )
    tensor = torch.from_numpy(array)
    return tensor.to(dtype or torch.get_default_dtype()) if array.dtype == np.float64 else tensor


def collate(examples: Sequence[Any], dtype: torch.dtype | None = None) -> Any:
    """Stack examples into a tensor, or a tuple or mapping of tensors. A record of numbers is one vector."""
    first = examples[0]
    if isinstance(first, Mapping):
        for example in examples:
            if example.keys() != first.keys():
                raise ValueError(
                    f"The examples have different fields, {list(first)} and {list(example)}. Give all the same."
                )
        if is_table_row(first):
            return as_tensor([[float(example[key]) for key in first] for example in examples], dtype)
        keys = [key for key, value in first.items() if not isinstance(value, str)] or list(first)
        return {key: collate([example[key] for example in examples], dtype) for key in keys}
    if isinstance(first, tuple | list) and any(map(is_array, with_arrays(first))):
        return tuple(collate(column, dtype) for column in zip(*examples, strict=True))
    if first is None or isinstance(first, bool):
        if any(example is not first for example in examples):
            raise ValueError(
                f"An input is {first} in some examples and not in others, but one call of the model takes one "
                "value. Make it a tensor, or pass these examples one at a time."
            )
        return first
    tensors = [as_tensor(example, dtype) for example in examples]
    sizes = sorted({tuple(tensor.shape) for tensor in tensors})
    if len(sizes) > 1:
        raise DifferentShapes(
            f"The examples have different shapes, {sizes[:3]}. Pad them, or pass one at a time."
        )
    return torch.stack(tensors)


def shapes(example: Any) -> Any:
    """Examples that agree on this can be stacked. A flag or None is passed once for a batch, so it counts too."""
    if isinstance(example, Mapping):
        if not any(is_array(value) or isinstance(value, list) for value in example.values()):
            return frozenset(example)
        return frozenset((key, shapes(value)) for key, value in example.items())
    if isinstance(example, tuple):
        return tuple(map(shapes, with_arrays(example)))
    if example is None or isinstance(example, bool):
        return example
    return tuple(example.shape) if is_array(example) else ()


def detached(example: Any) -> Any:
    """A copy that neither holds on to nor changes with the data that it was sliced from."""
    if isinstance(example, Mapping):
        return {key: detached(part) for key, part in example.items()}
    if isinstance(example, tuple):
        return tuple(map(detached, example))
    if isinstance(example, list) and example and is_array(example[0]):
        return list(map(detached, example))
    if isinstance(example, Tensor):
        return example.detach().cpu().clone()
    return example.copy() if isinstance(example, np.ndarray) else example
