"""The rows on which a fit is judged, each with its example, word and label."""

import warnings
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..concept_graph import LayerConceptGraph
from ..fitting.catalog import ExampleCatalog
from ..fitting.pipeline import MEMORY_BUDGET
from ..modalities import Modality
from ..model.recording import Recording
from .repeats import repeat_groups

MIN_EXAMPLES = 4
MIN_DISTINCT = 20  # Fewer distinct inputs are categories, which a probe must see to learn.


class Evidence:
    """A recording's kept rows. ``examples`` and ``positions`` say where each row comes from."""

    def __init__(self, recording: Recording, modality: Modality) -> None:
        self.recording, self._catalog = recording, ExampleCatalog(recording, modality)
        self.labels = self._catalog.labels
        n_kept, n_given = len(recording.kept_examples), len(recording.feed.examples)
        if n_kept < MIN_EXAMPLES:
            raise ValueError(f"Evaluation needs at least {MIN_EXAMPLES} examples, and there are {n_kept}.")
        if n_kept < n_given:
            warnings.warn(
                f"Only {n_kept:,} of the {n_given:,} examples fit in the memory budget, so the figures are "
                "measured on those, which are randomly chosen batches.",
                stacklevel=4,
            )
        keys = [rows.keys() for rows in recording.kept]
        self.examples, self.positions = (np.concatenate(column) for column in zip(*keys, strict=True))
        self._items: dict[int, Hashable] = {}

    @classmethod
    def of(
        cls,
        concepts: LayerConceptGraph,
        data: Any,
        labels: Any,
        batch_size: int,
        extra: Any,
        show_progress: bool,
    ) -> "Evidence":
        fit = concepts.fitted
        if data is None:
            if labels is not None:
                raise ValueError(
                    "labels need the data that they belong to. Pass both, or neither to use the fit's."
                )
            if fit.recording is None or not fit.recording.kept:
                raise ValueError("This fit holds no activations, as after loading from a file. Pass data.")
            return cls(fit.recording, fit.modality)
        feed = fit.feed(data, labels, batch_size, extra, show_progress)
        recording = Recording(fit.reader, feed, MEMORY_BUDGET)
        for _ in recording.replay():
            if recording.budget < 0:
                break
        return cls(recording, fit.modality)

    def values(self, read: Callable[[Tensor], Tensor]) -> np.ndarray:
        """``read`` of every row, ``(rows, columns)``."""
        return np.concatenate([read(rows.values).detach().cpu().numpy() for rows in self.recording.kept])

    def _word(self, row: int) -> str | None:
        return self._catalog.prototype(0, int(self.examples[row]), int(self.positions[row])).excerpt.word

    @cached_property
    def _rows_are_words(self) -> bool:
        return self._word(0) is not None

    def item(self, row: int) -> Hashable:
        """The row's word in lower case or, where rows are not words, the index of its example."""
        if row not in self._items:
            self._items[row] = (
                (self._word(row) or "").lower() if self._rows_are_words else int(self.examples[row])
            )
        return self._items[row]

    def shown(self, item: Any) -> Any:
        """An item as the user knows it: the word, or the example itself."""
        return item if self._rows_are_words else self._catalog.examples[item]

    def groups(self, examples: np.ndarray) -> np.ndarray:
        """For each of these examples, a number that it shares with its copies, so that no split parts them."""
        return self._groups[np.unique(self.examples).searchsorted(examples)]

    @cached_property
    def _groups(self) -> np.ndarray:
        groups = repeat_groups(self.recording.feed, np.unique(self.examples))
        return groups if groups.max() + 1 >= MIN_DISTINCT else np.arange(len(groups))

    def labelled(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Values, labels and groups of all that has a label: rows of tagging data, or each example's peaks."""
        examples, positions = self.examples, self.positions
        if self.labels.kind != "tags":
            starts = np.flatnonzero(np.diff(examples, prepend=-1))
            values, examples, positions = (
                np.maximum.reduceat(values, starts),
                examples[starts],
                positions[starts],
            )
        labels = pd.Series(map(self._catalog.label, examples.tolist(), positions.tolist()), dtype=object)
        known = labels.notna().to_numpy()
        return values[known], labels.to_numpy()[known], self.groups(examples[known])
