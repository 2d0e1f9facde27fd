"""Leading from ranked activations back to the user's examples."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..base.shuffling import shuffle_keys
from ..capture.recording import Recording
from ..capture.rows import Rows
from ..data.columns import detached
from ..discovery.firings import Firings
from ..modalities.base import Modality
from ..modalities.kinds import with_kind
from ..units.collection import ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.prototypes import DEPTH, describe
from ..units.top_examples import TopExamples
from .labelling import tag_at, typed_labels

N_ORDINARY = 1000
CODED_TOGETHER = 8192


class ExampleCatalog:
    """Looks up a recording's examples through their modality."""

    def __init__(self, recording: Recording, modality: Modality, processes: Processes = ALONE) -> None:
        self.recording, self.modality = recording, modality
        self.labels = typed_labels(recording, modality, processes)
        self.examples = recording.feed.examples
        self._grid = recording.grid
        self._example = lru_cache(None)(lambda index: detached(self.examples[index]))

    def holds(self, example: int) -> bool:
        indices = self.examples.indices
        return bool(len(indices)) and indices[indices.searchsorted(example) % len(indices)] == example

    def _show(self, example: Any, position: int) -> Excerpt:
        return self.modality.show(example, position if self._grid else None, self._grid)

    def prototype(self, score: float, example: int, position: int) -> Prototype:
        item = self._example(example)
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


def _coded(units: ConceptUnits, stream: Iterable[Rows]) -> Iterator[tuple[Rows, Tensor]]:
    """Codes are found on the CPU. Batches on a GPU go there together, so that it is seldom waited for."""
    waiting: list[Rows] = []
    for rows in chain(stream, [None]):
        waiting += [] if rows is None else [rows]
        sizes = [len(each.values) for each in waiting]
        if waiting and (rows is None or rows.values.is_cpu or sum(sizes) >= CODED_TOGETHER):
            codes = units.codes(torch.cat([each.values for each in waiting]))
            yield from zip(waiting, codes.split(sizes), strict=True)
            waiting = []


def _scoring(units: ConceptUnits, firings: Firings | None) -> Callable[[Rows], Rows]:
    """Families' scores come from the ``firings`` of these same examples, where it can be helped, not the encoder."""
    if firings is None or (families := units.families) is None or units.definitions:
        return lambda rows: rows.map(units.transform)
    find = firings.lookup()

    def score(rows: Rows) -> Rows:
        latents = find(shuffle_keys(*rows.keys()))
        return rows.map(units.transform if latents is None else partial(families.sums, latents))

    return score


def _top_examples(
    units: ConceptUnits, stream: Iterable[Rows], score: Callable[[Rows], Rows], depth: int, firing: bool
) -> TopExamples:
    """With ``firing``, an example counts only if the unit's code fires where its score peaks."""
    found, scores_are_codes = TopExamples(depth), units.families is not None and not units.definitions
    needs_codes = firing and not scores_are_codes and (units.sparse_codes or units.definitions)
    for rows, codes in _coded(units, stream) if needs_codes else zip(stream, repeat(None)):
        examples, scores, positions = score(rows).peaks()
        fires = None if codes is None else replace(rows, values=codes).at(positions) > 0
        found.add(examples, scores, positions, scores > 0 if firing and scores_are_codes else fires)
    return found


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
    firings: Firings | None = None,
) -> ConceptUnits:
    """The units, described by the recording's examples or by those ``among`` them."""
    if not units:
        return units
    score = _scoring(units, firings)
    found = _top_examples(units, processes.paced(recording.replay(among)), score, DEPTH, firing=True)
    units = describe(units, found, ExampleCatalog(recording, modality, processes), processes)
    locate = _locator(
        recording, score, [sum(unit.quantiles.values(), unit.prototypes) for unit in units], processes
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
    score = _scoring(units, None)
    top, _ = _top_examples(units, recording.replay(), score, k, firing).finish()
    catalog = ExampleCatalog(recording, modality)
    best = [[catalog.prototype(*hit) for hit in top.of(unit.index)] for unit in units]
    locate = _locator(recording, score, best)
    return [[locate(unit, each) for each in prototypes] for unit, prototypes in enumerate(best)]
