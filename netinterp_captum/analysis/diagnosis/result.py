"""What ``diagnose`` returns, and how it is printed."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ...base.labels import as_text
from ...units.excerpts import Excerpt

N_PRINTED = 3
PREDICATES = {"of words wrong": "of the words are wrong", "with a label wrong": "have a wrong label"}


def spoken(label: Any) -> str:
    """A label or a prediction as it stands in a sentence."""
    if isinstance(label, int):
        return f"class {label}"
    return (
        f"{label:.3g}" if isinstance(label, float) else textwrap.shorten(as_text(label), 60, placeholder="…")
    )


@dataclass(frozen=True, eq=False)
class Mistake:
    """An example that the model gets wrong.

    Attributes:
        confidence: The probability of the prediction. NaN if there is none.
        target: For a classifier, the prediction over the label, as in ``concepts.explain([example], target)``.
    """

    index: int
    example: Any
    excerpt: Excerpt
    label: Any
    prediction: Any
    confidence: float = np.nan
    target: Any = None

    def __str__(self) -> str:
        line = f"Example {self.index}"
        if self.label is not None:
            line += f" is labelled {spoken(self.label)} but taken for {spoken(self.prediction)}"
        if not np.isnan(self.confidence):
            line += f" ({self.confidence:.1%} sure)"
        return f"{line}: {str(self.excerpt)!r}" if self.excerpt.text else line


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What :func:`diagnose` found. Examples are numbered as in the data.

    Every table shows a class by its name, or by its number if the model's classes have no names.

    Attributes:
        error_rate: Over all the labelled examples.
        meaning: What counts as an error.
        classes: A row for each true class, worst first: its ``size`` and ``error_rate``. A tagger's count words.
        confusions: A row for each ``label`` and wrong ``prediction``, with their ``count``, largest first.
        causes: For the commonest confusions, the units and latents that push them. ``in_errors`` is a ``concept``'s
            mean share in the margin of the ``prediction`` over the ``label``, and ``in_correct`` is the same on
            the examples of that label which the model gets right. ``latent`` is missing in a unit's row.
            ``text`` says the same in words, after the concept's name.
        surest: The errors of which the model is surest.
        slices: A row for each confirmed group of examples, worst first.
            ``description`` says in words which examples belong, and ``rule`` gives the thresholds. Both name
            ``units`` or ``latents``, and maybe a ``label``. ``latents`` also has those that fire together with
            the first, which are best erased together. ``size`` says how many belong, and ``examples`` lists
            them, errors first. ``error_rate`` is that of the held-out examples, and ``p_value`` is corrected for the
            number of rules tested. ``expected`` is the rate that the model's confidence predicts there, and
            ``beyond_confidence`` says whether the slice is surely worse.
        mistakes: For each slice, a few of its errors.
        illustrations: For each slice, lines that quote its concepts' prototypes.
        n_tried: The number of rules that the search proposed.
        words: Likewise, the words or extreme columns on which errors gather. They need no unit to hold them.
        examples: A row for each labelled example: its ``label``, ``prediction``, ``error``, the prediction's
            probability as ``confidence``, whether it was ``held_out`` from the search, and whether it ``counted``:
            of several copies, only one does.
    """

    error_rate: float
    meaning: str
    classes: pd.DataFrame
    confusions: pd.DataFrame
    causes: pd.DataFrame
    surest: tuple[Mistake, ...]
    slices: pd.DataFrame
    mistakes: tuple[tuple[Mistake, ...], ...]
    illustrations: tuple[tuple[str, ...], ...]
    n_tried: int
    words: pd.DataFrame
    examples: pd.DataFrame

    @property
    def predicate(self) -> str:
        """``meaning`` as it follows an error rate in a sentence, such as "are wrong"."""
        return PREDICATES.get(self.meaning, f"are {self.meaning}")

    @property
    def headline(self) -> str:
        """The error rate, the worst class, and what it is taken for."""
        line = f"{self.error_rate:.1%} {self.meaning} in {len(self.examples):,} examples."
        for label, size, rate in self._worst_classes()[:1].itertuples():
            line += f" The worst class is {label}, where {rate:.0%} of {size:,} are wrong"
            taken_for = self.confusions[self.confusions.label == label]
            if len(taken_for) and len(self.classes) > 2:
                line += f", most often taken for {spoken(taken_for.prediction.tolist()[0])}"
            line += "."
        if not self.examples.counted.all():
            line += f" Only {self.examples.counted.sum():,} are distinct, and the search for groups counts copies once."
        return line

    @property
    def on_slices(self) -> str:
        """The result of the search, in a sentence."""
        if self.slices.empty:
            return "No unit or latent picks out a group of examples with significantly more errors."
        return "These groups (slices) have more errors than chance can explain:"

    @property
    def on_words(self) -> str:
        """The words on which errors gather, in a sentence. It is empty if there are none."""
        words = []
        for word, size, rate, _, label in self.words[:4].itertuples():
            among = "" if label is None else f" where the label is {label}"
            words.append(f"{word!r}{among} ({rate:.0%} of {size:,} wrong)")
        return f"Errors are more common in examples with {', '.join(words)}." if words else ""

    def _worst_classes(self) -> pd.DataFrame:
        """A class of one or two examples must not lead by bad luck."""
        failing = self.classes[self.classes.error_rate > 0]
        shrunk = failing.error_rate * failing["size"] / (failing["size"] + 3)
        return failing.iloc[np.argsort(-shrunk.to_numpy(), kind="stable")]

    def _class_lines(self) -> Iterator[str]:
        others = self._worst_classes()[1 : 1 + N_PRINTED].itertuples()
        listed = ", ".join(f"{spoken(label)} ({rate:.0%} of {size:,})" for label, size, rate in others)
        if listed:
            yield f"After it, the errors are most common in {listed}."
        if len(self.confusions):
            yield "\nThe commonest confusions:"
        for label, prediction, count in self.confusions[:N_PRINTED].itertuples(index=False):
            size = self.classes.loc[label, "size"]
            yield f"  {spoken(label)} is taken for {spoken(prediction)} in {count:,} of {size:,} cases."
            causes = self.causes[(self.causes.label == label) & (self.causes.prediction == prediction)]
            for cause in causes.groupby(causes.latent.isna()).head(2).itertuples():
                yield f"    {cause.concept} {cause.text}"

    def _slice_lines(self) -> Iterator[str]:
        for number, row in enumerate(self.slices.itertuples()):
            yield f"  {row.error_rate:.0%} {self.predicate} where {row.description} ({row.size:,} examples)."
            if row.beyond_confidence is False:
                yield f"    The model is already unsure here: its own probabilities predict {row.expected:.0%} errors."
            quotes = [
                line
                for line in self.illustrations[number]
                if line not in sum(self.illustrations[:number], ())
            ]
            yield from (f"    {line}" for line in (*quotes, *self.mistakes[number][:2]))

    def __repr__(self) -> str:
        lines = [self.headline, *self._class_lines()]
        if self.surest:
            lines.append(
                "\nThe most confident errors:" if self.examples.confidence.notna().any() else "\nSome errors:"
            )
            lines += [f"  {mistake}" for mistake in self.surest[:N_PRINTED]]
            lines += [f"\n{self.on_slices}", *self._slice_lines(), self.on_words]
        return "\n".join(filter(None, lines))
