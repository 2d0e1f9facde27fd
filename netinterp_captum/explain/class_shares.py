"""Each unit's share in each class's output, as a mean over the predictions of that class."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from ..data.feed import Feed
from ..model.outputs import output_tensor
from ..model.reader import Reader
from .targets import ValueFunction

MAX_TAGS = 500
NO_CLASSES = ("spans", "embedding", "detection")

# From a batch and a target's value, to the units' shares ``(batch, units)``.
ShareFunction = Callable[[Batch, ValueFunction], Tensor]


def require_numbers(values: Tensor, examples: np.ndarray) -> Tensor:
    """``values`` has a row for each of the ``examples``. One NaN would spoil every mean. Masked logits may be -inf."""
    broken = (values.isnan() | values.isposinf()).reshape(len(values), -1).any(1).cpu().numpy()
    if broken.any():
        raise ValueError(
            f"Example {examples[broken][0]} gives a NaN or infinite output or gradient. Remove or repair it; if the "
            "model runs in float16, try bfloat16 or float32."
        )
    return values


def _class_logits(output: Any, threshold: float) -> Tensor:
    """``(batch, classes)`` or ``(batch, positions, classes)``. A lone output is for class 1, against 0."""
    logits = output_tensor(output)
    logits = logits[:, None] if logits.ndim == 1 else logits
    if logits.ndim not in (2, 3) or (logits.ndim == 3 and logits.shape[2] > MAX_TAGS):
        raise UnsuitableModel(
            f"The model's output has shape {tuple(logits.shape)}, which is neither (batch, classes) nor "
            f"(batch, positions, at most {MAX_TAGS} tags). Use attribute() with a target instead."
        )
    return torch.cat([threshold - logits, logits - threshold], -1) if logits.shape[-1] == 1 else logits


@torch.no_grad()
def _counted_logits(
    reader: Reader,
    examples: np.ndarray,
    batch: Batch,
    output: Any,
    labels: list[Any] | None,
    threshold: float,
) -> Tensor:
    """Booleans shaped like the logits, which are true at those that count towards their class's mean."""
    task = reader.hook_point.model.facts.task
    logits = require_numbers(_class_logits(output, threshold), examples)
    classes = torch.arange(logits.shape[-1], device=logits.device)
    has_several = output_tensor(output).shape == logits.shape
    if task == "regression" and has_several:
        return torch.ones_like(logits, dtype=torch.bool)
    if task == "labels" and has_several:
        if not labels:
            return logits > threshold
        given = torch.tensor(labels).to(classes)
        return given > 0 if given.shape == logits.shape else given.view(-1, 1) == classes
    if labels:
        if logits.ndim == 3 or not all(label in range(len(classes)) for label in labels):
            raise ValueError(
                f"labels must be one class index for each example, from 0 to {len(classes) - 1}, as the model "
                f"numbers its outputs, not {labels[:3]!r:.60}. Leave them out to use the model's predictions."
            )
        return torch.tensor(labels).to(classes)[:, None] == classes
    counted = logits.argmax(-1, keepdim=True) == classes
    is_real = reader.given_mask(batch, tuple(logits.shape[1:-1])) if logits.ndim == 3 else None
    if is_real is not None and is_real.shape == logits.shape[:-1]:
        counted &= is_real.to(counted)[..., None]
    return counted


def mean_class_shares(
    reader: Reader,
    feed: Feed,
    measure: ShareFunction,
    *,
    use_labels: bool = False,
    threshold: float | None = None,
    between: tuple[int, int] | None = None,
    first_pass: Callable[[Batch], Any] | None = None,
) -> tuple[dict[int, np.ndarray], Counter[int]]:
    """For each class that occurs, the units' mean shares in its logit, and how often it occurs.

    With ``between``, only those two classes count, and each one's logit is less the other's. ``first_pass`` gives a
    batch's output before ``measure`` gets that batch, so that the two can share the pass.
    """
    facts = reader.hook_point.model.facts
    if facts.task in NO_CLASSES:
        raise UnsuitableModel(
            f"This model's task is {facts.task!r}, which has no classes. Use explain or attribute instead."
        )
    boundary = facts.threshold if threshold is None else threshold

    def shares_in(chosen: Tensor, examples: np.ndarray, batch: Batch) -> np.ndarray:
        def total(output: Any, rows: Batch) -> Tensor:
            logits = _class_logits(output, boundary)
            if between is not None:
                rivals = torch.arange(logits.shape[-1])
                rivals[list(between)] = torch.tensor(between[::-1])
                logits = logits - logits[..., rivals]
            return logits.where(chosen[rows.origin], 0).flatten(1).sum(1)

        return require_numbers(measure(batch, total), examples).cpu().double().numpy()

    sums: dict[int, np.ndarray] = {}
    counts: Counter[int] = Counter()
    for examples, batch, labels in feed.batches():
        with torch.no_grad():
            output = (first_pass or reader.hook_point.model)(batch)
        counted = _counted_logits(reader, examples, batch, output, labels if use_labels else None, boundary)
        classes = torch.arange(counted.shape[-1], device=counted.device)
        if between is not None:
            if not all(index in range(len(classes)) for index in between):
                raise ValueError(
                    f"between is {between}, but the model's classes are 0 to {len(classes) - 1}."
                )
            counted = counted & torch.isin(classes, classes[list(between)])
            if not counted.any():
                continue
        occurrences = counted.reshape(len(batch), -1, len(classes)).sum(1).cpu().numpy()
        # Where no example has two classes, one measurement serves them all.
        is_single = np.count_nonzero(occurrences, axis=1).max() <= 1
        together = shares_in(counted, examples, batch) if is_single else None
        for index in np.flatnonzero(occurrences.any(0)).tolist():
            shares = (
                shares_in(counted & (classes == index), examples, batch) if together is None else together
            )
            sums[index] = sums.get(index, 0) + shares[occurrences[:, index] > 0].sum(0)
            counts[index] += int(occurrences[:, index].sum())
    return {index: sums[index] / counts[index] for index in sorted(sums)}, counts
