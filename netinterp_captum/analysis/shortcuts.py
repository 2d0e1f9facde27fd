"""The shortcut audit: units that give a label away, the words behind them, and the examples that they make easy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..concept_graph import LayerConceptGraph
from ..evaluation.copies import one_of_each
from ..evaluation.dominance import dominance
from ..fitting.catalog import ExampleCatalog
from ..model.recording import Recording
from ..units.naming import commonest_words, distinctive_words
from .repeats import repeat_groups

LEVEL = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class ShortcutAudit:
    """What :func:`audit_shortcuts` found. Examples are numbered as in the data.

    Attributes:
        units: One row a dominated unit, widest first. Of the ``count`` examples that score at least
            ``threshold``, a share ``purity`` has the ``label``, against ``base_rate`` in all the data.
            ``words`` set those examples apart.
        words: One row for each ``unit`` and ``word``. Of the ``count`` examples in all the data that hold the
            word, a share ``purity`` has the unit's ``label``. Empty where examples have no words.
        examples: One row an example, with its ``label``. It is ``easy`` if it reaches the threshold of a unit
            of that label, and ``misleading`` if it reaches only those of other labels. ``unit`` is the one
            among them in which it ranks highest, or -1.
    """

    units: pd.DataFrame
    words: pd.DataFrame
    examples: pd.DataFrame

    @property
    def easy(self) -> np.ndarray:
        """The indices of the examples whose label one unit gives away."""
        return self.examples.index[self.examples.easy].to_numpy()

    @property
    def hard(self) -> np.ndarray:
        """The indices of all the others: what is left after filtering."""
        return self.examples.index[~self.examples.easy].to_numpy()

    def __repr__(self) -> str:
        if self.units.empty:
            return f"No label dominates a unit in these {len(self.examples):,} examples."
        table = self.units[["label", "purity", "count"]].assign(
            words=[", ".join(words[:5]) for words in self.units.words]
        )
        title = f"{len(self.units)} dominated units make {len(self.easy):,} of {len(self.examples):,} examples easy"
        return f"{title}\n{table.round(2).to_string()}"


def _labels(catalog: ExampleCatalog) -> pd.Series:
    indices = catalog.examples.indices
    labels = pd.Series([catalog.labels.get(index) for index in indices], pd.Index(indices, name="example"))
    if labels.isna().any():
        raise ValueError(
            f"{labels.isna().sum():,} of the {len(labels):,} examples have no label. Pass one for each, as in "
            "audit_shortcuts(concepts, data, labels), or leave those examples out."
        )
    if catalog.labels.kind != "classes":
        raise ValueError(
            "The audit takes one label an example, a class. For a label a word or continuous labels, use evaluate."
        )
    if labels.nunique() < 2:
        raise ValueError(
            f"Every example has the label {labels.iloc[0]!r}. Pass data with two labels or more."
        )
    return labels


def _peaks(concepts: LayerConceptGraph, recording: Recording) -> tuple[np.ndarray, np.ndarray]:
    """``(examples, units)`` highest scores and their positions. An example without positions scores -inf."""
    indices = recording.feed.examples.indices
    scores = np.full((len(indices), len(concepts.units)), -np.inf, np.float32)
    positions = np.zeros(scores.shape, np.int32)
    for rows in recording.replay():
        examples, peaks, places = rows.map(concepts.units.transform).peaks()
        at = indices.searchsorted(examples)
        scores[at], positions[at] = peaks.cpu().numpy(), places.cpu().numpy()
    return np.nan_to_num(scores), positions


def audit_shortcuts(
    concepts: LayerConceptGraph,
    data: Any,
    labels: Any = None,
    *,
    min_purity: float = 0.9,
    min_count: int = 20,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> ShortcutAudit:
    """Find the units whose top examples nearly all share a label, in one pass over labelled data.

    Such a unit is a shortcut if its words should not decide the task, which is for you to judge. Pass data
    that the model was not trained on: a model that has memorised its training set makes all of it look easy.

    Args:
        data, labels: As in :meth:`LayerConceptGraph.fit`, with one label an example.
        min_purity: The share of a unit's top examples that must have the label. The threshold is the lowest
            score that keeps it. With shuffled labels, the chance that any unit is reported is under 5%.
            Copies of an example count once in that test.
        min_count: The fewest top examples that count.

    Example:
        >>> audit = audit_shortcuts(concepts, texts, labels)
        >>> filtered = [texts[index] for index in audit.hard]
    """
    if not 0.5 < min_purity <= 1 or min_count < 1:
        raise ValueError(
            f"min_purity must be above 0.5 and at most 1, and min_count at least 1; got {min_purity} and {min_count}."
        )
    fit = concepts.fitted
    feed = fit.feed(data, labels, batch_size, additional_forward_args, show_progress)
    recording = Recording(fit.reader, feed, budget=0)
    scores, positions = _peaks(concepts, recording)
    known = _labels(catalog := ExampleCatalog(recording, fit.modality))
    codes, names = pd.factorize(known)
    counted = one_of_each(repeat_groups(feed, feed.examples.indices))
    found = {
        unit: run
        for unit, column in enumerate(scores.T)
        if (run := dominance(column, codes, min_purity, min_count, LEVEL / len(fit.units), counted))
    }
    held = [set(catalog.words(index)) if found else set() for index in known.index]
    thresholds = [found[unit].threshold if unit in found else np.inf for unit in range(len(fit.units))]
    overall = distinctive_words(held, (scores >= thresholds).astype(float))

    units, words = {}, []
    # The unit in which an example ranks highest, among those of its own label (0) and of other labels (1).
    best_rank, best_unit = np.full((2, len(known)), np.inf), np.full((2, len(known)), -1)
    for unit, run in sorted(found.items(), key=lambda item: -item[1].count):
        label, top = names[run.code], np.argsort(-scores[:, unit], kind="stable")[: run.count]
        side, ranks = (codes[top] != run.code).astype(int), np.arange(run.count)
        higher = ranks < best_rank[side, top]
        best_rank[side[higher], top[higher]], best_unit[side[higher], top[higher]] = ranks[higher], unit
        # Where the layer has a row a word, the word at the unit's peak stands for its example.
        peaks = (catalog.word_at(known.index[row], int(positions[row, unit])) for row in top if held[row])
        own = commonest_words(filter(None, peaks)) or overall[unit]
        for word in own:
            holders = codes[[word in each for each in held]]
            purity = np.mean(holders == run.code) if len(holders) else np.nan
            words.append((unit, word, label, len(holders), purity))
        units[unit] = (label, run.purity, np.mean(codes == run.code), run.count, run.threshold, own)

    easy = best_unit[0] >= 0
    columns = ["label", "purity", "base_rate", "count", "threshold", "words"]
    return ShortcutAudit(
        pd.DataFrame.from_dict(units, orient="index", columns=columns).rename_axis("unit"),
        pd.DataFrame(words, columns=["unit", "word", "label", "count", "purity"]),
        known.to_frame("label").assign(
            easy=easy, misleading=~easy & (best_unit[1] >= 0), unit=np.where(easy, *best_unit)
        ),
    )
