"""Reading and editing the activations at one site."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.failures import UnsuitableModel
from ..base.threads import own_work
from ..data.batch import Batch
from ..graph import require_width
from .hooks import Reached, intercept, padding_seen
from .layer import Layer
from .layout import Layout, dense, infer_layout, like
from .model import Model, hooks_honoured
from .selection import swap

Edit = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Tap:
    """A site whose axes and calls are known. Activations go in and out as ``(batch, *positions, neurons)``."""

    layer: Layer
    layout: Layout
    n_calls: int
    width: int
    ndim: int

    @classmethod
    def calibrate(cls, layer: Layer, batch: Batch) -> "Tap":
        """Learn the layout by running two examples and then three, which no coincidence of sizes can fool."""
        pair = batch.take(torch.tensor([0, len(batch) - 1])).map(Tensor.detach)
        two, axis, n_calls = layer.observe(pair)
        three, _, _ = layer.observe(pair.take(torch.tensor([0, 0, 1])))
        layout = infer_layout(two, three, axis, layer.site, layer.label)
        require_width(two.shape[layout.neuron_axis])
        tap = cls(layer, layout, n_calls, two.shape[layout.neuron_axis], two.ndim)
        if layer.site.batch_axis is None and tap._depends_on_its_batch(batch):
            raise ValueError(
                f"At layer {layer.label} an example's activations depend on the rest of its batch: the model "
                "reorders or mixes the examples, or expects time first. Give it a forward function that takes "
                f"inputs batch first and keeps their order, or accept this with Site(layer, batch_axis="
                f"{layout.batch_axis})."
            )
        return tap

    def _depends_on_its_batch(self, batch: Batch) -> bool:
        """Whether the first or the last example reads otherwise beside a copy of itself than in the batch."""
        if len(batch) == 1:
            return False
        together = self.read(batch)[0]
        tolerance = max(0.02, 10 * torch.finfo(together.dtype).eps)
        for row in (0, len(batch) - 1):
            alone = self.read(batch.take(torch.tensor([row, row])))[0][0].cpu().double()
            if (
                together[row][tuple(map(slice, alone.shape))].cpu() - alone
            ).norm() > tolerance * alone.norm():
                return torch.equal(together, self.read(batch)[0])  # A sampling layer differs from itself too.
        return False

    @property
    def model(self) -> Model:
        return self.layer.model

    def read(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The activations, and the mask of real positions if the model has one. Later layers do not run."""
        return read_all([self], batch)[0]

    def read_through(self, batch: Batch) -> tuple[Any, Tensor, Tensor | None]:
        """The model's output, and then what :meth:`read` gives, from one whole pass."""
        outputs: list[Any] = []
        (reading,) = read_all([self], batch, outputs)
        return outputs[0], *reading

    def run(self, batch: Batch, edit: Edit) -> Any:
        """The model's output when the activations pass through ``edit``, which must not work in place."""
        return run_edited({self: edit}, batch)

    def _edited_in_batch(self, edit: Edit, size: int, tensor: Any) -> Any:
        edited = edit(self._canonical(dense(tensor)[0].clone(), size))
        return self._restored(tensor, self.layout.native(edited))

    def _edited_anywhere(self, edit: Edit, tensor: Any) -> Any:
        axis = self.layout.neuron_axis - self.ndim
        return self._restored(tensor, edit(dense(tensor)[0].movedim(axis, -1)).movedim(-1, axis))

    @staticmethod
    def _restored(original: Any, edited: Tensor) -> Any:
        """A copy for the model to overwrite as it likes, with the strides that its ``view`` calls rely on."""
        return like(original, torch.empty_like(dense(original)[0]).copy_(edited))

    def _hooked(
        self,
        change: Callable[[Any], Any],
        next_call: Callable[[], int],
        is_ours: Callable[[], bool] | None = None,
    ) -> AbstractContextManager[None]:
        chosen = self.layer.which_call(self.n_calls)

        def visit(value: Any) -> Any:
            if next_call() != chosen:
                return value
            tensor = self.layer.tensor_in(value)
            return swap(value, tensor, change(tensor))

        return intercept(self.layer.module, self.layer.site.use_input, visit, is_ours)

    def _require_same_call(self, n_calls: int) -> None:
        if self.layer.which_call(n_calls) != self.layer.which_call(self.n_calls):
            raise UnsuitableModel(
                f"How often layer {self.layer.label} is called depends on the inputs, so its calls cannot be "
                "counted from the end. Count from the start, as in Site(layer, call=0)."
            )

    def _canonical(self, tensor: Tensor, size: int) -> Tensor:
        shape, layout = tensor.shape, self.layout
        if not (
            tensor.ndim == self.ndim
            and shape[layout.neuron_axis] == self.width
            and (
                shape[layout.batch_axis] == size
                if layout.folded is None
                else shape[layout.batch_axis] % size == 0
            )
        ):
            raise UnsuitableModel(
                f"Layer {self.layer.label} has shape {tuple(shape)} for {size} examples, but {self.width} "
                f"neurons were expected on axis {layout.neuron_axis} of {self.ndim}, and the examples on axis "
                f"{layout.batch_axis}. Pass a batch shaped like the fitted data, or correct the axes with "
                "Site(layer, neuron_axis=..., batch_axis=...)."
            )
        return layout.canonical(tensor, size)


def _run_hooked(changes: Mapping[Tap, Callable[[Any], Any]], batch: Batch) -> Any:
    calls = {tap: itertools.count() for tap in changes}
    with ExitStack() as stack:
        for tap, change in changes.items():
            stack.enter_context(tap._hooked(change, calls[tap].__next__))
        output = next(iter(changes)).model(batch)
    for tap in changes:
        tap._require_same_call(next(calls[tap]))
    return output


def run_edited(edits: Mapping[Tap, Edit], batch: Batch) -> Any:
    """What :meth:`Tap.run` gives with several sites of one model edited. Each sees the edits before it."""
    return _run_hooked(
        {tap: partial(tap._edited_in_batch, edit, len(batch)) for tap, edit in edits.items()}, batch
    )


def _counter(n_calls: int) -> Callable[[], int]:
    """Which of a pass's calls this is, in each thread."""
    calls: dict[int, Iterator[int]] = defaultdict(lambda: itertools.cycle(range(n_calls)))
    return lambda: next(calls[threading.get_ident()])


@contextmanager
def editing(edits: Mapping[Tap, Edit]) -> Iterator[None]:
    """Edit while the user runs the model. An edit sees the neurons last, and no promise on other axes."""
    with hooks_honoured(), own_work() as is_ours, ExitStack() as stack:
        for tap, edit in edits.items():
            change = partial(tap._edited_anywhere, edit)
            stack.enter_context(tap._hooked(change, _counter(tap.n_calls), is_ours))
        yield


def read_all(
    taps: Sequence[Tap], batch: Batch, outputs: list[Any] | None = None
) -> list[tuple[Tensor, Tensor | None]]:
    """What :meth:`Tap.read` gives for several sites of one model, from one pass that ends at the last.

    With ``outputs``, it runs on, and the model's output is appended to them.
    """
    found: dict[Tap, tuple[Tensor, Tensor | None]] = {}
    may_stop = outputs is None and all(
        (tap.layer.site.call or 0) >= 0 for tap in taps
    )  # Counting from the end needs the end.

    def keep(tap: Tap, padding: list[Tensor], tensor: Any) -> Any:
        values, real = dense(tensor)
        values = tap._canonical(values, len(batch))
        if real is None and padding and padding[-1].shape == values.shape[:-1]:
            real = padding[-1]
        if may_stop and len(found) == len(taps) - 1:
            found[tap] = values, real
            raise Reached
        found[tap] = values.clone(), real  # The rest of the pass may overwrite them.
        return tensor

    with ExitStack() as stack, torch.no_grad(), suppress(Reached):
        paddings = {tap: stack.enter_context(padding_seen(tap.layer.lineage())) for tap in taps}
        output = _run_hooked({tap: partial(keep, tap, padding) for tap, padding in paddings.items()}, batch)
        if outputs is not None:
            outputs.append(output)
    return [found[tap] for tap in taps]
