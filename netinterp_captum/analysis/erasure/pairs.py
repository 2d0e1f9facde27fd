"""A defined concept's examples and counterexamples, where they are the same examples with and without it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...base.sampling import shuffled
from ...data.feed import Feed
from ...fitting.fit import Fit
from .outputs import FixedOutputs, OutputSpace, Runner
from .survey import HELD_OUT_EVERY

MIN_PAIRS, MAX_HELD_OUT, N_BUCKETS = 8, 128, 4099
NEAR = 0.1  # A twin is among this share of the counterexamples that lie nearest to its example.


@dataclass(frozen=True, eq=False)
class Pairs:
    """The n-th of the ``examples`` is the n-th of the ``counterexamples`` with the concept added.

    Attributes:
        outputs: The original model's, on the examples and on the counterexamples.
        direction: ``(neurons,)``: what the concept adds to an example's mean row, in the training pairs.
    """

    space: OutputSpace
    examples: Feed
    counterexamples: Feed
    outputs: tuple[FixedOutputs, FixedOutputs]
    training: np.ndarray
    held_out: np.ndarray
    direction: Tensor

    def aligned(self, index: int, with_concept: Tensor, without: Tensor) -> tuple[Tensor, Tensor]:
        """One pair's two outputs, at the places that belong together."""
        if len(with_concept) == len(without):
            return with_concept, without
        batches = self.examples.one(index), self.counterexamples.one(index)
        places = self.space.matching_places(batches, (len(with_concept), len(without)))
        return with_concept[places[0]], without[places[1]]

    def outputs_of(self, model: Runner) -> tuple[FixedOutputs, FixedOutputs]:
        return FixedOutputs(self.space, model, self.examples), FixedOutputs(
            self.space, model, self.counterexamples
        )

    def mean_gap(self) -> Tensor:
        """What the concept adds to an output that has one place."""
        with_concept, without = (torch.cat(outputs(self.training)) for outputs in self.outputs)
        return (with_concept - without).mean(0)


def _are_twins(examples: Sequence[Tensor], counterexamples: Sequence[Tensor]) -> bool:
    """Whether most examples lie near their own counterexample, once the mean difference is set aside."""
    if len({vector.shape for vector in (*examples, *counterexamples)}) > 1:
        return False
    first, second = (torch.stack(list(vectors)).float() for vectors in (examples, counterexamples))
    distances = torch.cdist(first - first.mean(0), second - second.mean(0))
    n_nearer = (distances < 0.99 * distances.diagonal()[:, None]).sum(1)
    return bool((n_nearer <= NEAR * len(first)).float().mean() > 0.6)


def _read(fit: Fit, feed: Feed, outputs: FixedOutputs) -> tuple[Sequence[Tensor], ...]:
    """For each example: its mean row, and its input as a vector."""
    by_index: dict[int, tuple[Tensor, Tensor]] = {}
    for indices, batch, _ in feed.batches(title="Reading the pairs"):
        rows = fit.reader.for_codes.rows(indices, batch, *outputs.read(fit.hook_point, indices, batch))
        inputs = batch.inputs[batch.main].detach().to_dense().reshape(len(batch), -1).cpu()
        if not inputs.is_floating_point():
            # Ids count as a bag, since an added word moves all the later ones.
            inputs = torch.zeros(len(batch), N_BUCKETS).scatter(1, inputs.long() % N_BUCKETS, 1.0)
        columns = rows.pooled("mean").values.float().cpu(), inputs
        by_index.update(zip(indices.tolist(), zip(*columns, strict=True), strict=True))
    return tuple(zip(*(by_index[index] for index in sorted(by_index)), strict=True))


def find_pairs(fit: Fit, space: OutputSpace, trials: Sequence[Sequence[object]], data: Feed) -> Pairs | None:
    """The pairs among a definition's ``trials``. They are run in batches like those of the ``data``."""
    if not MIN_PAIRS <= len(trials[0]) == len(trials[1]):
        return None
    examples, counterexamples = (
        fit.feed(list(side), None, data.batch_size, None, data.show_progress) for side in trials
    )
    model = fit.hook_point.model
    outputs = FixedOutputs(space, model, examples), FixedOutputs(space, model, counterexamples)
    rows, inputs = _read(fit, examples, outputs[0])
    plain_rows, plain_inputs = _read(fit, counterexamples, outputs[1])
    # A strong concept may drown the rest of an example at the layer, but not at the input.
    if not (_are_twins(rows, plain_rows) or _are_twins(inputs, plain_inputs)):
        return None
    held_out, training = np.split(
        shuffled(range(len(rows))), [min(len(rows) // HELD_OUT_EVERY, MAX_HELD_OUT)]
    )
    direction = torch.stack([rows[index] - plain_rows[index] for index in training]).mean(0)
    return Pairs(space, examples, counterexamples, outputs, training, held_out, direction)
