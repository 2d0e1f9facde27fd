"""``diagnose``: read the examples, judge the outputs, count the confusions and search for slices."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from ...base.labels import MISSING, Labels, listed, number
from ...base.rows import Rows
from ...base.sampling import subsample
from ...concept_graph import LayerConceptGraph
from ...data.columns import detached
from ...data.feed import Feed
from ...dictionary import Codes
from ...explain.class_shares import require_numbers
from ...explain.targets import Versus
from ...fitting.fit import Fit
from ...modalities.excerpt_kinds import with_kind
from ...model.outputs import output_tensor
from ..repeats import repeat_groups
from .classes import UnsuitableLabels
from .confusions import cause_table, class_table, confusion_table
from .descriptions import describe, illustrate
from .outcomes import TASKS, Outcomes, Readings, example_table, judge, readings, typed_labels
from .result import Diagnosis, Mistake
from .rules import Features, Slice
from .significance import Halves, against_confidence
from .slices import failing_words, find_slices

ALPHA = 0.02
MIN_SIZE = 10
MIN_EXAMPLES, N_MISTAKES, N_ORDINARY = 40, 8, 1000
SLICE_COLUMNS = (
    *("units", "description", "size", "error_rate", "p_value", "expected", "beyond_confidence", "examples"),
    *("latents", "label", "rule"),
)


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
) -> tuple[pd.DataFrame, sparse.csr_array, dict[int, Readings], dict[int, Any]]:
    """From one pass: the examples' unit features and latent codes, in their order, and their outputs and labels."""
    dictionary, unit_features, latent_codes, order = fit.units.dictionary, [], [], []
    outputs, labels = dict[int, Readings](), dict[int, Any]()
    has_positions = (
        fit.hook_point.ndim > 2 or fit.hook_point.layout.folded is not None
    ) and not fit.reader.pool
    for indices, batch, batch_labels in feed.batches(title="Diagnosing"):
        output, values, mask = fit.hook_point.read_with_output(batch)
        rows = fit.reader.rows(indices, batch, require_numbers(values, indices), mask)
        scores, codes = rows.map(fit.units.transform), dictionary.encode(rows.values)
        present, peak_scores, _ = scores.peaks()
        measures = [peak_scores, Rows(rows.examples, rows.mask, dictionary.by_unit(codes)).peaks()[1]]
        if has_positions:
            measures.append(scores.pooled("mean").values)
        unit_features.append(pd.DataFrame(torch.cat(measures, 1).cpu().numpy(), present))
        # Latents that are merely the neurons say nothing that their units do not.
        n_searched = dictionary.n_latents if fit.units.has_directions else 0
        latent_codes.append(_latent_peaks(rows, codes, dictionary.n_latents)[:, :n_searched])
        order.append(indices)
        labels.update(zip(indices.tolist(), batch_labels, strict=True))
        if keeps_outputs:
            outputs.update(readings(fit, feed, indices, require_numbers(output_tensor(output), indices)))
        if keeps_outputs and len(order) == 1 and fit.hook_point.model.facts.task == "classes":
            _require_known_names(fit, outputs, labels, class_names)
    units = pd.concat(unit_features).reindex(feed.examples.indices)
    latents = sparse.vstack(latent_codes, "csr")[np.concatenate(order).argsort()]
    return units.fillna(units.min()).fillna(0), latents, outputs, labels  # Some may have no real position.


def _require_known_names(
    fit: Fit, outputs: dict[int, Readings], labels: dict[int, Any], class_names: Any
) -> None:
    """A name that is no class shows after the first batch, and not after the whole pass."""
    names = {
        index: label
        for index, label in labels.items()
        if isinstance(label, str) and number(label) is None and label.strip().lower() not in MISSING
    }
    if names:
        judge(outputs, Labels.of(names), fit.hook_point.model, class_names)


def _users_verdicts(errors: Any, data: Any, feed: Feed) -> pd.Series:
    values = np.array(listed(errors, data, len(feed.examples.items)), float)[feed.examples.indices]
    if values.ndim != 1 or (values < 0).any() or (values > 1).any():
        raise ValueError("errors takes one boolean for each example, or a number from 0 to 1.")
    return pd.Series(values, feed.examples.indices).dropna()


def _require_labels(fit: Fit, feed: Feed) -> None:
    task = fit.hook_point.model.facts.task
    if task not in TASKS:
        raise UnsuitableLabels(
            f"For the task {task!r}, labels do not say what is wrong. Pass errors=, one boolean for each example."
        )
    if feed.examples.labels is None and set(feed.sample(64).labels().values()) == {None}:
        raise UnsuitableLabels("The data has no labels. Pass them, as in diagnose(concepts, data, labels).")


def _worst_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values(["error", "confidence"], ascending=False, kind="stable")


def _mistakes(fit: Fit, feed: Feed, outcomes: Outcomes, table: pd.DataFrame) -> tuple[Mistake, ...]:
    """The surest errors in this part of the table of examples."""
    mistakes = []
    for row in _worst_first(table[table.error > 0])[:N_MISTAKES].itertuples():
        example = detached(feed.examples[row.Index])
        excerpt = with_kind(fit.modality.show(example, None, ()), example, False)
        target = None
        if outcomes.has_one_class and fit.hook_point.model.facts.task == "classes":
            _, label, prediction = (
                outcomes.decisions[outcomes.decisions.example == row.Index].iloc[0].tolist()
            )
            target = Versus(prediction, label)
        mistakes.append(
            Mistake(row.Index, example, excerpt, row.label, row.prediction, row.confidence, target)
        )
    return tuple(mistakes)


def _slice_row(part: Slice, table: pd.DataFrame, alpha: float) -> dict[str, Any]:
    members, tested = table[part.members], (table.held_out & table.counted).to_numpy()
    row = {
        "size": len(members),
        "error_rate": (members.error[members.held_out] if members.held_out.any() else members.error).mean(),
        "p_value": part.p_value,
        "examples": _worst_first(members).index.tolist(),
        "expected": np.nan,
        "beyond_confidence": None,
    }
    if table.confidence.notna().all():
        errors, confidence = table[["error", "confidence"]].to_numpy()[tested].T
        row["expected"], chance = against_confidence(errors, confidence, part.members[tested])
        row["beyond_confidence"] = chance <= alpha
    return row


def _word_table(
    fit: Fit, feed: Feed, outcomes: Outcomes, features: Features, halves: Halves, alpha: float, min_size: int
) -> pd.DataFrame:
    indices, rows = outcomes.examples.index, []
    read_words = fit.modality.word_reader(map(feed.examples.__getitem__, subsample(indices, N_ORDINARY)))
    documents = [] if read_words is None else [set(read_words(feed.examples[index])) for index in indices]
    if any(documents):
        for word, label, members, chance in failing_words(
            documents, features, halves.counted, alpha, min_size
        ):
            rate = features.errors[members].mean()
            rows.append(
                (word, members.sum(), rate, chance, None if label is None else outcomes.class_names[label])
            )
    table = pd.DataFrame(rows, columns=["word", "size", "error_rate", "p_value", "label"], dtype=object)
    table = table.astype({"size": int, "error_rate": float, "p_value": float})
    return table.sort_values("p_value", kind="stable").drop_duplicates("word").set_index("word")


def diagnosed(
    fit: Fit,
    feed: Feed,
    verdicts: pd.Series | None = None,
    class_names: Any = None,
    tolerance: float | None = None,
    alpha: float = ALPHA,
    min_size: int = MIN_SIZE,
    seed: int = 0,
) -> Diagnosis:
    """:func:`diagnose` on a feed. ``verdicts`` are the user's own errors, by example."""
    if verdicts is None:
        _require_labels(fit, feed)
    units, latents, outputs, given = _read(fit, feed, verdicts is None, class_names)
    labels = typed_labels(fit, given)
    count = len(labels if verdicts is None else verdicts)
    if count < MIN_EXAMPLES:
        raise UnsuitableLabels(
            f"Only {count} examples have a label, and diagnose needs {MIN_EXAMPLES}. Pass several hundred."
        )
    if count < len(feed.examples):
        warnings.warn(
            f"{len(feed.examples) - count:,} examples have no label, and are left out.", stacklevel=3
        )
    if verdicts is None:
        outcomes = judge(outputs, labels, fit.hook_point.model, class_names, tolerance)
    else:
        outcomes = Outcomes(example_table(verdicts.index, None, None, verdicts, np.nan), "wrong")
    indices, errors = outcomes.examples.index.to_numpy(), outcomes.examples.error.to_numpy()
    if outcomes.has_one_class and errors.mean() > 0.75:
        warnings.warn(
            f"The model is wrong on {errors.mean():.0%} of the examples. Check that the labels number classes as its "
            "outputs do, or pass class_names=.",
            stacklevel=3,
        )
    halves = Halves.of(repeat_groups(feed, indices), seed)
    table = outcomes.examples.assign(held_out=halves.held_out, counted=halves.counted)
    true_classes = outcomes.decisions.label.to_numpy() if outcomes.has_one_class else np.full(len(table), -1)
    places = units.index.get_indexer(indices)
    predictions = outcomes.decisions.prediction.to_numpy() if outcomes.has_one_class else None
    features = Features(units.to_numpy()[places], latents[places].tocsc(), errors, true_classes, predictions)
    slices, n_tried = find_slices(features, halves, alpha, min_size)
    rows = [
        describe(fit, part, outcomes.class_names) | _slice_row(part, table, alpha / len(slices))
        for part in slices
    ]
    slice_table = pd.DataFrame(rows, columns=SLICE_COLUMNS).rename_axis("slice")
    # Numbers stay whole beside None.
    slice_table["label"] = pd.Series([row["label"] for row in rows], dtype=object)
    return Diagnosis(
        error_rate=float(errors.mean()),
        meaning=outcomes.meaning,
        classes=class_table(outcomes),
        confusions=confusion_table(outcomes),
        causes=cause_table(fit, feed, outcomes),
        surest=_mistakes(fit, feed, outcomes, table),
        slices=slice_table,
        mistakes=tuple(_mistakes(fit, feed, outcomes, table[part.members]) for part in slices),
        illustrations=tuple(illustrate(fit, part) for part in slices),
        n_tried=n_tried,
        words=_word_table(fit, feed, outcomes, features, halves, alpha, min_size),
        examples=table,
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
    show_progress: bool | None = None,
) -> Diagnosis:
    """Find where the model fails: its worst classes, its confusions and their causes, and slices of the data.

    A slice is a group of examples, marked by units or latents, in which errors gather. Each must pass a
    significance test that allows for the search. Copies of an example count once.

    Args:
        data, labels: As in ``fit``, best examples that the model was not trained on. Those without a label are
            left out.
        class_names: The labels in the order of the model's outputs, or a mapping from some of its class numbers to
            them. It is needed if they are neither class numbers nor names in ``config.id2label``, or could be either.
        tolerance: For regression, the largest error that counts as right. By default the worst fifth are wrong.
        errors: In place of labels and for any task, your own verdict on each example: true where it is wrong.
        alpha: The most that the chance of any slice may be if errors fall at random.
        min_size: The fewest examples in a slice.

    Example:
        >>> diagnosis = diagnose(concepts, texts, labels, class_names=["negative", "positive"])
        >>> diagnosis.confusions.columns.tolist()
        ['label', 'prediction', 'count']
    """
    if not 0 < alpha < 1 or min_size < 1:
        raise ValueError(
            f"alpha must lie between 0 and 1, and min_size be at least 1; got {alpha} and {min_size}."
        )
    feed = concepts.fitted.feed(data, labels, batch_size, additional_forward_args, show_progress)
    verdicts = None if errors is None else _users_verdicts(errors, data, feed)
    return diagnosed(concepts.fitted, feed, verdicts, class_names, tolerance, alpha, min_size, seed)
