"""For each kind of task: the default target, its direction, and when the decision has flipped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..base.classes import configured_names
from ..base.failures import UnsuitableModel
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..modalities import Text
from ..model.model import Model
from ..model.origins import origin_of
from ..model.outputs import output_tensor
from .goals import Goal, Intact, Structured, Tag, Token, choice, level, within
from .targets import Readout, as_readout

LONGEST_ANSWER = 30  # tokens


def class_name(model: Model, index: int) -> str:
    return configured_names(model.config).get(index, f"class {index}")


def _generates(model: Model) -> bool:
    return model.facts.task in ("next_token", "sequence_to_sequence") or (
        model.facts.task is None and model.generates
    )


@torch.no_grad()
def _at_blank(intact: Intact, model: Model) -> tuple[Any, Batch]:
    """The output without any feature or, for a pair, without those of its second side."""
    features = intact.modality.features(intact.example)
    keep = torch.arange(len(features.names)) < (features.n_first or 0)
    blank = intact.modality.remove(intact.batch, features, keep[None])
    return model(blank), blank


def _amount(label: Any, readout: Readout, intact: Intact, model: Model, threshold: float | None) -> Goal:
    """An amount has no classes. Without a threshold, it has flipped once it is halfway to the blank's."""
    if threshold is None:
        threshold = float(readout(intact.output, intact.batch) + readout(*_at_blank(intact, model))) / 2
    return level(label, readout, threshold, intact)


def _function(target: Readout, intact: Intact, model: Model, threshold: float | None) -> Goal:
    """The user's own readout flips at 0 or, if it computes a probability, at 0.5."""
    readout, batch = as_readout(target, 1), intact.batch
    if threshold is None:
        may_be_probability = 0 <= readout(intact.output, batch) <= 1
        is_probability = may_be_probability and origin_of(lambda: readout(model(batch), batch)).is_probability
        threshold = 0.5 if is_probability else 0.0
    return level(getattr(target, "__name__", "function"), readout, threshold, intact)


def require_known_threshold(model: Model, batch: Batch, target: Any = None) -> None:
    """For a lone value that stayed between 0 and 1 and decided nothing: refuse unless it is known where it flips."""
    is_lone_output = model.facts.task in ("score", "similarity")
    if not callable(target) and (
        not is_lone_output or model.facts.threshold or "threshold" in model.overrides
    ):
        return
    readout = as_readout(target if callable(target) else None, len(batch))
    origin = origin_of(lambda: readout(model(batch), batch))
    if not (origin.is_probability or origin.is_signed):
        raise UnsuitableModel(
            "The target stays between 0 and 1, and the model's operations do not show whether it is a probability or "
            "a logit. Pass threshold=0.5 for a probability, or threshold=0 for a logit."
        )


def _label(target: int | None, intact: Intact, model: Model, threshold: float | None) -> Goal:
    index = int(output_tensor(intact.output).argmax()) if target is None else target
    return level(
        index, as_readout(index, 1), model.facts.threshold if threshold is None else threshold, intact
    )


def _regression(target: int | None, intact: Intact, model: Model, threshold: float | None) -> Goal:
    """Of several outputs, the default is the one that the features move most. A map counts by its mean."""
    values = output_tensor(intact.output)
    if values.ndim > 2:
        return _amount(
            "the mean output",
            lambda output, _: at_least_float32(output_tensor(output)).flatten(1).mean(1),
            intact,
            model,
            threshold,
        )
    if target is None:
        target = (
            0
            if values.numel() == 1
            else int((values - output_tensor(_at_blank(intact, model)[0])).abs().argmax())
        )
    return _amount(target, as_readout(None if values.ndim < 2 else target, 1), intact, model, threshold)


def _vector(output: Any, batch: Batch) -> Tensor:
    """A text's mean hidden state, or else the model's pooled output."""
    values, real = (
        at_least_float32(output_tensor(output)),
        batch.inputs.get("decoder_attention_mask", batch.inputs.get("attention_mask")),
    )
    if values.ndim == 3 and real is not None and real.shape == values.shape[:2]:
        return (values * real[..., None].to(values)).sum(1) / real.sum(1, keepdim=True).clamp(min=1).to(
            values
        )
    if isinstance(output, Mapping) and values.ndim > 2 and "pooler_output" in output:
        return at_least_float32(output["pooler_output"]).flatten(1)
    return values if values.ndim == 2 else values.mean(1) if values.ndim == 3 else values.flatten(2).mean(2)


def _embedding(_: None, intact: Intact, model: Model, threshold: float | None) -> Goal:
    own = _vector(intact.output, intact.batch)[0]
    own = own / own.square().sum().clamp(min=1e-30)
    return _amount(
        "the likeness to its own embedding",
        lambda output, batch: _vector(output, batch) @ own,
        intact,
        model,
        threshold,
    )


def _dense(target: int | None, intact: Intact, model: Model, threshold: float | None) -> Goal:
    """A class's mean logit over the cells that it wins. It has flipped once it has lost half of them."""

    def logits(output: Any) -> Tensor:
        values = at_least_float32(output_tensor(output)).flatten(2)
        if values.shape[1] > 1:
            return values
        lead = values - (model.facts.threshold if threshold is None else threshold)
        return torch.cat([-lead, lead], 1)

    winners, count = logits(intact.output)[0].argmax(0), logits(intact.output).shape[1]
    index = (
        int(winners.cpu().bincount().argmax())
        if target is None
        else within(target, count, "target", "classes")
    )
    if not (region := winners == index).any():
        raise ValueError(
            f"Class {index} wins no cell of this example. Pass (class, row, column) for one cell."
        )

    def holds(output: Any, _: Batch) -> Tensor:
        return (logits(output)[:, :, region].argmax(1) == index).float().mean(1) > 0.5

    label = f"{class_name(model, index)} on its {int(region.sum()):,} cells"
    return Goal(label, lambda output, _: logits(output)[:, index, region].mean(1), holds)


def _detection(_: None, intact: Intact, model: Model, threshold: float | None) -> Goal:
    """The surest box's class. A last column beyond the named classes means no object."""
    logits = output_tensor(intact.output)[0]
    count = getattr(model.config, "num_labels", logits.shape[1])
    sureness = logits.log_softmax(1)[:, :count] if logits.shape[1] > count else logits
    box, index = divmod(int(sureness.argmax()), sureness.shape[1])
    label, readout = f"{class_name(model, index)} in box {box}", as_readout((box, index), 1)
    return (
        choice(label, readout, (box,), index, intact)
        if logits.shape[1] > count
        else level(label, readout, threshold or 0, intact)
    )


def _spans(intact: Intact, as_margin: bool) -> Goal:
    """The best answer's start and end logits. An answer lies in a pair's second text."""
    length = intact.output["start_logits"].shape[1]
    allowed, words, names = torch.ones(length, dtype=torch.bool), None, [""]
    if isinstance(intact.modality, Text):
        features = intact.modality.features(intact.example)
        words, names = torch.full((length,), -1), list(features.names)
        words[intact.shift(length) :] = features.index
        allowed = words >= (features.n_first or 0)
    elif intact.real is not None and intact.real.shape == allowed.shape:
        allowed = intact.real
    allowed = allowed if allowed.any() else torch.ones_like(allowed)
    starts, ends = (allowed[:, None] & allowed).triu().tril(LONGEST_ANSWER - 1).nonzero().T

    def scores(output: Any, among: Any = slice(None)) -> Tensor:
        return at_least_float32(
            output["start_logits"][:, starts[among]] + output["end_logits"][:, ends[among]]
        )

    def name(span: int) -> str:
        start, end = int(starts[span]), int(ends[span])
        return (
            f"positions {start} to {end}"
            if words is None
            else repr(" ".join(names[words[start] : words[end] + 1]))
        )

    leaders = scores(intact.output)[0].topk(min(1 + as_margin, len(starts))).indices.cpu()

    def readout(output: Any, _: Batch) -> Tensor:
        found = scores(output, leaders)
        return found[:, 0] - found[:, 1:].sum(1)

    label = "the answer " + " over ".join(map(name, leaders.tolist()))
    return Goal(label, readout, lambda output, _: scores(output).argmax(1))


def _tag_sequence(intact: Intact) -> Goal:
    starts = intact.predicted_places()

    def decode(output: Any, batch: Batch) -> Tensor:
        return output_tensor(output)[:, starts].argmax(-1)

    def total(output: Any, batch: Batch, tags: Tensor) -> Tensor:
        return output_tensor(output)[:, starts].gather(2, tags[..., None]).sum((1, 2))

    return Structured(decode, total).settle(intact)


# These tasks have no runner-up. The first three also read a bare index as a target in their own way.
OWN_RULES: dict[str | None, Callable[[Any, Intact, Model, float | None], Goal]] = {
    "labels": _label,
    "regression": _regression,
    "dense": _dense,
    "detection": _detection,
    "embedding": _embedding,
}
INDEXED = ("labels", "regression", "dense")


@dataclass(frozen=True)
class Margin:
    """The prediction's lead over the runner-up: of a class, of the next token, or summed over a tagger's words.

    A model with one output has no runner-up, and its margin is that output. With ``over_any``, the rival is
    whichever is second at the time, so that a class has lost exactly when its margin is negative.
    """

    over_any: bool = False

    def settle(self, intact: Intact, model: Model) -> Goal:
        if model.facts.task == "spans":
            return _spans(intact, as_margin=True)
        goal, logits = settle(None, intact, model), output_tensor(intact.output)
        if model.facts.task in OWN_RULES:
            return goal
        if logits.ndim < 2 or logits.shape[-1] == 1:
            return replace(goal, label="the output")
        places = [0]
        if logits.ndim == 3:
            places = [intact.last_place()] if _generates(model) else intact.predicted_places()
        leaders = logits.reshape(-1, logits.shape[-1])[places].topk(2).indices

        def margin(output: Any, batch: Batch) -> Tensor:
            rows = output_tensor(output).reshape(len(batch), -1, logits.shape[-1])[:, places]
            pair = at_least_float32(rows.take_along_dim(leaders[None], -1))
            if self.over_any:
                is_leader = torch.arange(rows.shape[-1], device=rows.device) == leaders[:, :1]
                return (pair[..., 0] - rows.masked_fill(is_leader, -torch.inf).amax(-1)).sum(1)
            return (pair[..., 0] - pair[..., 1]).sum(1)

        if logits.ndim == 2 or _generates(model):
            first, second = (
                class_name(model, i) if logits.ndim == 2 else intact.token_name(i)
                for i in leaders[0].tolist()
            )
            label = f"{first} over {'the rest' if self.over_any and logits.shape[-1] > 2 else second}"
        else:
            label = "each word's tag over its runner-up"
        return Goal(label, margin, goal.decide)


def settle(target: Any, intact: Intact, model: Model, threshold: float | None = None) -> Goal:
    """The goal for one example's target. A lone value flips when it crosses ``threshold``, or else the model's own."""
    task, crossing = model.facts.task, model.facts.threshold if threshold is None else threshold
    if isinstance(target, Tag | Token | Structured):
        return target.settle(intact)
    if isinstance(target, Margin):
        return target.settle(intact, model)
    if callable(target):
        return _function(target, intact, model, threshold)
    logits = output_tensor(intact.output)
    if logits.shape[:1] != (1,) and logits.numel() > 1:
        raise UnsuitableModel(
            f"For one example the output has shape {tuple(logits.shape)}, with no batch axis of length 1. Give "
            "LayerConceptGraph a function that returns one row an example."
        )
    if task in OWN_RULES and (target is None or (isinstance(target, Integral) and task in INDEXED)):
        return OWN_RULES[task](target, intact, model, threshold)
    if target is None and task == "spans":
        return _spans(intact, as_margin=False)
    if target is None and logits.ndim == 3:
        return Token().settle(intact) if _generates(model) else _tag_sequence(intact)
    if target is None and logits.ndim == 2:
        target = int(logits.argmax())
    readout = as_readout(None if logits.ndim < 2 and target == 0 else target, 1)
    readout(intact.output, intact.batch)  # Refuses a target that does not fit the output.
    index = tuple(torch.as_tensor(0 if target is None else target).reshape(-1).tolist())
    label = index[0] if len(index) == 1 else index
    if task in ("regression", "embedding"):
        return _amount(label, readout, intact, model, threshold)
    if threshold is not None or logits.ndim < 2 or logits.shape[-1] == 1 or task == "labels":
        return level(label, readout, crossing, intact)
    if task == "dense":  # The classes come first, and then the cell.
        return choice(label, readout, index[1:], index[0], intact, class_axis=1)
    return choice(label, readout, index[:-1], index[-1], intact)
