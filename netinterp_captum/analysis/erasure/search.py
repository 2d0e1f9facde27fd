"""Trying edits of the weights, from the most exact to the most general, until one passes the check."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...base.progress import stages
from ...model.surgery import Affine, ModelCopy, Weights
from .checks import MAX_DAMAGE, MAX_LEFT, Check, Effect, check_edit, effect_of_ablated
from .goal import Goal, Teacher
from .leace import erase_at_input
from .tuning import tuned_weights

AIM = 0.1
# The share of the effect left, and the damage, that end the search after 0, 1 and 2 rounds of training. A fold needs
# no training at all, and a third round is far longer than the others, so less will do to spare those.
GOOD_ENOUGH = ((1.5 * AIM, 2 * AIM), (AIM, AIM), (1.5 * AIM, MAX_DAMAGE))
PROGRESS = 0.8  # A later round must cut the shortfall to this share of the last one's.

logger = logging.getLogger("netinterp_captum")


@dataclass(frozen=True, eq=False)
class Edit:
    """``affine`` is what the edit does to the layer's rows, if it is folded into the weights beside the layer.

    An edit at the input touches only what the pairs differ in, so what looks like damage there is the concept's own.
    """

    where: str
    weights: Weights
    n_rounds: int = 0
    is_at_input: bool = False
    affine: Affine | None = None


def _strengthening(effect: Effect) -> float:
    """The factor by which an edit falls short of the effect, or overshoots it, if that is worth a correction."""
    return min(1 / (1 - effect.left), 2) if 1.5 * AIM < abs(effect.left) < 1 else 1


def _teacher(goal: Goal) -> tuple[Teacher, Tensor]:
    """With the directions that it takes out for the ablated concepts.

    Those are all that goes with their codes or, if the output shows that to be wrong, their own.
    """
    eraser, training = goal.eraser, goal.survey.training
    correlated = eraser.slopes[goal.ablated]
    if not goal.ablated:
        return Teacher(None, goal.targets), correlated

    def tried(directions: Tensor) -> tuple[Effect, Tensor]:
        model = partial(goal.fit.hook_point.run, edit=eraser.edit(correlated, directions))
        return effect_of_ablated(goal, model, training), directions

    effect, directions = tried(correlated)
    if abs(effect.left) > AIM:
        effect, directions = min((effect, directions), tried(goal.directions), key=lambda x: abs(x[0].left))
    if _strengthening(effect) != 1:
        effect, directions = tried(_strengthening(effect) * directions)
    held_out_error = effect.error * (effect.n_examples / goal.is_strong[goal.survey.held_out].sum()) ** 0.5
    is_reference = held_out_error > AIM and abs(effect.left) <= MAX_LEFT
    ablation = eraser.edit(correlated, directions)
    return Teacher(ablation, goal.linear_targets(ablation), is_reference), directions


def _edits(goal: Goal, teacher: Teacher, student: ModelCopy, affine: Affine) -> Iterator[Edit]:
    """From the most exact to the most general."""
    # A narrow first layer blurs a word together with the label, and so would an erasure there. Its input does not.
    start = None if goal.ablated else student.fold_at_input()
    if start is not None:
        point, fold = start
        at_input = erase_at_input(point, goal.pairs.values(), goal.feed.only(goal.survey.training))
        yield Edit(f"folded into the weights of {fold}", fold.weights(at_input), is_at_input=True)
    beside = student.find_fold()
    if beside is not None:
        yield Edit(f"folded into the weights of {beside}", beside.weights(affine), affine=affine)
    for n_rounds, weights in enumerate(tuned_weights(goal, teacher, student), 1):
        modules = [name.rpartition(".")[0] for name in weights]
        others = f" and {len(modules) - 1} more before it" if len(modules) > 1 else ""
        if not goal.pairs:
            weights = _rescaled(goal, teacher, student, weights)
        yield Edit(f"trained into the weights of {modules[-1]!r}{others}", weights, n_rounds)


def _rescaled(goal: Goal, teacher: Teacher, student: ModelCopy, weights: Weights) -> Weights:
    """Weights that imitate an edit often do only a part of it, which the training examples show."""
    student.load(weights)
    factor = _strengthening(effect_of_ablated(goal, student.hook_point.model, goal.survey.training, teacher))
    return {
        name: student.original_weights[name].detach().to(weight).lerp(weight, factor)
        for name, weight in weights.items()
    }


def _rank(check: Check) -> tuple[bool, float, float]:
    """Among the edits that pass, removing the concept comes before sparing the other outputs."""
    return check.passes, -max(check.worst.size_left, AIM), -check.shortfall


def _is_good_enough(goal: Goal, edit: Edit, check: Check) -> bool:
    left, damage = GOOD_ENOUGH[edit.n_rounds]
    is_small = all(abs(effect.left) <= left + (0 if goal.pairs else effect.error) for effect in check.effects)
    if edit.n_rounds < len(GOOD_ENOUGH) - 1 and any(effect.scatter for effect in check.effects):
        return False
    return (
        check.passes
        and is_small
        and (check.damage <= damage or (edit.is_at_input and check.damage_to_kept <= damage))
    )


def best_edit(goal: Goal, student: ModelCopy) -> tuple[Edit, Check]:
    with stages("Finding the edit", goal.feed.show_progress):
        teacher, directions = _teacher(goal)
    traces, differences = goal.eraser.slopes[goal.ablated], [pairs.direction for pairs in goal.pairs.values()]
    whole = goal.eraser.edit(torch.vstack([traces, *differences]), torch.vstack([directions, *differences]))
    best: tuple[Edit, Check] | None = None
    last_round = np.inf
    for edit in _edits(goal, teacher, student, whole):
        with stages("Checking the edit", goal.feed.show_progress):
            student.load(edit.weights)
            check = check_edit(goal, teacher, student.hook_point.model)
        logger.debug("An edit %s: %s", edit.where, check)
        if best is None or _rank(check) > _rank(best[1]):
            best = edit, check
        if edit.n_rounds < len(GOOD_ENOUGH):
            if _is_good_enough(goal, edit, check):
                break
        elif best[1].passes or check.shortfall > PROGRESS * last_round:
            break
        last_round = check.shortfall
    if best is None:
        raise ValueError(
            "The model has no weights that could hold the edit: they are tied, quantised, or pass no gradient. Use "
            "intervene(concepts, remove=...) instead."
        )
    return best
