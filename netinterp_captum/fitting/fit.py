"""A fit: the layer as it was read, the units found in it, and what is kept for finding others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.hashing import checksum
from ..base.tensors import on_device_of, stack_padded
from ..data.batch import Batch
from ..data.examples import Examples
from ..data.feed import Feed
from ..discovery.activations import Activations, Discovery
from ..modalities import Modality
from ..model.hook_point import HookPoint
from ..model.layer import Layer
from ..model.reader import Reader, stream
from ..model.recording import Recording
from ..units.concept_units import ConceptUnits
from .latents import LatentSequence
from .recovery import Recovery


@dataclass(frozen=True, eq=False)
class Fit:
    """``discovery`` found these units. ``trial_batch`` has two examples, on which a loaded fit checks its model.

    A file without examples gives a ``trial_batch`` of no rows, and the ``saved_row_length`` of the real one.
    ``reason`` says why the fit chose this layer, if it did.
    """

    reader: Reader
    modality: Modality
    discovery: Discovery
    units: ConceptUnits
    trial_batch: Batch | None
    checksums: dict[str, int]
    n_examples: int
    n_rows: int
    recovery: Recovery | None = None
    reason: str | None = None
    recording: Recording | None = None
    activations: Activations | None = None
    saved_row_length: float | None = None

    @property
    def hook_point(self) -> HookPoint:
        return self.reader.hook_point

    @cached_property
    def latents(self) -> LatentSequence:
        feed = None if self.recording is None else self.recording.feed
        return LatentSequence(
            self.units, self.reader, self.modality, partial(_extra_for, feed, self.trial_batch)
        )

    def feed(
        self,
        data: Any,
        labels: Any = None,
        batch_size: int = 32,
        extra: Any = None,
        show_progress: bool | None = False,
    ) -> Feed:
        """Any examples, read as the fitted ones were."""
        examples = Examples.of(data, labels, self.modality.lists_are_examples())
        return Feed(examples, self.modality, batch_size, extra, show_progress)

    def kept(self) -> tuple[Recording, Activations]:
        if self.recording is None or self.activations is None or not self.recording.kept:
            raise RuntimeError(
                "This fit holds no activations: it was loaded from a file or made on several ranks, or its "
                "memory_budget was less than one batch. Call fit on the data again."
            )
        return self.recording, self.activations

    def row_length(self) -> float | None:
        """The median length of the trial batch's rows. None if it has no row that fires."""
        batch = self.trial_batch
        if not batch:
            return self.saved_row_length
        lengths = self.reader.rows(np.arange(len(batch)), batch, *self.hook_point.read(batch)).values.norm(
            dim=1
        )
        return float(lengths[lengths > 0].median()) if lengths.any() else None

    def scores(self, feed: Feed, per: str) -> Tensor:
        reader = self.reader if per == "example" else replace(self.reader, pool=None)
        scores = self._read(reader, self.units.transform, feed, per)
        return scores if per == "example" else self.hook_point.layout.for_user(scores)

    def codes(self, feed: Feed, per: str) -> Tensor:
        return self._read(self.reader.for_codes, self.units.codes, feed, per)

    def _read(self, reader: Reader, read: Callable[[Tensor], Tensor], feed: Feed, per: str) -> Tensor:
        parts, order = [], []
        for (rows,), _ in stream([reader], feed.batches()):
            values = rows.map(read)
            parts.append((values.pooled("max") if per == "example" else values).padded(0.0))
            order.append(rows.examples)
        return stack_padded(parts)[torch.from_numpy(np.concatenate(order).argsort())]

    def latent_codes(self, feed: Feed, per: str) -> Tensor:
        """A sparse COO tensor: the largest code of each example, or the code at each position."""
        n_latents, in_order = self.units.dictionary.n_latents, np.sort(feed.examples.indices)
        parts, grids = [], []
        for (rows,), _ in stream([self.reader.for_codes], feed.batches()):
            fired = self.units.dictionary.encode(rows.values).sparse(n_latents)
            (row_numbers, latents), values = fired.indices(), fired.values()
            cells = np.array(rows.mask.nonzero())
            cells[0] = in_order.searchsorted(rows.examples)[cells[0]]
            indices = torch.cat([on_device_of(latents, cells)[:, row_numbers], latents[None]])
            if per == "example":
                pairs, owners = (indices[0] * n_latents + latents).unique(return_inverse=True)
                indices = torch.stack([pairs // n_latents, pairs % n_latents])
                values = values.new_zeros(len(pairs)).scatter_reduce(0, owners, values, "amax")
            parts.append((indices, values))
            grids.append(() if per == "example" else rows.grid)
        shape = len(in_order), *map(max, zip(*grids, strict=True)), n_latents
        indices, values = (torch.cat(column, -1) for column in zip(*parts, strict=True))
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()

    def summary(self) -> str:
        parts = [f"{len(self.units)} units {self.units.extent}, fitted on {self.n_examples:,} examples."]
        if self.recovery:
            parts.append(str(self.recovery))
        if self.reason:
            parts.append(f"The layer is {self.reason}.")
        return " ".join(parts)


def _extra_for(feed: Feed | None, trial_batch: Batch | None, example: int) -> tuple[Any, ...]:
    """A fitted example's ``additional_forward_args``. Without the data, only those that all share are known."""
    if feed is not None and example in feed.examples.indices:
        return feed.extra_for(np.array([example]))
    if trial_batch is None:
        return ()
    if any(
        isinstance(value, Tensor) and value.shape[:1] == (len(trial_batch),) for value in trial_batch.extra
    ):
        raise ValueError(
            "The model needs each example's own additional_forward_args, and this fit no longer holds them. Use "
            "steering_curve on examples of your own, or the unit's promotes."
        )
    return trial_batch.extra


def checksums(layer: Layer) -> dict[str, int]:
    """Of the layer's weights and, unless the model is a plain function, of the whole model's."""
    modules = {"layer": layer.module, "model": layer.model.root}
    return {
        part: checksum([weight for weight in module.state_dict().values() if isinstance(weight, Tensor)])
        for part, module in modules.items()
        if module is not None
    }
