"""How near an edited model comes to the goal, on examples that the edit was not made from."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ...base.sampling import shuffled
from .goal import Goal, Targets, Teacher
from .outputs import FixedOutputs, OutputSpace, Runner
from .pairs import Pairs

MAX_CHECKED = 128
LOOKS = (48, 128, 512)  # After so many examples, an effect that is known well enough is measured no further.
MAX_LEFT, MAX_DAMAGE, SMALL_ERROR = 0.25, 0.35, 0.05
CONFIDENCE = 0.95
# Any change to an input moves the output a little, either way. Once no common shift is left, such moves may stay at
# this share of the output's standard deviation, if they are also under that share of the concept's effect.
SMALL_SCATTER, MAX_SCATTER = 0.05, 0.5

Comparison = tuple[Tensor, Tensor]  # An output with a concept, and without it.
Sides = tuple[FixedOutputs, FixedOutputs]  # A model's outputs on the examples and on the counterexamples.


@dataclass(frozen=True)
class Effect:
    """By how much a concept moves the output: the margin of what it raises over what it lowers, or an amount.

    Attributes:
        left: ``after`` as a share of ``before``. It is negative if the effect was reversed.
        error: By how much chance may have made ``left`` too small, by Student's t.
        scatter: The mean size of the moves after the edit, where ``after`` is only their common shift. Else 0.
    """

    concept: str
    before: float
    after: float
    left: float
    error: float
    n_examples: int
    scatter: float = 0.0

    @classmethod
    def of(cls, concept: str, before: np.ndarray, after: np.ndarray, rounding: float) -> "Effect":
        """From each example's move. An effect that is lost in ``rounding`` counts as being that large."""
        size, count = max(float(before.mean()), rounding), len(before)
        left, error = float(after.mean()) / size, np.inf
        if count > 1:
            spread = (after - left * before).std(ddof=1)
            error = float(stats.t.ppf(CONFIDENCE, count - 1) * spread / count**0.5 / size)
        return cls(concept, float(before.mean()), float(after.mean()), left, error, count)

    @property
    def size_left(self) -> float:
        return max(abs(self.left), self.scatter / max(self.before, 1e-30))

    @property
    def most_left(self) -> float:
        """The largest share that may be left or reversed. It is infinite if the output is no longer a number."""
        return float(np.nan_to_num(abs(self.left) + self.error, nan=np.inf, posinf=np.inf))


@dataclass(frozen=True)
class Check:
    """``damage`` is how far the output strays from the goal, as a share of its standard deviation.

    It is the larger of that on the ordinary examples, and ``damage_to_kept``.
    """

    effects: list[Effect]
    damage: float
    damage_to_kept: float = 0.0

    @property
    def worst(self) -> Effect:
        return max(self.effects, key=lambda effect: effect.most_left)

    @property
    def passes(self) -> bool:
        """The burden of proof is the edit's: too few or too varied examples show nothing."""
        return self.worst.most_left <= MAX_LEFT and self.damage <= MAX_DAMAGE

    @property
    def shortfall(self) -> float:
        """0 if the edit is perfect."""
        return float(
            np.nan_to_num(self.damage + sum(effect.size_left for effect in self.effects), nan=np.inf)
        )


def _moves(space: OutputSpace, before: Comparison, after: Comparison) -> list[float]:
    margin = space.margin(*before)
    return [float((margin * (with_concept - without)).sum()) for with_concept, without in (before, after)]


def _effect_on_pairs(name: str, pairs: Pairs, edited: Sides, rounding: float, deviation: float) -> Effect:
    moves: list[list[float]] = []
    for chunk in pairs.space.chunks(pairs.held_out):
        old, new = (
            map(pairs.aligned, chunk, *(outputs(chunk) for outputs in sides))
            for sides in (pairs.outputs, edited)
        )
        moves += map(partial(_moves, pairs.space), old, new)
    before, after = np.array(moves).T
    is_reversed = after.mean() < -abs(after).mean() / 2
    # The gaps count by their sizes, so that those of both signs do not cancel.
    by_size = Effect.of(name, before, -abs(after) if is_reversed else abs(after), rounding)
    scatter = float(abs(after).mean())
    if by_size.most_left > MAX_LEFT and scatter <= min(
        SMALL_SCATTER * deviation, MAX_SCATTER * by_size.before
    ):
        shift = replace(Effect.of(name, before, after, rounding), scatter=scatter)
        return shift if shift.most_left <= MAX_LEFT else by_size
    return by_size


@torch.no_grad()
def effect_of_ablated(
    goal: Goal, model: Runner, examples: np.ndarray, teacher: Teacher | None = None, rounding: float = 1e-12
) -> Effect:
    """On those of the ``examples`` in which the ablated concepts are strong, against the outputs without them."""
    is_strong = goal.is_strong[examples].to_numpy()
    strong, weak = shuffled(examples[is_strong]), shuffled(examples[~is_strong])
    ranks = goal.balance[strong].groupby(goal.balance[strong]).cumcount()  # Each class is taken in turn.
    examples, targets = ranks.sort_values(kind="stable").index.to_numpy(), goal.targets
    name, moves = " and ".join(map(goal.name, goal.ablated)), list[list[float]]()
    if teacher is not None and teacher.is_reference:
        # A linear reading varies on the weak examples too, so some of those make up for few strong ones.
        name, targets = f"the linear trace of {name}", teacher.targets
        examples = np.r_[examples, weak[: 2 * len(strong)]]
    for count in LOOKS:
        for chunk in goal.space.chunks(examples[len(moves) : count]):
            outputs = goal.original(chunk), goal.space.run(model, goal.feed, chunk), targets(chunk)
            for original, edited, without in zip(*outputs, strict=True):
                moves.append(_moves(goal.space, (original, without), (edited, without)))
        before, after = np.array(moves).T
        effect = Effect.of(name, before, after, rounding)
        if effect.error <= SMALL_ERROR or abs(effect.left) - effect.error > MAX_LEFT:
            break
    return effect


def _offset(goal: Goal, edited: dict[int, Sides]) -> Tensor | float:
    """What the edit adds to every output, since it holds the concepts with pairs at their means."""
    if not goal.gaps:
        return 0.0
    changes = [
        torch.cat(edited[concept][1](pairs.held_out)) - torch.cat(pairs.outputs[1](pairs.held_out))
        for concept, pairs in goal.pairs.items()
    ]
    return torch.cat(changes).mean(0)


def _error_and_deviation(
    goal: Goal, teacher: Targets, model: Runner, offset: Tensor | float
) -> tuple[float, float]:
    """How far the outputs lie from the teacher's on ordinary examples, and the originals from one another."""
    distance, errors, variances, previous = goal.space.distance, [], [], None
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


def _error_on_kept(goal: Goal, model: Runner, offset: Tensor | float) -> float:
    space, kept = goal.space, goal.kept
    if kept is None:
        return 0.0
    errors = [
        float(space.distance(edited, original + offset))
        for chunk in space.chunks(kept.held_out)
        for edited, original in zip(space.run(model, kept.feed, chunk), kept.outputs(chunk), strict=True)
    ]
    return float(np.sqrt(np.mean(errors)))


@torch.no_grad()
def check_edit(goal: Goal, teacher: Teacher, model: Runner) -> Check:
    edited = {concept: pairs.outputs_of(model) for concept, pairs in goal.pairs.items()}
    offset = _offset(goal, edited)
    error, deviation = _error_and_deviation(goal, teacher.targets, model, offset)
    rounding = (1e-4 + 4 * goal.fit.hook_point.model.rounding) * deviation
    effects = [
        _effect_on_pairs(goal.name(concept), pairs, edited[concept], rounding, deviation)
        for concept, pairs in goal.pairs.items()
    ]
    if goal.ablated:
        effects.append(effect_of_ablated(goal, model, goal.survey.held_out, teacher, rounding))
    error_on_kept = _error_on_kept(goal, model, offset)
    return Check(effects, float(np.maximum(error, error_on_kept)) / deviation, error_on_kept / deviation)
