"""Scoring a language model's vocabulary only where a target reads it. At all positions it can be most of a pass."""

from dataclasses import replace
from typing import Any

import torch

from ..base.failures import Attempt, call_model
from ..data.batch import Batch
from ..model.hook_point import HookPoint
from ..model.outputs import output_tensor, replace_tensor
from .forward_pass import ForwardPass
from .targets import Target, ValueFunction


def is_below_the_head(point: HookPoint) -> bool:
    """A layer in the head would lose the positions whose logits are left out."""
    body = getattr(point.model.core, "base_model", point.model.core)
    return body is not point.model.core and body in point.layer.lineage()


def with_last_logits(batch: Batch, point: HookPoint, count: int) -> Batch:
    """A batch for which the model scores only its last ``count`` positions, if it can."""
    if is_below_the_head(point) and "logits_to_keep" in point.model.intake.keywords:
        return batch.with_inputs({"logits_to_keep": count})
    return batch


def _reads_only_the_last(target: Target, forward_pass: ForwardPass) -> bool:
    """Whether its value and decision survive NaN at every other position."""
    output, logits, batch = forward_pass.output, forward_pass.logits, forward_pass.batch
    spoiled = torch.full_like(logits, torch.nan)
    spoiled[:, -1] = logits[:, -1]
    with Attempt():
        return all(
            torch.equal(read(output, batch), call_model(read, replace_tensor(output, logits, spoiled), batch))
            for read in (target.value, target.decision)
        )
    return False


def for_the_last_position(
    point: HookPoint, forward_pass: ForwardPass, target: Target
) -> tuple[Batch, Target] | None:
    """A batch that asks for one position's logits, and a target that takes those as well as the whole output.

    None if the target needs more, or the model cannot leave any out.
    """
    if point.model.facts.task is None or not forward_pass.generates or "labels" in forward_pass.batch.inputs:
        return None
    batch = with_last_logits(forward_pass.batch, point, 1)
    if batch is forward_pass.batch or not _reads_only_the_last(target, forward_pass):
        return None
    length = forward_pass.logits.shape[1]

    def at_full_length(read: ValueFunction) -> ValueFunction:
        def read_last(output: Any, rows: Batch) -> torch.Tensor:
            logits = output_tensor(output)
            if logits.shape[1] == 1:
                output = replace_tensor(output, logits, logits.expand(-1, length, -1))
            return read(output, rows)

        return read_last

    return batch, replace(
        target, value=at_full_length(target.value), decision=at_full_length(target.decision)
    )
