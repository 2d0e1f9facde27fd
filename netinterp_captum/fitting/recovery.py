"""How much of the output a dictionary recovers, on examples that it did not learn from."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.failures import Attempt
from ..base.processes import ALONE, Processes
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..explain.embeddings import unit_embedding
from ..model.facts import ModelFacts
from ..model.resumption import Resumer, Run
from .reference_output import ReferenceOutput

MAX_EXAMPLES, MIN_EXAMPLES = 128, 8
MAX_ROWS, MAX_PREDICTIONS, MAX_VALUES = 2**14, 2**11, 2**25
LITTLE_RECOVERED, NOTABLE_DIFFERENCE = 0.5, 0.03
MANY_CLASSES = 100


@dataclass(frozen=True)
class Recovery:
    """How far the units can be trusted, on ``n_examples`` examples that the dictionary did not learn from.

    Attributes:
        recovered: 1 less the output's error with the layer rebuilt from the units, over its error with the
            layer at its mean. For an embedding model the outputs are the cosines among the examples, and their error is
            set against their variance. NaN if the output is no tensor, or does not depend on the layer.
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
        amount = "an unknown share" if math.isnan(self.recovered) else f"{self.recovered:.2f}"
        recovered = f"{amount} of the layer's effect on the output"
        if abs(self.by_kl - self.by_margin) > NOTABLE_DIFFERENCE:
            recovered += (
                f" ({self.by_kl:.2f} by KL divergence, {self.by_margin:.2f} by the prediction's margin)"
            )
        source = "held-out" if self.is_held_out else "fitted"
        kept = "" if math.isnan(self.agreement) else f" and kept {self.agreement:.0%} of the predictions"
        return (
            f"On {self.n_examples} {source} examples, the units recovered {recovered}{kept}. "
            f"On average, {self.active:.1f} latents fire at each position."
        )

    def warn_if_little(self, label: str, stacklevel: int) -> None:
        if self.recovered < LITTLE_RECOVERED:
            warnings.warn(
                f"The units of layer {label} recover only {max(self.recovered, 0):.0%} of what it does to the "
                "output, so explanations will be mostly remainder. Fit on more examples, which allows more latents, or "
                "choose a later layer. For an autoencoder, units.census counts the latents that are in no unit.",
                stacklevel=stacklevel + 1,
            )


def n_affordable(facts: ModelFacts, rows_per_example: float, width: int) -> int:
    """How many examples to hold out at most. Where every position has a prediction, a few examples give many."""
    if rows_per_example <= 1:
        return 4 * MAX_EXAMPLES
    max_rows = min(MAX_ROWS if facts.has_one_prediction else MAX_PREDICTIONS, MAX_VALUES // width)
    return int(np.clip(max_rows / rows_per_example, MIN_EXAMPLES, MAX_EXAMPLES))


@dataclass(frozen=True, eq=False)
class _HeldOutBatch:
    """A batch's activations, which of them are not padding, and the means to run the model on others."""

    batch: Batch
    values: Tensor
    live: Tensor
    run: Run
    reference: ReferenceOutput | None

    def output(self, rows: Tensor) -> Any:
        return self.run(lambda values: self.values.index_put((self.live,), rows).to(values))

    def outcome(self, rows: Tensor) -> tuple[float, ...]:
        """With these rows in the layer: both errors, and counts of kept predictions, of all, and of class scores."""
        if self.reference is None:
            return math.nan, math.nan, math.nan, 1, 0
        reference, output = self.reference, self.output(rows)
        n_class_scores = reference.intact.numel() if reference.kind == "margin" else 0
        return *reference.errors(output), reference.n_kept(output), len(reference.intact), n_class_scores


@dataclass(eq=False)
class HeldOut:
    """Examples on which dictionaries are measured. The modules below the layer run on them at most once."""

    resumer: Resumer
    feed: Feed
    examples: np.ndarray
    processes: Processes = ALONE
    _errors_at_mean: list[float] | None = None

    @cached_property
    def _batches(self) -> list[_HeldOutBatch]:
        facts, batches = self.resumer.reader.hook_point.model.facts, []
        resumer = self.resumer
        in_shard = self.examples[np.isin(self.examples, self.feed.examples.indices)]
        for indices, batch in self.processes.paced(resumer.batches(self.feed, in_shard)):
            output, values, live, run = resumer.start(indices, batch)
            reference = None
            with Attempt():  # The output may hold no tensor.
                reference = ReferenceOutput(
                    output, live, facts, max(1, MAX_PREDICTIONS // len(self.examples))
                )
            batches.append(_HeldOutBatch(batch, at_least_float32(values), live, run, reference))
        return batches

    def _totals(self, measure: Callable[[_HeldOutBatch, Tensor], tuple[float, ...]]) -> list[float]:
        """The sums over all the ranks' batches. ``measure`` gets a batch and its rows."""
        shard = [measure(batch, batch.values[batch.live]) for batch in self.processes.paced(self._batches)]
        return list(np.sum(list(chain(*self.processes.exchange(shard))), axis=0).tolist())

    def _cosines(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        """Of every two examples, with the layer's rows changed in both."""
        model, shard = self.resumer.reader.hook_point.model, []
        for held in self.processes.paced(self._batches):
            output = held.output(change(held.values[held.live]))
            shard.append(unit_embedding(model, output, held.batch).cpu().double())
        embeddings = torch.cat(list(chain(*self.processes.exchange(shard))))
        return (embeddings @ embeddings.T)[tuple(torch.triu_indices(len(embeddings), len(embeddings), 1))]

    @cached_property
    def _intact_cosines(self) -> Tensor:
        return self._cosines(lambda rows: rows)

    @torch.no_grad()
    def measure(self, dictionary: Dictionary) -> Recovery | None:
        """None if the latents are the neurons themselves, or if there are no examples."""
        offsets = dictionary.offsets
        if offsets is None or not len(self.examples):
            return None

        counts = np.zeros(2)  # Of this rank's active latents, and of its rows.

        def rebuilt(rows: Tensor) -> Tensor:
            codes = dictionary.encode(rows)
            counts[:] += float(dictionary.by_unit(codes, (codes.values > 0).float()).sum()), len(rows)
            return codes.offset + dictionary.part(codes, torch.ones(len(dictionary)))

        def active() -> float:
            n_active, n_rows = np.sum(self.processes.exchange(counts), axis=0)
            return float(n_active / max(1, n_rows))

        if self.resumer.reader.hook_point.model.facts.task == "embedding":
            # With the layer at its mean all cosines are about 1, and any dictionary would do far better than that.
            intact = self._intact_cosines
            error, spread = (
                float(difference.square().sum())
                for difference in (self._cosines(rebuilt) - intact, intact - intact.mean())
            )
            return Recovery(1 - error / spread if spread > 0 else math.nan, active(), len(self.examples))

        totals = self._totals(lambda batch, rows: batch.outcome(rebuilt(rows)))
        *errors, n_kept, n_predictions, n_class_scores = totals
        if self._errors_at_mean is None:
            self._errors_at_mean = self._totals(lambda batch, rows: batch.outcome(offsets.mean_of(rows)))[:2]
        by_error, by_kl = (
            1 - error / at_mean if at_mean > 0 else math.nan
            for error, at_mean in zip(errors, self._errors_at_mean, strict=True)
        )
        return Recovery(
            recovered=by_kl if n_class_scores >= MANY_CLASSES * n_predictions else by_error,
            active=active(),
            n_examples=len(self.examples),
            agreement=n_kept / max(1, n_predictions),
            by_kl=by_kl,
            by_margin=by_error if n_class_scores else math.nan,
        )
