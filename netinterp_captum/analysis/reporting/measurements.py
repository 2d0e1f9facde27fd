"""What a report measures over many examples: the units' mean effects, and where the model fails."""

import itertools
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base.failures import is_model_failure
from ...base.pictures import DamagedPicture
from ...base.sampling import shuffled
from ...concept_graph import LayerConceptGraph
from ...data.batch import Batch
from ...data.feed import Feed
from ...explain.batches import batch_targets
from ...explain.class_shares import NO_CLASSES, mean_class_shares, require_numbers
from ...explain.shares import estimate_shares
from ...explain.targets import ValueFunction
from ...fitting.fit import Fit
from ...model.outputs import output_tensor
from ...model.replay import Replayer
from ..diagnosis import Diagnosis, diagnosed
from ..diagnosis.classes import UnsuitableLabels

N_STEPS = 5  # A few fixed steps serve for a mean over examples.
MAX_TAGS = 50  # Each costs a backward pass, and a wider output is more likely a hidden state.


@dataclass(frozen=True)
class Budget:
    """How much input a part of the report may read: so many tokens, or cells of other inputs, in all."""

    tokens: int
    cells: int
    min_examples: int
    max_examples: int

    def n_examples(self, feed: Feed) -> int:
        batch = feed.first(8)
        main = batch.inputs[batch.main]
        affordable = (self.cells if main.is_floating_point() else self.tokens) // main[0].numel()
        return int(np.clip(affordable, self.min_examples, self.max_examples))


FOR_EFFECTS = Budget(2_000, 3_700_000, 8, 256)
FOR_DIAGNOSIS = Budget(25_000, 15_000_000, 100, 2000)


@dataclass(frozen=True, eq=False)
class MeanEffects:
    """For each class, or for the one output 0, the units' mean shares and the predictions behind them."""

    means: dict[int, np.ndarray]
    counts: Counter[int]
    has_classes: bool
    n_examples: int


class NoClasses(ValueError):
    """The output is neither one number nor a row of class scores."""


def _prototype_feed(fit: Fit) -> Feed:
    """Every unit's best example, then every unit's second best, and so on."""
    tiers = itertools.zip_longest(*(sum(unit.quantiles.values(), unit.prototypes) for unit in fit.units))
    examples = {prototype.index: prototype.example for tier in tiers for prototype in tier if prototype}
    if fit.recording is None:
        return fit.feed([example for example in examples.values() if example is not None])
    # It knows the collate_fn and the extra arguments.
    feed, indices = (
        fit.recording.feed,
        np.array(list(examples)),
    )
    # A defined unit's examples may be its own.
    return feed.only(indices[np.isin(indices, feed.examples.indices)])


@torch.no_grad()
def _has_classes(fit: Fit, feed: Feed) -> bool:
    """False if the output is one number."""
    shape, task = (
        output_tensor(fit.hook_point.model(feed.first(1))).shape[1:],
        fit.hook_point.model.facts.task,
    )
    if shape.numel() == 1:
        return False
    if task in NO_CLASSES:
        raise NoClasses(f"the model's task is {task!r}, which has no classes")
    if len(shape) > 2 or (len(shape) == 2 and shape[1] > MAX_TAGS):
        raise NoClasses(
            f"the output has shape {tuple(shape)} for each example, which is no row of class scores"
        )
    return True


def measure_effects(fit: Fit, data: Any, target: Any, extra: Any, show_progress: bool | None) -> MeanEffects:
    """The ledgers' shares on a few examples."""
    if getattr(target, "ndim", 0) or isinstance(target, list):
        raise ValueError("The report's target must be the same for all examples, not a list.")
    feed = _prototype_feed(fit) if data is None else fit.feed(data)
    feed = replace(
        feed, batch_size=8, extra=feed.extra if extra is None else extra, show_progress=show_progress
    )
    order = feed.examples.indices if data is None else shuffled(feed.examples.indices)
    feed = feed.only(order[: FOR_EFFECTS.n_examples(feed)])
    count = len(feed.examples)

    replayer, replay = Replayer(fit.hook_point), None

    def first_pass(batch: Batch) -> Any:
        nonlocal replay
        output, *_, replay = replayer.start(batch)
        return output

    def measure(batch: Batch, value: ValueFunction) -> Tensor:
        return estimate_shares(
            fit.reader, fit.units.dictionary, batch, value, n_steps=N_STEPS, max_rows=8, replay=replay
        ).totals

    if target is None and _has_classes(fit, feed):
        return MeanEffects(*mean_class_shares(fit.reader, feed, measure, first_pass=first_pass), True, count)
    batches = batch_targets(fit, feed, target)
    shares = [require_numbers(measure(batch, value), part.examples.indices) for part, batch, value in batches]
    return MeanEffects(
        {0: torch.cat(shares).mean(0).cpu().double().numpy()}, Counter({0: count}), False, count
    )


def diagnose_for_report(
    concepts: LayerConceptGraph,
    data: Any,
    labels: Any,
    class_names: Any,
    extra: Any,
    show_progress: bool | None,
) -> tuple[Diagnosis | None, str]:
    """The diagnosis of the data, or else of a sample of the fitted examples, and which of the two it is."""
    fit = concepts.fitted
    if data is not None:
        feed, source = fit.feed(data, labels, 32, extra), "the data that was passed to write_report"
    elif labels is not None:
        raise ValueError("labels need the data that they belong to. Pass data= too.")
    elif fit.recording is not None and fit.recording.labels:
        feed, source = (
            fit.recording.feed.sample(FOR_DIAGNOSIS.n_examples(fit.recording.feed)),
            "examples that the units were fitted on",
        )
    else:
        return None, ""
    feed = replace(feed, show_progress=show_progress)
    if labels is not None:
        return diagnosed(fit, feed, class_names=class_names), source
    try:  # Labels that merely came along need not be the model's classes.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            diagnosis = diagnosed(fit, feed, class_names=class_names)
    except Exception as error:
        if not (isinstance(error, UnsuitableLabels | DamagedPicture) or is_model_failure(error)):
            raise
        return None, ""
    return (diagnosis, source) if diagnosis.error_rate < 0.5 else (None, "")
