"""Rows of a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.columns import as_tensor, is_array
from ..units.excerpts import Excerpt
from .base import Features, Modality

EXTREME = 0.2  # The share of rows in which a column counts as high, and as low.
MAX_LEVELS = 20  # A column with more distinct values than this holds amounts.


@dataclass(frozen=True, eq=False)
class Tabular(Modality):
    """Rows of numbers: an array, a tensor, or a DataFrame whose columns are picked by name.

    Typical values are found on up to 4,096 of the fitted rows, and saved with the fit. A column with up to 20
    distinct values takes its commonest one, if that is more than twice as frequent as the median. Adjacent one-hot
    columns form a group: the column that is on gets the group's score, and removing it changes the category.

    Args:
        feature_names: The columns, in the order that the model takes them.
        baseline: What a removed column becomes: one number, or one for each column. By default it is a typical value
            of the fitted table: the column's median, or the commonest category of one-hot columns.

    Example:
        >>> modality = Tabular(["age", "income"])
    """

    feature_names: Sequence[str]
    _: KW_ONLY
    baseline: Any = None

    remembered = ("baseline", "_typical", "_one_hot", "_fitted_names", "_is_implied")
    # What fitted_to() learns of the table.
    _typical: ClassVar[list[float] | None] = None
    _one_hot: ClassVar[list[dict[int, float]] | None] = None
    _fitted_names: ClassVar[list[str] | None] = None
    _is_implied = False

    @cached_property
    def _names(self) -> list[str]:
        return list(map(str, self.feature_names))

    @classmethod
    def implied(cls, columns: Sequence[str]) -> "Tabular":
        """The modality of a table that the user passed without one."""
        return cls(columns)._with(_is_implied=True)

    def saved_settings(self) -> dict[str, Any]:
        baseline = self.baseline
        if isinstance(baseline, Mapping | pd.Series):  # It may have columns that the model never reads.
            baseline = {name: value for name, value in baseline.items() if str(name) in self._names}
        return super().saved_settings() | {"baseline": baseline}

    def restored(self, saved: Mapping[str, Any]) -> "Tabular":
        fitted = saved.get("_fitted_names")
        if fitted is not None and self._names != fitted and sorted(self._names) == sorted(fitted):
            raise ValueError(
                f"The fit gave the model its columns in the order {fitted}. Name them in that order."
            )
        return super().restored(saved)

    def fitted_to(self, table: np.ndarray) -> "Tabular":
        """This modality with the typical values of some ``(rows, columns)`` of the fitted table."""
        groups = _one_hot_groups(table)
        return self._with(_typical=_typical_row(table, groups), _one_hot=groups, _fitted_names=self._names)

    def _values(self, example: Any) -> Tensor:
        if isinstance(example, tuple) and len(example) == 1 and is_array(example[0]):
            example = example[0]
        example = example.to_dict() if isinstance(example, pd.Series) else example
        if isinstance(example, Mapping):
            record = {str(key): value for key, value in example.items()}
            missing = [name for name in self._names if name not in record]
            if missing:
                raise ValueError(f"The table lacks the columns {missing}. It has {list(record)}.")
            texts = [name for name in self._names if isinstance(record[name], str)]
            if texts:
                raise ValueError(f"The columns {texts} hold text. Encode them as numbers first.")
            example = [record[name] for name in self._names]
        values = as_tensor(example, self._intake.dtype)
        if values.shape != (len(self.feature_names),):
            raise ValueError(
                f"Tabular has {len(self.feature_names)} feature names, but a row has shape {tuple(values.shape)}. "
                "Pass a table (rows, columns) and one name for each column."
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
            values = self._values(example).tolist()
            for name, value, low, high in zip(self._names, values, lows, highs, strict=True):
                if (value <= low) != (value >= high):
                    yield f"{'low' if value <= low else 'high'} {name}"

        return read


def _typical_value(column: np.ndarray) -> float:
    """The lower median, which is a value that occurs. A rare level gives way to the commonest one."""
    levels, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if not len(levels):
        return np.nan
    middle = np.searchsorted(counts.cumsum(), counts.sum() / 2)
    is_rare = len(levels) <= MAX_LEVELS and 2 * counts[middle] < counts.max()
    return float(levels[counts.argmax() if is_rare else middle])


def _one_hot_groups(table: np.ndarray) -> list[dict[int, float]]:
    """Runs of two-valued columns of which no row has two on. Each maps its columns to the value above which they are.

    The two values need not be 0 and 1, since a table may be standardised after it is encoded.
    """
    lows, highs = table.min(0), table.max(0)
    is_flag = ((table == lows) | (table == highs)).all(0) & ((lows < highs) | (highs == 0))
    thresholds = np.where(lows < highs, (lows + highs) / 2, 0.5)
    is_on = table > thresholds

    def run_from(start: int) -> tuple[int, bool]:
        """Where the run ends, and whether every row has one of its columns on."""
        end, covered = start, np.zeros(len(table), bool)
        while end < len(is_flag) and is_flag[end] and not (covered & is_on[:, end]).any():
            covered |= is_on[:, end]
            end += 1
        return end, bool(covered.all())

    groups, start = [], 0
    while start < len(is_flag):
        end, is_complete = run_from(start)
        # A rare flag may stand before a complete group, whose first columns it never meets.
        if not is_complete:
            end = next((later for later in range(start + 1, end) if run_from(later)[1]), end)
        if end - start > 1:
            groups.append({column: float(thresholds[column]) for column in range(start, end)})
        start = max(end, start + 1)
    return groups


def _typical_row(table: np.ndarray, groups: list[dict[int, float]]) -> list[float]:
    """A valid row: each column's typical value, and each one-hot group's commonest category."""
    row = np.array([_typical_value(column) for column in table.T])
    for columns in map(list, groups):
        patterns, counts = np.unique(table[:, columns], axis=0, return_counts=True)
        row[columns] = patterns[counts.argmax()]
    return list(row.tolist())
