"""The units or latents that respond most to a query."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..base.labels import as_text
from ..base.tensors import on_device_of
from ..base.text import words_in
from ..data.columns import is_array
from ..dictionary.definition import Definition
from ..modalities import BagOfWords, Images, Modality, Tabular, Text
from ..modalities.excerpt_kinds import can_be_pictured
from ..model.reader import stream
from ..units.concept_units import ConceptUnit
from .fit import Fit
from .latents import Latent

SHORT_QUERY_WORDS = 3
N_CANDIDATES = 50  # The latents whose names are read.
CARRIERS = ("the {}", "it is about {}", "they are very {}")


def _mentions(name: str, description: Iterable[str], queries: list[str]) -> float:
    """The share of the queries' words that the name holds. The rest of a description counts half."""
    named, described = words_in(name), words_in(" ".join(description))
    asked = [word for query in queries for word in words_in(query)]
    return sum(1 if word in named else 0.5 * (word in described) for word in asked) / max(1, len(asked))


def _description(unit: ConceptUnit) -> list[str]:
    return [*unit.top_words, *unit.promotes, as_text(unit.label) if unit.purity > 0.5 else ""]


def _as_list(fit: Fit, query: Any) -> Any:
    trial = fit.trial_batch
    if isinstance(query, pd.Series) and isinstance(fit.modality, Tabular):
        return [query.to_dict()]
    is_row = is_array(query) and trial is not None and query.ndim < trial.inputs[trial.main].ndim
    is_row = is_row and getattr(query.dtype, "kind", "") not in ("U", "O")
    is_record = isinstance(query, Mapping) and not any(
        is_array(x) or isinstance(x, list) for x in query.values()
    )
    return [query] if is_row or is_record else query


def _is_only_words(modality: Modality, query: Any) -> bool:
    """A model that reads no text can still be searched by its units' names."""
    is_path = isinstance(query, str) and (os.path.isfile(query) or can_be_pictured(query))
    reads_no_text = isinstance(modality, Images | Tabular) or type(modality) is Modality
    return isinstance(query, str) and reads_no_text and not is_path


def _require_known_words(modality: Modality, texts: list[str]) -> None:
    if not (texts and isinstance(modality, BagOfWords)):
        return
    if torch.equal(modality.encode(texts).sum(0) / len(texts), modality.encode([""]).sum(0)):
        raise ValueError(
            f"The vectorizer knows no word of {texts!r:.60}, so the model cannot see it. Try other words."
        )


def _query_rows(fit: Fit, queries: list[Any]) -> Iterator[Tensor]:
    """The layer's rows at each query.

    Alone, a word is a text of a kind that the model has never seen. So a short query is read inside sentences.
    """
    _require_known_words(fit.modality, [query for query in queries if isinstance(query, str)])
    examples, starts = [], []
    for query in queries:
        is_short = (
            isinstance(fit.modality, Text)
            and isinstance(query, str)
            and len(query.split()) <= SHORT_QUERY_WORDS
        )
        for form in CARRIERS if is_short else (None,):
            examples.append(query if form is None else form.format(query))
            starts.append(0 if form is None or fit.reader.pool else form.index("{"))

    def is_in_query(example: int, position: int, grid: tuple[int, ...]) -> bool:
        span = fit.modality.show(examples[example], position, grid).span if starts[example] else None
        return span is None or span[0] >= starts[example]

    is_empty = True
    for (rows,), _ in stream([fit.reader], fit.feed(examples).batches()):
        owners, positions = rows.keys()
        counts = np.array(
            [is_in_query(*cell, rows.grid) for cell in zip(owners, positions, strict=True)], bool
        )
        for example in np.unique(owners[counts]):
            is_empty = False
            yield rows.values[on_device_of(rows.values, np.flatnonzero(counts & (owners == example)))]
    if is_empty:
        raise ValueError(
            "The query has no real position, only special tokens. Pass a word, a text or a picture."
        )


def _usual_scores(unit: ConceptUnit, definition: Definition | None) -> tuple[float, float]:
    """The median of the examples' peak scores, and how far above it the prototypes lie."""
    if unit.histogram is None:
        return 0, np.inf
    counts, edges = unit.histogram
    median = float(edges[np.searchsorted(counts.cumsum(), counts.sum() / 2)])
    if definition is not None:  # Its histogram may be of its own examples, which all hold the concept.
        median = min(median, definition.threshold / definition.spread)
    top = float(np.mean([prototype.score for prototype in unit.prototypes] or edges[-1]))
    return median, max(top - median, abs(top) / 10, 1e-30)


def _read_query(fit: Fit, query: Any, k: int) -> tuple[list[Any], list[str]]:
    """The queries, unless they are only words to a model that reads none, and those that are texts."""
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    queries = list(fit.feed(_as_list(fit, query)).examples)
    texts = [query for query in queries if isinstance(query, str) and not os.path.isfile(query)]
    if len(texts) == len(queries) and not "".join(texts).strip():
        raise ValueError("The query is empty. Pass a word, a text or a picture, or a list of them.")
    return [] if all(_is_only_words(fit.modality, query) for query in queries) else queries, texts


def _defined_as(fit: Fit, texts: list[str]) -> list[ConceptUnit]:
    return [unit for unit in fit.units if [unit.name] == texts and fit.units.definition(unit.index)]


def _best(merits: np.ndarray, k: int, above: float) -> list[int]:
    return [index for index in np.argsort(-merits, kind="stable")[:k].tolist() if merits[index] > above]


def search_units(fit: Fit, query: Any, k: int) -> list[ConceptUnit]:
    units, (queries, texts) = fit.units, _read_query(fit, query, k)
    defined = _defined_as(fit, texts)
    if defined or not len(units):
        return defined
    mentions = np.array([_mentions(unit.name, _description(unit), texts) for unit in units])
    if not queries:
        return [units[index] for index in _best(mentions, k, above=0)]
    peaks = [
        [read(rows).amax(0).cpu().numpy() for read in (units.transform, units.codes)]
        for rows in _query_rows(fit, queries)
    ]
    scores, codes = np.swapaxes(peaks, 0, 1)
    medians, reaches = np.transpose([_usual_scores(unit, units.definition(unit.index)) for unit in units])
    response = ((scores - medians) / reaches).mean(0)
    # Not the whole range: a unit that peaks alike in every example, as a full stop's does, lies far below all others.
    lead = response.max() - np.median(response)
    merits = response + mentions * lead / 2 + 0.25 * (codes > 0).mean(0)
    return [units[index] for index in _best(merits, k, above=-np.inf)]


def search_latents(fit: Fit, query: Any, k: int) -> list[Latent]:
    """By each latent's mean peak on the queries, weighted by how near that comes to its peaks on the fitted data."""
    latents, (queries, texts) = fit.latents, _read_query(fit, query, k)
    defined = _defined_as(fit, texts)
    if defined:
        return [latents[unit.latents[0]] for unit in defined]
    if not queries:
        mentions = np.array([_mentions(latent.name, (), texts) for latent in latents])
        return [latents[index] for index in _best(mentions * (latents.largest_codes + 1e-30), k, above=0)]
    peaks = []
    for rows in _query_rows(fit, queries):
        codes = fit.units.dictionary.encode(rows)
        peaks.append(
            rows.new_zeros(len(latents)).scatter_reduce(
                0, codes.indices.ravel(), codes.values.ravel(), "amax"
            )
        )
    mean = torch.stack(peaks).mean(0).cpu().numpy()
    largest = latents.largest_codes
    merits = mean * mean / np.maximum(largest, mean).clip(min=1e-30)
    if largest.any():  # A latent that never fired on the fitted data has nothing to show.
        merits[largest == 0] = 0
    for index in np.argsort(-merits)[: N_CANDIDATES if texts else 0]:
        merits[index] *= 1 + _mentions(latents[index].name, (), texts)
    return [latents[index] for index in _best(merits, k, above=0)]
