"""The shortcut audit: units that give a label away, the words behind them, and the examples that they make easy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom

from ..concept_graph import LayerConceptGraph
from ..fitting.catalog import ExampleCatalog
from ..model.recording import Recording
from ..units.phrases import commonest_words, distinctive_words
from .repeats import one_per_group, repeat_groups

LEVEL = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class ShortcutAudit:
    """What :func:`audit_shortcuts` found. Examples are numbered as in the data.

    Attributes:
        units: One row for each dominated unit, widest first. Of the ``count`` examples that score at least
            ``threshold``, a share ``purity`` has the ``label``, against ``base_rate`` in all the data.
            ``words`` set those examples apart.
        words: One row for each ``unit`` and ``word``. Of the ``count`` examples in all the data that hold the
            word, a share ``purity`` has the unit's ``label``. Empty where examples have no words.
        examples: One row for each example, with its ``label``. It is ``easy`` if it reaches the threshold of a unit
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
            return f"No unit gives away the label in these {len(self.examples):,} examples."
        table = self.units[["label", "purity", "count"]].assign(
            words=[", ".join(words[:5]) for words in self.units.words]
        )
        title = (
            f"{len(self.units)} units give away the label of {len(self.easy):,} of {len(self.examples):,} examples. "
            "A unit's purity is the share of its high-scoring examples that have its label."
        )
        return f"{title}\n{table.round(2).to_string()}"


@dataclass(frozen=True)
class Dominance:
    """Of the ``count`` examples that score at least ``threshold``, a share ``purity`` has label number ``label``."""

    label: int
    threshold: float
    count: int
    purity: float


def dominance(
    scores: np.ndarray,
    labels: np.ndarray,
    min_purity: float,
    min_count: int,
    level: float,
    counted: np.ndarray | None = None,
) -> Dominance | None:
    """The longest run of top examples that one label dominates, from ``(examples,)`` scores and label numbers.

    The run must also halve the share of other labels, so that a label does not dominate by being common, and
    be unlikely at ``level`` to come from shuffled labels, over all the labels and lengths that were open. Only the
    ``counted`` examples are evidence in that test. The others are their copies.
    """
    order = np.argsort(-scores, kind="stable")
    ranked, labels, frequencies = scores[order], labels[order], np.bincount(labels)
    label = int(np.bincount(labels[:min_count]).argmax())
    base_rate = frequencies[label] / len(labels)
    counts, hits = np.arange(1, len(labels) + 1), np.cumsum(labels == label)
    can_cut = np.append(np.diff(ranked) < 0, False)  # A threshold cannot fall between equal scores.
    pure = hits / counts >= max(min_purity, (1 + base_rate) / 2)
    ends = np.flatnonzero(can_cut & pure & (counts >= min_count))
    counted = np.ones(len(labels), bool) if counted is None else counted[order]
    trials, successes = np.cumsum(counted), np.cumsum(counted & (labels == label))
    chance = binom.sf(successes[ends] - 1, trials[ends], successes[-1] / trials[-1])
    ends = ends[chance < level / (trials[-1] * len(frequencies))]
    if not len(ends):
        return None
    end = ends[-1]
    return Dominance(label, float(ranked[end]), int(counts[end]), float(hits[end] / counts[end]))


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
            "The audit takes one class for each example. For tags or continuous labels, use evaluate."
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
    show_progress: bool | None = None,
) -> ShortcutAudit:
    """Find the units whose top examples nearly all share a label, in one pass over labelled data.

    Such a unit is a shortcut if its words should not decide the task, which is for you to judge. Pass data
    that the model was not trained on: a model that has memorised its training set makes all of it look easy.

    Above a unit's threshold, other labels must also be at most half as common as in the whole data, so a label cannot
    lead by being common. Purity is measured on the examples that chose the threshold, so expect a little less on new
    ones.

    Args:
        data, labels: As in :meth:`LayerConceptGraph.fit`, with one label for each example.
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
    catalog = ExampleCatalog(recording, fit.modality)
    given = _labels(catalog)
    numbers, names = pd.factorize(given)
    counted = one_per_group(repeat_groups(feed, feed.examples.indices))
    runs = [
        dominance(column, numbers, min_purity, min_count, LEVEL / len(fit.units), counted)
        for column in scores.T
    ]
    dominated = {unit: run for unit, run in enumerate(runs) if run}
    documents = [set(catalog.words(index)) if dominated else set() for index in given.index]
    thresholds = [run.threshold if run else np.inf for run in runs]
    distinctive = distinctive_words(documents, (scores >= thresholds).astype(float))

    units, words = {}, []
    # The unit in which an example ranks highest, among those of its own label (0) and of other labels (1).
    best_rank, best_unit = np.full((2, len(given)), np.inf), np.full((2, len(given)), -1)
    for unit, run in sorted(dominated.items(), key=lambda item: -item[1].count):
        label, top = names[run.label], np.argsort(-scores[:, unit], kind="stable")[: run.count]
        side, ranks = (numbers[top] != run.label).astype(int), np.arange(run.count)
        higher = ranks < best_rank[side, top]
        best_rank[side[higher], top[higher]], best_unit[side[higher], top[higher]] = ranks[higher], unit
        # Where the layer has a row for each word, the word at the unit's peak stands for its example.
        at_peaks = (
            catalog.word_at(given.index[row], int(positions[row, unit])) for row in top if documents[row]
        )
        unit_words = commonest_words(filter(None, at_peaks)) or distinctive[unit]
        for word in unit_words:
            holders = numbers[[word in document for document in documents]]
            purity = np.mean(holders == run.label) if len(holders) else np.nan
            words.append((unit, word, label, len(holders), purity))
        units[unit] = (label, run.purity, np.mean(numbers == run.label), run.count, run.threshold, unit_words)

    easy = best_unit[0] >= 0
    columns = ["label", "purity", "base_rate", "count", "threshold", "words"]
    return ShortcutAudit(
        pd.DataFrame.from_dict(units, orient="index", columns=columns).rename_axis("unit"),
        pd.DataFrame(words, columns=["unit", "word", "label", "count", "purity"]),
        given.to_frame("label").assign(
            easy=easy, misleading=~easy & (best_unit[1] >= 0), unit=np.where(easy, *best_unit)
        ),
    )
