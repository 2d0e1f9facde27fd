"""A plain module's outputs may be classes, labels or amounts. Labels with one number for each output say which."""

from dataclasses import replace

import numpy as np

from ..base.labels import as_parts, number
from ..base.processes import Processes
from ..data.feed import Feed
from ..model.model import Model
from ..model.outputs import are_probabilities

N_GIVEN, N_READ, N_RUN = 2000, 64, 16  # The labels looked at, the examples read for them, and those run.


def with_task_of_labels(model: Model, feed: Feed, processes: Processes) -> Model:
    """The task is kept as if the user had named it, since a saved fit has no labels to find it out again."""
    is_declared = "task" in model.overrides or getattr(model.config, "problem_type", None)
    if is_declared or model.facts.task not in ("classes", "labels", "score", "similarity"):
        return model
    task = processes.first_true(_task_of_labels(model, feed))
    if task in (None, model.facts.task):
        return model
    return replace(model, overrides={**model.overrides, "task": task}).with_facts(threshold=0.0)


def _numeric_labels(feed: Feed) -> dict[int, np.ndarray]:
    """A sample of the labels that hold numbers, with NaN for their other parts."""
    labels = feed.sample(N_READ if feed.examples.labels is None else N_GIVEN).labels()
    rows = {index: np.array(list(map(number, as_parts(label))), float) for index, label in labels.items()}
    return {index: row for index, row in rows.items() if not np.isnan(row).all()}


def _predicts(model: Model, feed: Feed, amounts: dict[int, np.ndarray]) -> bool:
    """Whether a lone output is nearer to the labels than their mean is. A logit beside someone's age is not."""
    outputs, wanted = [], []
    for examples, batch, _ in feed.only(list(amounts)).sample(N_RUN).batches(title=None):
        output = model.output_or_none(batch)
        if output is None or output.numel() != len(examples):
            return False
        outputs += output.flatten().tolist()
        wanted += [amounts[index][0] for index in examples]
    return bool(np.nanmean(np.subtract(outputs, wanted) ** 2) < np.nanvar(wanted))


def _task_of_labels(model: Model, feed: Feed) -> str | None:
    labels = _numeric_labels(feed)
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
