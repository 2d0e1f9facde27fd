"""How near an edited model comes to the goal, on examples that the edit was not made from."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...base.sampling import subsample
from .goal import Goal, Targets
from .outputs import OutputSpace, Runner
from .pairs import Pairs

MAX_CHECKED = 128
MAX_LEFT, MAX_DAMAGE = 0.25, 0.35
SMALLEST_EFFECT = 0.05  # A smaller one counts as this share of the output's standard deviation.

Comparison = tuple[Tensor, Tensor]  # An output with a concept, and without it.


@dataclass(frozen=True)
class Effect:
    """By how much a concept moves the output: the margin of what it raises over what it lowers, or an amount.

    Attributes:
        left: ``after`` as a share of ``before``. It is negative if the effect was reversed.
        sure: How much of its size is beyond doubt.
    """

    concept: str
    before: float
    after: float
    left: float
    sure: float
    n_examples: int


@dataclass(frozen=True)
class Check:
    """``damage`` is how far the output strays from the goal, as a share of its standard deviation."""

    effects: list[Effect]
    damage: float

    @property
    def worst(self) -> Effect:
        return max(self.effects, key=lambda effect: (effect.sure, abs(effect.left)))

    @property
    def passes(self) -> bool:
        return all(effect.sure <= MAX_LEFT for effect in self.effects) and self.damage <= MAX_DAMAGE

    @property
    def shortfall(self) -> float:
        """0 if the edit is perfect. A model whose output is no longer a number falls short by infinity."""
        shares = [self.damage, *(effect.sure for effect in self.effects)]
        return float(np.nan_to_num(shares, nan=np.inf).max())


def _moves(space: OutputSpace, before: Comparison, after: Comparison) -> list[float]:
    margin = space.margin(*before)
    return [float((margin * (with_concept - without)).sum()) for with_concept, without in (before, after)]


def _pair_moves(pairs: Pairs, model: Runner) -> Iterator[list[float]]:
    space = pairs.space
    for chunk in space.chunks(pairs.held_out):
        before = map(pairs.aligned, chunk, *(outputs(chunk) for outputs in pairs.outputs))
        edited = (space.run(model, feed, chunk) for feed in (pairs.examples, pairs.counterexamples))
        for old, new in zip(before, map(pairs.aligned, chunk, *edited), strict=True):
            yield _moves(space, old, new)


def _offset(goal: Goal, model: Runner) -> Tensor | float:
    """What the edit adds to every output, since it holds the concepts with pairs at their means."""
    if not goal.gaps:
        return 0.0
    changes = [
        torch.cat(goal.space.run(model, pairs.counterexamples, pairs.held_out))
        - torch.cat(pairs.outputs[1](pairs.held_out))
        for pairs in goal.pairs.values()
    ]
    return torch.cat(changes).mean(0)


@torch.no_grad()
def check_edit(goal: Goal, teacher: Targets, model: Runner) -> Check:
    """The effect is measured against the goal, and the damage against the ``teacher``."""
    space, offset, moves, errors, spreads, previous = goal.space, _offset(goal, model), [], [], [], None
    ordinary = subsample(goal.survey.held_out, MAX_CHECKED)
    strongest = subsample(goal.strongest(goal.survey.held_out), MAX_CHECKED // 2)
    for chunk in space.chunks(np.random.default_rng(0).permutation(np.union1d(ordinary, strongest))):
        outputs = (
            goal.original(chunk),
            goal.targets(chunk),
            teacher(chunk),
            space.run(model, goal.feed, chunk),
        )
        for index, original, without, target, edited in zip(chunk, *outputs, strict=True):
            if index in strongest:
                moves.append(_moves(space, (original, without), (edited, without)))
            if index not in ordinary:
                continue
            if not goal.lost_gaps(edited, target + offset, goal.gaps).any():
                # Trained weights follow their teacher only so far, so part of its own change is allowed.
                errors.append(
                    float(space.distance(edited, target + offset) - space.distance(original, target) / 2)
                )
            if previous is not None and previous.shape[1] == original.shape[1]:
                other = previous[torch.arange(len(original)) % len(previous)].flip(0)
                spreads.append(float(space.distance(other, original)) / 2)
            previous = original
    deviation = max(float(np.mean(spreads or [0])) ** 0.5, 1e-12)

    def effect(concept: str, moves: list[list[float]], has_pairs: bool) -> Effect:
        (before, after), scatter = np.mean(moves, 0).tolist(), np.array(moves)[:, 1]
        if has_pairs:  # Gaps of both signs must not cancel.
            sure = np.maximum(abs(after), abs(scatter).mean() / 2)
        else:  # A linear reading of a code is right only on average, so chance is allowed for.
            sure = np.maximum(abs(after) - 2 * scatter.std() / len(moves) ** 0.5, 0)
        size = max(before, SMALLEST_EFFECT * deviation)
        return Effect(concept, before, after, after / size, float(sure) / size, len(moves))

    effects = [
        effect(goal.name(concept), list(_pair_moves(pairs, model)), True)
        for concept, pairs in goal.pairs.items()
    ]
    if goal.ablated:
        effects.append(effect(" and ".join(map(goal.name, goal.ablated)), moves, False))
    return Check(effects, float(np.sqrt(np.maximum(np.mean(errors or [0]), 0))) / deviation)
