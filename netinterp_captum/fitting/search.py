"""The units or latents that respond most to a query."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..base.labels import as_text
from ..base.tensors import on_device_of
from ..data.columns import is_array
from ..dictionary.definition import Definition
from ..modalities import BagOfWords, Images, Modality, Tabular, Text
from ..modalities.kinds import can_be_pictured
from ..model.reader import stream
from ..units.collection import ConceptUnit
from .fit import Fit
from .latents import Latent

SHORT = 3  # words
N_CANDIDATES = 50  # The latents whose names are read.
CARRIERS = ("the {}", "it is about {}", "they are very {}")


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _mentions(name: str, description: Iterable[str], queries: list[str]) -> float:
    """The share of the queries' words that the name holds. The rest of a description counts half."""
    named, described = _words(name), _words(" ".join(description))
    asked = [word for query in queries for word in _words(query)]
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


def _query_rows(fit: Fit, queries: list[Any]) -> Iterator[Tensor]:
    """The layer's rows at each query.

    Alone, a word is a text of a kind that the model has never seen. So a short query is read inside sentences.
    """
    examples, starts = [], []
    for query in queries:
        is_short = isinstance(fit.modality, Text) and isinstance(query, str) and len(query.split()) <= SHORT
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


def _usual(unit: ConceptUnit, definition: Definition | None) -> tuple[float, float]:
    """The median of the examples' peak scores, and how far above it the prototypes lie."""
    if unit.histogram is None:
        return 0, np.inf
    counts, edges = unit.histogram
    median = float(edges[np.searchsorted(counts.cumsum(), counts.sum() / 2)])
    if definition is not None:  # Its histogram may be of its own examples, which all hold the concept.
        median = min(median, definition.threshold / definition.spread)
    top = float(np.mean([each.score for each in unit.prototypes] or edges[-1]))
    return median, max(top - median, abs(top) / 10, 1e-30)


def _read_query(fit: Fit, query: Any, k: int) -> tuple[list[Any], list[str], bool]:
    """The queries, those of them that are texts, and whether the model can read them."""
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    queries = list(fit.feed(_as_list(fit, query)).examples)
    texts = [each for each in queries if isinstance(each, str) and not os.path.isfile(each)]
    if len(texts) == len(queries) and not "".join(texts).strip():
        raise ValueError("The query is empty. Pass a word, a text or a picture, or a list of them.")
    return queries, texts, not all(_is_only_words(fit.modality, each) for each in queries)


def _require_known_words(modality: Modality, texts: list[str]) -> None:
    if (
        isinstance(modality, BagOfWords)
        and texts
        and torch.equal(*(modality.encode(x).sum(0) / len(x) for x in (texts, [""])))
    ):
        raise ValueError(
            f"The vectorizer knows no word of {texts!r:.60}, so the model cannot see it. Try other words."
        )


def _defined_as(fit: Fit, texts: list[str]) -> list[ConceptUnit]:
    return [unit for unit in fit.units if [unit.name] == texts and fit.units.definition(unit.index)]


def search_units(fit: Fit, query: Any, k: int) -> list[ConceptUnit]:
    queries, texts, is_readable = _read_query(fit, query, k)
    if defined := _defined_as(fit, texts):
        return defined
    merit = np.array([_mentions(unit.name, _description(unit), texts) for unit in fit.units])
    if not is_readable:
        return [fit.units[i] for i in np.argsort(-merit, kind="stable")[:k] if merit[i] > 0]
    _require_known_words(fit.modality, texts)
    peaks = [
        [read(rows).amax(0).cpu().numpy() for read in (fit.units.transform, fit.units.codes)]
        for rows in _query_rows(fit, queries)
    ]
    if not len(merit):
        return []
    scores, codes = np.swapaxes(peaks, 0, 1)
    medians, reaches = np.transpose([_usual(unit, fit.units.definition(unit.index)) for unit in fit.units])
    response = ((scores - medians) / reaches).mean(0)
    # Not the whole range: a unit that peaks alike in every example, as a full stop's does, lies far below all others.
    lead = response.max() - np.median(response)
    merit = response + merit * lead / 2 + 0.25 * (codes > 0).mean(0)
    return [fit.units[i] for i in np.argsort(-merit, kind="stable")[:k]]


def search_latents(fit: Fit, query: Any, k: int) -> list[Latent]:
    """By each latent's mean peak on the queries, weighted by how near that comes to its peaks on the fitted data."""
    queries, texts, is_readable = _read_query(fit, query, k)
    if defined := _defined_as(fit, texts):
        return [fit.latents[unit.latents[0]] for unit in defined]
    latents, dictionary = fit.latents, fit.units.dictionary
    if not is_readable:
        merit = np.array([_mentions(latent.name, (), texts) for latent in latents]) * (
            latents.largest_codes + 1e-30
        )
    else:
        _require_known_words(fit.modality, texts)
        peaks = []
        for rows in _query_rows(fit, queries):
            codes = dictionary.encode(rows)
            peak = rows.new_zeros(len(latents)).scatter_reduce(
                0, codes.indices.flatten(), codes.values.flatten(), "amax"
            )
            peaks.append(peak.cpu().numpy())
        mean = np.mean(peaks, 0)
        merit = mean * mean / np.maximum(latents.largest_codes, mean).clip(min=1e-30)
        for latent in np.argsort(-merit)[: N_CANDIDATES if texts else 0]:
            merit[latent] *= 1 + _mentions(latents[latent].name, (), texts)
    return [latents[i] for i in np.argsort(-merit, kind="stable")[:k] if merit[i] > 0]
