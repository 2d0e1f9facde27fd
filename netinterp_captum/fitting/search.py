"""The units that respond most to a query."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..base.labels import as_text
from ..capture.reader import stream
from ..data.columns import is_array
from ..modalities import BagOfWords, Images, Modality, Tabular, Text
from ..modalities.kinds import can_be_pictured
from ..units.collection import ConceptUnit
from ..units.defined import Definition
from .fit import Fit

SHORT = 3  # words
CARRIERS = ("the {}", "it is about {}", "they are very {}")


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _mentions(unit: ConceptUnit, queries: list[str]) -> float:
    """The share of the queries' words that the unit's name holds. What else describes the unit counts half."""
    name = _words(unit.name)
    rest = _words(
        " ".join([*unit.top_words, *unit.promotes, *[as_text(unit.label)] * bool(unit.purity > 0.5)])
    )
    asked = [word for query in queries for word in _words(query)]
    return sum(1 if word in name else 0.5 * (word in rest) for word in asked) / max(1, len(asked))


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


def _responses(fit: Fit, queries: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """``(queries, units)`` peak scores, and whether the code fires there.

    Alone, a word is a text of a kind that the model has never seen. So a short query is read inside sentences.
    """
    examples, starts = [], []
    for query in queries:
        is_short = isinstance(fit.modality, Text) and isinstance(query, str) and len(query.split()) <= SHORT
        for form in CARRIERS if is_short else (None,):
            examples.append(query if form is None else form.format(query))
            starts.append(0 if form is None or fit.reader.pool else form.index("{"))
    scores, fires = np.full((2, len(examples), len(fit.units)), -np.inf)
    for (rows,), _ in stream([fit.reader], fit.feed(examples).batches()):
        values, codes = (read(rows.values).cpu().numpy() for read in (fit.units.transform, fit.units.codes))
        for example, position, value, code in zip(*rows.keys(), values, codes, strict=True):
            span = fit.modality.show(examples[example], position, rows.grid).span if starts[example] else None
            if span is None or span[0] >= starts[example]:
                scores[example], fires[example] = (
                    np.maximum(scores[example], value),
                    np.maximum(fires[example], code),
                )
    return scores[np.isfinite(scores).all(1)], fires[np.isfinite(scores).all(1)] > 0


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


def search_units(fit: Fit, query: Any, k: int) -> list[ConceptUnit]:
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    queries = list(fit.feed(_as_list(fit, query)).examples)
    texts = [each for each in queries if isinstance(each, str) and not os.path.isfile(each)]
    if len(texts) == len(queries) and not "".join(texts).strip():
        raise ValueError("The query is empty. Pass a word, a text or a picture, or a list of them.")
    merit = np.array([_mentions(unit, texts) for unit in fit.units])
    if named := [unit for unit in fit.units if [unit.name] == texts and fit.units.definition(unit.index)]:
        return named
    if all(_is_only_words(fit.modality, each) for each in queries):
        return [fit.units[i] for i in np.argsort(-merit, kind="stable")[:k] if merit[i] > 0]
    if (
        isinstance(fit.modality, BagOfWords)
        and texts
        and torch.equal(*(fit.modality.encode(x).sum(0) / len(x) for x in (texts, [""])))
    ):
        raise ValueError(
            f"The vectorizer knows no word of {texts!r:.60}, so the model cannot see it. Try other words."
        )
    scores, fires = _responses(fit, queries)
    if not len(scores):
        raise ValueError(
            "The query has no real position, only special tokens. Pass a word, a text or a picture."
        )
    if not len(merit):
        return []
    medians, reaches = np.transpose([_usual(unit, fit.units.definition(unit.index)) for unit in fit.units])
    response = ((scores - medians) / reaches).mean(0)
    # Not the whole range: a unit that peaks alike in every example, as a full stop's does, lies far below all others.
    lead = response.max() - np.median(response)
    merit = response + merit * lead / 2 + 0.25 * fires.mean(0)
    return [fit.units[i] for i in np.argsort(-merit, kind="stable")[:k]]
