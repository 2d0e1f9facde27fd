"""Each unit's share in each class's output, as a mean over the predictions of that class."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from ..model.facts import ModelFacts
from ..model.outputs import output_tensor
from .shares import Attribution

MAX_TAGS = 500
NO_CLASSES = ("spans", "embedding", "detection")
MIN_FIRING, FIRING_SHARE = 3, 0.1


def where_firing(scorer: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Booleans ``(..., units)``: whether each unit is among the top scorers at a position.

    After a GELU a quiet unit's neurons are slightly negative. Over all positions that adds up to support for
    whichever class the unit opposes when it fires.
    """
    scores = scorer(rows.float())
    count = min(scores.shape[-1], max(MIN_FIRING, round(FIRING_SHARE * scores.shape[-1])))
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(count).indices, True)


def class_logits(output: Any, threshold: float) -> Tensor:
    """``(batch, classes)`` or ``(batch, positions, classes)``. A lone output is for class 1, against 0."""
    logits = output_tensor(output)
    logits = logits[:, None] if logits.ndim == 1 else logits
    if logits.ndim not in (2, 3) or (logits.ndim == 3 and logits.shape[2] > MAX_TAGS):
        raise UnsuitableModel(
            f"The model's output has shape {tuple(logits.shape)}, which is neither (batch, classes) nor "
            f"(batch, positions, at most {MAX_TAGS} tags). Use attribute() with a target instead."
        )
    return torch.cat([threshold - logits, logits - threshold], -1) if logits.shape[-1] == 1 else logits


def _each_label(
    shares: Callable[[Tensor], Tensor],
    values: Tensor,
    labels: list[Any] | None,
    facts: ModelFacts,
    threshold: float,
) -> Iterator[tuple[int, Tensor, int]]:
    """Outputs that are no rivals. A label counts on the examples where it is on, and an amount on all."""
    indices = torch.arange(values.shape[-1], device=values.device)
    on = values > threshold if facts.task == "labels" else torch.ones_like(values).bool()
    if labels and facts.task == "labels":
        given = torch.tensor(labels).to(indices)
        on = given > 0 if given.shape == on.shape else given.view(-1, 1) == indices
    for index in indices[on.any(0)].tolist():
        yield index, shares(on & (indices == index)).sum(0), int(on[:, index].sum())


def require_numbers(values: Tensor, examples: np.ndarray) -> Tensor:
    """``values`` has a row for each of the ``examples``. One NaN would spoil every mean. Masked logits may be -inf."""
    broken = (values.isnan() | values.isposinf()).reshape(len(values), -1).any(1).cpu().numpy()
    if broken.any():
        raise ValueError(
            f"Example {examples[broken][0]} gives a NaN or infinite output or gradient. Remove or repair it; if the "
            "model runs in float16, try bfloat16 or float32."
        )
    return values


def class_shares(
    run: Attribution,
    method: str,
    examples: np.ndarray,
    batch: Batch,
    labels: list[Any] | None,
    threshold: float = 0,
) -> Iterator[tuple[int, Tensor, int]]:
    """For each class that occurs: its index, the units' total shares in it, and how often it occurs."""
    seen: list[Tensor] = []
    facts = run.tap.model.facts
    if facts.task in NO_CLASSES:
        raise UnsuitableModel(
            f"This model's task is {facts.task!r}, which has no classes. Use explain or attribute instead."
        )

    def top(output: Any, rows: Batch) -> Tensor:
        seen.append(class_logits(output, threshold))
        return seen[-1].flatten(1).max(1).values

    # In the commonest case, the pass that finds the predictions gives their shares too.
    each = (
        replace(run, readout=top).gradient(batch).cpu().double()
        if method == "gradient" and not labels
        else None
    )
    with torch.no_grad():
        logits = torch.cat(seen) if seen else class_logits(run.tap.model(batch), threshold)
    require_numbers(logits, examples)

    def shares(weights: Tensor) -> Tensor:
        def readout(output: Any, rows: Batch) -> Tensor:
            return (class_logits(output, threshold) * weights[rows.origin]).flatten(1).sum(1)

        return require_numbers(getattr(replace(run, readout=readout), method)(batch).cpu().double(), examples)

    is_one_output = logits.shape[-1] == 2 and torch.equal(logits[..., 0], -logits[..., 1])
    classes, indices = logits.argmax(-1), torch.arange(logits.shape[-1], device=logits.device)
    if facts.task in ("labels", "regression") and not is_one_output:
        yield from _each_label(shares, logits, labels, facts, threshold)
        return
    if labels:
        if logits.ndim == 3 or not all(label in range(len(indices)) for label in labels):
            raise ValueError(
                f"labels must be one class index an example, from 0 to {len(indices) - 1}, as the model "
                f"numbers its outputs, not {labels[:3]!r:.60}. Leave them out to use the model's predictions."
            )
        classes = torch.tensor(labels).to(classes)
    if logits.ndim == 2:
        each = shares(classes[:, None] == indices) if each is None else require_numbers(each, examples)
        for found in classes.unique().tolist():
            yield found, each[classes.cpu() == found].sum(0), int((classes == found).sum())
        return
    real = run.reader.given_mask(batch, tuple(classes.shape[1:]))
    if real is not None and real.shape == classes.shape:
        classes = classes.masked_fill(~real.bool().to(classes.device), -1)
    for found in classes[classes >= 0].unique().tolist():
        weights = (classes == found)[..., None] & (indices == found)
        yield found, shares(weights).sum(0), int(weights.sum())


def mean_shares(totals: Iterable[tuple[int, Tensor, int]]) -> tuple[dict[int, np.ndarray], Counter[int]]:
    """From what :func:`class_shares` gives for many batches: each class's mean shares, and its count."""
    sums: dict[int, np.ndarray] = {}
    counts: Counter[int] = Counter()
    for index, total, count in totals:
        sums[index] = sums.get(index, 0) + total.cpu().double().numpy()
        counts[index] += count
    return {index: sums[index] / counts[index] for index in sorted(sums)}, counts
