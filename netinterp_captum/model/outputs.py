"""The tensors in what a model or a module returns: finding, replacing and comparing them."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..base.failures import ModelLimitation

Step = int | str  # An index into a tuple, or a key of a mapping.
Path = tuple[Step, ...]


class NoOutput(ModelLimitation, TypeError):
    """The model's output holds no tensor where one is looked for."""


class OutputList(list[Any]):
    """An output that has one item for each example, so that its first item is not the batch's prediction."""


def children_of(value: Any) -> dict[Step, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list) and not isinstance(value, PackedSequence):
        return dict(enumerate(value))
    return {}


def find_tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every floating-point tensor or packed sequence inside ``value``, after the path that leads to it."""
    if isinstance(value, PackedSequence) or (isinstance(value, Tensor) and value.is_floating_point()):
        yield path, value
    for step, child in children_of(value).items():
        yield from find_tensors(child, (*path, step))


def float_tensors(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in find_tensors(value) if isinstance(tensor, Tensor)]


def replace_tensor(value: Any, old: Any, new: Any) -> Any:
    """``value`` with ``new`` wherever it held ``old``. Self-attention takes one tensor three times."""
    if value is old:
        return new
    children = children_of(value)
    replaced = {step: replace_tensor(child, old, new) for step, child in children.items()}
    if all(replaced[step] is child for step, child in children.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(replaced.values())
    changed = copy.copy(value)
    for step, child in replaced.items():
        changed[step] = child
    return changed


def unpack(value: Any) -> tuple[Tensor, Tensor | None]:
    """A tensor as it is, or a packed sequence padded, with the mask of its real steps."""
    if not isinstance(value, PackedSequence):
        return value, None
    padded, lengths = pad_packed_sequence(value, batch_first=True)
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def pack_like(original: Any, tensor: Tensor) -> Any:
    """Undo :func:`unpack`."""
    if not isinstance(original, PackedSequence):
        return tensor
    ordered = tensor if original.sorted_indices is None else tensor[original.sorted_indices]
    lengths = (original.batch_sizes > torch.arange(len(tensor))[:, None]).sum(1)
    return original._replace(data=pack_padded_sequence(ordered, lengths, batch_first=True).data)


def main_key(output: Mapping[Any, Any]) -> Any:
    """That of the logits or the sentence embedding, or else the first that holds more than ids and masks."""
    known = [key for key in ("logits", "sentence_embedding") if key in output]
    return [*known, *(key for key in output if float_tensors(output[key])), *output][0]


def output_tensor(output: Any) -> Tensor:
    """The logits of a ``ModelOutput``, the first item of a tuple, or the tensor itself."""
    if isinstance(output, OutputList):
        raise NoOutput(
            "The model returns a list with one item for each example. Pass target=function(output, batch) to pick "
            "one value from each, or give LayerConceptGraph a function that returns them as one tensor."
        )
    if isinstance(output, Mapping):
        output = output[main_key(output)] if output else output
    if isinstance(output, tuple | list) and output:
        return output_tensor(output[0])
    if not isinstance(output, Tensor):
        raise NoOutput(
            f"The model returns a {type(output).__name__}. Pass target=function(output, batch) to pick one "
            "value for each example from it."
        )
    return output


def are_probabilities(scores: Tensor) -> bool:
    """Whether class scores have been through a softmax on their last axis."""
    return bool(scores.numel() and scores.min() >= 0 and (scores.float().sum(-1) - 1).abs().max() < 0.02)


def outputs_agree(one: Tensor, other: Tensor, rounding: float) -> bool:
    """Whether two outputs are the same, but for arithmetic of this precision."""
    if one.shape != other.shape:
        return False
    one, other = (output.detach().float().nan_to_num(0, 0, 0) for output in (one, other))
    is_masked = other.abs() > 1e4
    error = torch.where(is_masked, 0, one - other).norm()
    return bool(error <= min(0.05, 1000 * rounding) * torch.where(is_masked, 0, other).norm())
