"""What each unit does to the model's output, measured on a few examples."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.shuffling import shuffle_keys
from ..data.feed import Feed
from ..explain.classes import NO_CLASSES, class_shares, mean_shares, require_numbers
from ..explain.shares import Attribution
from ..explain.targets import as_readout
from ..fitting.fit import Fit
from ..model.outputs import output_tensor

BATCH_SIZE = 8
MIN_EXAMPLES, MAX_EXAMPLES = 16, 256
MAX_TOKENS, MAX_CELLS = 2_500, 4_500_000
MAX_TAGS = 50  # Each costs a backward pass, and a wider output is more likely a hidden state.


@dataclass(frozen=True, eq=False)
class MeanEffects:
    """For each class, or for the one output 0, the units' mean shares and the predictions behind them."""

    means: dict[int, np.ndarray]
    counts: Counter[int]
    has_classes: bool
    n_examples: int


class NoClasses(ValueError):
    """The output is neither one number nor a row of class scores."""


def _prototype_feed(fit: Fit, extra: Any) -> Feed:
    """Every unit's best example, then every unit's second best, and so on, within a budget."""
    tiers = itertools.zip_longest(*(sum(unit.quantiles.values(), unit.prototypes) for unit in fit.units))
    chosen = {each.index: each.example for tier in tiers for each in tier if each is not None}
    if fit.recording is None:
        feed = fit.feed([each for each in chosen.values() if each is not None])
    else:  # It knows the loader's collate_fn and the additional_forward_args.
        feed = fit.recording.feed
        held = np.isin(
            indices := np.array(list(chosen)), feed.examples.indices
        )  # A defined unit's may be its own.
        feed = replace(feed, examples=replace(feed.examples, indices=indices[held]))
    return _affordable(feed if extra is None else replace(feed, extra=extra), feed.examples.indices)


def _affordable(feed: Feed, order: np.ndarray) -> Feed:
    first = feed.first()
    main = first.inputs[first.main]
    affordable = (MAX_CELLS if main.is_floating_point() else MAX_TOKENS) // main[0].numel()
    indices = order[: max(MIN_EXAMPLES, min(affordable, MAX_EXAMPLES))]
    return replace(feed, examples=replace(feed.examples, indices=indices))


def _kind_of_output(fit: Fit, feed: Feed) -> str:
    with torch.no_grad():
        shape = output_tensor(fit.tap.model(feed.first())).shape[1:]
    if shape.numel() == 1:
        return "number"
    if fit.tap.model.facts.task in NO_CLASSES:
        raise NoClasses(f"the model's task is {fit.tap.model.facts.task!r}, which has no classes")
    if len(shape) == 1 or (len(shape) == 2 and shape[1] <= MAX_TAGS):
        return "classes"
    raise NoClasses(f"the output has shape {tuple(shape)} an example, which is not one score a class")


def measure_effects(fit: Fit, data: Any, target: Any, extra: Any, show_progress: bool) -> MeanEffects:
    """The ledgers' shares on a few examples."""
    if getattr(target, "ndim", 0) or isinstance(target, list):
        raise ValueError("The report's target must be the same for all examples: an index or a function.")
    feed = _prototype_feed(fit, extra) if data is None else fit.feed(data, extra=extra)
    if data is not None:
        feed = _affordable(feed, feed.examples.indices[np.argsort(shuffle_keys(feed.examples.indices))])
    feed = replace(feed, batch_size=BATCH_SIZE, show_progress=show_progress)
    has_classes = target is None and _kind_of_output(fit, feed) == "classes"

    def totals() -> Iterator[tuple[int, Tensor, int]]:
        for examples, batch, _ in feed.batches(title="Measuring effects"):
            run = Attribution(fit.reader, fit.units.dictionary, as_readout(target, len(batch)))
            if has_classes:
                yield from class_shares(run, "glance", examples, batch, None, fit.tap.model.facts.threshold)
            else:
                yield 0, require_numbers(run.glance(batch), examples).sum(0), len(batch)

    return MeanEffects(*mean_shares(totals()), has_classes, len(feed.examples))
