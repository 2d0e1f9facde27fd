"""The rows on which a fit is judged, each with its example, word and label."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ...fitting.catalog import ExampleCatalog
from ...fitting.fit import Fit
from ...fitting.settings import MEMORY_BUDGET
from ...model.recording import Recording
from ..repeats import repeat_groups

MIN_EXAMPLES = 4
MAX_CELLS = 2**26  # Of families' scores, which may number thousands in a row.
MIN_DISTINCT = 20  # Fewer distinct inputs are categories, which a probe must see to learn.


class LabelledActivations:
    """A recording's kept rows. ``examples`` and ``positions`` say where each row comes from."""

    def __init__(self, recording: Recording, fit: Fit) -> None:
        self.recording, self._fit, self._catalog = recording, fit, ExampleCatalog(recording, fit.modality)
        self.labels = self._catalog.labels
        self.examples, self.positions = np.concatenate([rows.keys() for rows in recording.kept], axis=1)
        self.item = cache(self._item)

    def affordable(self, seed: int) -> "LabelledActivations":
        """As many of the examples as leave the units' scores a size that fits in memory."""
        units, recording = self._fit.units, self.recording
        share = MAX_CELLS / (len(self.examples) * len(units))
        if not units.scores_are_codes or share >= 1:
            return self
        examples = np.unique(self.examples)
        some = np.sort(
            np.random.default_rng([seed, 1]).permutation(examples)[: max(8, int(share * len(examples)))]
        )
        warnings.warn(
            f"With {len(units):,} units, scores are compared on {len(some):,} of the {len(examples):,} examples. A "
            "family that seldom fires may be absent from those, and then has a stability of 0.",
            stacklevel=3,
        )
        kept = list(recording.replay(some))
        return LabelledActivations(replace(recording, feed=recording.feed.only(some), kept=kept), self._fit)

    def values(self, read: Callable[[Tensor], Tensor]) -> np.ndarray:
        """``read`` of every row, ``(rows, columns)``."""
        return np.concatenate([read(rows.values).detach().cpu().numpy() for rows in self.recording.kept])

    def _word(self, row: int) -> str | None:
        return self._catalog.prototype(0, int(self.examples[row]), int(self.positions[row])).excerpt.word

    @cached_property
    def _rows_are_words(self) -> bool:
        return self._word(0) is not None

    def _item(self, row: int) -> Hashable:
        """The row's word in lower case or, where rows are not words, the index of its example."""
        return (self._word(row) or "").lower() if self._rows_are_words else int(self.examples[row])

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
        rows = np.arange(len(values))
        if self.labels.kind != "tags":
            rows = np.flatnonzero(np.diff(self.examples, prepend=-1))
            values = np.maximum.reduceat(values, rows)
        examples, positions = self.examples[rows], self.positions[rows]
        labels = pd.Series(map(self._catalog.label, examples.tolist(), positions.tolist()), dtype=object)
        known = labels.notna().to_numpy()
        return values[known], labels.to_numpy()[known], self.groups(examples[known])


def record_activations(fit: Fit, data: Any, labels: Any, *feed_options: Any) -> LabelledActivations:
    """Those of the data, within the memory budget, or without data the fit's own."""
    recording = fit.recording
    if data is not None:
        recording = Recording(fit.reader, fit.feed(data, labels, *feed_options), MEMORY_BUDGET)
        for _ in recording.replay():
            if recording.budget < 0:
                break
    elif labels is not None:
        raise ValueError("labels need the data that they belong to. Pass both, or neither to use the fit's.")
    elif recording is None or not recording.kept:
        raise ValueError("This fit holds no activations, as after loading from a file. Pass data.")
    n_kept, n_given = len(recording.kept_examples), len(recording.feed.examples)
    if n_kept < MIN_EXAMPLES:
        raise ValueError(f"Evaluation needs at least {MIN_EXAMPLES} examples, and there are {n_kept}.")
    if n_kept < n_given:
        warnings.warn(
            f"Only {n_kept:,} of the {n_given:,} examples fit in the memory budget, so the figures are "
            "measured on those, which are randomly chosen batches.",
            stacklevel=3,
        )
    return LabelledActivations(recording, fit)
