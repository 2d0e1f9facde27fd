"""Leading from ranked activations back to the user's examples."""

import sys
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..base.classes import configured_names
from ..base.processes import ALONE, Processes
from ..base.rows import Rows
from ..base.shuffling import shuffle_keys
from ..data.columns import detached
from ..dictionary import Codes, Dictionary
from ..discovery.activations import Activations
from ..discovery.firings import Firings
from ..modalities.base import Modality
from ..modalities.kinds import with_kind
from ..model.recording import Recording
from ..model.selection import children_of
from ..units.collection import ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.latents import LatentExamples, TopHits, most_used_examples
from ..units.prototypes import DEPTH, describe
from ..units.top_examples import TopExamples
from .labelling import tag_at, typed_labels

N_ORDINARY = 1000
EXAMPLE_BYTES = 2**28  # The most that copies of the latents' examples take.


class ExampleCatalog:
    """Looks up a recording's examples through their modality."""

    def __init__(self, recording: Recording, modality: Modality, processes: Processes = ALONE) -> None:
        self.recording, self.modality = recording, modality
        self.labels = typed_labels(recording, modality, processes)
        self.examples = recording.feed.examples
        self._grid = recording.grid
        self.example = lru_cache(None)(lambda index: detached(self.examples[index]))

    def holds(self, example: int) -> bool:
        indices = self.examples.indices
        return bool(len(indices)) and indices[indices.searchsorted(example) % len(indices)] == example

    def _show(self, example: Any, position: int) -> Excerpt:
        return self.modality.show(example, position if self._grid else None, self._grid)

    def prototype(self, score: float, example: int, position: int) -> Prototype:
        item = self.example(example)
        excerpt = with_kind(self._show(item, position), item, len(self._grid) == 1)
        return Prototype(example, score, item, position, self.label(example, position), excerpt)

    def label(self, example: int, position: int) -> Hashable:
        label = self.labels.get(example)
        if label is None or self.labels.kind != "tags" or len(self._grid) != 1:
            return label
        return tag_at(self.recording, self.modality, example, position, label)

    @cached_property
    def _word_reader(self) -> Callable[[Any], Iterable[str]] | None:
        spaced = self.examples.indices[:: 1 + len(self.examples) // N_ORDINARY]
        return self.modality.word_reader(map(self.examples.__getitem__, spaced))

    def place(self, example: int, position: int) -> Excerpt:
        return self._show(self.examples[example], position)

    def word_at(self, example: int, position: int) -> str | None:
        word = self.place(example, position).word
        return word and word.lower()

    def words(self, example: int) -> Iterable[str]:
        return () if self._word_reader is None else self._word_reader(self.examples[example])

    def fingerprint(self, example: int) -> frozenset[Any]:
        return self.modality.fingerprint(self.examples[example])


def _coding(units: ConceptUnits, firings: Firings | None) -> Callable[[Rows], tuple[Rows, Codes]]:
    """A function from rows to their scores and codes. An autoencoder's ``firings`` spare it a second encoding."""
    find = None if firings is None or units.definitions else firings.lookup()

    def code(rows: Rows) -> tuple[Rows, Codes]:
        known = find and find(rows.values, shuffle_keys(*rows.keys()))
        if firings is None or not known:
            return rows.map(units.transform), units.dictionary.encode(rows.values)
        codes = units.dictionary.coder.as_codes(rows.values, *known)  # type: ignore[operator]
        return replace(rows, values=units.dictionary.by_unit(codes)), codes

    return code


def _top_examples(
    units: ConceptUnits,
    stream: Iterable[Rows],
    depth: int,
    order: Callable[[np.ndarray], np.ndarray],
    firings: Firings | None = None,
    latents: "_LatentCollector | None" = None,
) -> TopExamples:
    """An example counts only if the unit's code fires where its score peaks. ``latents`` sees the same codes."""
    top, code = TopExamples(depth), _coding(units, firings)
    for rows in stream:
        scores, codes = code(rows)
        examples, peaks, positions = scores.peaks()
        fires = replace(rows, values=units.dictionary.by_unit(codes)).at(positions) > 0
        top.add(examples, order(examples), peaks, positions, fires)
        if latents is not None:
            latents.add(rows, codes)
    return top


def _n_bytes(example: Any) -> int:
    if isinstance(example, Image.Image):
        return example.width * example.height * len(example.getbands())
    parts = children_of(example).values()
    return sum(map(_n_bytes, parts)) if parts else getattr(example, "nbytes", None) or sys.getsizeof(example)


class _LatentCollector:
    """Gathers each latent's best examples, at special positions too, while the units' are being ranked."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary, self.top = dictionary, TopHits(dictionary.n_latents)
        self._batches: list[tuple[np.ndarray, tuple[int, ...], np.ndarray | None]] = []

    def add(self, rows: Rows, codes: Codes) -> None:
        self.top.add(rows, codes)
        self._batches.append((rows.examples, rows.grid, rows.predictions))
        if rows.others is not None and len(rows.others.values):
            self.top.add(rows.others, self.dictionary.encode(rows.others.values))

    def finish(self, catalog: ExampleCatalog, processes: Processes) -> LatentExamples:
        hits = self.top.finish(processes)
        wanted, grids, predictions = most_used_examples(hits), {}, {}
        class_names, is_wanted = (
            configured_names(catalog.recording.reader.tap.model.config),
            set(wanted.tolist()),
        )
        for examples, grid, classes in self._batches:
            for place, example in enumerate(examples.tolist()):
                if example in is_wanted:
                    grids[example] = grid
                    # The model's names, which also name the units, go before the labels, which may be codes.
                    if classes is not None and (
                        class_names or not isinstance(catalog.labels.get(example), str)
                    ):
                        predictions[example] = class_names.get(int(classes[place]), f"class {classes[place]}")
        held, room = {}, EXAMPLE_BYTES / processes.size
        for example in processes.paced(index for index in wanted.tolist() if index in grids and room > 0):
            held[example] = catalog.example(example)
            room -= _n_bytes(held[example])
        labels = {index: catalog.labels.get(index) for index in grids if catalog.labels.kind != "tags"}

        def merged(part: dict[int, Any]) -> dict[int, Any]:
            return dict(ChainMap(*processes.exchange(part)))

        return LatentExamples(hits, merged(held), merged(labels), merged(predictions), merged(grids))


def _locator(
    recording: Recording,
    score: Callable[[Rows], Rows],
    chosen: Sequence[Sequence[Prototype]],
    processes: Processes = ALONE,
) -> Callable[[int, Prototype], Prototype]:
    """A function that gives a unit's prototype its profile, and a position with the layer's own axes."""
    wanted: dict[int, set[int]] = {}
    for unit, prototypes in enumerate(chosen):
        for prototype in prototypes if recording.grid else ():
            wanted.setdefault(prototype.index, set()).add(unit)
    profiles = {}
    for rows in processes.paced(
        recording.replay(np.intersect1d(np.array(list(wanted), int), recording.feed.examples.indices))
    ):
        scores = score(rows).padded(torch.nan).cpu().numpy()
        for example, mask, profile in zip(rows.examples.tolist(), rows.mask, scores, strict=True):
            # Trailing padding depends on the batch.
            end = np.flatnonzero(mask)[-1] + 1 if mask.ndim == 1 else None
            profiles.update({(unit, example): profile[:end, ..., unit].copy() for unit in wanted[example]})
    located = ChainMap(*processes.exchange(profiles))

    def locate(unit: int, prototype: Prototype) -> Prototype:
        profile = located.get((unit, prototype.index))
        if profile is None or profile.ndim == 1:
            return replace(
                prototype, position=None if profile is None else prototype.position, profile=profile
            )
        cell = np.unravel_index(np.asarray(prototype.position), profile.shape)
        return replace(prototype, position=tuple(map(int, cell)), profile=profile)

    return locate


def with_prototypes(
    units: ConceptUnits,
    recording: Recording,
    modality: Modality,
    among: np.ndarray | None = None,
    processes: Processes = ALONE,
    activations: Activations | None = None,
) -> ConceptUnits:
    """The units and their latents, described by the recording's examples or by those ``among`` them.

    ``activations`` summarises the same examples.
    """
    if not units:
        return units
    firings, latents = (
        None if activations is None else activations.firings,
        _LatentCollector(units.dictionary),
    )
    order = shuffle_keys if activations is None else activations.examples.order
    top = _top_examples(units, processes.paced(recording.replay(among)), DEPTH, order, firings, latents)
    catalog = ExampleCatalog(recording, modality, processes)
    units = replace(
        describe(units, top, catalog, processes), latent_examples=latents.finish(catalog, processes)
    )
    code = _coding(units, firings)
    locate = _locator(
        recording,
        lambda rows: code(rows)[0] if firings else rows.map(units.transform),
        [sum(unit.quantiles.values(), unit.prototypes) for unit in units],
        processes,
    )
    located = (
        replace(
            unit,
            prototypes=tuple(locate(unit.index, each) for each in unit.prototypes),
            quantiles={
                q: tuple(locate(unit.index, each) for each in some) for q, some in unit.quantiles.items()
            },
        )
        for unit in units
    )
    return replace(units, units=tuple(located))


def best_examples(
    units: ConceptUnits, recording: Recording, modality: Modality, k: int, firing: bool
) -> list[list[Prototype]]:
    """Each unit's top ``k`` examples, exactly."""
    if firing:
        ranked = _top_examples(units, recording.replay(), k, shuffle_keys)
    else:
        ranked = TopExamples(k)
        for rows in recording.replay():
            examples, peaks, positions = rows.map(units.transform).peaks()
            ranked.add(examples, shuffle_keys(examples), peaks, positions)
    top, _ = ranked.finish()
    catalog = ExampleCatalog(recording, modality)
    best = [[catalog.prototype(*hit) for hit in top.of(unit.index)] for unit in units]
    locate = _locator(recording, lambda rows: rows.map(units.transform), best)
    return [[locate(unit, each) for each in prototypes] for unit, prototypes in enumerate(best)]
