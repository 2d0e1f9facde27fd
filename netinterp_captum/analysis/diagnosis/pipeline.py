"""``diagnose``: where the model fails, in terms of its units and latents."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from ...base.labels import MISSING, Labels, as_text, listed, number
from ...base.rows import Rows
from ...concept_graph import LayerConceptGraph
from ...data.columns import detached
from ...data.feed import Feed
from ...dictionary import Codes
from ...evaluation.copies import WIDTH, copy_groups, one_of_each
from ...explain.classes import require_numbers
from ...fitting.fit import Fit
from ...fitting.labelling import AMOUNTS
from ...modalities.kinds import with_kind
from ...model.outputs import output_tensor
from ...units.excerpts import Excerpt
from ..repeats import input_sketches
from .outcomes import TASKS, Outcomes, UnsuitableLabels, kept_output, outcomes
from .slices import Condition, against_confidence, failing_words, find_slices, held_out_half

MIN_EXAMPLES, N_SHOWN = 40, 8
ALPHA, MIN_SIZE = 0.02, 10
COLUMNS = [
    "units",
    "description",
    "size",
    "error_rate",
    "p_value",
    "expected",
    "beyond_confidence",
    "examples",
    "latents",
]


@dataclass(frozen=True, eq=False)
class Mistake:
    index: int
    example: Any
    excerpt: Excerpt
    label: Any
    prediction: Any

    def __str__(self) -> str:
        label, said = (
            f"{x:.3g}" if isinstance(x, float) else as_text(x)[:30] for x in (self.label, self.prediction)
        )
        text = f": {str(self.excerpt)!r}" * bool(self.excerpt.text)
        return f"example {self.index}{f' is {label}, taken for {said}' * (self.label is not None)}{text}"


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What :func:`diagnose` found. Examples are numbered as in the data.

    Attributes:
        slices: One row a confirmed slice, worst first. ``description`` says which examples belong, by
            conditions on one or two ``units`` or ``latents``. A latent's unit is among the ``units``.
            ``size`` says how many belong, and ``examples`` lists them, errors first. ``error_rate`` and the corrected
            ``p_value`` come from the examples that the search did not see. ``expected`` is the rate that the
            model's confidence foresees there, and ``beyond_confidence`` whether the slice is surely worse.
        words: Likewise, the words or extreme columns on which errors gather. They need no unit to hold them.
        examples: One row a labelled example: its ``label``, ``prediction``, ``error``, ``confidence``, whether
            it was ``held_out`` from the search, and whether it ``counted``: of several copies, only one does.
        error_rate: Over all of them.
        n_tried: The slices that the search proposed.
        mistakes: For each slice, a few of its errors.
        surest: The errors of which the model is surest.
        meaning: What counts as an error.
    """

    slices: pd.DataFrame
    words: pd.DataFrame
    examples: pd.DataFrame
    error_rate: float
    n_tried: int
    mistakes: tuple[tuple[Mistake, ...], ...]
    surest: tuple[Mistake, ...]
    meaning: str

    @property
    def headline(self) -> str:
        overall = f"{self.error_rate:.1%} {self.meaning} in {len(self.examples):,} examples."
        if not self.examples.counted.all():
            overall += f" {self.examples.counted.sum():,} are distinct, and copies count once in the search."
        if self.slices.empty:
            verdict = "no slice by one or two units or latents is surely worse"
            return f"{overall} Nothing found: {verdict} ({self.n_tried} tried)."
        return f"{overall} {len(self.slices)} of the {self.n_tried} slices tried held on unseen examples."

    @property
    def on_words(self) -> str:
        rows = self.words[:4].itertuples()
        listed = ", ".join(f"{row.Index!r} ({row.error_rate:.0%} of {row.size:,})" for row in rows)
        return listed and f"In the input, errors gather on {listed}."

    def __repr__(self) -> str:
        lines = [self.headline, *filter(None, [self.on_words])]
        for row, shown in zip(self.slices.itertuples(), self.mistakes, strict=True):
            lines += ["", f"{row.error_rate:.0%} {self.meaning} where {row.description}"]
            verdict = (
                "so the slice adds to it" if row.beyond_confidence else "and the slice adds nothing sure"
            )
            foreseen = (
                "" if np.isnan(row.expected) else f" Confidence foresees {row.expected:.0%}, {verdict}."
            )
            lines.append(f"  {row.size:,} examples, p = {row.p_value:.1g}.{foreseen}")
            lines += [f"  {each}" for each in shown[:3]]
        return "\n".join(lines)


def _latent_peaks(rows: Rows, codes: Codes, n_latents: int) -> sparse.csr_array:
    """``(examples, latents)``: each latent's largest code in each of a batch's examples."""
    latents, values = codes.indices.cpu().numpy(), codes.values.cpu().numpy()
    at, slots = values.nonzero()
    cells, owners = np.unique(rows.ordinals()[0][at] * n_latents + latents[at, slots], return_inverse=True)
    peaks = np.zeros(len(cells), np.float32)
    np.maximum.at(peaks, owners, values[at, slots])
    places = tuple(np.array(np.divmod(cells, n_latents), np.int32))
    return sparse.csr_array((peaks, places), (len(rows.examples), n_latents))


@torch.no_grad()
def _read(
    fit: Fit, feed: Feed, keeps_outputs: bool, class_names: Any
) -> tuple[np.ndarray, sparse.csr_array | None, np.ndarray, dict[int, Any], dict[int, Any]]:
    """From one pass, five things about each example.

    They are its units' peak scores, peak codes and mean scores; its latents' peak codes, unless the latents are
    just the neurons; its input's sketch; its output; and its label.
    """
    dictionary, latent_peaks, order = fit.units.dictionary, [], []
    indices, count = feed.examples.indices, len(fit.units)
    labels: dict[int, Any]
    has_means = (fit.tap.ndim > 2 or fit.tap.layout.folded is not None) and not fit.reader.pool
    features, outputs, labels = (
        np.full((len(indices), (3 if has_means else 2) * count), np.nan, np.float32),
        {},
        {},
    )
    sketches = np.empty((len(indices), WIDTH))
    for examples, batch, own in feed.batches(title="Diagnosing"):
        sketches[indices.searchsorted(examples)] = input_sketches(feed, examples, batch)
        output, values, mask = fit.tap.read_through(batch)
        rows = fit.reader.rows(examples, batch, require_numbers(values, examples), mask)
        scores = rows.map(fit.units.transform)
        present, peaks, _ = scores.peaks()
        codes = dictionary.encode(rows.values)
        parts = [peaks, Rows(rows.examples, rows.mask, dictionary.by_unit(codes)).peaks()[1]]
        if has_means:
            parts.append(scores.pooled("mean").values)
        if fit.units.directions is not None:
            latent_peaks.append(_latent_peaks(rows, codes, dictionary.n_latents))
            order.append(rows.examples)
        features[indices.searchsorted(present)] = torch.cat(parts, 1).cpu().numpy()
        labels.update(zip(examples.tolist(), own, strict=True))
        for index, row in zip(
            examples.tolist(),
            require_numbers(output_tensor(output), examples) if keeps_outputs else (),
            strict=False,
        ):
            example = feed.examples[index] if fit.tap.model.facts.task == "tags" else None
            outputs[index] = kept_output(row, example, batch, fit.modality, fit.tap.model)
        if len(outputs) == len(examples) and fit.tap.model.facts.task == "classes":
            named = {
                i: x
                for i, x in labels.items()
                if isinstance(x, str) and number(x) is None and x.strip().lower() not in MISSING
            }
            if named:  # A name that is no class shows now, and not after the whole pass.
                outcomes(outputs, Labels.of(named), fit.tap.model, class_names, None)
    least = np.nan_to_num(np.fmin.reduce(features, 0))  # For examples without a real position.
    by_latent = sparse.vstack(latent_peaks, "csr")[np.concatenate(order).argsort()] if order else None
    return np.where(np.isnan(features), least, features), by_latent, sketches, outputs, labels


def _given(errors: Any, data: Any, feed: Feed) -> Outcomes:
    values = np.array(listed(errors, data, len(feed.examples.items)), float)[feed.examples.indices]
    known = ~np.isnan(values)
    if values.ndim != 1 or not ((values[known] >= 0) & (values[known] <= 1)).all():
        raise ValueError("errors takes one boolean an example, or a number from 0 to 1.")
    return Outcomes(feed.examples.indices[known], values[known], None, [None] * known.sum(), "wrong")


def _numbered(kind: str, index: int, name: str) -> str:
    return name if name == f"{kind} {index}" else f"{kind} {index} {name!r}"


def _description(conditions: Sequence[Condition], fit: Fit) -> tuple[tuple[int, ...], tuple[int, ...], str]:
    """The units and the latents that the conditions are on, and the conditions in words."""
    phrases: dict[str, list[str]] = {}
    units, latents = [], []
    for condition in conditions:
        if condition.is_sparse:
            kind, latent = 1, fit.latents[condition.column]
            subject = _numbered("latent", latent.index, latent.name)
            latents.append(latent.index)
            if latent.unit is not None:
                subject += f" of unit {latent.unit}"
                units.append(latent.unit)
        else:
            kind, unit = divmod(condition.column, len(fit.units))
            subject = _numbered("unit", unit, fit.units[unit].name)
            units.append(unit)
        side = "above" if condition.above else "at most"
        phrase = f"{('scores', 'has a code', 'scores on average')[kind]} {side} {condition.threshold:.3g}"
        if kind == 1 and condition.threshold == 0:
            phrase = "fires" if condition.above else "is silent"
        phrases.setdefault(subject, []).append(phrase)
    description = " and ".join(f"{subject} {' and '.join(said)}" for subject, said in phrases.items())
    return tuple(dict.fromkeys(units)), tuple(dict.fromkeys(latents)), description


def _mistakes(
    fit: Fit, feed: Feed, found: Outcomes, labels: Labels, rows: np.ndarray
) -> tuple[list[int], tuple[Mistake, ...]]:
    """These rows' examples, surest errors first, and the first few of those."""
    sureness = np.zeros(len(rows)) if found.confidence is None else found.confidence[rows]
    rows, shown = rows[np.lexsort((-sureness, -found.errors[rows]))], []
    for row in rows[found.errors[rows] > 0][:N_SHOWN]:
        example = detached(feed.examples[index := int(found.examples[row])])
        excerpt = with_kind(fit.modality.show(example, None, ()), example, False)
        shown.append(Mistake(index, example, excerpt, found.named(labels.get(index)), found.predictions[row]))
    return found.examples[rows].tolist(), tuple(shown)


def diagnosed(
    fit: Fit,
    feed: Feed,
    given: Outcomes | None = None,
    class_names: Any = None,
    tolerance: float | None = None,
    alpha: float = ALPHA,
    min_size: int = MIN_SIZE,
    seed: int = 0,
) -> Diagnosis:
    """:func:`diagnose` on a feed. ``given`` are the user's own verdicts."""
    if (task := fit.tap.model.facts.task) not in TASKS and given is None:
        raise UnsuitableLabels(
            f"For the task {task!r}, labels do not say what is wrong. Pass errors=, one boolean an example."
        )
    first = next(feed.examples.read([feed.examples.indices[:64]]))[1]
    if feed.examples.labels is None and given is None and all(label is None for label in first):
        raise UnsuitableLabels("The data has no labels. Pass them, as in diagnose(concepts, data, labels).")
    features, latent_peaks, sketches, outputs, raw = _read(fit, feed, given is None, class_names)
    typed = Labels.of(raw, lambda: task == "tags", task in AMOUNTS)
    if (count := len(typed if given is None else given.examples)) < MIN_EXAMPLES:
        raise UnsuitableLabels(
            f"Only {count} examples have a label, and a search needs {MIN_EXAMPLES}. Pass several hundred."
        )
    if count < len(feed.examples):
        warnings.warn(
            f"{len(feed.examples) - count:,} examples have no label, and are left out.", stacklevel=3
        )
    found = given or outcomes(outputs, typed, fit.tap.model, class_names, tolerance)
    if given is None and task == "classes" and found.errors.mean() > 0.75:
        warnings.warn(
            f"The model is wrong on {found.errors.mean():.0%} of the examples. Check that the labels number classes "
            "as its outputs do, or pass class_names=.",
            stacklevel=3,
        )
    labelled = feed.examples.indices.searchsorted(found.examples)
    groups = copy_groups(sketches[labelled])
    counted = one_of_each(groups, seed)
    unseen = held_out_half(counted.sum(), seed)[groups]
    tested = unseen & counted
    latent_peaks = None if latent_peaks is None else latent_peaks[labelled]
    slices, n_tried = find_slices(
        features[labelled], found.errors, unseen, alpha, min_size, counted, latent_peaks
    )
    read = fit.modality.word_reader(
        map(feed.examples.__getitem__, found.examples[:: 1 + len(unseen) // 1000])
    )
    documents = [] if read is None else [set(read(feed.examples[index])) for index in found.examples]
    words = failing_words(documents, found.errors, unseen, alpha, min_size, counted) if any(documents) else []
    rows, shown = [], []
    for each in slices:
        expected, beyond = np.nan, None
        if found.confidence is not None:
            expected, p_value = against_confidence(
                found.errors[tested], found.confidence[tested], each.members[tested]
            )
            beyond = p_value * len(slices) <= alpha
        examples, some = _mistakes(fit, feed, found, typed, np.flatnonzero(each.members))
        units, latents, description = _description(each.conditions, fit)
        figures = len(examples), each.error_rate, each.p_value, expected, beyond
        rows.append((units, description, *figures, examples, latents))
        shown.append(some)
    table = {
        "label": pd.Series([typed.get(index) for index in found.examples], found.examples, dtype=object),
        "prediction": found.predictions,
        "error": found.errors,
        "confidence": np.nan if found.confidence is None else found.confidence,
        "held_out": unseen,
        "counted": counted,
    }
    return Diagnosis(
        pd.DataFrame(rows, columns=COLUMNS).rename_axis("slice"),
        pd.DataFrame(words, columns=["word", "size", "error_rate", "p_value"]).set_index("word"),
        pd.DataFrame(table, pd.Index(found.examples, name="example")),
        float(found.errors.mean()),
        n_tried,
        tuple(shown),
        _mistakes(fit, feed, found, typed, np.arange(len(found.errors)))[1],
        found.meaning,
    )


def diagnose(
    concepts: LayerConceptGraph,
    data: Any,
    labels: Any = None,
    *,
    class_names: Any = None,
    tolerance: float | None = None,
    errors: Any = None,
    alpha: float = ALPHA,
    min_size: int = MIN_SIZE,
    seed: int = 0,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> Diagnosis:
    """Find slices of the data, each described by one or two units or latents, where errors gather.

    Half of the examples propose slices, and the other half must confirm them. Copies of an example count
    once. It takes one pass over the data.

    Args:
        data, labels: As in ``fit``, best examples that the model was not trained on. Those without a label are
            left out.
        class_names: The labels in the order of the model's outputs, if they are neither its class numbers nor the
            names in its ``config.id2label``. It is needed too where the labels could be either.
        tolerance: For regression, the largest error that counts as right. By default the worst fifth are wrong.
        errors: In place of labels and for any task, your own verdict on each example: true where it is wrong.
        alpha: The most that the chance of any slice may be if errors fall at random.
        min_size: The fewest examples in a slice.

    Example:
        >>> found = diagnose(concepts, texts, labels, class_names=["negative", "positive"])
        >>> found.slices.columns.tolist()[:5]
        ['units', 'description', 'size', 'error_rate', 'p_value']
    """
    if not 0 < alpha < 1 or min_size < 1:
        raise ValueError(
            f"alpha must lie between 0 and 1, and min_size be at least 1; got {alpha} and {min_size}."
        )
    feed = concepts.fitted.feed(data, labels, batch_size, additional_forward_args, show_progress)
    given = None if errors is None else _given(errors, data, feed)
    return diagnosed(concepts.fitted, feed, given, class_names, tolerance, alpha, min_size, seed)
