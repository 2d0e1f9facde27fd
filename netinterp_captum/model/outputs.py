"""The tensor in what a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.failures import ModelLimitation
from .selection import children_of


class NoOutput(ModelLimitation, TypeError):
    """The model's output holds no tensor where one is looked for."""


def output_tensor(output: Any) -> Tensor:
    """The logits of a ``ModelOutput``, the first item of a tuple, or the tensor itself."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()), output)
    if isinstance(output, tuple | list) and output:
        return output_tensor(output[0])
    if not isinstance(output, Tensor):
        raise NoOutput(
            f"The model returns a {type(output).__name__}. Pass target=function(output, batch) to pick one "
            "value an example from it."
        )
    return output


def rival_items(output: Any) -> list[Any]:
    """The keys or places of an output's tensors, unless it is clear which of them is the prediction."""
    items = () if type(output).__module__.startswith("transformers.") else children_of(output).items()
    keys = [key for key, each in items if isinstance(each, Tensor) and each.is_floating_point()]
    return keys if len(keys) > 1 and "logits" not in keys else []


def chosen_item(output: Any, key: int | str) -> Any:
    if key not in (items := children_of(output)):
        raise ValueError(
            f'facts={{"output": {key!r}}} names none of the model\'s outputs, which are {list(items)}.'
        )
    return items[key]


def are_probabilities(scores: Tensor) -> bool:
    """Whether class scores have been through a softmax on their last axis."""
    return bool(scores.numel() and scores.min() >= 0 and (scores.float().sum(-1) - 1).abs().max() < 0.02)


def log_if_probabilities(scores: Tensor, intact: Tensor) -> Tensor:
    """Class scores as logits. ``intact``, an output of the same model, shows whether they are probabilities."""
    return scores.clamp(min=1e-30).log() if are_probabilities(intact) else scores


def agree(one: Tensor, other: Tensor, rounding: float) -> bool:
    """Whether two outputs are the same, but for arithmetic of this precision."""
    if one.shape != other.shape:
        return False
    one, other = (each.detach().float().nan_to_num(0, 0, 0) for each in (one, other))
    is_masked = other.abs() > 1e4
    error = torch.where(is_masked, 0, one - other).norm()
    return bool(error <= min(0.05, 1000 * rounding) * torch.where(is_masked, 0, other).norm())
