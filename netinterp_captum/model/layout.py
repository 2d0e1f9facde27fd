"""Which axes of a layer's tensor hold the examples and the neurons."""

from dataclasses import dataclass

from torch import Tensor

from .layer import Layer


@dataclass(frozen=True)
class Layout:
    """How a layer's own arrangement of axes maps to the canonical ``(batch, *positions, neurons)``.

    ``folded`` is set where one axis holds examples and positions at once, as in ``x.view(-1, width)``. It is 0 if the
    examples vary slowest on that axis, and 1 if they vary fastest.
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


def infer_layout(layer: Layer, two: Tensor, three: Tensor, neuron_axis: int | None) -> Layout:
    """From the layer's tensors for the examples (a, b) and (a, a, b), and the neuron axis if it was traced."""
    site, shape = layer.site, tuple(three.shape)
    has_shape = f"Layer {layer.label} has shape {shape} for 3 examples"
    for name, axis in (("neuron_axis", site.neuron_axis), ("batch_axis", site.batch_axis)):
        if axis is not None and not -three.ndim <= axis < three.ndim:
            raise ValueError(f"{has_shape}, so Site(layer, {name}={axis}) is no axis of it.")
    growing = [axis for axis in range(min(two.ndim, three.ndim)) if 3 * two.shape[axis] == 2 * shape[axis]]
    if site.batch_axis is not None:
        if site.batch_axis % three.ndim not in growing:
            raise ValueError(
                f"{has_shape}, so they are not on Site(layer, batch_axis={site.batch_axis}). Leave it out to have "
                "it found. The model's inputs must be batch first."
            )
        growing = [site.batch_axis % three.ndim]
    if len(growing) != 1 or three.ndim < 2:
        raise ValueError(
            f"{has_shape} and {tuple(two.shape)} for 2, so it has no clear axis of examples beside one of neurons. "
            "Choose a layer whose output depends on the input, or name the axis with Site(layer, batch_axis=...)."
        )
    batch_axis = growing[0]

    if site.neuron_axis is not None:
        neuron_axis = site.neuron_axis
    elif three.ndim == 2:
        neuron_axis = 1 - batch_axis
    if neuron_axis is None or neuron_axis % three.ndim == batch_axis:
        raise ValueError(
            f"{has_shape}, on axis {batch_axis}, and it is not certain which other axis holds the neurons. Say so "
            "with Site(layer, neuron_axis=...): 1 for channels, -1 for tokens."
        )
    if shape[batch_axis] == 3:
        return Layout(batch_axis, neuron_axis % three.ndim)

    def mismatch(layout: Layout) -> float:
        expected = layout.canonical(two, 2)[[0, 0, 1]].cpu().double()
        seen = layout.canonical(three, 3).cpu().double()
        if expected.shape != seen.shape:
            return float("inf")
        return float(((expected - seen).norm() / seen.norm()).nan_to_num())

    return min((Layout(batch_axis, neuron_axis % three.ndim, folded) for folded in (0, 1)), key=mismatch)
