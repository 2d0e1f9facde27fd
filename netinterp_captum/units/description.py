"""From a ranking of examples to each unit's prototypes, labels, words and name."""

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np

from ..base.labels import Labels
from ..base.processes import ALONE, Processes
from ..evaluation.probing import correlations
from .concept_units import ConceptUnit, ConceptUnits
from .excerpts import Excerpt, Prototype
from .naming import label_terms, unique_names
from .phrases import Corpus, commonest_words, distinctive_words
from .top_examples import Hit, UnitRanking

N_PROTOTYPES = 10
N_COUNTED = 100  # The top examples whose labels and words are counted.
DEPTH = 1000  # The top examples that are ranked, since many may be near-duplicates.
QUANTILES, N_AT_QUANTILE = (0.9, 0.75, 0.5), 2
NEAR_DUPLICATE = 0.8  # The Jaccard index of two fingerprints.
CORPUS_TEXTS, CORPUS_CHARACTERS = 2000, 1500


class Catalog(Protocol):
    """Looks up the ranked examples."""

    @property
    def labels(self) -> Labels: ...

    def holds(self, example: int) -> bool:
        """Whether the example is in this rank's shard."""
        return True

    def prototype(self, score: float, example: int, position: int) -> Prototype: ...

    def label(self, example: int, position: int) -> Hashable: ...

    def place(self, example: int, position: int) -> Excerpt:
        return Excerpt()

    def words(self, example: int) -> Iterable[str]:
        return ()

    def fingerprint(self, example: int) -> frozenset[Any]:
        """Sets that share most of their items mark near-duplicates."""


def _text_read(excerpt: Excerpt) -> str:
    """The stretch that the tokens cover, which leaves out what was truncated."""
    edges = [edge for start, end in excerpt.token_spans if start < end for edge in (start, end)]
    return excerpt.text[min(edges) : max(edges)] if edges else excerpt.text


class _Describer:
    """Every rank must make the same calls in the same order, since each holds only some of the examples."""

    def __init__(self, ranking: UnitRanking, catalog: Catalog, processes: Processes) -> None:
        self.ranking, self.sample = ranking.finish(processes)
        self.catalog, self.processes = catalog, processes
        self.fingerprint = cache(catalog.fingerprint)

    def look_up(self, read: Callable[[float, int, int], Any], hits: list[Hit]) -> list[Any]:
        """``read(score, example, position)`` for each hit, from the rank that holds its example."""
        local = {hit: read(*hit) for hit in hits if self.catalog.holds(hit[1])}
        answers = ChainMap(*self.processes.exchange(local))
        return [answers[hit] for hit in hits]

    def prototypes(self, hits: list[Hit]) -> tuple[Prototype, ...]:
        return tuple(self.look_up(self.catalog.prototype, hits))

    def excerpts(self, hits: list[Hit]) -> list[Excerpt]:
        return self.look_up(lambda _, *place: self.catalog.place(*place), hits)

    def without_near_duplicates(self, hits: list[Hit]) -> list[Hit]:
        """The first ten hits that are unlike all earlier ones."""
        chosen: dict[Hit, frozenset[Any]] = {}
        while hits and len(chosen) < N_PROTOTYPES:
            n_missing = N_PROTOTYPES - len(chosen)
            candidates, hits = hits[:n_missing], hits[n_missing:]
            fingerprints = self.look_up(lambda _, example, __: self.fingerprint(example), candidates)
            for hit, new in zip(candidates, fingerprints, strict=True):
                if all(len(new & old) < NEAR_DUPLICATE * len(new | old) for old in chosen.values()):
                    chosen[hit] = new
        return list(chosen)

    @cached_property
    def label_correlations(self) -> list[float | None]:
        """Each unit's correlation with the labels, if they are continuous."""
        labels, examples = self.catalog.labels, self.sample.examples.tolist()
        rows = [row for row, example in enumerate(examples) if example in labels]
        if labels.kind != "values" or len(rows) < 3:
            return [None] * self.sample.scores.shape[1]
        values: Any = [labels[examples[row]] for row in rows]
        return list(correlations(self.sample.scores[rows], values).tolist())

    @cached_property
    def words_of_examples(self) -> list[list[str]]:
        documents = self.look_up(lambda _, example, __: list(self.catalog.words(example)), self.sample.of(0))
        return distinctive_words(documents, self.sample.scores.astype(float))

    @cached_property
    def corpus(self) -> Corpus:
        def read(_: float, example: int, position: int) -> str:
            return _text_read(self.catalog.place(example, position))[:CORPUS_CHARACTERS]

        step = -(-len(self.sample.examples) // CORPUS_TEXTS)
        return Corpus(self.look_up(read, self.sample.of(0)[::step]), self.sample.scores[::step].astype(float))

    def describe(self, unit: ConceptUnit) -> tuple[ConceptUnit, list[str]]:
        """The unit with all but its name, and the terms from which that is made."""
        best = self.ranking.of(unit.index)
        prototypes = self.prototypes(self.without_near_duplicates(best))
        counted = best[: min(N_COUNTED, max(N_PROTOTYPES, self.ranking.n_examples // 10))]
        sampled = sorted(self.sample.of(unit.index), key=lambda hit: (-hit[0], hit[1]))

        label_counts, labels = {}, []
        if self.catalog.labels.kind != "values":
            top_labels = self.look_up(lambda _, *place: self.catalog.label(*place), counted)
            label_counts = dict(Counter(label for label in top_labels if label is not None).most_common())
            labels = [prototype.label for prototype in prototypes if prototype.label is not None]

        if self.excerpts(sampled[:1])[0].word is None:
            words = terms = self.words_of_examples[unit.index]
        else:
            peaks = self.excerpts(counted)
            words = commonest_words(peak.word.lower() for peak in peaks if peak.word)
            terms = self.corpus.terms(unit.index, peaks) if words else []

        # Most examples hold nothing of a family, and those show nothing about it.
        lower = sampled if unit.member_kind == "neuron" else [hit for hit in sampled if hit[0] > 0]
        quantiles = {
            level: self.prototypes(lower[int((1 - level) * len(sampled)) :][:N_AT_QUANTILE])
            for level in QUANTILES
        }
        described = replace(
            unit,
            prototypes=prototypes,
            label_counts=label_counts,
            top_words=tuple(words),
            quantiles=quantiles,
            histogram=np.histogram([score for score, _, _ in sampled], bins=24),
            correlation=self.label_correlations[unit.index],
        )
        return described, terms or label_terms(labels, described.label)


def describe(
    units: ConceptUnits, ranking: UnitRanking, catalog: Catalog, processes: Processes = ALONE
) -> ConceptUnits:
    """The units with everything that the ranked examples tell about them."""
    if not units:
        return units
    described, terms = zip(*map(_Describer(ranking, catalog, processes).describe, units), strict=True)
    return replace(units, units=described).renamed(dict(enumerate(unique_names(terms))))
