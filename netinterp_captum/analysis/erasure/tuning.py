"""Teaching a model's copy the goal, by a low-rank update that merges into its weights (Hu et al., 2021)."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ...data.batch import Batch
from ...model.hooks import StopForward
from ...model.surgery import Affine, ModelCopy, Weights
from .goal import Goal, Teacher

ROUNDS = (40, 80, 160, 320)  # steps
RANK, LEARNING_RATE = 8, 5e-3
N_AT_FULL_RATE = 8  # The steps of more matrices than this add up, and would disturb the other outputs.
N_PAIRS, N_ORDINARY = 8, 12  # in a step
GAP_WEIGHT = 3.0  # Ordinary examples that hold the concept resist at first, and must be outweighed.

# The parts of the loss, by name. The gap within a concept's pairs goes by the concept's number.
Losses = dict[str | int, Tensor]


class _Objective:
    """The losses on a new random draw of training examples at each call, for a few of them at a time."""

    def __init__(self, goal: Goal, teacher: Teacher, student: ModelCopy) -> None:
        self.goal, self.teacher, self.student, self.rng = goal, teacher, student, np.random.default_rng(0)
        # The mean of what ordinary examples have lost. All outputs get it back, so that their mean stays.
        self.offset: Tensor | float = 0.0
        balance = goal.balance[goal.survey.training].to_numpy()
        self.chances = balance / balance.sum()

    def __call__(self) -> Iterator[Losses]:
        goal = self.goal
        for concept, pairs in goal.pairs.items():
            drawn = self.rng.permutation(pairs.training)[:N_PAIRS]
            yield from (self._on_pairs(concept, chunk) for chunk in goal.space.chunks(drawn))
        drawn = np.unique(self.rng.choice(goal.survey.training, N_ORDINARY, p=self.chances))
        if goal.pairs or self.teacher.targets.slopes or self.student.adapters:
            yield from map(self._on_outputs, goal.space.chunks(drawn))
        if self.teacher.edit is not None:
            yield from (
                self._on_rows(batch, self.teacher.edit) for _, batch, _ in goal.feed.batches(drawn, None)
            )

    def _on_pairs(self, concept: int, chunk: np.ndarray) -> Losses:
        space, pairs, model = self.goal.space, self.goal.pairs[concept], self.student.hook_point.model
        with_concept, without = (
            space.run(model, feed, chunk) for feed in (pairs.examples, pairs.counterexamples)
        )
        gaps = [space.distance(*pair) for pair in map(pairs.aligned, chunk, with_concept, without)]
        losses: Losses = {concept: torch.stack(gaps).sum() / N_PAIRS}
        if not self.goal.ablated:
            targets = [output + self.offset for output in pairs.outputs[1](chunk)]
            losses["outputs"] = torch.stack(list(map(space.distance, without, targets))).sum() / N_PAIRS
        return losses

    def _on_outputs(self, chunk: np.ndarray) -> Losses:
        goal, misses = self.goal, []
        outputs = goal.space.run(self.student.hook_point.model, goal.feed, chunk)
        for index, output, target in zip(chunk, outputs, self.teacher.targets(chunk), strict=True):
            if goal.gaps:
                # Only where a concept fires, or else training would settle any example in either place.
                firing = [concept for concept in goal.gaps if goal.survey.peaks.at[index, concept] > 0]
                lost = goal.lost_gaps(output.detach(), target + self.offset, firing)
                target, self.offset = target + self.offset - lost, 0.99 * self.offset + 0.01 * lost
            misses.append(goal.space.distance(output, target))
        return {"outputs": torch.stack(misses).sum() / N_ORDINARY}

    def _on_rows(self, batch: Batch, edit: Affine) -> Losses:
        """The later layers, and a large vocabulary's logits, are not computed."""
        fit, seen = self.goal.fit, []

        def stop(rows: Tensor) -> Tensor:
            seen.append(rows)
            raise StopForward

        with suppress(StopForward):
            self.student.hook_point.run(batch, stop)
        original, mask = fit.hook_point.read(batch)
        errors = (seen[0] - edit(original))[fit.reader.not_padding(batch, original, mask)]
        return {"rows": errors.float().square().mean() * len(batch) / N_ORDINARY}

    @torch.no_grad()
    def weights(self) -> dict[str | int, float]:
        """Each part counts relative to its size at the start, so that a weak concept goes as well as a strong one."""
        sizes: dict[str | int, float] = defaultdict(lambda: 1e-12)
        for losses in chain(self(), self()):
            for part, loss in losses.items():
                sizes[part] += float(loss) / 2
        pairs = self.goal.pairs
        sizes["outputs"] = max(sizes["outputs"], sum(sizes[concept] / len(pairs) for concept in pairs))
        if self.teacher.targets.slopes:  # The rows then need more than the affine edit.
            sizes["rows"] *= 10
        return {part: (GAP_WEIGHT if part in pairs else 1) / size for part, size in sizes.items()}


class _LowRankUpdate:
    """``weight + scale * up @ down``, which starts at the weight itself."""

    def __init__(self, weight: Tensor, least_scale: float, generator: torch.Generator) -> None:
        self.weight, (n_rows, n_columns) = weight.detach(), weight.flatten(1).shape
        self.scale = max(least_scale, float(self.weight.flatten(1).float().norm(dim=1).mean()))
        down = torch.randn(RANK, n_columns, generator=generator, dtype=torch.float32) / n_columns**0.5
        self.down = down.to(weight.device).requires_grad_()
        self.up = self.down.new_zeros(n_rows, RANK).requires_grad_()

    def merged(self) -> Tensor:
        return (self.weight + (self.scale * self.up @ self.down).view_as(self.weight)).to(self.weight.dtype)


def tuned_weights(goal: Goal, teacher: Teacher, student: ModelCopy) -> Iterator[Weights]:
    """New weights after each of some ever longer rounds of Adam. The caller stops when they are good enough."""
    objective, generator = _Objective(goal, teacher, student), torch.Generator().manual_seed(0)
    least_scale = 0.5 if student.adapters else 0.01  # One factor of an adapter starts at zero.
    updates = {
        name: _LowRankUpdate(student.original_weights[name], least_scale, generator)
        for name in student.tunable_weights(early=bool(goal.pairs))
    }
    if not updates:
        return
    for name, weight in student.root.named_parameters():
        weight.requires_grad_(name in updates)
    student.load({})
    weights = objective.weights()
    optimizer = torch.optim.Adam(
        [factor for update in updates.values() for factor in (update.up, update.down)]
    )
    rate = LEARNING_RATE * min(1, N_AT_FULL_RATE / len(updates))
    for n_steps in ROUNDS:
        for step in range(n_steps):
            optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 3, 2 * (1 - step / n_steps))
            with torch.no_grad():
                student.load({name: update.merged() for name, update in updates.items()})
            for losses in objective():
                loss = torch.stack([weights[part] * value for part, value in losses.items()]).sum()
                if not loss.requires_grad:
                    return
                loss.backward()
            for name, update in updates.items():
                gradient = student.root.get_parameter(name).grad
                if gradient is not None:
                    update.merged().backward(gradient.to_dense().nan_to_num(0, 0, 0))
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
            optimizer.zero_grad()
            student.root.zero_grad()
        yield {name: update.merged().detach() for name, update in updates.items()}
        for concept in goal.pairs:  # If a round was not enough, the next leans harder on the gap.
            weights[concept] *= 1.5
