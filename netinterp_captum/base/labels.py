"""Labels as users hold them, read into one typed form: classes, several labels, tags or continuous values."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .text import well_formed

NO_TAG = -100  # PyTorch's ignore_index
MAX_LEVELS = 20  # More distinct fractions than this are amounts, and fewer are grades.
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "?")  # Among numbers only.


def plain(label: Any) -> Hashable:
    """One label as a Python value, with None for a missing one. What could not be shown or saved is refused."""
    if label is None:
        return None
    if isinstance(label, np.datetime64 | np.timedelta64):
        label = pd.Series([label])[0]
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, Set):
        return tuple(sorted(map(plain, label), key=str))
    if isinstance(label, list | tuple):
        parts = tuple(None if tag == NO_TAG else tag for tag in map(plain, label))
        return parts[0] if len(parts) == 1 else parts
    if isinstance(label, Enum | int):
        return label
    if isinstance(label, str):
        return well_formed(label)
    kind = type(label)
    if not isinstance(label, Hashable) or (
        kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
    ):
        raise TypeError(
            f"A label of type {kind.__name__} cannot be shown or saved. Use strings, numbers, enums or dates, or a "
            "list of them for tags or several labels."
        )
    return None if pd.isna(label) else label


def as_text(label: Hashable) -> str:
    if isinstance(label, tuple):
        return f"({', '.join(map(as_text, label))})"
    return label.name if isinstance(label, Enum) else str(label)


def _counts_up(index: pd.Index) -> bool:
    return bool(index.equals(pd.RangeIndex(len(index))))


def _by_index(labels: pd.Series | pd.DataFrame, index: pd.Index) -> pd.Series | pd.DataFrame:
    """Two indexes that hold the same rows belong together. Otherwise one was reset, and the order counts."""
    if labels.index.equals(index) or not index.isin(labels.index).all():
        return labels
    if not labels.index.is_unique:
        raise ValueError(
            "The labels' index has repeated entries and another order than the data's, so the rows cannot be "
            "paired. Give both one index, or pass labels.to_numpy() to pair them by position."
        )
    # Rows numbered 0, 1, 2 may be the original ones, or may have been renumbered after a shuffle or a filter.
    may_be_reset = _counts_up(index) or (_counts_up(labels.index) and len(labels) == len(index))
    if may_be_reset:
        raise ValueError(
            "The labels and the data have different pandas indexes, and one may have been reset, so the rows could be "
            "paired in two ways. Pass labels.loc[data.index] to pair them by index, or labels.to_numpy() by position."
        )
    return labels.loc[index]


def _by_key(labels: Mapping[Any, Any], data: Any, count: int) -> list[Any]:
    choices: list[Iterable[Any]] = [
        data.index if isinstance(data, pd.Series | pd.DataFrame) else range(count)
    ]
    if isinstance(data, list | tuple | pd.Series) and all(isinstance(example, Hashable) for example in data):
        choices.append(data)
    # A few numbered names are a table of classes, and not the labels of the first examples.
    are_distinct = len(set(map(str, labels.values()))) == len(labels)
    is_legend = are_distinct and set(labels) == set(range(len(labels)))
    for keys in map(list, choices):
        is_whole = all(key in labels for key in keys)
        if is_whole or (set(labels) <= set(keys) and not is_legend):
            return [labels.get(key) for key in keys]
    raise ValueError(
        "A mapping of labels needs the examples' positions, their pandas index or the examples themselves as its "
        f"keys, not {list(labels)[:3]!r:.60}. Or pass one label for each example, in a list."
    )


def listed(labels: Any, data: Any, count: int, noun: str = "example") -> list[Hashable] | None:
    """The labels of ``data``, which has ``count`` examples, in its order."""
    if labels is None:
        return None
    if isinstance(labels, str):
        raise TypeError(f"labels takes the labels themselves, not a column's name. Pass data[{labels!r}].")
    if isinstance(labels, Set) or not (isinstance(labels, Iterable) or hasattr(labels, "__getitem__")):
        raise TypeError(
            f"labels must list one label for each example, in order, which a {type(labels).__name__} cannot."
        )
    if isinstance(labels, pd.Series | pd.DataFrame) and isinstance(data, pd.Series | pd.DataFrame):
        labels = _by_index(labels, data.index)
    if isinstance(labels, Mapping):
        labels = _by_key(labels, data, count)
    labels = labels.astype(object).to_numpy() if isinstance(labels, pd.DataFrame) else labels
    labels = labels.toarray() if sparse.issparse(labels) else labels
    are_times = isinstance(labels, np.ndarray) and labels.dtype.kind in "mM"  # tolist makes numbers of them.
    values = labels.tolist() if hasattr(labels, "tolist") and not are_times else list(labels)
    if len(values) != count:
        raise ValueError(
            f"There are {count} {noun}s but {len(values)} labels. Pass one label for each {noun}; for a loader, "
            "in the order of its data set."
        )
    return list(map(plain, values))


def number(label: Any) -> float | None:
    """The number that a label is or spells."""
    if isinstance(label, str):
        spelt = label.strip().replace("\N{MINUS SIGN}", "-")
        if not NUMBER.fullmatch(spelt):
            return None
        label = int(spelt) if spelt.lstrip("+-").isdecimal() else float(spelt)
    if not isinstance(label, int | float | Decimal | Fraction) or not -1e300 < label < 1e300:
        return None
    return int(label) if math.floor(label) == label else float(label)


def _spellings(counts: Counter[Any], expects_amounts: bool) -> tuple[dict[Any, Any], bool]:
    """What each distinct label is read as, and whether they are amounts."""
    parsed = {label: number(label) for label in counts}
    numbers = {label: value for label, value in parsed.items() if value is not None}
    are_numbers = bool(numbers) and all(
        str(label).strip().lower() in MISSING for label in counts if label not in numbers
    )
    levels = set(numbers.values())
    has_fractions = any(isinstance(level, float) for level in levels)
    are_many = len(levels) > (min(MAX_LEVELS, counts.total() / 2) if has_fractions else MAX_LEVELS)
    if are_numbers and are_many and (has_fractions or expects_amounts):
        return {label: float(numbers[label]) if label in numbers else None for label in counts}, True
    commonest = {numbers[label]: label for label, _ in counts.most_common()[::-1] if label in numbers}
    if not has_fractions:  # A missing value makes floats of a whole pandas column.
        commonest = {
            level: level if isinstance(label, float) else label for level, label in commonest.items()
        }
    if are_numbers and all(level >= 0 for level in levels - {NO_TAG}) and not expects_amounts:
        commonest[NO_TAG] = None
    others = {label: None if are_numbers else label for label in counts}
    return others | {label: commonest[level] for label, level in numbers.items()}, False


def as_parts(label: Any) -> tuple[Any, ...]:
    return label if isinstance(label, tuple) else (label,)


class Labels(dict[int, Hashable]):
    """Each labelled example's label, by its index.

    Attributes:
        kind: ``"classes"``: one label. ``"labels"``: a tuple of names, or of 0 and 1. ``"tags"``: a tuple with one
            for each word or position. ``"values"``: a float, or a tuple of them.
    """

    def __init__(self, kind: str, by_example: Mapping[int, Hashable]) -> None:
        super().__init__(by_example)
        self.kind = kind

    @classmethod
    def of(
        cls,
        labels: Mapping[int, Hashable] | Iterable[Hashable],
        are_tags: Callable[[], bool] = bool,
        expects_amounts: bool = False,
    ) -> "Labels":
        """From :func:`plain` labels. The kind is settled for all of them at once, never example by example.

        ``are_tags`` is asked only if there are lists. With ``expects_amounts``, many whole numbers are values too.
        """
        pairs = labels.items() if isinstance(labels, Mapping) else enumerate(labels)
        given = {index: label for index, label in pairs if label is not None}
        counts = Counter(part for label in given.values() for part in as_parts(label) if part is not None)
        spelt, are_amounts = _spellings(counts, expects_amounts)
        if not any(isinstance(label, tuple) for label in given.values()):
            read = {index: spelt[label] for index, label in given.items() if spelt[label] is not None}
            return cls("values" if are_amounts else "classes", read)
        rows = {index: tuple(map(spelt.get, as_parts(label))) for index, label in given.items()}
        if not are_amounts and are_tags():
            return cls("tags", rows)
        if not are_amounts and len(set(map(len, rows.values()))) > 1:  # Names, whose order means nothing.
            rows = {index: tuple(sorted(row, key=str)) for index, row in rows.items()}
        return cls("values" if are_amounts else "labels", rows)
