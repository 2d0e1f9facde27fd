"""Where a model's outputs are wrong, by its task and the user's labels."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base.labels import Labels, as_parts, as_text, number
from ...data.batch import Batch
from ...explain.goals import Intact
from ...modalities import Modality, Text
from ...model.model import Model
from ...model.outputs import log_if_probabilities

TASKS = ("classes", "score", "similarity", "labels", "tags", "regression")
LARGE_ERRORS = 0.2  # Without a tolerance, this share of a regression's errors count as failures.


class UnsuitableLabels(ValueError):
    """The labels cannot be set against the model's outputs."""


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One entry for each labelled example.

    Attributes:
        errors: 1 where it is wrong, and 0 where right. For a tagger, the share of its words that are wrong.
        confidence: The lead of the model's answer. A regression has none.
        named: From a label to its spelling among the predictions.
    """

    examples: np.ndarray
    errors: np.ndarray
    confidence: np.ndarray | None
    predictions: list[Any]
    meaning: str
    named: Callable[[Any], Any] = lambda label: label


def kept_output(
    output: Tensor, example: Any, row: Batch, modality: Modality, model: Model
) -> dict[str, np.ndarray]:
    """What is needed of one example's output: a tagger's at each word and at each position, else all of it."""
    values = output.detach().float().cpu().numpy()
    if model.facts.task != "tags":
        return {"example": values.reshape(-1)}
    if not isinstance(modality, Text):
        return {"position": values}
    tokens = modality.features(example).index
    extra = model.facts.extra_positions or 0
    starts = Intact(example, row, output[None], modality, None, extra).word_starts()
    return {"word": values[starts], "position": values[extra : extra + len(tokens)]}


class _Classes:
    """Finds the output that a label stands for. Numerals among the ``labels`` are all names, or all numbers."""

    def __init__(self, model: Model, names: Any, count: int, labels: Iterable[Any]) -> None:
        are_given = names is not None
        names = names if are_given else getattr(model.config, "id2label", None) or {}
        if isinstance(names, str):
            raise TypeError("class_names must be a list or a mapping of names, not one string.")
        self.names = {
            int(i): as_text(x) for i, x in (names.items() if isinstance(names, Mapping) else enumerate(names))
        }
        self.count, self.index = count, cache(self._index)
        parts = {part for label in labels for part in as_parts(label)}
        numerals = sorted((part for part in parts if number(as_text(part)) is not None), key=as_text)
        self.numerals_are_names = self._are_names(numerals, are_given)

    def _are_names(self, numerals: list[Any], are_given: bool) -> bool:
        by_name, by_number = list(map(self._by_name, numerals)), list(map(self._by_number, numerals))
        if None in by_name:
            return None in by_number
        if None in by_number or by_name == by_number or are_given:
            return True
        raise UnsuitableLabels(
            f"The labels {numerals!s:.60} could be the numbers of the model's classes or their names, which are "
            f"{list(self.names.values())!s:.80}. Pass class_names=range({self.count}) if they are numbers, or "
            "class_names=model.config.id2label if they are names."
        )

    def _by_name(self, label: Hashable) -> int | None:
        text = as_text(label).strip()
        for spelling in (str.strip, str.casefold, lambda name: name.split(", ")[0].casefold(), number):
            matches = [index for index, name in self.names.items() if spelling(name) == spelling(text)]
            if len(matches) == 1 and spelling(text) is not None:
                return matches[0]
        return None

    def _by_number(self, label: Hashable) -> int | None:
        value = number(label)
        return value if isinstance(value, int) and 0 <= value < self.count else None

    def _index(self, label: Hashable) -> int:
        by_name, by_number = self._by_name(label), self._by_number(label)
        has_numeral_names = any(number(name) is not None for name in self.names.values())
        if number(as_text(label)) is not None and has_numeral_names:
            index = by_name if self.numerals_are_names else by_number
        else:
            index = by_number if by_name is None else by_name
        if index is not None:
            return index
        known = f"{list(self.names.values())!s:.120} " if self.names else ""
        raise UnsuitableLabels(
            f"The label {label!r} is none of the model's classes, {known}numbered from 0 to {self.count - 1}. Labels "
            "are all names or all numbers. Pass class_names= in the order of its outputs, or None for such labels."
        )

    def name(self, index: int) -> Any:
        return index if (name := self.names.get(index, f"LABEL_{index}")) == f"LABEL_{index}" else name


def _lead(logits: np.ndarray) -> np.ndarray:
    top = np.sort(logits, -1)[..., -2:]
    return np.asarray(top[..., 1] - top[..., 0])


def _is_hot(label: Any, count: int) -> bool:
    return isinstance(label, tuple) and len(label) == count and set(label) <= {0, 1, None}


def _one_class(label: Any, classes: _Classes) -> int:
    if not isinstance(label, tuple):
        return classes.index(label)
    shares = np.array(list(map(number, label)), float)
    if len(label) == classes.count and shares.min() >= 0 and abs(shares.sum() - 1) < 0.02:
        return int(shares.argmax())  # One-hot or soft labels.
    raise UnsuitableLabels(
        f"The model's outputs count as rival classes, but a label is {label!r:.60}. If they are independent labels or "
        'amounts, give LayerConceptGraph facts={"task": "labels"} or facts={"task": "regression"}.'
    )


def _tagged(
    output: Mapping[str, np.ndarray], tags: Any, classes: _Classes, index: int
) -> tuple[float, float, Any]:
    tags = tags if isinstance(tags, tuple) else (tags,)
    logits = next((x for x in output.values() if len(x) == len(tags)), None)
    if (
        logits is None
        and "word" not in output
        and all(tag is None for tag in tags[len(output["position"]) :])
    ):
        logits, tags = output["position"][: len(tags)], tags[: len(output["position"])]
    if logits is None:
        raise UnsuitableLabels(
            f"Example {index} has {len(tags)} tags for {len(next(iter(output.values())))} words. Pass lists of words, "
            "with Text(tokenizer, split_into_words=True), that are short enough for the model."
        )
    known = [place for place, tag in enumerate(tags) if tag is not None]
    wrong = logits[known].argmax(1) != [classes.index(tags[place]) for place in known]
    predicted = tuple(map(classes.name, logits.argmax(1).tolist()))
    return (wrong.mean(), _lead(logits[known]).min(), predicted) if known else (np.nan, 0, predicted)


def _amounts(values: np.ndarray, labels: Sequence[Any], tolerance: float | None) -> tuple[np.ndarray, str]:
    rows = [[number(part) for part in (x if isinstance(x, tuple) else (x,))] for x in labels]
    if any(len(row) != values.shape[1] or None in row for row in rows):
        raise UnsuitableLabels(
            f"The model gives {values.shape[1]} numbers an example, so each label must be as many."
        )
    sizes = abs(values - np.array(rows, float))
    sizes = (
        sizes if tolerance is not None or sizes.shape[1] == 1 else sizes / sizes.mean(0).clip(min=1e-30)
    ).max(1)
    if tolerance is not None:
        return sizes > tolerance, f"off by more than {tolerance:.3g}"
    limit = np.quantile(sizes, 1 - LARGE_ERRORS)
    return sizes > limit, "in the worst fifth" + f", off by more than {limit:.3g}" * (values.shape[1] == 1)


def outcomes(
    outputs: Mapping[int, Mapping[str, np.ndarray]],
    labels: Labels,
    model: Model,
    names: Any,
    tolerance: float | None,
) -> Outcomes:
    task, threshold, examples = model.facts.task, model.facts.threshold, np.array(sorted(labels))
    given = [labels[index] for index in examples]
    if task == "tags":
        classes = _Classes(model, names, outputs[examples[0]]["position"].shape[1], given)
        errors, leads, predicted = zip(
            *(_tagged(outputs[i], labels[i], classes, i) for i in examples), strict=True
        )
        known = np.flatnonzero(~np.isnan(errors))
        return Outcomes(
            examples[known],
            np.array(errors)[known],
            np.array(leads)[known],
            [predicted[i] for i in known],
            "words wrong",
        )
    values = np.stack([outputs[index]["example"] for index in examples])
    is_lone = values.shape[1] == 1
    if task == "regression" or (
        is_lone and (labels.kind == "values" or tolerance is not None or len(set(given)) > 2)
    ):
        wrong, meaning = _amounts(values, given, tolerance)
        return Outcomes(
            examples, wrong.astype(float), None, (values[:, 0] if is_lone else values).tolist(), meaning
        )
    if tolerance is not None:
        raise UnsuitableLabels(
            'tolerance is for regression. If the outputs are amounts, fit with facts={"task": "regression"}.'
        )
    if (
        is_lone
        and not (threshold or "threshold" in model.overrides)
        and 0 <= values.min() <= values.max() <= 1
    ):
        raise UnsuitableLabels(
            'The output stays between 0 and 1, but comes from no sigmoid. Fit or load with facts={"threshold": 0.5} '
            'if it is a probability, or with facts={"threshold": 0} if it is a logit.'
        )
    logits = np.hstack([np.full_like(values, threshold), values]) if is_lone else values
    are_hot = all(_is_hot(label, logits.shape[1]) for label in given)
    has_lists = task == "labels" and not is_lone and not are_hot
    # Rows of 0 and 1, and rows of shares, name no classes.
    naming = [label for label in given if has_lists or not isinstance(label, tuple)]
    classes = _Classes(model, names, logits.shape[1], naming)
    if task == "labels" and not is_lone:
        on, truth = values > threshold, np.zeros(values.shape)
        for row, label in zip(truth, given, strict=True):
            if are_hot:
                row[:] = np.array(label, float)
            else:
                row[[classes.index(each) for each in (label if isinstance(label, tuple) else (label,))]] = 1
        predicted = tuple(tuple(map(classes.name, np.flatnonzero(row).tolist())) for row in on)
        wrong = ((on != truth) & ~np.isnan(truth)).any(1)
        return Outcomes(
            examples,
            wrong.astype(float),
            abs(values - threshold).min(1),
            list(predicted),
            "with a label wrong",
        )
    if labels.kind == "values" and not isinstance(given[0], tuple):
        raise UnsuitableLabels(
            'The labels are continuous, but the outputs are classes. Pass classes, or facts={"task": ...}.'
        )
    wrong = logits.argmax(1) != [_one_class(label, classes) for label in given]
    return Outcomes(
        examples,
        wrong.astype(float),
        _lead(logits),
        list(map(classes.name, logits.argmax(1).tolist())),
        "wrong",
        lambda label: classes.name(_one_class(label, classes)),
    )


def as_logits(values: Tensor, threshold: float) -> Tensor:
    """``(places, classes)`` from logits, from probabilities, or from one output that counts for class 1."""
    values = values.float()
    if values.shape[1] == 1:
        return torch.nn.functional.pad(values.logit(1e-7) if threshold == 0.5 else values - threshold, (1, 0))
    return log_if_probabilities(values, values)


def divergence(before: Tensor, after: Tensor) -> Tensor:
    """KL from ``before`` to ``after``, which are logits on the last axis."""
    ours, theirs = before.float().log_softmax(-1), after.float().log_softmax(-1)
    return torch.where(ours.isfinite(), ours.exp() * (ours - theirs), 0).sum(-1)


def at_real_places(output: Tensor, batch: Batch) -> Tensor:
    """``(places, values)``: a row an example or, for an output at each position, a row for each but padding."""
    mask = batch.inputs.get("decoder_attention_mask", batch.inputs.get("attention_mask"))
    if output.ndim != 3:
        return output.reshape(len(output), -1)
    return (
        output[mask.to(output.device).bool()]
        if mask is not None and mask.shape == output.shape[:2]
        else output.flatten(0, 1)
    )
