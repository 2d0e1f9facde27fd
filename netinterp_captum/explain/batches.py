"""Targets for batches of several examples, and results put back in the examples' order."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import stack_padded
from ..data.batch import Batch
from ..data.feed import Feed
from .case import Case, Fitted, cases
from .forward_pass import ForwardPass
from .targets import Structured, Target, ValueFunction, one_value_a_row, output_at, per_example
from .tasks import Margin


def _value_by_origin(targets: Mapping[int, Target]) -> ValueFunction:
    """For a batch of several examples: each row gets the value of the target that its ``origin`` has."""

    def value(output: Any, batch: Batch) -> Tensor:
        present, which = batch.origin.unique(return_inverse=True)
        as_if_alone = replace(batch, origin=torch.zeros_like(batch.origin))
        values = torch.stack([targets[origin].value(output, as_if_alone) for origin in present.tolist()])
        return values[which, torch.arange(len(batch))]

    return value


def batches_of_cases(cases: Sequence[Case]) -> Iterator[tuple[list[Case], Batch, ValueFunction]]:
    """Cases of one shape, their batch and their targets' value. There is no padding for a user's target to read."""

    def has_rows(argument: Any) -> bool:
        return isinstance(argument, Tensor) and argument.shape[:1] == (1,)

    def stack(*arguments: Any) -> Any:
        return torch.cat(arguments) if has_rows(arguments[0]) else arguments[0]

    groups = defaultdict(list)
    for case in cases:
        arguments = [*case.batch.inputs.items(), *enumerate(case.batch.extra)]
        groups[tuple((key, x.shape if has_rows(x) else id(x)) for key, x in arguments)].append(case)
    for group in groups.values():
        inputs = {key: stack(*(case.batch.inputs[key] for case in group)) for key in group[0].batch.inputs}
        extra = tuple(map(stack, *(case.batch.extra for case in group)))
        targets = {row: case.target for row, case in enumerate(group)}
        yield group, Batch(inputs, extra, torch.arange(len(group))), _value_by_origin(targets)


def _fixed_value(fit: Fitted, target: Any, targets: Sequence[Any]) -> ValueFunction | None:
    """For a function or for indices, which mean the same in every batch. ``targets`` has each example's."""
    if callable(target):
        return one_value_a_row(target, target)
    has_indices = fit.reader.hook_point.model.facts.task not in ("dense", "detection", "embedding")
    if has_indices and all(isinstance(item, Integral | tuple) for item in targets):
        return output_at(target, len(targets))
    return None


@torch.inference_mode(False)
@torch.no_grad()
def _shared_value(fit: Fitted, batch: Batch, target: Any) -> ValueFunction | None:
    """None if the target must be resolved example by example, which takes a pass of the model for each."""
    model = fit.reader.hook_point.model
    task = model.facts.task
    if target is None or isinstance(target, Structured):
        local = replace(batch, origin=torch.arange(len(batch)))
        together = ForwardPass(model, fit.modality, None, local, model(local))
        if target is not None or task == "classes":
            value = (target or Margin()).resolve(together).value
            return lambda output, rows: value(
                output, replace(rows, origin=torch.searchsorted(batch.origin, rows.origin))
            )
        if together.logits.ndim <= 2 and together.logits.numel() == len(batch):
            return output_at(())
    return None


def batch_targets(
    fit: Fitted, feed: Feed, target: Any, pad_together: bool = False
) -> Iterator[tuple[Feed, Batch, ValueFunction]]:
    """The examples in padded batches, each with its feed and its target's value.

    A batch's ``origin`` has its examples' places in ``feed``. With ``pad_together``, all batches have one length.
    """
    whole, n_examples = feed.whole() if pad_together else None, len(feed.examples)
    targets = per_example(target, n_examples)
    with torch.inference_mode(False):
        fixed = _fixed_value(fit, target, targets)
    for places, part, alone in feed.encoded_parts():
        origin = torch.from_numpy(places).long()
        batch = replace(alone, origin=origin) if whole is None else whole.take(origin)
        value = fixed or _shared_value(fit, batch, target)
        if value is None:
            resolved = list(cases(fit, part, [targets[place] for place in places]))
            value = _value_by_origin(
                dict(zip(places.tolist(), (case.target for case in resolved), strict=True))
            )
            if any(case.continued for case in resolved):
                records = [case.as_read().example for case in resolved]
                batch = replace(part.encode(part.examples.indices, records), origin=origin)
        yield part, batch, value


def measure_batches(
    batches: Iterator[tuple[Feed, Batch, ValueFunction]],
    measure: Callable[[Feed, Batch, ValueFunction], tuple[Tensor, ...]],
) -> list[Tensor]:
    """Each of ``measure``'s results for all the examples of :func:`batch_targets`, in their order."""
    origins, measured = zip(
        *((batch.origin, measure(part, batch, value)) for part, batch, value in batches), strict=True
    )
    order = torch.cat(origins).argsort()
    results = [stack_padded(list(parts))[order] for parts in zip(*measured, strict=True)]
    is_broken = ~results[0].isfinite().flatten(1).all(1)
    if is_broken.any():
        warnings.warn(
            f"{int(is_broken.sum())} examples give NaN or infinity, first example {int(is_broken.int().argmax())}. "
            "Remove or repair them.",
            stacklevel=4,
        )
    return results
