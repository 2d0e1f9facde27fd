"""A model's output as a few rows for each example, which can be compared before and after a change."""

import torch
from torch import Tensor
from torch.nn import functional

from ..data.batch import Batch
from ..model.facts import ModelFacts


def as_logits(values: Tensor, facts: ModelFacts) -> Tensor:
    """``(places, classes)`` from logits, from probabilities, or from one output that counts for class 1."""
    values, threshold = values.float(), facts.threshold
    if values.shape[1] == 1:
        return functional.pad(values.logit(1e-7) if threshold == 0.5 else values - threshold, (1, 0))
    return facts.logits(values)


def divergence(before: Tensor, after: Tensor) -> Tensor:
    """KL from ``before`` to ``after``, which are logits on the last axis."""
    log_before, log_after = before.float().log_softmax(-1), after.float().log_softmax(-1)
    return torch.where(log_before.isfinite(), log_before.exp() * (log_before - log_after), 0).sum(-1)


def by_example(output: Tensor, batch: Batch) -> list[Tensor]:
    """``(places, values)`` for each example: one row or, for an output at each position, all but padding."""
    if output.ndim != 3:
        return list(output.reshape(len(output), 1, -1))
    mask = batch.inputs.get("decoder_attention_mask", batch.inputs.get("attention_mask"))
    if mask is None or mask.shape != output.shape[:2] or mask.all():
        return list(output)
    return [rows[is_real] for rows, is_real in zip(output, mask.to(output.device).bool(), strict=True)]


def at_real_places(output: Tensor, batch: Batch) -> Tensor:
    """``(places, values)``: the rows of :func:`by_example`, one example after another."""
    return torch.cat(by_example(output, batch))
