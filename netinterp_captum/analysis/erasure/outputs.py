"""Running a model on a few examples at a time, and the distance between two of its outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.batch import Batch
from ...data.feed import Feed
from ...model.hook_point import HookPoint
from ...model.model import Model
from ...model.outputs import output_tensor
from ..outputs import as_logits, by_example

DISTRIBUTIONS = ("classes", "tags", "next_token", "sequence_to_sequence")
MAX_CELLS = 2**21  # The most output values of the examples that run together.
MAX_REMEMBERED = 4096  # An output of more values than this is computed again when it is needed again.
LOWEST_LOGIT = -1e4

Runner = Callable[[Batch], Any]  # A model, maybe under an edit.


class OutputSpace:
    """What a model's outputs mean. An example's output is ``(places, values)``: logits, or else plain amounts.

    Attributes:
        n_together: How many examples may run at once, so that a large vocabulary takes little memory.
        is_small: Whether an example's output is one short row, whatever its batch.
    """

    def __init__(self, model: Model, feed: Feed) -> None:
        self.facts, self.has_logits = model.facts, model.facts.task in DISTRIBUTIONS
        with torch.no_grad():
            samples = [output_tensor(model(feed.one(index))) for index in feed.sample(3).examples.indices]
        self.n_together = max(1, min(feed.batch_size, MAX_CELLS // max(map(Tensor.numel, samples))))
        self.has_one_place = all(sample.ndim < 3 for sample in samples)
        self.is_small = (
            self.facts.has_one_prediction and self.has_one_place and samples[0].numel() <= MAX_REMEMBERED
        )

    def split(self, output: Any, batch: Batch) -> list[Tensor]:
        """Each example's output."""
        outputs = [rows.float() for rows in by_example(output_tensor(output), batch)]
        if self.has_logits:
            return [as_logits(rows, self.facts).clamp(min=LOWEST_LOGIT) for rows in outputs]
        return [
            rows.logit(1e-7) if self.facts.threshold == 0.5 else rows.nan_to_num(0, 0, 0) for rows in outputs
        ]

    def chunks(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(indices), self.n_together):
            yield indices[start : start + self.n_together]

    def run(self, model: Runner, feed: Feed, indices: np.ndarray) -> list[Tensor]:
        """These examples' outputs, in their order."""
        if not len(indices):
            return []
        outputs: dict[int, Tensor] = {}
        for examples, batch, _ in feed.batches(np.unique(indices), title=None):
            outputs.update(zip(examples.tolist(), self.split(model(batch), batch), strict=True))
        return [outputs[index] for index in indices]

    def distance(self, output: Tensor, target: Tensor) -> Tensor:
        """The mean squared difference. Among logits, half of the weight goes to the likely classes.

        Unlike a divergence, it does not vanish where the model is sure of its answer.
        """
        difference = output - target
        if not self.has_logits:
            return difference.square().mean()
        weights = (target.detach().softmax(1) + 1 / target.shape[1]) / 2
        centred = difference - (weights * difference).sum(1, keepdim=True)
        return (weights * centred.square()).sum(1).mean()

    def margin(self, with_concept: Tensor, without: Tensor) -> Tensor:
        """The weights of the margin of what the concept raises over what it lowers. For amounts, of their change."""
        if not self.has_logits:
            change = with_concept - without
            return change / (change.norm() * len(change) ** 0.5).clamp(min=1e-30)
        with_concept, device = with_concept.cpu(), with_concept.device  # Not every device has float64.
        gain = with_concept.double().softmax(1) - without.cpu().double().softmax(1)
        # A probability that rounds to 1 shows no change. It gains what the others lose.
        gain.scatter_add_(1, with_concept.argmax(1, keepdim=True), -gain.sum(1, keepdim=True))
        return (2 * gain / gain.abs().sum().clamp(min=1e-300)).float().to(device)

    def matching_places(
        self, batches: Sequence[Batch], lengths: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """The places of two outputs that belong together: those of the tokens that both have, and the last."""
        ids = [batch.inputs.get("decoder_input_ids", batch.inputs[batch.main])[0] for batch in batches]
        if lengths[0] == lengths[1] or any(row.ndim != 1 or row.is_floating_point() for row in ids):
            return list(range(min(lengths))), list(range(min(lengths)))
        blocks = SequenceMatcher(None, ids[0].tolist(), ids[1].tolist(), autojunk=False).get_matching_blocks()
        # Counted from the end, since virtual tokens may stand before the text.
        shared = {
            (a + step - len(ids[0]), b + step - len(ids[1])) for a, b, size in blocks for step in range(size)
        }
        places = sorted(pair for pair in shared | {(-1, -1)} if min(np.add(pair, lengths)) >= 0)
        return [pair[0] for pair in places], [pair[1] for pair in places]


class FixedOutputs:
    """The outputs of a model that does not change, on a feed's examples. Small ones are computed only once."""

    def __init__(self, space: OutputSpace, model: Runner, feed: Feed) -> None:
        self._space, self._model, self._feed = space, model, feed
        self._remembered: dict[int, Tensor] = {}
        self._raw: dict[int, Tensor] = {}

    def _remember(self, outputs: Mapping[int, Tensor]) -> None:
        self._remembered |= {index: rows for index, rows in outputs.items() if rows.numel() <= MAX_REMEMBERED}

    def read(self, point: HookPoint, indices: np.ndarray, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """What ``point.read`` gives, in the same model. If outputs are small, the pass goes on to remember them."""
        if not self._space.is_small:
            return point.read(batch)
        output, values, mask = point.read_with_output(batch)
        self._raw.update(zip(indices.tolist(), output_tensor(output), strict=True))
        self._remember(dict(zip(indices.tolist(), self._space.split(output, batch), strict=True)))
        return values, mask

    def raw(self, indices: np.ndarray, batch: Batch) -> Tensor:
        """A batch's output as the model gives it."""
        known = [self._raw.get(index) for index in indices.tolist()]
        rows = [row for row in known if row is not None]
        return torch.stack(rows) if len(rows) == len(known) else output_tensor(self._model(batch))

    @torch.no_grad()
    def __call__(self, indices: np.ndarray) -> list[Tensor]:
        missing = np.array([index for index in indices if index not in self._remembered], int)
        computed = dict(zip(missing.tolist(), self._space.run(self._model, self._feed, missing), strict=True))
        self._remember(computed)
        return [computed[index] if index in computed else self._remembered[index] for index in indices]
