"""Matching the user's labels with the model's classes."""

from collections.abc import Hashable, Iterable, Mapping
from functools import cache
from typing import Any

from ...base.classes import ClassLabels, configured_names
from ...base.labels import as_parts, as_text, number

SPELLINGS = (str.strip, str.casefold, lambda name: name.split(", ")[0].casefold(), number)


class UnsuitableLabels(ValueError):
    """The labels cannot be set against the model's outputs."""


class Classes:
    """Finds the output that a label stands for. Numerals among the ``labels`` are all names, or all numbers.

    Attributes:
        names: How tables show each class: all as strings, or all as numbers if the classes have no names.
    """

    def __init__(
        self, model_labels: ClassLabels, class_names: Any, count: int, labels: Iterable[Any]
    ) -> None:
        if isinstance(class_names, str):
            raise TypeError("class_names must be a list or a mapping of names, not one string.")
        known = model_labels if class_names is None else class_names
        numbered = known.items() if isinstance(known, Mapping) else enumerate(known)
        self._known = {int(index): as_text(name) for index, name in numbered}
        shown = configured_names(model_labels) | ({} if class_names is None else self._known)
        self.names: list[Any] = [shown.get(index, str(index)) for index in range(count)]
        if self.names == list(map(str, range(count))):
            self.names = list(range(count))
        parts = {part for label in labels for part in as_parts(label)}
        numerals = sorted((part for part in parts if number(as_text(part)) is not None), key=as_text)
        self._numerals_are_names = self._are_names(numerals, class_names is not None)
        self.index = cache(self._index)

    def _are_names(self, numerals: list[Any], user_gave_names: bool) -> bool:
        by_name, by_number = list(map(self._by_name, numerals)), list(map(self._by_number, numerals))
        if None in by_name:
            return None in by_number
        if None in by_number or by_name == by_number or user_gave_names:
            return True
        raise UnsuitableLabels(
            f"The labels {numerals!s:.60} could be the numbers of the model's classes or their names, which are "
            f"{self.names!s:.80}. Pass class_names=range({len(self.names)}) if they are numbers, or "
            "class_names=model.config.id2label if they are names."
        )

    def _by_name(self, label: Hashable) -> int | None:
        text = as_text(label).strip()
        for spelling in SPELLINGS:
            matches = [index for index, name in self._known.items() if spelling(name) == spelling(text)]
            if len(matches) == 1 and spelling(text) is not None:
                return matches[0]
        return None

    def _by_number(self, label: Hashable) -> int | None:
        value = number(label)
        return value if isinstance(value, int) and 0 <= value < len(self.names) else None

    def _index(self, label: Hashable) -> int:
        by_name, by_number = self._by_name(label), self._by_number(label)
        has_numeral_names = any(number(name) is not None for name in self._known.values())
        if number(as_text(label)) is not None and has_numeral_names:
            index = by_name if self._numerals_are_names else by_number
        else:
            index = by_number if by_name is None else by_name
        if index is None:
            known = f"{list(self._known.values())!s:.120} " if self._known else ""
            raise UnsuitableLabels(
                f"The label {label!r} is none of the model's classes, {known}numbered from 0 to "
                f"{len(self.names) - 1}. Labels are all names or all numbers. Pass class_names= in the order of "
                "its outputs, or None for such labels."
            )
        return index
