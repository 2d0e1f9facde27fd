"""Where a model's outputs are wrong, by its task and the user's labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from ...base.labels import Labels, as_parts, number
from ...data.feed import Feed
from ...fitting.fit import Fit
from ...modalities import Text
from ...model.model import Model
from ..outputs import as_logits
from .classes import Classes, UnsuitableLabels

TASKS = ("classes", "score", "similarity", "labels", "tags", "regression")
LARGE_ERRORS = 0.2  # Without a tolerance, this share of a regression's errors count as failures.
DECISION = ["example", "label", "prediction"]

# An example's output. A tagger's has several readings, such as one row for each word and one for each position.
Readings = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The model's answers beside the labels.

    Attributes:
        examples: For each labelled example, its ``label`` and ``prediction``, its ``error`` (1 or 0, or a
            tagger's share of wrong words) and the probability of the answer as ``confidence``.
        meaning: What counts as an error, as in "12% wrong".
        decisions: One row for each true label of an example or word, with the ``example``, and the ``label`` and
            ``prediction`` as class numbers. A label that is merely missed has the prediction -1.
        class_names: How tables show each class number.
        has_one_class: Whether each example has one true class, and so one decision.
    """

    examples: pd.DataFrame
    meaning: str
    decisions: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=DECISION, dtype=int))
    class_names: Sequence[Any] = ()
    has_one_class: bool = False


def example_table(examples: Any, labels: Any, predictions: Any, errors: Any, confidence: Any) -> pd.DataFrame:
    columns = {"label": labels, "prediction": predictions, "error": errors, "confidence": confidence}
    return pd.DataFrame(columns, pd.Index(examples, name="example")).astype({"error": float})


def typed_labels(fit: Fit, labels: Mapping[int, Any]) -> Labels:
    facts = fit.hook_point.model.facts
    return Labels.of(labels, lambda: facts.task == "tags", facts.predicts_amounts)


def readings(fit: Fit, feed: Feed, indices: np.ndarray, output: Tensor) -> Iterator[tuple[int, Readings]]:
    """What :func:`judge` needs of a batch's output, for each of its examples."""
    facts = fit.hook_point.model.facts
    for index, values in zip(indices.tolist(), output.detach().float().cpu().numpy(), strict=True):
        if facts.task != "tags":
            yield index, [values.reshape(-1)]
        elif isinstance(fit.modality, Text):
            words = fit.modality.features(feed.examples[index]).index.numpy()
            at_tokens = values[facts.extra_positions or 0 :][: len(words)]
            numbers, starts = np.unique(words, return_index=True)
            yield index, [at_tokens[starts[numbers >= 0]], at_tokens]
        else:
            yield index, [values]


def _probabilities(values: np.ndarray, model: Model) -> np.ndarray:
    return special.softmax(as_logits(torch.from_numpy(values), model.facts).double().numpy(), axis=1)


def _tagged_rows(index: int, output: Readings, tags: tuple[Any, ...]) -> np.ndarray:
    """The reading that has a row for each tag. The tags of plain tensors may run on over padding."""
    for rows in output:
        if len(rows) == len(tags) or (len(output) == 1 and set(tags[len(rows) :]) <= {None}):
            return rows[: len(tags)]
    raise UnsuitableLabels(
        f"Example {index} has {len(tags)} tags for {len(output[0])} words. Pass lists of words, with "
        "Text(tokenizer, split_into_words=True), that are short enough for the model."
    )


def _judge_tags(outputs: Mapping[int, Readings], labels: Labels, model: Model, class_names: Any) -> Outcomes:
    n_classes = next(iter(outputs.values()))[0].shape[1]
    classes, rows, decisions = Classes(model.class_labels, class_names, n_classes, labels.values()), [], []
    for index in sorted(labels):
        tags = as_parts(labels[index])
        probabilities = _probabilities(_tagged_rows(index, outputs[index], tags), model)
        predicted = probabilities.argmax(1)
        truth = {place: classes.index(tag) for place, tag in enumerate(tags) if tag is not None}
        if truth:
            decisions += [(index, label, predicted[place]) for place, label in truth.items()]
            error = np.mean([predicted[place] != label for place, label in truth.items()])
            named_tags = tuple(None if tag is None else classes.names[classes.index(tag)] for tag in tags)
            named_prediction = tuple(classes.names[label] for label in predicted)
            rows.append((index, named_tags, named_prediction, error, probabilities[list(truth)].max(1).min()))
    table = example_table(*map(list, zip(*rows, strict=True)))
    return Outcomes(table, "of words wrong", pd.DataFrame(decisions, columns=DECISION), classes.names)


def _judge_amounts(values: np.ndarray, labels: pd.Series, tolerance: float | None) -> Outcomes:
    rows, width = [list(map(number, as_parts(label))) for label in labels], values.shape[1]
    if any(len(row) != width or None in row for row in rows):
        raise UnsuitableLabels(
            f"The model gives {width} numbers for an example, so each label must have as many."
        )
    truth = np.array(rows, float)
    misses = abs(values - truth)
    if tolerance is not None:
        meaning = f"off by more than {tolerance:.3g}"
    elif width == 1:
        tolerance = np.quantile(misses, 1 - LARGE_ERRORS)
        meaning = f"in the worst fifth, off by more than {tolerance:.3g}"
    else:
        misses /= misses.mean(0).clip(min=1e-30)
        tolerance, meaning = np.quantile(misses.max(1), 1 - LARGE_ERRORS), "in the worst fifth"
    true, predicted = ((amounts[:, 0] if width == 1 else amounts).tolist() for amounts in (truth, values))
    return Outcomes(example_table(labels.index, true, predicted, misses.max(1) > tolerance, np.nan), meaning)


def _judge_labels(values: np.ndarray, labels: pd.Series, model: Model, class_names: Any) -> Outcomes:
    count, threshold = values.shape[1], model.facts.threshold
    are_hot = all(isinstance(row, tuple) and len(row) == count and set(row) <= {0, 1, None} for row in labels)
    classes = Classes(model.class_labels, class_names, count, () if are_hot else labels)
    truth = np.array(labels.tolist(), float) if are_hot else np.zeros(values.shape)
    if not are_hot:
        for row, label in zip(truth, labels, strict=True):
            row[list(map(classes.index, as_parts(label)))] = 1
    is_on = values > threshold
    errors = ((is_on != truth) & ~np.isnan(truth)).any(1)
    confidence = _probabilities(values.reshape(-1, 1), model).max(1).reshape(values.shape).min(1)
    true_names, predicted_names = (
        [tuple(classes.names[label] for label in np.flatnonzero(row)) for row in rows]
        for rows in (truth == 1, is_on)
    )
    rows, columns = (truth == 1).nonzero()
    decisions = np.c_[labels.index[rows], columns, np.where(is_on[rows, columns], columns, -1)]
    table = example_table(labels.index, true_names, predicted_names, errors, confidence)
    return Outcomes(table, "with a label wrong", pd.DataFrame(decisions, columns=DECISION), classes.names)


def _true_class(label: Any, classes: Classes) -> int:
    if not isinstance(label, tuple):
        return classes.index(label)
    shares = np.array(list(map(number, label)), float)
    if len(label) == len(classes.names) and shares.min() >= 0 and abs(shares.sum() - 1) < 0.02:
        return int(shares.argmax())  # One-hot or soft labels.
    raise UnsuitableLabels(
        f"The model's outputs count as rival classes, but a label is {label!r:.60}. If they are independent labels "
        'or amounts, give LayerConceptGraph facts={"task": "labels"} or facts={"task": "regression"}.'
    )


def _judge_classes(values: np.ndarray, labels: pd.Series, model: Model, class_names: Any) -> Outcomes:
    has_threshold = model.facts.threshold or "threshold" in model.overrides
    if values.shape[1] == 1 and not has_threshold and 0 <= values.min() <= values.max() <= 1:
        raise UnsuitableLabels(
            'The output stays between 0 and 1, but comes from no sigmoid. Fit or load with facts={"threshold": 0.5} '
            'if it is a probability, or with facts={"threshold": 0} if it is a logit.'
        )
    probabilities = _probabilities(values, model)
    single_labels = [label for label in labels if not isinstance(label, tuple)]
    classes = Classes(model.class_labels, class_names, probabilities.shape[1], single_labels)
    truth, predicted = [_true_class(label, classes) for label in labels], probabilities.argmax(1)
    true_names, predicted_names = (
        [classes.names[label] for label in column] for column in (truth, predicted)
    )
    table = example_table(labels.index, true_names, predicted_names, predicted != truth, probabilities.max(1))
    decisions = pd.DataFrame(np.c_[labels.index, truth, predicted], columns=DECISION)
    return Outcomes(table, "wrong", decisions, classes.names, has_one_class=True)


def judge(
    outputs: Mapping[int, Readings],
    labels: Labels,
    model: Model,
    class_names: Any,
    tolerance: float | None = None,
) -> Outcomes:
    """Set the outputs of the labelled examples against their labels."""
    task = model.facts.task
    if task == "tags":
        return _judge_tags(outputs, labels, model, class_names)
    given = pd.Series(dict(labels), dtype=object).sort_index()
    values = np.stack([outputs[index][0] for index in given.index])
    is_lone = values.shape[1] == 1
    could_be_amounts = labels.kind == "values" or tolerance is not None or len(set(given)) > 2
    if task == "regression" or (is_lone and could_be_amounts):
        return _judge_amounts(values, given, tolerance)
    if tolerance is not None:
        raise UnsuitableLabels(
            'tolerance is for regression. If the outputs are amounts, fit with facts={"task": "regression"}.'
        )
    if task == "labels" and not is_lone:
        return _judge_labels(values, given, model, class_names)
    if labels.kind == "values" and not isinstance(given.iloc[0], tuple):
        raise UnsuitableLabels(
            'The labels are continuous, but the outputs are classes. Pass classes, or facts={"task": ...}.'
        )
    return _judge_classes(values, given, model, class_names)
