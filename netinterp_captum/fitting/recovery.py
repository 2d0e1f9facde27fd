"""The whole passes of a fit: where the output listens to the layer, and how much of it a dictionary recovers."""

import math
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..base.failures import Attempt
from ..base.processes import ALONE, Processes
from ..base.roles import PADDING
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..dictionary.codes import Coder
from ..dictionary.offsets import Offsets
from ..discovery.activations import Activations
from ..discovery.emphasis import strongest_rows
from ..explain.decisions import Decision
from ..explain.gradients import layer_gradients
from ..model.reader import Reader
from ..model.replay import Replayer
from ..model.tap import Edit
from ..units.collection import ConceptUnits

ONE_OUTPUT = (
    "classes",
    "labels",
    "score",
    "similarity",
    "regression",
)  # Tasks with one prediction an example.
GENERATING = ("next_token", "sequence_to_sequence")
MOST_EXAMPLES, FEWEST_EXAMPLES = 128, 8
MOST_ROWS, MOST_PREDICTIONS, BATCH_ROWS = 2**14, 2**11, 2**10
N_GRADIENTS = 32
LITTLE, NOTABLE = 0.5, 0.03
MANY_CLASSES = 100


@dataclass(frozen=True)
class Recovery:
    """How far the units can be trusted, on ``n_examples`` examples that the dictionary did not learn from.

    Attributes:
        recovered: 1 less the output's error with the layer rebuilt from the units, over its error with the
            layer at its mean. NaN if the output is no tensor, or does not depend on the layer.
        active: The mean number of latents that fire at a position.
        agreement: The share of the predictions that stay the same with the layer rebuilt. NaN where the output is
            an amount or a vector.
        by_margin, by_kl: For a classifier, ``recovered`` by the squared error of the prediction's margin, and by the
            KL divergence over all the classes. ``recovered`` is the first or, from 100 classes on, the second: among
            so many, a few examples' margins say little about the next example's.
        is_held_out: False in a file of format 2 or 3, whose figures were measured on fitted examples.
    """

    recovered: float
    active: float
    n_examples: int
    agreement: float = math.nan
    by_kl: float = math.nan
    by_margin: float = math.nan
    is_held_out: bool = True

    def __str__(self) -> str:
        recovered = "not measurable" if math.isnan(self.recovered) else f"{self.recovered:.2f}"
        if abs(self.by_kl - self.by_margin) > NOTABLE:
            recovered += f" ({self.by_kl:.2f} by KL, {self.by_margin:.2f} of the margin)"
        source = "held-out" if self.is_held_out else "fitted"
        kept = "" if math.isnan(self.agreement) else f" and kept {self.agreement:.0%} of the predictions"
        return (
            f"recovered {recovered}{kept} on {self.n_examples} {source} examples, "
            f"with {self.active:.1f} latents active at a position"
        )

    def warn_if_little(self, label: str, stacklevel: int) -> None:
        if self.recovered < LITTLE:
            warnings.warn(
                f"The units of layer {label} recover only {max(self.recovered, 0):.0%} of what it does to the "
                "output, so explanations will be mostly remainder. Fit on more examples, which allows more latents, or "
                "choose a later layer. With Latents, see units.census.",
                stacklevel=stacklevel + 1,
            )


def n_affordable(task: str | None, rows_an_example: float) -> int:
    """How many examples to hold out at most. Where every position has a prediction, a few examples give many."""
    if rows_an_example <= 1:
        return 4 * MOST_EXAMPLES
    most_rows = MOST_ROWS if task in ONE_OUTPUT else MOST_PREDICTIONS
    return int(np.clip(most_rows / rows_an_example, FEWEST_EXAMPLES, MOST_EXAMPLES))


def _own_batches(feed: Feed, examples: np.ndarray, batch_size: int) -> Iterator[tuple[np.ndarray, Batch]]:
    own = examples[np.isin(examples, feed.examples.indices)]
    for indices, batch, _ in (
        replace(feed, batch_size=batch_size).batches(own, title=None) if len(own) else ()
    ):
        yield indices, batch.map(Tensor.detach)


def sample_gradients(reader: Reader, feed: Feed, examples: np.ndarray, processes: Processes) -> list[Tensor]:
    """The decision's gradients at the layer, for those of the examples that have one, in their order."""

    def strength(output: Any, _: Batch) -> Tensor:
        return Decision.of(output, torch.tensor(True), reader.tap.model.facts).strength(output)

    own = {}
    for (index,), batch in processes.paced(_own_batches(feed, examples, 1)):
        with Attempt():  # Some operations have no backward pass.
            own[index] = strongest_rows(layer_gradients(reader.tap, batch, strength)[1])
    gradients = {index: rows for part in processes.exchange(own) for index, rows in part.items()}
    return [gradients[index] for index in examples if index in gradients]


@dataclass(frozen=True, eq=False)
class _Trial:
    """A batch's rows, which of them are not padding, and the means to run the model on others."""

    rows: Tensor
    live: Tensor
    run: Callable[[Edit], Any]
    decision: Decision | None

    @property
    def n_class_scores(self) -> int:
        """0 unless the output is one row of class scores an example."""
        return self.decision.intact.numel() if self.decision and self.decision.kind == "margin" else 0

    def outcome(self, live_rows: Tensor) -> tuple[float, ...]:
        """With these rows in the layer: the error, the divergence, the predictions that are kept, and their number."""
        if self.decision is None:
            return math.nan, math.nan, math.nan, 1
        output = self.run(lambda values: self.rows.index_put((self.live,), live_rows).to(values))
        error = self.decision.error(output)
        divergence = error if self.decision.kind == "distributions" else self.decision.divergence(output)
        return error, divergence, *self.decision.agreement(output)


class HeldOut:
    """Examples on which dictionaries are measured. The modules below the layer run on them once."""

    def __init__(
        self,
        reader: Reader,
        feed: Feed,
        examples: np.ndarray,
        rows_an_example: float,
        processes: Processes = ALONE,
    ) -> None:
        self._reader, self._feed, self._examples, self._processes = reader, feed, examples, processes
        has_one_output = reader.tap.model.facts.task in ONE_OUTPUT
        self._batch_size = (
            int(np.clip(BATCH_ROWS / rows_an_example, 1, feed.batch_size)) if has_one_output else 1
        )
        self._at_mean: list[float] | None = None

    @cached_property
    def _trials(self) -> list[_Trial]:
        replayer, trials = Replayer(self._reader.tap), []
        for _, batch in self._processes.paced(_own_batches(self._feed, self._examples, self._batch_size)):
            output, values, own_mask, run = replayer.start(batch)
            live, decision = torch.from_numpy(self._reader.roles(batch, values, own_mask) != PADDING), None
            with Attempt():  # The output may hold no tensor.
                most_places = max(1, MOST_PREDICTIONS // len(self._examples))
                decision = Decision.of(output, live, self._reader.tap.model.facts, most_places)
            trials.append(_Trial(at_least_float32(values), live.to(values.device), run, decision))
        return trials

    def _totals(self, measure: Callable[[_Trial], tuple[float, ...]]) -> list[float]:
        own = [measure(trial) for trial in self._processes.paced(self._trials)]
        return list(
            np.sum([totals for part in self._processes.exchange(own) for totals in part], axis=0).tolist()
        )

    def _errors_at_mean(self, offsets: Offsets) -> list[float]:
        if self._at_mean is None:
            self._at_mean = self._totals(
                lambda trial: trial.outcome(offsets.mean_of(trial.rows[trial.live]))
            )[:2]
        return self._at_mean

    @torch.no_grad()
    def measure(self, dictionary: Dictionary) -> Recovery | None:
        """None if the latents are the neurons themselves, or if there are no examples."""
        if dictionary.coder.offsets is None or not len(self._examples):
            return None

        def totals(trial: _Trial) -> tuple[float, ...]:
            codes = dictionary.encode(trial.rows[trial.live])
            rebuilt = codes.offset + dictionary.part(codes, torch.ones(len(dictionary)))
            n_active = dictionary.by_unit(codes, (codes.values > 0).float()).sum()
            return *trial.outcome(rebuilt), float(n_active), len(rebuilt), trial.n_class_scores

        *errors, n_kept, n_predictions, n_active, n_rows, n_class_scores = self._totals(totals)
        pairs = zip(errors, self._errors_at_mean(dictionary.coder.offsets), strict=True)
        recovered, by_kl = (1 - error / at_mean if at_mean > 0 else math.nan for error, at_mean in pairs)
        agreement = n_kept / max(1, n_predictions)
        by_margin = recovered if n_class_scores else math.nan
        if n_class_scores >= MANY_CLASSES * n_predictions:
            recovered = by_kl
        return Recovery(
            recovered, n_active / max(1, n_rows), len(self._examples), agreement, by_kl, by_margin
        )


def discover(
    activations: Activations, reader: Reader, feed: Feed, processes: Processes
) -> tuple[ConceptUnits, Recovery | None]:
    """The units of a layer whose model is at hand, which sizes their dictionary and measures what it recovers."""
    rows_an_example = max(1, activations.n_rows / len(activations.examples))
    examples = activations.hold_out(n_affordable(reader.tap.model.facts.task, rows_an_example))
    held_out = HeldOut(reader, feed, examples, rows_an_example, processes)
    measured: MutableMapping[Coder, Recovery | None] = WeakKeyDictionary()

    def recovered(dictionary: Dictionary) -> float:
        recovery = measured[dictionary.coder] = held_out.measure(dictionary)
        if recovery is None:
            return math.nan
        return (
            recovery.recovered if math.isnan(recovery.by_margin) else recovery.by_margin
        )  # A ledger explains it.

    def gradients() -> list[Tensor]:
        if reader.tap.model.facts.task in GENERATING:  # Their output listens to nearly every axis.
            return []
        others = activations.examples.draw(len(examples) + N_GRADIENTS)[0][len(examples) :]
        return sample_gradients(reader, feed, others, processes)

    activations.recovered, activations.find_gradients = recovered, gradients
    try:
        units = activations.units(activations.discovery)
    finally:
        activations.recovered = activations.find_gradients = None
    units.dictionary.follow(activations.sample(1))
    # Rank 0 hands its units to the others, which then have another object. So they all measure again.
    if processes.size == 1 and units.dictionary.coder in measured:
        return units, measured[units.dictionary.coder]
    return units, held_out.measure(units.dictionary) if len(units) else None
