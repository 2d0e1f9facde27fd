"""Running the modules above a layer on the rows that a pass has recorded, so that those below never run again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.rows import Rows
from ..data.batch import Batch
from ..data.feed import Feed
from .hook_point import Edit
from .reader import Reader
from .recording import Recording
from .replay import Replayer
from .shortcut import Shortcut

BATCH_ROWS = 512  # Enough to fill a matrix product. Few examples of mixed lengths waste much on padding.

Run = Callable[[Edit], Any]  # The model's output on one batch, with the layer edited.


class Resumer:
    """Runs examples with the layer edited, and as little of the model as it can.

    With a ``shortcut``, the ``recording``'s rows take the place of the lower modules. Otherwise those run once for each
    batch, as in a :class:`Replayer`.
    """

    def __init__(
        self,
        reader: Reader,
        recording: Recording | None = None,
        rows_per_example: float = BATCH_ROWS,
        shortcut: Shortcut | None = None,
    ) -> None:
        self._shortcut = shortcut if recording is not None and recording.kept else None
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
        point = shortcut.point_for(indices, batch, values, live)
        if point is None:
            return None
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
