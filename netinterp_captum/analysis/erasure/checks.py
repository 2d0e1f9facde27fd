"""How near an edited model comes to the goal, on examples that the edit was not made from."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...base.sampling import shuffled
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
        is_small: Whether the concept hardly moved the output to begin with.
    """

    concept: str
    before: float
    after: float
    left: float
    sure: float
    n_examples: int
    is_small: bool

    @classmethod
    def of(
        cls, concept: str, before: np.ndarray, after: np.ndarray, sure: float, smallest: float
    ) -> "Effect":
        """From each example's move. The shares are of an effect that is at least the ``smallest``."""
        size = max(before.mean(), smallest)
        figures = before.mean(), after.mean(), after.mean() / size, sure / size
        mean_before, mean_after, left, sure = map(float, figures)
        return cls(concept, mean_before, mean_after, left, sure, len(before), mean_before < smallest)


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
        return float(np.nan_to_num(self.damage + sum(effect.sure for effect in self.effects), nan=np.inf))


def _moves(space: OutputSpace, before: Comparison, after: Comparison) -> list[float]:
    margin = space.margin(*before)
    return [float((margin * (with_concept - without)).sum()) for with_concept, without in (before, after)]


def _effect_on_pairs(name: str, pairs: Pairs, model: Runner, smallest: float) -> Effect:
    space, moves = pairs.space, list[list[float]]()
    for chunk in space.chunks(pairs.held_out):
        old = map(pairs.aligned, chunk, *(outputs(chunk) for outputs in pairs.outputs))
        edited = (space.run(model, feed, chunk) for feed in (pairs.examples, pairs.counterexamples))
        moves += map(partial(_moves, space), old, map(pairs.aligned, chunk, *edited))
    before, after = np.array(moves).T
    sure = np.maximum(abs(after.mean()), 0.75 * abs(after).mean())  # Gaps of both signs must not cancel.
    return Effect.of(name, before, after, sure, smallest)


@torch.no_grad()
def effect_of_ablated(goal: Goal, model: Runner, smallest: float = 1e-12) -> Effect:
    """On the held-out examples in which the ablated concepts are strong, against the outputs without them."""
    strong = shuffled(goal.survey.held_out[goal.is_strong[goal.survey.held_out]])
    ranks = goal.balance[strong].groupby(goal.balance[strong]).cumcount()  # Each class is taken in turn.
    examples, moves = ranks.nsmallest(MAX_CHECKED // 2).index.to_numpy(), []
    for chunk in goal.space.chunks(examples):
        outputs = goal.original(chunk), goal.space.run(model, goal.feed, chunk), goal.targets(chunk)
        for original, edited, without in zip(*outputs, strict=True):
            moves.append(_moves(goal.space, (original, without), (edited, without)))
    before, after = np.array(moves).T
    # A linear reading of a code is right only on average, so chance is allowed for.
    sure = np.maximum(abs(after.mean()) - 2 * after.std() / len(moves) ** 0.5, 0)
    name = " and ".join(map(goal.name, goal.ablated))
    return Effect.of(name, before, after, sure, smallest)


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


def _error_and_deviation(goal: Goal, teacher: Targets, model: Runner) -> tuple[float, float]:
    """How far the outputs lie from the teacher's on ordinary examples, and the originals from one another."""
    distance, offset, errors, variances, previous = goal.space.distance, _offset(goal, model), [], [], None
    for chunk in goal.space.chunks(shuffled(goal.survey.held_out)[:MAX_CHECKED]):
        outputs = goal.original(chunk), teacher(chunk), goal.space.run(model, goal.feed, chunk)
        for original, target, edited in zip(*outputs, strict=True):
            if not goal.lost_gaps(edited, target + offset, goal.gaps).any():
                # Trained weights follow their teacher only so far, so part of its own change is allowed.
                errors.append(float(distance(edited, target + offset) - distance(original, target) / 2))
            if previous is not None and previous.shape[1] == original.shape[1]:
                other = previous[torch.arange(len(original)) % len(previous)].flip(0)
                variances.append(float(distance(other, original)) / 2)
            previous = original
    error, deviation = np.sqrt(np.maximum([np.mean(errors or [0]), np.mean(variances or [0])], 0)).tolist()
    return error, max(deviation, 1e-12)


@torch.no_grad()
def check_edit(goal: Goal, teacher: Targets, model: Runner) -> Check:
    """The effect is measured against the goal, and the damage against the ``teacher``."""
    error, deviation = _error_and_deviation(goal, teacher, model)
    smallest = SMALLEST_EFFECT * deviation
    effects = [
        _effect_on_pairs(goal.name(concept), pairs, model, smallest) for concept, pairs in goal.pairs.items()
    ]
    if goal.ablated:
        effects.append(effect_of_ablated(goal, model, smallest))
    return Check(effects, error / deviation)
