"""What takes both the labels and the model or its examples to settle: are lists tags, and are outputs amounts?"""

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.labels import Labels, as_parts, number
from ..base.processes import ALONE, Processes
from ..data.feed import Feed
from ..modalities import Modality
from ..model.model import Model
from ..model.outputs import are_probabilities
from ..model.recording import Recording

N_TRIED = 200
N_GIVEN, N_READ, N_RUN = 2000, 64, 16  # The labels looked at, the examples read for them, and those run.
MOSTLY = 0.8
AMOUNTS = ("regression", "score", "similarity")


def _per(recording: Recording, modality: Modality, index: int, count: int) -> str | None:
    """What the example has ``count`` of: ``"word"``, ``"position"`` or neither."""
    example = recording.feed.examples[index]
    if count == modality.count_words(example):
        return "word"
    tokens = modality.show(example, None, recording.grid).token_spans
    return "position" if count == (len(tokens) or recording.lengths.get(index)) else None


def _miscounted(index: int, count: int) -> ValueError:
    return ValueError(
        f"Example {index} has {count} tags, which is neither one for each word nor one for each position. Pass lists "
        "of words, with Text(tokenizer, split_into_words=True), or None in place of that example's tags."
    )


def _numeric_labels(feed: Feed) -> dict[int, np.ndarray]:
    """A sample of the labels, with NaN for what is no number. It is smaller if examples must be read for them."""
    examples, given = feed.examples, feed.examples.labels
    indices = examples.indices[:: 1 + len(examples) // (N_READ if given is None else N_GIVEN)]
    if given is None:
        labels = next(replace(examples, num_workers=0).read([indices]))[1]
    else:
        labels = [given[index - examples.offset] for index in indices]
    return {
        int(index): np.array([number(part) for part in as_parts(label)], float)
        for index, label in zip(indices, labels, strict=True)
        if label is not None
    }


def _predicts(model: Model, feed: Feed, amounts: dict[int, np.ndarray]) -> bool:
    """Whether a lone output is nearer to the labels than their mean is. A logit beside someone's age is not."""
    outputs, wanted = [], []
    for examples, batch, _ in feed.batches(np.array(list(amounts)[:: 1 + len(amounts) // N_RUN]), title=None):
        output = model.output_or_none(batch)
        if output is None or output.numel() != len(examples):
            return False
        outputs += output.flatten().tolist()
        wanted += [amounts[index][0] for index in examples]
    return bool(np.nanmean(np.subtract(outputs, wanted) ** 2) < np.nanvar(wanted))


def _task_of_labels(model: Model, feed: Feed) -> str | None:
    labels = {index: row for index, row in _numeric_labels(feed).items() if not np.isnan(row).all()}
    if len({len(row) for row in labels.values()}) != 1:
        return None
    rows = np.array(list(labels.values()))
    levels = set(rows[~np.isnan(rows)].tolist())
    if model.facts.task in ("score", "similarity"):
        may_be_amounts = rows.shape[1] == 1 and len(levels) > 2 and not model.facts.threshold
        return "regression" if may_be_amounts and _predicts(model, feed, labels) else None
    are_shares = rows.min() >= 0 and abs(rows.sum(1) - 1).max() < 0.02  # One-hot or soft classes.
    if rows.shape[1] == 1 or are_shares:
        return None
    output = model.output_or_none(feed.first(2))
    if output is None or output.shape[1:] != rows.shape[1:] or are_probabilities(output):
        return None
    if levels <= {0, 1}:
        return "labels"
    return "regression" if len(levels) > 2 else None


def with_task_of_labels(model: Model, feed: Feed, processes: Processes = ALONE) -> Model:
    """A plain module's outputs may be classes, labels or amounts. Labels with one number for each output say which.

    The task is kept as if the user had named it, since a saved fit has no labels to find it out again.
    """
    is_declared = "task" in model.overrides or getattr(model.config, "problem_type", None)
    if is_declared or model.facts.task not in ("classes", "labels", "score", "similarity"):
        return model
    tasks = processes.exchange(_task_of_labels(model, feed) if len(feed.examples) else None)
    task = next(filter(None, tasks), model.facts.task)
    if task == model.facts.task:
        return model
    return replace(model, overrides={**model.overrides, "task": task}).knowing(threshold=0.0)


def typed_labels(recording: Recording, modality: Modality, processes: Processes = ALONE) -> Labels:
    """Of all the ranks' examples."""
    own, task = recording.labels, recording.reader.tap.model.facts.task
    labels = dict(ChainMap(*processes.exchange(own)))

    def size(label: Any) -> int:
        return len(label) if isinstance(label, tuple) else 1

    def are_tags() -> bool:
        if not any(processes.exchange(len(recording.grid) == 1)) and task != "tags":
            return False
        is_hot = all(isinstance(label, tuple) and set(label) <= {0, 1} for label in labels.values())
        if task in ("classes", "labels") and is_hot and len(set(map(size, labels.values()))) == 1:
            return False
        some = sorted(own)[:: 1 + len(labels) // N_TRIED]
        unfit = [index for index in some if _per(recording, modality, index, size(own[index])) is None]
        unfit = [index for part in processes.exchange(unfit) for index in part]
        mostly_fit = len(unfit) <= (1 - MOSTLY) * sum(processes.exchange(len(some)))
        if unfit and (mostly_fit or (task == "tags" and len(set(map(size, labels.values()))) > 1)):
            raise _miscounted(unfit[0], size(labels[unfit[0]]))
        return mostly_fit

    return Labels.of(labels, are_tags, task in AMOUNTS)


def tag_at(recording: Recording, modality: Modality, index: int, position: int, tags: Any) -> Hashable:
    """Tagging data has a tag for each word or, where examples are tokens already, for each position."""
    per = _per(recording, modality, index, len(tags))
    if per is None:
        raise _miscounted(index, len(tags))
    place: int | None = position
    if per == "word":
        place = modality.show(recording.feed.examples[index], position, recording.grid).word_index
    return None if place is None or place >= len(tags) else tags[place]
