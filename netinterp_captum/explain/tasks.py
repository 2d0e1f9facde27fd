"""From whatever a user passes as ``target`` to a :class:`Target`. What None and an index mean depends on the task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from ..base.classes import class_index, class_name, configured_names
from ..base.failures import UnsuitableModel
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..model.model import Model
from ..model.output_ranges import trace_output
from ..model.outputs import output_tensor
from .embeddings import direction_of, embedding_of, is_vector, unit_embedding
from .forward_pass import ForwardPass
from .targets import (
    Target,
    Token,
    ValueFunction,
    by_threshold,
    checked_index,
    exceeds,
    one_value_a_row,
    output_at,
    wins,
)

LONGEST_ANSWER = 30  # tokens
LONGEST_NAME = 60  # characters


def resolve_target(target: Any, forward_pass: ForwardPass, threshold: float | None = None) -> Target:
    """One example's target. With a ``threshold``, the decision is whether the value exceeds it."""
    model, output, batch = forward_pass.model, forward_pass.output, forward_pass.batch
    if model.facts.task == "embedding" and (isinstance(target, str) or is_vector(target)):
        target = _cosine(target, forward_pass)
    elif isinstance(target, str):
        target = Token(target) if forward_pass.predicts_tokens else class_index(model.class_labels, target)
    if model.facts.task == "dense" and threshold is not None and isinstance(target, Integral | Margin | None):
        # Each cell has a decision of its own, and the threshold belongs to those.
        model = replace(model, facts=replace(model.facts, threshold=threshold))
        forward_pass, threshold = replace(forward_pass, model=model), None

    if target is None:
        resolved = Margin().resolve(forward_pass)
    elif hasattr(target, "resolve"):
        resolved = target.resolve(forward_pass)
    elif callable(target):
        name = getattr(target, "__name__", "")
        resolved = Target(name if name.isidentifier() else "this output", target)
    else:
        resolved = _at_index(target, forward_pass)

    value, decision = one_value_a_row(resolved.value, target), resolved.decision
    if threshold is not None:
        decision = exceeds(value, threshold)
    elif decision is by_threshold:
        may_be_probability = 0 <= value(output, batch) <= 1
        is_probability = (
            may_be_probability and trace_output(lambda: value(model(batch), batch)).is_probability
        )
        decision = exceeds(value, 0.5 if is_probability else 0)
    decided = decision(output, batch)
    is_against = decided.dtype == torch.bool and decided.numel() == 1 and not decided
    return replace(resolved, value=value, decision=decision, direction=-1 if is_against else 1)


def require_known_threshold(model: Model, batch: Batch, target: Any = None) -> None:
    """For a lone value that stayed between 0 and 1 and decided nothing: refuse unless it is known where it flips."""
    if isinstance(target, Target) and target.decision is by_threshold:
        target = target.value
    is_known = model.facts.threshold or "threshold" in model.overrides
    if not callable(target) and (is_known or model.facts.task not in ("score", "similarity")):
        return
    value = target if callable(target) else output_at(())
    origin = trace_output(lambda: value(model(batch), batch))
    if not (origin.is_probability or origin.is_signed):
        raise UnsuitableModel(
            "The target stays between 0 and 1, and the model's operations do not show whether it is a probability or "
            "a logit. Pass threshold=0.5 for a probability, or threshold=0 for a logit."
        )


@dataclass(frozen=True)
class Margin:
    """What ``target=None`` means: the prediction's lead over the runner-up or, where there is none, its own score.

    A tagger's is the sum over its words. With ``over_any``, the rival is whichever class is second at the time, so
    that the prediction has lost exactly when its margin is negative.
    """

    over_any: bool = False

    def resolve(self, forward_pass: ForwardPass) -> Target:
        model, logits = forward_pass.model, _batched_logits(forward_pass)
        if model.facts.task in TASK_TARGETS:
            return TASK_TARGETS[model.facts.task](None, forward_pass)
        if logits.ndim not in (2, 3) or logits[0].numel() == 1:
            value = output_at(())
            return Target("the output", value, exceeds(value, model.facts.threshold), index=0)
        if logits.ndim == 2:
            positions = [0]
        elif forward_pass.generates:
            positions = [forward_pass.token_position()]
        else:
            positions = forward_pass.masked_positions() or forward_pass.word_starts()

        def scores(output: Any, batch: Batch) -> Tensor:
            """``(rows, positions, classes)``. A lone score at each position has the threshold as its rival."""
            rows = at_least_float32(
                output_tensor(output).reshape(len(batch), -1, logits.shape[-1])[:, positions]
            )
            if rows.shape[-1] > 1:
                return rows
            return torch.cat([torch.full_like(rows, model.facts.threshold), rows], -1)

        leaders = scores(forward_pass.output, forward_pass.batch).topk(2).indices

        def margin(output: Any, batch: Batch) -> Tensor:
            rows, chosen = scores(output, batch), leaders[batch.origin]
            first, second = rows.gather(-1, chosen).unbind(-1)
            if self.over_any:
                second = rows.scatter(-1, chosen[..., :1], -torch.inf).amax(-1)
            return (first - second).sum(1)

        def predictions(output: Any, batch: Batch) -> Tensor:
            return scores(output, batch).argmax(-1)

        if logits.ndim == 3 and not (forward_pass.predicts_tokens and len(positions) == 1):
            return Target("each word's tag over its runner-up", margin, predictions)
        pair = leaders[0, 0].tolist()
        names = [
            class_name(model.class_labels, i) if logits.ndim == 2 else forward_pass.token_name(i)
            for i in pair
        ]
        rival = "the rest" if self.over_any and logits.shape[-1] > 2 else names[1]
        return Target(
            f"{names[0]} over {rival}", margin, predictions, index=pair[0] if logits.ndim == 2 else None
        )


def _batched_logits(forward_pass: ForwardPass) -> Tensor:
    logits = forward_pass.logits
    if logits.shape[:1] != (len(forward_pass.batch),) and logits.numel() > 1:
        raise UnsuitableModel(
            f"For one example the output has shape {tuple(logits.shape)}, with no batch axis of length 1. Give "
            "LayerConceptGraph a function that returns one row for each example."
        )
    return logits


def _at_index(target: Any, forward_pass: ForwardPass) -> Target:
    """One of Captum's targets: an int, or a tuple with an index for each axis."""
    model, logits = forward_pass.model, _batched_logits(forward_pass)
    task = model.facts.task
    if isinstance(target, Integral) and task in ("regression", "dense", "detection"):
        return TASK_TARGETS[task](int(target), forward_pass)
    value = output_at(target)
    value(forward_pass.output, forward_pass.batch)  # This refuses a target that does not fit the output.
    cell = tuple(torch.as_tensor(target).reshape(-1).tolist())
    if task in ("regression", "embedding"):
        decision = _over_halfway(value, forward_pass)
    elif logits.ndim < 2 or logits.shape[-1] == 1 or task == "labels":
        decision = exceeds(value, model.facts.threshold)
    elif task == "dense":  # The classes come before the cells.
        decision = wins(cell[0], cell[1:], class_axis=1)
    else:
        decision = wins(cell[-1], cell[:-1])
    if len(cell) == 1:
        return Target(class_name(model.class_labels, cell[0]), value, decision, index=cell[0])
    return Target(f"output {cell}", value, decision, index=cell)


def _at_blank(forward_pass: ForwardPass) -> tuple[Any, Batch]:
    """The output without any feature or, for a pair, without those of its second side."""
    features = forward_pass.modality.features(forward_pass.example)
    keep = torch.arange(len(features.names)) < (features.n_first or 0)
    blank = forward_pass.modality.remove(forward_pass.batch, features, keep[None])
    return forward_pass.model(blank), blank


def _over_halfway(value: ValueFunction, forward_pass: ForwardPass) -> ValueFunction:
    """An amount has no classes, so it has flipped once it is halfway to its value on the blank."""
    ends = value(forward_pass.output, forward_pass.batch), value(*_at_blank(forward_pass))
    return exceeds(value, float(sum(ends)) / 2)


def _top_label(_: None, forward_pass: ForwardPass) -> Target:
    return _at_index(int(forward_pass.logits.argmax()), forward_pass)


def _amount(index: int | None, forward_pass: ForwardPass) -> Target:
    """Of several outputs, the default is the one that the features move most. A map counts by its mean."""
    outputs = forward_pass.logits
    if outputs.ndim > 2:
        part = slice(None) if index is None else checked_index(index, outputs.shape[1], "target", "outputs")

        def mean(output: Any, batch: Batch) -> Tensor:
            return at_least_float32(output_tensor(output)[:, part]).flatten(1).mean(1)

        description = "the mean output" if index is None else f"the mean of output {index}"
        return Target(description, mean, _over_halfway(mean, forward_pass))
    if index is None:
        index = int((outputs - output_tensor(_at_blank(forward_pass)[0])).abs().argmax())
    value = output_at(index)
    name = configured_names(forward_pass.model.class_labels).get(index, f"output {index}")
    description = "the output" if outputs.numel() == 1 else name
    return Target(description, value, _over_halfway(value, forward_pass), index=index)


def _cosine(other: str | tuple[float, ...], forward_pass: ForwardPass) -> Target:
    """The cosine of the example's embedding with a text's, or with a vector."""
    direction = direction_of(other, forward_pass)

    def cosine(output: Any, batch: Batch) -> Tensor:
        return unit_embedding(forward_pass.model, output, batch) @ direction

    name = repr(shorten(other, LONGEST_NAME, placeholder="…")) if isinstance(other, str) else "the vector"
    # The model's makers may pool in another way, so the reader is told.
    pooled = " of the token means" if forward_pass.tokenizer and forward_pass.logits.ndim == 3 else ""
    return Target(f"the cosine{pooled} with {name}", cosine, _over_halfway(cosine, forward_pass))


def _likeness(_: None, forward_pass: ForwardPass) -> Target:
    """The part of its own embedding that a variant of the example keeps."""
    model = forward_pass.model
    embedding = embedding_of(model, forward_pass.output, forward_pass.batch)[0]
    axis = embedding / embedding.square().sum().clamp(min=1e-30)

    def projection(output: Any, batch: Batch) -> Tensor:
        return embedding_of(model, output, batch) @ axis

    return Target("the likeness to its own embedding", projection, _over_halfway(projection, forward_pass))


def _segment(index: int | None, forward_pass: ForwardPass) -> Target:
    """A class's mean logit over the cells that it wins. It has flipped once it has lost half of them."""

    def logits(output: Any) -> Tensor:
        values = at_least_float32(output_tensor(output)).flatten(2)
        if values.shape[1] > 1:
            return values
        lead = values - forward_pass.model.facts.threshold
        return torch.cat([-lead, lead], 1)

    intact = logits(forward_pass.output)[0]
    winners = intact.argmax(0)
    commonest = int(winners.cpu().bincount().argmax())
    chosen = commonest if index is None else checked_index(index, len(intact), "target", "classes")
    region = winners == chosen
    if not region.any():
        raise ValueError(
            f"Class {chosen} wins no cell of this example. Pass (class, row, column) for one cell."
        )
    return Target(
        f"{class_name(forward_pass.model.class_labels, chosen)} on its {int(region.sum()):,} cells",
        lambda output, _: logits(output)[:, chosen, region].mean(1),
        lambda output, _: (logits(output)[:, :, region].argmax(1) == chosen).float().mean(1) > 0.5,
    )


def _surest_box(index: int | None, forward_pass: ForwardPass) -> Target:
    """The surest box, of any class or of this one. A last column beyond the named classes means no object."""
    logits, config = forward_pass.logits[0], forward_pass.model.config
    n_classes = getattr(config, "num_labels", logits.shape[1])
    are_rivals = logits.shape[1] > n_classes
    scores = logits.log_softmax(1)[:, :n_classes] if are_rivals else logits
    surest = int(scores.amax(0).argmax())
    chosen = surest if index is None else checked_index(index, n_classes, "target", "classes")
    box = int(scores[:, chosen].argmax())
    value = output_at((box, chosen))
    decision = wins(chosen, (box,)) if are_rivals else exceeds(value, 0)
    return Target(f"{class_name(forward_pass.model.class_labels, chosen)} in box {box}", value, decision)


def _best_answer(_: None, forward_pass: ForwardPass) -> Target:
    """The lead of the best span's start and end logits over the next best's. An answer lies in a pair's second text."""
    length = forward_pass.output["start_logits"].shape[1]
    allowed, words, names = torch.ones(length, dtype=torch.bool), torch.full((length,), -1), []
    if forward_pass.tokenizer is not None:
        features = forward_pass.modality.features(forward_pass.example)
        words[forward_pass.first_position() :], names = features.index, list(features.names)
        allowed = words >= (features.n_first or 0)
    elif forward_pass.unpadded is not None and forward_pass.unpadded.shape == allowed.shape:
        allowed = forward_pass.unpadded
    allowed = allowed if allowed.any() else torch.ones_like(allowed)
    spans = (allowed[:, None] & allowed).triu().tril(LONGEST_ANSWER - 1).nonzero()

    def scores(output: Any, among: Tensor) -> Tensor:
        return at_least_float32(output["start_logits"][:, among[:, 0]] + output["end_logits"][:, among[:, 1]])

    def name(start: int, end: int) -> str:
        return (
            repr(" ".join(names[words[start] : words[end] + 1])) if names else f"positions {start} to {end}"
        )

    leaders = spans[scores(forward_pass.output, spans)[0].topk(min(2, len(spans))).indices.cpu()]
    return Target(
        "the answer " + " over ".join(name(*span) for span in leaders.tolist()),
        lambda output, _: scores(output, leaders[:1])[:, 0] - scores(output, leaders[1:]).sum(1),
        lambda output, _: scores(output, spans).argmax(1),
    )


# The tasks whose output is not rows of rival classes. Each function takes an index, or None for the prediction.
TASK_TARGETS: dict[str | None, Callable[[Any, ForwardPass], Target]] = {
    "labels": _top_label,
    "regression": _amount,
    "embedding": _likeness,
    "dense": _segment,
    "detection": _surest_box,
    "spans": _best_answer,
}
