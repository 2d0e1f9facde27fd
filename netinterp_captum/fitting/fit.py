"""A fit: the layer as it was read, the units found in it, and what is kept for finding others."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import on_device_of, stack_padded
from ..data.batch import Batch
from ..data.examples import Examples
from ..data.feed import Feed
from ..discovery.activations import Activations, Discovery
from ..discovery.communities import GraphCommunities
from ..discovery.hierarchy import Inside, InsideFamily
from ..modalities import Modality
from ..model.layer import Layer
from ..model.model import checksum
from ..model.reader import Reader, stream
from ..model.recording import Recording
from ..model.tap import Tap
from ..units.collection import ConceptUnits
from .catalog import with_prototypes
from .latents import LatentSequence
from .placement import require_place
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
    def tap(self) -> Tap:
        return self.reader.tap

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
        show_progress: bool = False,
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
        lengths = self.reader.rows(np.arange(len(batch)), batch, *self.tap.read(batch)).values.norm(dim=1)
        return float(lengths[lengths > 0].median()) if lengths.any() else None

    def scores(self, feed: Feed, per: str) -> Tensor:
        reader = self.reader if per == "example" else replace(self.reader, pool=None)
        scores = self._read(reader, self.units.transform, feed, per)
        return scores if per == "example" else self.tap.layout.for_user(scores)

    def codes(self, feed: Feed, per: str) -> Tensor:
        return self._read(replace(self.reader, pool=None, special=True), self.units.codes, feed, per)

    def latent_codes(self, feed: Feed, per: str) -> Tensor:
        """A sparse COO tensor: the largest code of each example, or the code at each position."""
        dictionary, places, values, grids = self.units.dictionary, [], [], []
        for (rows,), _ in stream([replace(self.reader, pool=None, special=True)], feed.batches()):
            fired = dictionary.encode(rows.values).sparse(dictionary.n_latents)
            cells = np.array(rows.mask.nonzero())
            cells[0] = rows.examples[cells[0]]
            at, latents = fired.indices()
            places.append(
                torch.cat([on_device_of(at, cells)[: 1 if per == "example" else None, at], latents[None]])
            )
            values.append(fired.values())
            if per == "example":
                pairs, owners = (places[-1][0] * dictionary.n_latents + latents).unique(return_inverse=True)
                places[-1] = torch.stack([pairs // dictionary.n_latents, pairs % dictionary.n_latents])
                values[-1] = values[-1].new_zeros(len(pairs)).scatter_reduce(0, owners, values[-1], "amax")
            grids.append(() if per == "example" else rows.grid)
        indices = torch.cat(places, 1)
        indices[0] = torch.searchsorted(on_device_of(indices, np.sort(feed.examples.indices)), indices[0])
        shape = len(feed.examples), *map(max, zip(*grids, strict=True)), dictionary.n_latents
        return torch.sparse_coo_tensor(indices, torch.cat(values), shape, check_invariants=False).coalesce()

    def _read(self, reader: Reader, read: Callable[[Tensor], Tensor], feed: Feed, per: str) -> Tensor:
        parts, order = [], []
        for (rows,), _ in stream([reader], feed.batches()):
            values = rows.map(read)
            if per == "example":
                present, peaks, _ = values.peaks()
                parts.append(peaks.new_zeros(len(rows.examples), len(self.units)))
                parts[-1][on_device_of(peaks, np.flatnonzero(np.isin(rows.examples, present)))] = peaks
            else:
                parts.append(values.padded(0.0))
            order.append(rows.examples)
        return stack_padded(parts)[torch.from_numpy(np.concatenate(order).argsort())]

    def summary(self) -> str:
        parts = [f"{len(self.units)} units {self.units.extent}, from {self.n_examples:,} examples"]
        parts += [str(self.recovery)] if self.recovery else []
        return "; ".join(parts + [f"chosen as {self.reason}"] * bool(self.reason))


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
    root = layer.model.root
    return {"layer": checksum(layer.module)} | ({} if root is None else {"model": checksum(root)})


def with_a_graph(units: ConceptUnits, discovery: Discovery, activations: Activations) -> ConceptUnits:
    """Discoveries that need no graph get the default one, for neighbours and plots, unless they decline it."""
    if units.graph is not None or not getattr(discovery, "graph", True):
        return units
    return units.with_graph(activations.graph(min_penalty=GraphCommunities().min_penalty))


def _with_units(fit: Fit, discovery: Discovery, units: ConceptUnits) -> Fit:
    """The fit with other units, described by the activations that it kept."""
    recording, activations = fit.kept()
    kept = recording.kept_examples
    if len(kept) < fit.n_examples:
        warnings.warn(
            f"The activations of only {len(kept):,} of the {fit.n_examples:,} examples fitted in memory_budget, "
            "so the new units draw on those. Fit with a larger memory_budget to use all.",
            stacklevel=4,
        )
    among = kept if len(kept) < fit.n_examples else None
    units = with_a_graph(units, discovery, activations)
    units = with_prototypes(units, recording, fit.modality, among, activations=activations)
    return replace(fit, discovery=discovery, units=units, recovery=None)


def rediscover(fit: Fit, discovery: Discovery) -> Fit:
    recording, activations = fit.kept()
    require_place(fit.tap.layer, discovery, fit.trial_batch)
    if not activations.serves(discovery):
        activations = activations.emptied(discovery)
        for rows in recording.kept:
            activations.add(replace(rows, others=None))
    return _with_units(replace(fit, activations=activations), discovery, activations.units(discovery))


def opened(fit: Fit, unit: int, n_units: int | None) -> Fit:
    if fit.units.definition(unit):
        raise ValueError(f"Unit {unit} was defined, and is no community of the graph. Open a discovered one.")
    if fit.units.census is not None:
        family = InsideFamily.of(fit.units, unit, fit.discovery, n_units)
        return _with_units(fit, family, family.divide(fit.units))
    activations, inside = fit.kept()[1], Inside.of(fit.units, unit, fit.discovery, n_units)
    return _with_units(fit, inside, inside.discover(activations, fit.units.graph))
