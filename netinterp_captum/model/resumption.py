"""Running the modules above a layer on the rows that a pass has recorded, so that those below never run again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.failures import Attempt
from ..base.rows import Rows
from ..data.batch import Batch
from ..data.feed import Feed
from .hook_point import Edit, HookPoint
from .outputs import output_tensor, outputs_agree
from .reader import Reader
from .recording import Recording
from .replay import Replayer, read_and_cache
from .stand_in import point_on_outputs

N_TRIED = 3
BATCH_ROWS = 512  # Enough to fill a matrix product. Few examples of mixed lengths waste much on padding.

Run = Callable[[Edit], Any]  # The model's output on one batch, with the layer edited.


@dataclass(frozen=True)
class _Shortcut:
    """The modules that need not run, and what a batch must be like for that to hold.

    Attributes:
        skipped: For each module, what follows the tensor in the tuple that it returns. None for a bare tensor.
        excess_length: By how much a layer with one axis of positions is longer than the main input.
        allows_padding: Whether zeros at the padding have been seen to do no harm.
    """

    skipped: dict[nn.Module, tuple[None, ...] | None]
    dtype: torch.dtype
    excess_length: int | None
    allows_padding: bool

    def point(self, point: HookPoint, filler: Tensor) -> HookPoint:
        """The hook point in a model whose skipped modules all give ``filler``, which has the layer's shape."""
        native = point.layout.native(filler).contiguous()
        outputs = {
            module: native if rest is None else (native, *rest) for module, rest in self.skipped.items()
        }
        return point_on_outputs(point, outputs)


def _excess_length(batch: Batch, values: Tensor) -> int | None:
    main = batch.inputs[batch.main]
    return values.shape[1] - main.shape[1] if values.ndim == 3 and main.ndim > 1 else None


class Resumer:
    """Runs examples with the layer edited, and as little of the model as it can.

    Where all that the lower modules compute passes through the layer, the ``recording``'s rows take their place. That
    is tried first, on a few examples. Otherwise they run once for each batch, as in a :class:`Replayer`.
    """

    def __init__(
        self, reader: Reader, recording: Recording | None = None, rows_per_example: float = BATCH_ROWS
    ) -> None:
        self.rows_per_example = max(1, rows_per_example)
        self.reader, self._recording, self._replayer = reader, recording, Replayer(reader.hook_point)

    def batches(
        self, feed: Feed, indices: np.ndarray, title: str | None = None, alone: bool = False
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """The examples in small batches. Those with an output at each position go alone."""
        n_positions = self.rows_per_example
        if self.reader.pool is not None and self._recording is not None:
            n_positions = math.prod(self._recording.grid)
        size = int(np.clip(BATCH_ROWS / n_positions, 1, feed.batch_size))
        if alone or not self.reader.hook_point.model.facts.has_one_prediction:
            size = 1
        for chosen, batch, _ in replace(feed, batch_size=size).batches(indices, title):
            yield chosen, batch.map(Tensor.detach)

    @torch.no_grad()
    def start(self, indices: np.ndarray, batch: Batch) -> tuple[Any, Tensor, Tensor, Run]:
        """The output, the activations, which of their positions are not padding, and the function that runs again."""
        resumed = self._resume(indices, batch)
        if resumed is not None:
            return resumed[2](lambda values: values), *resumed
        output, values, model_mask, run = self._replayer.start(batch)
        return output, values, self.reader.not_padding(batch, values, model_mask), run

    def once(self, indices: np.ndarray, batch: Batch) -> Run:
        """The function alone, for a batch that runs only once."""
        resumed = self._resume(indices, batch)
        return (lambda edit: self.reader.hook_point.run(batch, edit)) if resumed is None else resumed[2]

    def _resume(self, indices: np.ndarray, batch: Batch) -> tuple[Tensor, Tensor, Run] | None:
        shortcut = self._shortcut
        recorded = None if shortcut is None else self._recorded(indices)
        if shortcut is None or recorded is None:
            return None
        values, live = recorded[0].to(shortcut.dtype), recorded[1]
        if shortcut.excess_length != _excess_length(batch, values) or not (
            shortcut.allows_padding or live.all()
        ):
            return None
        point = shortcut.point(self.reader.hook_point, values)
        run = partial(self._replayer.first_position.run, point, batch)
        return values, live, lambda edit: run(lambda _: edit(values.clone()))

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """The kept examples in ascending order, and the number of each one's batch."""
        assert self._recording is not None
        sizes = [len(rows.examples) for rows in self._recording.kept]
        order = self._recording.kept_examples.argsort()
        return self._recording.kept_examples[order], np.repeat(np.arange(len(sizes)), sizes)[order]

    def _recorded(self, indices: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """The examples' activations, with zeros at the padding, and where they have none. None unless all were kept."""
        assert self._recording is not None
        examples, batch_numbers = self._places
        places = examples.searchsorted(indices).clip(max=len(examples) - 1)
        if not np.array_equal(examples[places], indices):
            return None
        parts: list[list[Rows]] = []
        for index, number in zip(indices, batch_numbers[places], strict=True):
            rows = self._recording.kept[number].only(np.array([index]))
            parts.append([rows] if rows.others is None else [rows, rows.others])
        masks = [np.any([part.mask[0] for part in example], 0) for example in parts]
        if masks[0].ndim == 1:  # The padding depends on the batch.
            length = max(np.flatnonzero(mask).max(initial=0) + 1 for mask in masks)
            masks = [np.pad(mask[:length], (0, max(0, length - len(mask)))) for mask in masks]
        if len({mask.shape for mask in masks}) > 1:
            return None
        like = parts[0][0].values
        values = like.new_zeros(len(masks), masks[0].size, like.shape[1])
        for example, example_parts in zip(values, parts, strict=True):
            for part in example_parts:
                example[torch.from_numpy(part.keys()[1])] = part.values
        live = torch.from_numpy(np.stack(masks)).to(like.device)
        return values.view(*live.shape, -1), live

    @cached_property
    @torch.no_grad()
    def _shortcut(self) -> _Shortcut | None:
        point, recording = self.reader.hook_point, self._recording
        if (
            recording is None
            or not recording.kept
            or self.reader.pool is not None
            or self.reader.mask is not None
        ):
            return None
        if not point.allows_stand_in or point.model.is_tiny:
            return None
        indices, batch, _ = next(recording.feed.batches(self._places[0][:N_TRIED], title=None))
        batch, recorded = batch.map(Tensor.detach), self._recorded(indices)
        with Attempt():
            (output, real, _), outputs = read_and_cache(point, batch)
            if recorded is None or recorded[0].shape != real.shape:
                return None
            values, has_padding = recorded[0].to(real), not recorded[1].all()
            skipped = _like_the_layer(outputs, point, real)
            shortcut = _Shortcut(skipped, real.dtype, _excess_length(batch, values), has_padding)
            # What the skipped modules give must make no difference at all.
            on_zeros, on_ones = (
                output_tensor(shortcut.point(point, torch.full_like(real, fill)).run(batch, lambda _: values))
                for fill in (0, 1)
            )
            is_right = outputs_agree(on_zeros, output_tensor(output), point.model.rounding)
            return shortcut if is_right and torch.equal(on_zeros, on_ones) else None
        return None


def _like_the_layer(
    outputs: dict[nn.Module, Any], point: HookPoint, values: Tensor
) -> dict[nn.Module, tuple[None, ...] | None]:
    """The modules whose output is one tensor with the layer's axes. Those that give positions or masks still run."""
    native, axis, skipped = point.layout.native(values), point.layout.batch_axis, {}
    for module, output in outputs.items():
        first, rest = (output[0], output[1:]) if type(output) is tuple and output else (output, None)
        is_alone = isinstance(first, Tensor) and all(item is None for item in rest or ())
        has_the_axes = is_alone and first.ndim == native.ndim and first.shape[axis] == native.shape[axis]
        if has_the_axes and first.is_floating_point():
            skipped[module] = rest
    return skipped
