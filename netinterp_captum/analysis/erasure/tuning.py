"""Teaching a model's copy the goal, by a low-rank update that merges into its weights (Hu et al., 2021)."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from ...base.progress import tracked
from ...data.batch import Batch
from ...model.hooks import StopForward
from ...model.surgery import ModelCopy, Weights, linear_axes
from .goal import Goal, Teacher
from .kept import Kept

ROUNDS = (24, 64, 160, 320)  # steps
RANK, LEARNING_RATE = 8, 5e-3
N_AT_FULL_RATE = 8  # The steps of more matrices than this add up, and would disturb the other outputs.
N_PAIRS, N_ORDINARY = 8, 12  # in a step
STEPS_A_DRAW = 8  # Ordinary examples are drawn for several steps, so that like lengths can share one.
N_SAMPLED, N_WHITENED = 4, 128  # batches, and the directions of a matrix's input
GAP_WEIGHT = 3.0  # Ordinary examples that hold the concept resist at first, and must be outweighed.

# The parts of the loss, by name. The gap within a concept's pairs goes by the concept's number.
Losses = dict[str | int, Tensor]


class _Objective:
    """The losses on a new random draw of training examples at each call, for a few of them at a time."""

    def __init__(self, goal: Goal, teacher: Teacher, student: ModelCopy) -> None:
        self.goal, self.teacher, self.student, self.rng = goal, teacher, student, np.random.default_rng(0)
        # The mean of what ordinary examples have lost. All outputs get it back, so that their mean stays.
        self.offset: Tensor | float = 0.0
        self.ordinary = self._draw_batches()

    def _draw_batches(self) -> Iterator[tuple[np.ndarray, Batch]]:
        goal, training = self.goal, self.goal.survey.training
        feed = replace(goal.feed, batch_size=min(N_ORDINARY, goal.space.n_together))
        balance = goal.balance[training].to_numpy()
        while True:
            drawn = self.rng.choice(training, STEPS_A_DRAW * N_ORDINARY, p=balance / balance.sum())
            yield from ((indices, batch) for indices, batch, _ in feed.batches(drawn, title=None))

    def __call__(self) -> Iterator[Losses]:
        for concept, pairs in self.goal.pairs.items():
            drawn = self.rng.permutation(pairs.training)[:N_PAIRS]
            yield from (self._on_pairs(concept, chunk) for chunk in self.goal.space.chunks(drawn))
        if self.goal.kept is not None:
            drawn = self.rng.permutation(self.goal.kept.training)[:N_PAIRS]
            yield from (self._on_kept(self.goal.kept, chunk) for chunk in self.goal.space.chunks(drawn))
        count = 0
        while count < N_ORDINARY:
            indices, batch = next(self.ordinary)
            count += len(indices)
            yield self._on_ordinary(indices, batch)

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

    def _on_kept(self, kept: Kept, chunk: np.ndarray) -> Losses:
        """They pull against the pairs, and so get the same weight."""
        space = self.goal.space
        outputs = space.run(self.student.hook_point.model, kept.feed, chunk)
        targets = [output + self.offset for output in kept.outputs(chunk)]
        return {
            "outputs": GAP_WEIGHT * torch.stack(list(map(space.distance, outputs, targets))).sum() / N_PAIRS
        }

    def _on_ordinary(self, indices: np.ndarray, batch: Batch) -> Losses:
        """Where the layer's rows say it all, the later layers and a large vocabulary's logits are not computed."""
        goal, edit, seen = self.goal, self.teacher.edit, []
        needs_outputs = goal.pairs or self.teacher.targets.slopes or self.student.adapters

        def keep(rows: Tensor) -> Tensor:
            seen.append(rows)
            if not needs_outputs:
                raise StopForward
            return rows

        losses: Losses = {}
        with suppress(StopForward):
            outputs = goal.space.split(self.student.hook_point.run(batch, keep), batch)
            losses["outputs"] = self._miss(indices, outputs)
        if edit is not None:
            original, mask = goal.fit.hook_point.read(batch)
            errors = seen[0].float() - edit(original.float())
            is_real = goal.fit.reader.not_padding(batch, original, mask)
            losses["rows"] = errors[is_real].square().mean() * len(batch) / N_ORDINARY
        return losses

    def _miss(self, indices: np.ndarray, outputs: list[Tensor]) -> Tensor:
        goal, misses = self.goal, []
        for index, output, target in zip(indices, outputs, self.teacher.targets(indices), strict=True):
            if goal.gaps:
                # Only where a concept fires, or else training would settle any example in either place.
                firing = [concept for concept in goal.gaps if goal.survey.peaks.at[index, concept] > 0]
                lost = goal.lost_gaps(output.detach(), target + self.offset, firing)
                target, self.offset = target + self.offset - lost, 0.99 * self.offset + 0.01 * lost
            misses.append(goal.space.distance(output, target))
        return torch.stack(misses).sum() / N_ORDINARY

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


def _whitening(rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, float]:
    """The main axes of a matrix's ordinary input, by how much each is shortened, and the gain that makes up for it.

    An update that reads those axes moves every example. With them shortened it takes hold of what is special to the
    concept, as an edit of one fact does (Meng et al., 2022).
    """
    rows = rows.float().nan_to_num(0, 0, 0)
    sketch = torch.randn(len(rows), min(N_WHITENED, *rows.shape), generator=generator, dtype=torch.float32)
    basis = torch.linalg.qr((rows.T @ sketch.to(rows)).cpu()).Q.to(rows)
    _, sizes, turn = torch.linalg.svd((rows @ basis).cpu(), full_matrices=False)
    total = max(float(rows.square().sum()), 1e-30)
    kept = (1 + sizes.square() * rows.shape[1] / total).rsqrt()
    gain = (1 - float((sizes.square() / total) @ (1 - kept.square()))) ** -0.5
    return turn.to(rows) @ basis.T, (1 - kept).to(rows), gain


class _LowRankUpdate:
    """``weight + up @ down``, which starts at the weight itself. ``inputs`` are rows that the weight multiplies."""

    def __init__(
        self, student: ModelCopy, name: str, inputs: list[Tensor] | None, generator: torch.Generator
    ) -> None:
        self.axes = linear_axes(student.owner_of(name)) or (0, -1)
        self.weight = student.original_weights[name].detach().movedim(self.axes, (0, -1))
        least_scale = 0.5 if student.adapters else 0.01  # One factor of an adapter starts at zero.
        self.scale = max(least_scale, float(self.weight.flatten(1).float().norm(dim=1).mean()))
        self.whitening = _whitening(torch.cat(inputs), generator) if inputs else None
        down = torch.randn(RANK, *self.weight.shape[1:], generator=generator, dtype=torch.float32)
        self.down = (down / down[0].numel() ** 0.5).to(self.weight.device).requires_grad_()
        self.up = self.down.new_zeros(len(self.weight), RANK).requires_grad_()

    def _reading(self) -> Tensor:
        down = self.scale * self.down
        if self.whitening is not None:
            axes, shortening, gain = self.whitening
            down = gain * (down - (down @ axes.T * shortening) @ axes)
        return down.flatten(1)

    @torch.no_grad()
    def merged(self) -> Tensor:
        merged = torch.addmm(self.weight.flatten(1).to(self.up), self.up, self._reading())
        return merged.view(self.weight.shape).movedim((0, -1), self.axes)

    def backward(self, gradient: Tensor) -> None:
        """Pass the gradient of the merged weight on to the two factors."""
        gradient = gradient.to_dense().movedim(self.axes, (0, -1)).flatten(1).to(self.up)
        (self.up.T @ gradient * self._reading()).sum().backward()
        for factor in (self.up, self.down):
            assert factor.grad is not None
            factor.grad.nan_to_num_(0, 0, 0)


def tuned_weights(goal: Goal, teacher: Teacher, student: ModelCopy) -> Iterator[Weights]:
    """New weights after each of some ever longer rounds of Adam. The caller stops when they are good enough."""
    names = student.tunable_weights(early=bool(goal.pairs))
    if not names:
        return
    student.load({})
    objective, generator = _Objective(goal, teacher, student), torch.Generator().manual_seed(0)
    inputs = student.inputs_of(names, (batch for _, batch in islice(objective.ordinary, N_SAMPLED)))
    updates = {name: _LowRankUpdate(student, name, inputs.pop(name, None), generator) for name in names}
    for name, weight in student.root.named_parameters():
        weight.requires_grad_(name in updates)
    weights = objective.weights()
    factors = [factor for update in updates.values() for factor in (update.up, update.down)]
    optimizer, rate = torch.optim.Adam(factors), LEARNING_RATE * min(1, N_AT_FULL_RATE / len(updates))
    for number, n_steps in enumerate(ROUNDS, 1):
        for step in tracked(range(n_steps), f"Training, round {number}", goal.feed.show_progress, "steps"):
            optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 3, 2 * (1 - step / n_steps))
            student.load({name: update.merged() for name, update in updates.items()})
            for losses in objective():
                loss = torch.stack([weights[part] * value for part, value in losses.items()]).sum()
                if not loss.requires_grad:
                    return
                loss.backward()
            for name, update in updates.items():
                gradient = student.root.get_parameter(name).grad
                if gradient is not None:
                    update.backward(gradient)
            torch.nn.utils.clip_grad_norm_(factors, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            student.root.zero_grad()
        yield {name: update.merged() for name, update in updates.items()}
        for concept in goal.pairs:  # If a round was not enough, the next leans harder on the gap.
            weights[concept] *= 1.5
