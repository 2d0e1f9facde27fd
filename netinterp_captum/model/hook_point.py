"""Reading and editing the activations at one site."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from ..graph import require_width
from .call_hooks import dynamically_quantised
from .hooks import StopForward, intercept, record_attention_masks
from .layer import Layer
from .layout import Layout, infer_layout
from .model import Model, eager_mode
from .outputs import pack_like, replace_tensor, unpack
from .threads import inherited_scope

Edit = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class HookPoint:
    """A layer whose axes and calls are known. Activations go in and out as ``(batch, *positions, neurons)``."""

    layer: Layer
    layout: Layout
    n_calls: int
    width: int
    ndim: int

    @classmethod
    def calibrate(cls, layer: Layer, batch: Batch) -> "HookPoint":
        """Learn the layout by running two examples and then three, which no coincidence of sizes can fool."""
        pair = batch.take(torch.tensor([0, len(batch) - 1])).map(Tensor.detach)
        two, neuron_axis, n_calls = layer.observe(pair)
        three, _, _ = layer.observe(pair.take(torch.tensor([0, 0, 1])))
        layout = infer_layout(layer, two, three, neuron_axis)
        require_width(two.shape[layout.neuron_axis])
        point = cls(layer, layout, n_calls, two.shape[layout.neuron_axis], two.ndim)
        if layer.site.batch_axis is None and point._mixes_examples(batch):
            cause = (
                "reorders or mixes the examples, or expects time first. Give it a forward function that takes "
                "inputs batch first and keeps their order"
            )
            if dynamically_quantised(layer.lineage()[0]):
                cause = "is quantised dynamically, on a scale that a batch shares. Use a float copy of it"
            raise ValueError(
                f"At layer {layer.label} an example's activations depend on the rest of its batch: the model "
                f"{cause}, or accept this with Site(layer, batch_axis={layout.batch_axis})."
            )
        return point

    def _mixes_examples(self, batch: Batch) -> bool:
        """Whether the first or the last example reads otherwise beside a copy of itself than in the batch."""
        if len(batch) == 1:
            return False
        together = self.read(batch)[0]
        tolerance = max(0.02, 10 * torch.finfo(together.dtype).eps)
        for row in (0, len(batch) - 1):
            alone = self.read(batch.take(torch.tensor([row, row])))[0][0].cpu().double()
            in_batch = together[row][tuple(map(slice, alone.shape))].cpu()
            if (in_batch - alone).norm() > tolerance * alone.norm():
                return torch.equal(together, self.read(batch)[0])  # A sampling layer differs from itself too.
        return False

    @property
    def model(self) -> Model:
        return self.layer.model

    @property
    def allows_stand_in(self) -> bool:
        """Whether the model is called as a module that holds the layer, so that a copy can run in its place."""
        return self.model.function is self.model.root and bool(self.layer.name)

    def read(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The activations, and the mask of real positions if the model has one. Later layers do not run."""
        return read_all([self], batch)[0]

    def read_with_output(self, batch: Batch) -> tuple[Any, Tensor, Tensor | None]:
        """The model's output, and then what :meth:`read` gives, from one whole pass."""
        outputs: list[Any] = []
        (reading,) = read_all([self], batch, outputs)
        return outputs[0], *reading

    def run(self, batch: Batch, edit: Edit) -> Any:
        """The model's output when the activations pass through ``edit``, which must not work in place."""
        return run_edited({self: edit}, batch)

    def _hook(
        self,
        change: Callable[[Any], Any],
        next_call: Callable[[], int],
        in_scope: Callable[[], bool] | None = None,
    ) -> AbstractContextManager[None]:
        """Pass the site's tensor through ``change``. ``next_call`` says which call of a pass has come."""
        chosen = self.layer.which_call(self.n_calls)

        def visit(value: Any) -> Any:
            if next_call() != chosen:
                return value
            tensor = self.layer.tensor_in(value)
            return replace_tensor(value, tensor, change(tensor))

        return intercept(self.layer.module, self.layer.site.use_input, visit, in_scope)

    def _canonical(self, tensor: Tensor, batch_size: int) -> Tensor:
        shape, layout = tensor.shape, self.layout
        if tensor.ndim == self.ndim and shape[layout.neuron_axis] == self.width:
            n_rows = shape[layout.batch_axis]
            if n_rows == batch_size or (layout.folded is not None and n_rows % batch_size == 0):
                return layout.canonical(tensor, batch_size)
        raise UnsuitableModel(
            f"Layer {self.layer.label} has shape {tuple(shape)} for {batch_size} examples, but {self.width} "
            f"neurons were expected on axis {layout.neuron_axis} of {self.ndim}, and the examples on axis "
            f"{layout.batch_axis}. Pass a batch shaped like the fitted data, or correct the axes with "
            "Site(layer, neuron_axis=..., batch_axis=...)."
        )


def _copy_like(original: Any, edited: Tensor) -> Any:
    """A copy for the model to overwrite as it likes, with the strides that its ``view`` calls rely on."""
    return pack_like(original, torch.empty_like(unpack(original)[0]).copy_(edited))


def _run_hooked(points: Sequence[HookPoint], change: Callable[[HookPoint, Any], Any], batch: Batch) -> Any:
    calls = {point: itertools.count() for point in points}
    with ExitStack() as hooks:
        for point, numbers in calls.items():
            hooks.enter_context(point._hook(partial(change, point), numbers.__next__))
        output = points[0].model(batch)
    for point, numbers in calls.items():
        if point.layer.which_call(next(numbers)) != point.layer.which_call(point.n_calls):
            raise UnsuitableModel(
                f"How often layer {point.layer.label} is called depends on the inputs, so its calls cannot be "
                "counted from the end. Count from the start, as in Site(layer, call=0)."
            )
    return output


def read_all(
    points: Sequence[HookPoint], batch: Batch, outputs: list[Any] | None = None
) -> list[tuple[Tensor, Tensor | None]]:
    """What :meth:`HookPoint.read` gives for several sites of one model, from one pass that ends at the last.

    With ``outputs``, the pass runs on, and the model's output is appended to them.
    """
    readings: dict[HookPoint, tuple[Tensor, Tensor | None]] = {}
    counts_from_the_end = any((point.layer.site.call or 0) < 0 for point in points)
    may_stop = outputs is None and not counts_from_the_end

    def keep(point: HookPoint, tensor: Any) -> Any:
        values, mask = unpack(tensor)
        values = point._canonical(values, len(batch))
        if mask is None and masks[point] and masks[point][-1].shape == values.shape[:-1]:
            mask = masks[point][-1]
        if may_stop and len(readings) == len(points) - 1:
            readings[point] = values, mask
            raise StopForward
        readings[point] = values.clone(), mask  # The rest of the pass may overwrite them.
        return tensor

    with ExitStack() as hooks, torch.no_grad(), suppress(StopForward):
        masks = {
            point: hooks.enter_context(record_attention_masks(point.layer.lineage())) for point in points
        }
        output = _run_hooked(points, keep, batch)
        if outputs is not None:
            outputs.append(output)
    return [readings[point] for point in points]


def run_edited(edits: Mapping[HookPoint, Edit], batch: Batch) -> Any:
    """What :meth:`HookPoint.run` gives with several sites of one model edited. Each sees the edits before it."""

    def change(point: HookPoint, tensor: Any) -> Any:
        edited = edits[point](point._canonical(unpack(tensor)[0].clone(), len(batch)))
        return _copy_like(tensor, point.layout.native(edited))

    return _run_hooked(list(edits), change, batch)


@contextmanager
def editing(edits: Mapping[HookPoint, Edit]) -> Iterator[None]:
    """Edit while the user runs the model. An edit sees the neurons last, and the other axes in any order."""
    n_calls = Counter[tuple[HookPoint, int]]()

    def next_call(point: HookPoint) -> int:
        key = point, threading.get_ident()
        n_calls[key] += 1
        return (n_calls[key] - 1) % point.n_calls

    def change(point: HookPoint, tensor: Any) -> Any:
        axis = point.layout.neuron_axis - point.ndim
        return _copy_like(tensor, edits[point](unpack(tensor)[0].movedim(axis, -1)).movedim(-1, axis))

    with eager_mode(), inherited_scope() as in_scope, ExitStack() as hooks:
        for point in edits:
            hooks.enter_context(point._hook(partial(change, point), partial(next_call, point), in_scope))
        yield
