"""Rows of a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.columns import as_tensor, is_array
from ..units.excerpts import Excerpt
from .base import Features, Modality

EXTREME = 0.2


@dataclass(frozen=True, eq=False)
class Tabular(Modality):
    """Rows of numbers: an array, a tensor, or a DataFrame whose columns are picked by name.

    Args:
        feature_names: The columns, in the order that the model takes them.
        baseline: What a removed column becomes: one number, or one a column. Give the columns' means
            unless the table is standardised.

    Example:
        >>> modality = Tabular(["age", "income"], baseline=[41.0, 52_000.0])
    """

    feature_names: Sequence[str]
    _: KW_ONLY
    baseline: Any = 0.0

    remembered = ("baseline",)

    def _values(self, example: Any) -> Tensor:
        example = (
            example[0]
            if isinstance(example, tuple) and len(example) == 1 and is_array(example[0])
            else example
        )
        example = example.to_dict() if isinstance(example, pd.Series) else example
        if isinstance(example, Mapping):
            if missing := [name for name in self.feature_names if name not in example]:
                raise ValueError(f"The table lacks the columns {missing}. It has {list(example)}.")
            if texts := [name for name in self.feature_names if isinstance(example[name], str)]:
                raise ValueError(f"The columns {texts} hold text. Encode them as numbers first.")
            example = [example[name] for name in self.feature_names]
        values = as_tensor(example)
        if values.shape != (len(self.feature_names),):
            raise ValueError(
                f"Tabular has {len(self.feature_names)} feature names, but a row has shape {tuple(values.shape)}. "
                "Pass a table (rows, columns) and one name a column."
            )
        return values if values.is_floating_point() else values.float()

    def encode(self, examples: Sequence[Any]) -> Tensor:
        return torch.stack([self._values(example) for example in examples])

    def features(self, example: Any) -> Features:
        return Features(list(map(str, self.feature_names)), torch.arange(len(self.feature_names)))

    def blank(self, batch: Batch) -> Tensor:
        rows = batch.inputs[batch.main]
        named = isinstance(self.baseline, Mapping | pd.Series)
        return (self._values(self.baseline) if named else as_tensor(self.baseline)).to(rows).expand_as(rows)

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        pairs = zip(self.feature_names, self._values(example).tolist(), strict=True)
        fields = tuple((str(name), f"{value:.4g}") for name, value in pairs)
        return Excerpt(", ".join(map("=".join, fields)), kind="record", fields=fields)

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]]:
        """A row's words are its columns that lie in the top or bottom fifth, as in "high age"."""
        table = [self._values(example).tolist() for example in ordinary]
        lows, highs = np.nanquantile(table, [EXTREME, 1 - EXTREME], axis=0)

        def read(example: Any) -> Iterable[str]:
            for name, value, low, high in zip(
                self.feature_names, self._values(example).tolist(), lows, highs, strict=True
            ):
                if (value <= low) != (value >= high):
                    yield f"{'low' if value <= low else 'high'} {name}"

        return read
