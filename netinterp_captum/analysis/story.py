"""What a report tells beyond the units: a few predictions explained, and where the model fails."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.failures import is_model_failure
from ..base.pictures import DamagedPicture
from ..base.shuffling import shuffle_keys
from ..concept_graph import LayerConceptGraph
from ..data.feed import Feed
from ..explain.ledgers import Ledger
from ..explain.tasks import Margin
from ..fitting.fit import Fit
from .comparison import compare
from .diagnosis import Diagnosis, diagnosed
from .outcomes import UnsuitableLabels
from .results import ExampleComparison

N_CHOSEN, MAX_LEDGERS = 2, 10
METHODS = ("concepts", "saliency", "lime")
QUICK_TOKENS, QUICK_FEATURES, QUICK_CELLS = 64, 100, 100_000
MAX_EXAMPLES, MAX_TOKENS, MAX_CELLS = 2000, 50_000, 40_000_000


def _size(fit: Fit, example: Any) -> tuple[int, bool]:
    """The cells of its main input, and whether those are tokens."""
    batch = fit.feed([example]).whole()
    return batch.inputs[batch.main].numel(), not batch.inputs[batch.main].is_floating_point()


def _is_quick(fit: Fit, example: Any) -> bool:
    """Whether LIME's few hundred passes take only seconds."""
    size, are_tokens = _size(fit, example)
    return (
        size <= (QUICK_TOKENS if are_tokens else QUICK_CELLS)
        and len(fit.modality.features(example).names) <= QUICK_FEATURES
    )


def typical_examples(fit: Fit, leaders: Sequence[int]) -> list[Any]:
    """A short prototype of each of these units, while they last."""
    chosen: dict[int, Any] = {}
    for unit in leaders:
        some = [each for each in fit.units[unit].prototypes[:5] if each.example is not None]
        if some and len(chosen) < N_CHOSEN:
            best = min(some, key=lambda each: (each.index in chosen, abs(len(each.excerpt.text) - 50)))
            chosen[best.index] = best.example
    return list(chosen.values())


def explained(
    concepts: LayerConceptGraph, examples: Any, target: Any, is_asked: bool, **options: Any
) -> tuple[Sequence[ExampleComparison], list[Ledger]]:
    """Comparisons and ledgers of one target. For examples that nobody asked for, LIME runs only if it is quick."""
    fit = concepts.fitted
    examples = list(fit.feed(examples).examples)
    if len(examples) > MAX_LEDGERS:
        raise ValueError(
            f"A report explains at most {MAX_LEDGERS} examples, not {len(examples)}. Pass fewer."
        )
    methods = METHODS if is_asked or all(_is_quick(fit, each) for each in examples) else METHODS[:2]
    results = compare(concepts, examples, Margin() if target is None else target, methods=methods, **options)
    return results, ledgers_for(concepts, results, target, **options)


def ledgers_for(
    concepts: LayerConceptGraph, results: Sequence[ExampleComparison], target: Any, **options: Any
) -> list[Ledger]:
    """For the first of the compared examples, on each one's own target where that is an index."""
    some = results[:MAX_LEDGERS]
    if not some or not concepts.facts.layer_gradient:
        return []
    targets = [
        x.target if isinstance(x.target, int | tuple) else Margin() if target is None else target
        for x in some
    ]
    return concepts.explain([each.example for each in some], targets, **options)


def _fair_part(fit: Fit, feed: Feed) -> Feed:
    indices = feed.examples.indices[np.argsort(shuffle_keys(feed.examples.indices))][:MAX_EXAMPLES]
    batch = feed.first(8)
    main = batch.inputs[batch.main]
    affordable = (MAX_CELLS if main.is_floating_point() else 1.5 * MAX_TOKENS) // main[0].numel()
    return replace(
        feed, examples=replace(feed.examples, indices=np.sort(indices[: max(200, int(affordable))]))
    )


def diagnosis_of(
    concepts: LayerConceptGraph, data: Any, labels: Any, class_names: Any, extra: Any, show_progress: bool
) -> tuple[Diagnosis | None, str]:
    """On the data, or else on a fair part of the fitted examples. Also which."""
    fit = concepts.fitted
    if labels is not None:
        if data is None:
            raise ValueError("labels need the data that they belong to. Pass data= too.")
        return diagnosed(
            fit, fit.feed(data, labels, 32, extra, show_progress), class_names=class_names
        ), "the data"
    if data is None and (fit.recording is None or not fit.recording.labels):
        return None, ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            feed = (
                _fair_part(fit, fit.recording.feed)
                if data is None and fit.recording
                else fit.feed(data, extra=extra)
            )
            found = diagnosed(fit, replace(feed, show_progress=show_progress), class_names=class_names)
    except Exception as error:
        # Labels that merely came along need not be the model's classes.
        if not (isinstance(error, UnsuitableLabels | DamagedPicture) or is_model_failure(error)):
            raise
        return None, ""
    return (
        (found, "the fitted examples" if data is None else "the data")
        if found.error_rate < 0.5
        else (None, "")
    )
