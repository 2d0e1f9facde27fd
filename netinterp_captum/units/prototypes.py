"""From a ranking of examples to each unit's prototypes, labels, words and name."""

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ..base.labels import Labels
from ..base.processes import ALONE, Processes
from ..evaluation.probing import correlations
from .collection import ConceptUnit, ConceptUnits
from .excerpts import Excerpt, Prototype
from .naming import commonest_words, distinctive_words, label_terms, unique_names
from .phrases import Usage
from .top_examples import Hits, TopExamples

N_PROTOTYPES = 10
N_COUNTED = 100
DEPTH = 1000
QUANTILES = (0.9, 0.75, 0.5)
N_AT_QUANTILE = 2
NEAR_DUPLICATE = 0.8
N_ORDINARY, LONGEST = 2000, 1500  # texts, and characters of each

Hit = tuple[float, int, int]  # score, example, flat position


class Catalog(Protocol):
    """Looks up the ranked examples."""

    @property
    def labels(self) -> Labels: ...

    def holds(self, example: int) -> bool:
        """Whether the example is in this rank's shard."""

    def prototype(self, score: float, example: int, position: int) -> Prototype: ...

    def label(self, example: int, position: int) -> Hashable: ...

    def place(self, example: int, position: int) -> Excerpt: ...

    def words(self, example: int) -> Iterable[str]: ...

    def fingerprint(self, example: int) -> frozenset[Any]:
        """Sets that share most of their items mark near-duplicates."""


def distinct(hits: list[Hit], fingerprints: Callable[[list[Hit]], list[frozenset[Any]]]) -> list[Hit]:
    """The first ten hits whose fingerprints have a Jaccard index below 0.8 with all earlier ones."""
    chosen: dict[Hit, frozenset[Any]] = {}
    while hits and (needed := N_PROTOTYPES - len(chosen)):
        some, hits = hits[:needed], hits[needed:]
        for hit, own in zip(some, fingerprints(some), strict=True):
            if all(len(own & other) < NEAR_DUPLICATE * len(own | other) for other in chosen.values()):
                chosen[hit] = own
    return list(chosen)


def _text_read(excerpt: Excerpt) -> str:
    """The stretch that the tokens cover, which leaves out what was truncated."""
    edges = [edge for start, end in excerpt.token_spans if start < end for edge in (start, end)]
    return excerpt.text[min(edges) : max(edges)] if edges else excerpt.text


def _correlations(sample: Hits, labels: Labels) -> list[float | None]:
    """Each unit's with the labels, if they are continuous."""
    rows = [row for row, index in enumerate(sample.examples[:, 0].tolist()) if index in labels]
    if labels.kind != "values" or len(rows) < 3:
        return [None] * sample.scores.shape[1]
    values: Any = [labels[index] for index in sample.examples[rows, 0].tolist()]
    return list(correlations(sample.scores[rows].numpy(), values).tolist())


def describe(
    units: ConceptUnits, found: TopExamples, catalog: Catalog, processes: Processes = ALONE
) -> ConceptUnits:
    """The units with everything that the ranked examples tell about them."""
    if not units:
        return units

    def ask(question: Callable[[float, int, int], Any], hits: list[Hit]) -> list[Any]:
        """Each hit's answer, from the rank that holds its example."""
        answers = ChainMap(
            *processes.exchange({hit: question(*hit) for hit in hits if catalog.holds(hit[1])})
        )
        return [answers[hit] for hit in hits]

    top, aligned = found.finish(processes)
    sample = aligned.best(len(aligned.scores))
    fingerprint = functools.cache(catalog.fingerprint)
    n_counted = min(N_COUNTED, max(N_PROTOTYPES, found.n_examples // 10))

    likeness, has_counts = _correlations(aligned, catalog.labels), catalog.labels.kind != "values"

    @functools.cache
    def words_of_examples() -> list[list[str]]:
        documents = ask(lambda _, example, __: list(catalog.words(example)), aligned.of(0))
        return distinctive_words(documents, aligned.scores.double().numpy())

    @functools.cache
    def usage() -> Usage:
        some = slice(None, None, -(-len(aligned.scores) // N_ORDINARY))
        texts = ask(lambda _, *place: _text_read(catalog.place(*place))[:LONGEST], aligned.of(0)[some])
        return Usage(texts, aligned.scores[some].double().numpy())

    def described(unit: ConceptUnit) -> tuple[ConceptUnit, list[str]]:
        """Also the terms for its name."""
        best, spread = top.of(unit.index), sample.of(unit.index)
        chosen = distinct(best, lambda hits: ask(lambda _, example, __: fingerprint(example), hits))
        prototypes = tuple(ask(catalog.prototype, chosen))
        labels = ask(lambda _, *place: catalog.label(*place), best[:n_counted]) if has_counts else []
        if ask(catalog.prototype, spread[:1])[0].excerpt.word is None:
            words = terms = words_of_examples()[unit.index]
        else:
            peaks = ask(lambda _, *place: catalog.place(*place), best[:n_counted])
            words = commonest_words(peak.word.lower() for peak in peaks if peak.word)
            terms = usage().terms(unit.index, peaks) if words else []
        starts = {quantile: int((1 - quantile) * len(spread)) for quantile in QUANTILES}
        # Most examples hold nothing of a family, and those show nothing about it.
        lower = spread if unit.member_kind == "neuron" else [hit for hit in spread if hit[0] > 0]
        counts = dict(Counter(label for label in labels if label is not None).most_common())
        shown = [each.label for each in prototypes if each.label is not None and has_counts]
        whole = replace(
            unit,
            prototypes=prototypes,
            label_counts=counts,
            top_words=tuple(words),
            quantiles={
                quantile: tuple(ask(catalog.prototype, lower[start : start + N_AT_QUANTILE]))
                for quantile, start in starts.items()
            },
            histogram=np.histogram([score for score, _, _ in spread], bins=24),
            correlation=likeness[unit.index],
        )
        return whole, terms or label_terms(shown, next(iter(counts), None))

    wholes, candidates = zip(*map(described, units), strict=True)
    return replace(units, units=wholes).renamed(dict(enumerate(unique_names(candidates))))
