"""Which of the modules below a layer need not run again, once a pass has recorded what they hand upwards.

That is the layer's own rows and, where a residual stream passes the layer by, the outputs that feed the stream.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.failures import Attempt
from ..base.tensors import stack_padded
from ..data.batch import Batch
from .hook_point import HookPoint
from .outputs import output_tensor, outputs_agree
from .reader import Reader
from .replay import read_and_cache
from .stand_in import point_on_outputs
from .threads import thread_local


@dataclass(frozen=True)
class _Skipped:
    """What a module gives.

    Attributes:
        rest: What follows the tensor in its tuple. None for a bare tensor.
        width: The tensor's width if it has the layer's positions, and else None.
    """

    rest: tuple[None, ...] | None
    width: int | None


def _first(output: Any) -> Any:
    return output[0] if type(output) is tuple and output else output


def _excess_length(batch: Batch, values: Tensor) -> int | None:
    main = batch.inputs[batch.main]
    return values.shape[1] - main.shape[1] if values.ndim == 3 and main.ndim > 1 else None


@dataclass(eq=False)
class Shortcut:
    """The modules that need not run, and what a batch must be like for that to hold.

    Attributes:
        excess_length: By how much a layer with one axis of positions is longer than the main input.
        allows_padding: Whether zeros at the padding have been seen to do no harm.
        bypassing: The skipped modules whose outputs matter above the layer. What the others give does not.
    """

    hook_point: HookPoint
    skipped: dict[nn.Module, _Skipped]
    dtype: torch.dtype
    excess_length: int | None
    allows_padding: bool
    bypassing: tuple[nn.Module, ...] = ()
    _latest: dict[nn.Module, Any] = field(default_factory=dict)
    _kept: dict[int, list[Tensor]] = field(default_factory=dict)
    _n_bytes: int = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a pass over the data, in which :meth:`keep` follows each batch."""

        def note(module: nn.Module, _: Any, output: Any) -> None:
            self._latest[module] = _first(output).clone()  # The model may overwrite it.

        with ExitStack() as hooks:
            for module in self.bypassing:
                hooks.enter_context(module.register_forward_hook(thread_local(note), prepend=True))
            yield

    def keep(self, examples: np.ndarray, grid: tuple[int, ...], room: float) -> None:
        """Keep the last batch's bypassing outputs. Once they take more than ``room`` bytes, all are dropped.

        The layer's own rows need the room more, and beside a pass over so much data a few reruns cost little.
        """
        layout, latest = self.hook_point.layout, dict(self._latest)
        self._latest.clear()
        self._n_bytes += sum(tensor.nbytes for tensor in latest.values())
        if self._n_bytes > room:
            self._kept.clear()
        elif latest and len(latest) == len(self.bypassing):
            outputs = [layout.canonical(latest[module], len(examples)) for module in self.bypassing]
            if all(output.shape[:-1] == (len(examples), *grid) for output in outputs):
                self._kept |= {
                    example: [output[row, None] for output in outputs]
                    for row, example in enumerate(examples.tolist())
                }

    def point_for(self, indices: np.ndarray, batch: Batch, values: Tensor, live: Tensor) -> HookPoint | None:
        """The layer, in a model that skips the modules for these examples. None if it may not."""
        if self.excess_length != _excess_length(batch, values) or not (self.allows_padding or live.all()):
            return None
        if self.bypassing and not self._kept.keys() >= set(indices.tolist()):
            return None
        outputs = {}
        for number, module in enumerate(self.bypassing):
            output = stack_padded([self._kept[index][number] for index in indices.tolist()])
            if values.ndim == 3:  # The padding depends on the batch.
                output = functional.pad(output, (0, 0, 0, values.shape[1] - output.shape[1]))
            outputs[module] = output
        return self._point(values, outputs)

    def _point(
        self, values: Tensor, outputs: Mapping[nn.Module, Tensor], fill: int | None = None
    ) -> HookPoint:
        """The skipped modules give their ``outputs``, or else tensors that hold only ``fill``, or anything at all."""
        native, given = self.hook_point.layout.native, {}

        def filler(width: int) -> Tensor:
            serves = fill is None and width == values.shape[-1]  # That takes no more memory.
            return native(
                values if serves else values.new_full((*values.shape[:-1], width), fill or 0)
            ).contiguous()

        widths = {skipped.width for skipped in self.skipped.values()}
        fillers = {width: filler(width or values.shape[-1]) for width in widths}
        for module, skipped in self.skipped.items():
            tensor = native(outputs[module]).contiguous() if module in outputs else fillers[skipped.width]
            given[module] = tensor if skipped.rest is None else (tensor, *skipped.rest)
        return point_on_outputs(self.hook_point, given)


def _like_the_layer(
    outputs: dict[nn.Module, Any], point: HookPoint, values: Tensor
) -> dict[nn.Module, _Skipped]:
    """The modules whose output is one tensor with the layer's axes. Those that give positions or masks still run."""
    native, axis, skipped = point.layout.native(values), point.layout.batch_axis, {}
    for module, output in outputs.items():
        first = _first(output)
        rest = None if first is output else output[1:]
        is_alone = isinstance(first, Tensor) and all(item is None for item in rest or ())
        has_the_axes = is_alone and first.ndim == native.ndim and first.shape[axis] == native.shape[axis]
        if has_the_axes and first.is_floating_point():
            *positions, width = point.layout.canonical(first, len(values)).shape
            skipped[module] = _Skipped(rest, width if tuple(positions) == values.shape[:-1] else None)
    return skipped


@torch.no_grad()
def find_shortcut(reader: Reader, trial_batch: Batch) -> Shortcut | None:
    """By trial on a few examples. None if the model's own output cannot be had without the lower modules."""
    point = reader.hook_point
    if reader.pool is not None or reader.mask is not None or not point.allows_stand_in or point.model.is_tiny:
        return None
    # Of texts, these are the shortest and the longest.
    batch = trial_batch.take(torch.tensor([0, len(trial_batch) - 1]))
    with Attempt():
        (output, real, model_mask), outputs = read_and_cache(point, batch)
        live = reader.not_padding(batch, real, model_mask)[..., None]
        if (
            output_tensor(output).ndim > 2
        ):  # Zeros would show in the padding's own outputs. Such examples go alone.
            live = torch.ones_like(live)
        values, skipped = real.where(live, 0), _like_the_layer(outputs, point, real)
        shortcut = Shortcut(point, skipped, real.dtype, _excess_length(batch, real), not live.all())

        def output_on(given: Mapping[nn.Module, Tensor], fill: int) -> Tensor | None:
            """None unless it is the model's own."""
            with Attempt():
                again = output_tensor(shortcut._point(values, given, fill).run(batch, lambda _: values))
                return again if outputs_agree(again, output_tensor(output), point.model.rounding) else None
            return None

        def suffice(given: Mapping[nn.Module, Tensor], on_zeros: Tensor | None) -> bool:
            """What the other skipped modules give must make no difference at all."""
            on_ones = None if on_zeros is None else output_on(given, 1)
            return on_zeros is not None and on_ones is not None and torch.equal(on_zeros, on_ones)

        if suffice({}, output_on({}, 0)):
            return shortcut
        # The blocks of a stack share the last one's output. An encoder's positions are not the decoder's.
        last_ones = {id(outputs[module]): module for module in skipped}.values()
        given = {
            module: point.layout.canonical(_first(outputs[module]), len(batch))
            for module in last_ones
            if skipped[module].width and not point.model.is_encoder_decoder
        }
        given = {module: tensor.where(live.to(tensor.device), 0) for module, tensor in given.items()}
        reference = output_on(given, 0)
        for module in list(given):
            others = {other: tensor for other, tensor in given.items() if other is not module}
            given = others if suffice(others, reference) else given
        if not suffice(given, reference):
            return None
        return replace(shortcut, bypassing=tuple(given))
    return None
