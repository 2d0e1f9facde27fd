"""Rows of a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.columns import as_tensor, is_array
from ..units.excerpts import Excerpt
from .base import Features, Modality
from .typical import one_hot_groups, typical_row

EXTREME = 0.2


@dataclass(frozen=True, eq=False)
class Tabular(Modality):
    """Rows of numbers: an array, a tensor, or a DataFrame whose columns are picked by name.

    Args:
        feature_names: The columns, in the order that the model takes them.
        baseline: What a removed column becomes: one number, or one a column. By default it is a typical value
            of the fitted table: the column's median, or the commonest category of one-hot columns.

    Example:
        >>> modality = Tabular(["age", "income"])
    """

    feature_names: Sequence[str]
    _: KW_ONLY
    baseline: Any = None
    _typical: list[float] | None = field(default=None, repr=False)
    _one_hot: list[dict[int, float]] | None = field(default=None, repr=False)
    _fitted_names: list[str] | None = field(default=None, repr=False)
    _is_implied: bool = field(default=False, repr=False)  # The user passed a table and no modality.

    remembered = ("baseline", "_typical", "_one_hot", "_fitted_names", "_is_implied")

    def __post_init__(self) -> None:
        names, fitted = self._names, self._fitted_names
        if fitted is not None and names != fitted and sorted(names) == sorted(fitted):
            raise ValueError(
                f"The fit gave the model its columns in the order {fitted}. Name them in that order."
            )

    @cached_property
    def _names(self) -> list[str]:
        return list(map(str, self.feature_names))

    @classmethod
    def implied(cls, columns: Sequence[str]) -> "Tabular":
        """The modality of a table that the user passed without one."""
        return cls(columns, _is_implied=True)

    def saved_settings(self) -> dict[str, Any]:
        baseline = self.baseline
        if isinstance(baseline, Mapping | pd.Series):  # It may have columns that the model never reads.
            baseline = {name: value for name, value in baseline.items() if str(name) in self._names}
        return super().saved_settings() | {"baseline": baseline}

    def fitted_to(self, table: np.ndarray) -> "Tabular":
        """This modality with the typical values of some ``(rows, columns)`` of the fitted table."""
        groups = one_hot_groups(table)
        fitted = replace(
            self, _typical=typical_row(table, groups), _one_hot=groups, _fitted_names=self._names
        )
        return fitted._taking(self._intake)

    def _values(self, example: Any) -> Tensor:
        example = (
            example[0]
            if isinstance(example, tuple) and len(example) == 1 and is_array(example[0])
            else example
        )
        example = example.to_dict() if isinstance(example, pd.Series) else example
        if isinstance(example, Mapping):
            record, names = {str(key): value for key, value in example.items()}, self._names
            if missing := [name for name in names if name not in record]:
                raise ValueError(f"The table lacks the columns {missing}. It has {list(example)}.")
            if texts := [name for name in names if isinstance(record[name], str)]:
                raise ValueError(f"The columns {texts} hold text. Encode them as numbers first.")
            example = [record[name] for name in names]
        values = as_tensor(example, self._intake.dtype)
        if values.shape != (len(self.feature_names),):
            raise ValueError(
                f"Tabular has {len(self.feature_names)} feature names, but a row has shape {tuple(values.shape)}. "
                "Pass a table (rows, columns) and one name a column."
            )
        return values if values.is_floating_point() else values.to(self._intake.dtype or torch.float32)

    def encode(self, examples: Sequence[Any]) -> Tensor:
        return torch.stack([self._values(example) for example in examples])

    def features(self, example: Any) -> Features:
        """In a one-hot group, the column that is on stands for the whole group, so that removal leaves a valid row."""
        index = torch.arange(len(self.feature_names))
        if self.baseline is None and self._one_hot:
            values = self._values(example).tolist()
            for group in self._one_hot:
                active = [column for column, threshold in group.items() if values[column] > threshold]
                if len(active) == 1:
                    index[list(group)] = active[0]
        return Features(self._names, index)

    def blank(self, batch: Batch) -> Tensor:
        rows = batch.inputs[batch.main]
        baseline = self._typical if self.baseline is None else self.baseline
        if baseline is None:
            raise ValueError("This Tabular has seen no table, so it knows no typical values. Pass baseline=.")
        if isinstance(baseline, Mapping | pd.Series):
            return self._values(baseline).to(rows).expand_as(rows)
        return as_tensor(baseline, rows.dtype).to(rows).expand_as(rows)

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        pairs = zip(self.feature_names, self._values(example).tolist(), strict=True)
        fields = tuple((str(name), f"{value:.4g}") for name, value in pairs)
        return Excerpt(", ".join(map("=".join, fields)), kind="record", fields=fields)

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]] | None:
        """A row's words are its columns that lie in the top or bottom fifth, as in "high age"."""
        if self._is_implied and all(name.isdecimal() for name in self._names):
            return None
        table = [self._values(example).tolist() for example in ordinary]
        lows, highs = np.nanquantile(table, [EXTREME, 1 - EXTREME], axis=0)

        def read(example: Any) -> Iterable[str]:
            for name, value, low, high in zip(
                self.feature_names, self._values(example).tolist(), lows, highs, strict=True
            ):
                if (value <= low) != (value >= high):
                    yield f"{'low' if value <= low else 'high'} {name}"

        return read
