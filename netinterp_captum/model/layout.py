"""Between a layer's own arrangement of axes and the canonical ``(batch, *positions, neurons)``."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .site import Site


@dataclass(frozen=True)
class Layout:
    """``folded`` is set where one axis holds examples and positions at once, as in ``x.view(-1, width)``.

    It is 0 if the examples vary slowest on that axis, and 1 if they vary fastest.
    """

    batch_axis: int
    neuron_axis: int
    folded: int | None = None

    def canonical(self, tensor: Tensor, size: int) -> Tensor:
        moved = tensor.movedim((self.batch_axis, self.neuron_axis), (0, -1))
        if self.folded is None:
            return moved
        return moved.unflatten(0, (-1, size) if self.folded else (size, -1)).movedim(self.folded, 0)

    def native(self, values: Tensor) -> Tensor:
        if self.folded is not None:
            values = values.movedim(0, self.folded).flatten(0, 1)
        return values.movedim((0, -1), (self.batch_axis, self.neuron_axis))

    def for_user(self, values: Tensor) -> Tensor:
        """The layer's own arrangement; but a folded axis stays apart, with the examples first."""
        return self.native(values) if self.folded is None else values


def dense(value: Any) -> tuple[Tensor, Tensor | None]:
    """A tensor as it is; a packed sequence padded, with the mask of its real steps."""
    if not isinstance(value, PackedSequence):
        return value, None
    padded, lengths = pad_packed_sequence(value, batch_first=True)
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def like(original: Any, tensor: Tensor) -> Any:
    """Undo :func:`dense`."""
    if not isinstance(original, PackedSequence):
        return tensor
    ordered = tensor if original.sorted_indices is None else tensor[original.sorted_indices]
    lengths = (original.batch_sizes > torch.arange(len(tensor))[:, None]).sum(1)
    return original._replace(data=pack_padded_sequence(ordered, lengths, batch_first=True).data)


def infer_layout(two: Tensor, three: Tensor, traced: int | None, site: Site, label: str) -> Layout:
    """From the layer's tensor for two examples and for three, and the neuron axis if it is known."""
    shape = tuple(three.shape)
    for name, axis in (("neuron_axis", site.neuron_axis), ("batch_axis", site.batch_axis)):
        if axis is not None and not -three.ndim <= axis < three.ndim:
            raise ValueError(
                f"Layer {label} has shape {shape}, so Site(layer, {name}={axis}) is no axis of it."
            )
    growing = [axis for axis in range(min(two.ndim, three.ndim)) if 3 * two.shape[axis] == 2 * shape[axis]]
    if site.batch_axis is not None:
        if site.batch_axis % three.ndim not in growing:
            raise ValueError(
                f"Layer {label} has shape {shape} for 3 examples, so they are not on Site(layer, batch_axis="
                f"{site.batch_axis}). Leave it out to have it found. The model's inputs must be batch first."
            )
        growing = [site.batch_axis % three.ndim]
    if len(growing) != 1 or three.ndim < 2:
        raise ValueError(
            f"Layer {label} has shape {tuple(two.shape)} for 2 examples and {shape} for 3, so it has no clear "
            "axis of examples beside one of neurons. Choose a layer whose output depends on the input, or "
            "name the axis with Site(layer, batch_axis=...)."
        )
    batch_axis = growing[0]

    if site.neuron_axis is not None:
        traced = site.neuron_axis
    elif three.ndim == 2:
        traced = 1 - batch_axis
    if traced is None or traced % three.ndim == batch_axis:
        raise ValueError(
            f"Layer {label} has shape {shape} for 3 examples, on axis {batch_axis}, and it is not certain which "
            "other axis holds the neurons. Say so with Site(layer, neuron_axis=...): 1 for channels, -1 for "
            "tokens."
        )
    neuron_axis = traced % three.ndim
    if shape[batch_axis] == 3:
        return Layout(batch_axis, neuron_axis)
    folds = [Layout(batch_axis, neuron_axis, folded) for folded in (0, 1)]
    return min(folds, key=lambda layout: _disagreement(layout, two, three))


def _disagreement(layout: Layout, two: Tensor, three: Tensor) -> float:
    """How far the activations of examples (a, b) and (a, a, b) are from following their examples."""
    expected, seen = (
        layout.canonical(two, 2)[[0, 0, 1]].cpu().double(),
        layout.canonical(three, 3).cpu().double(),
    )
    if expected.shape != seen.shape:
        return float("inf")
    return float(((expected - seen).norm() / seen.norm()).nan_to_num())
