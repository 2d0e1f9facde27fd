"""``erase``: try edits of the weights until one passes the check, and report its effect and cost."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ...base.labels import Labels
from ...base.progress import stages
from ...concept_graph import LayerConceptGraph
from ...model.outputs import output_tensor
from ...model.surgery import Affine, ModelCopy, Weights
from ..diagnosis.classes import UnsuitableLabels
from ..diagnosis.outcomes import TASKS, Readings, judge, readings, typed_labels
from ..outputs import at_real_places, divergence
from ..selection import Selection, UnitOrLatent
from .checks import MAX_CHECKED, MAX_DAMAGE, MAX_LEFT, Check, Effect, check_edit, effect_of_ablated
from .goal import HOW_TO_PAIR, Goal, Teacher
from .leace import erase_at_input
from .tuning import tuned_weights

MAX_NEURONS, MAX_CLASSES, MIN_EXAMPLES = 8192, 100, 8
AIM = 0.1
# The share of the effect left, and the damage, that end the search after 0, 1 and 2 rounds of training. A fold needs
# no training at all, and a third round is far longer than the others, so less will do to spare those.
GOOD_ENOUGH = ((1.5 * AIM, 2 * AIM), (AIM, AIM), (1.5 * AIM, MAX_DAMAGE))
PROGRESS = 0.8  # A later round must cut the shortfall to this share of the last one's.
NOTABLE_LOSS = 0.03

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
    return check.passes and is_small and (check.damage <= damage or edit.is_at_input)


def _best_edit(goal: Goal, student: ModelCopy) -> tuple[Edit, Check]:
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
    _require_fixed(goal, best[1])
    return best


def _effect_in_words(goal: Goal, check: Check) -> str:
    output, sentences = "the margin" if goal.space.has_logits else "the output", []
    for effect in check.effects:
        digits = int(np.clip(2 - np.floor(np.log10(max(1e-9, effect.before))), 0, 9))
        bound = f", so at most {np.ceil(100 * effect.most_left):.0f}% is left" if effect.most_left < 1 else ""
        sentences.append(
            f"On {effect.n_examples} held-out examples, {effect.concept} moved {output} by {effect.before:.3g} "
            f"before the edit, and by {round(effect.after, digits) + 0:.2g} after it{bound}."
        )
        if effect.scatter:
            sentences.append(
                f"That is the shift that they share. Each still moves by about {effect.scatter:.2g}, up or down."
            )
    return " ".join(sentences)


def _require_fixed(goal: Goal, check: Check) -> None:
    if check.passes:
        return
    worst = check.worst
    if worst.left < -MAX_LEFT:
        fault = "The best edit reversed the concept's effect."
    elif not worst.left <= MAX_LEFT:
        fault = "At most a quarter of the effect may be left. No edit of the weights removed the concept."
    elif worst.most_left > MAX_LEFT:
        fault = "The held-out examples are too few or too varied to show that the concept's effect is gone."
    else:
        fault = f"The best edit also moved other outputs, by {check.damage:.0%} of their standard deviation."
    advice = "Pass more pairs, and more varied ones" if goal.pairs else HOW_TO_PAIR
    raise ValueError(
        f"{fault} {_effect_in_words(goal, check)} So no model is returned. {advice}; pass more data; or fit "
        "a later layer, below which more weights can change."
    )


@torch.no_grad()
def _codes_left(goal: Goal, student: ModelCopy, edit: Edit) -> float:
    """The concepts' codes after the edit over those before, where they fired in the held-out examples."""
    fit, dictionary, before, after = goal.fit, goal.chosen.dictionary, 0.0, 0.0
    peaks = goal.survey.peaks.loc[goal.survey.held_out].sum(axis=1)
    for _, batch, _ in goal.feed.batches(peaks.nlargest(MAX_CHECKED).index.to_numpy(), title=None):
        rows, mask = fit.hook_point.read(batch)
        edited = student.hook_point.read(batch)[0] if edit.affine is None else edit.affine(rows)
        is_real = fit.reader.not_padding(batch, rows, mask)
        codes = dictionary.codes(rows[is_real])
        before += float(codes.sum())
        after += float(dictionary.codes(edited[is_real])[codes > 0].sum())
    return after / before if before else 0.0


@torch.no_grad()
def _cost(goal: Goal, student: ModelCopy, labels: Labels, class_names: Any) -> dict[str, float]:
    """How the outputs changed on all the data."""
    fit, space, feed = goal.fit, goal.space, replace(goal.feed, batch_size=goal.space.n_together)
    changes, answers = (
        defaultdict[str, list[float]](list),
        {"before": dict[int, Readings](), "after": dict[int, Readings]()},
    )
    for indices, batch, _ in feed.batches(title="Measuring the cost"):
        outputs = [goal.original.raw(indices, batch), output_tensor(student.hook_point.model(batch))]
        if space.has_logits:
            before, after = (torch.cat(space.split(output, batch)) for output in outputs)
            changes["changed"] += (before.argmax(1) != after.argmax(1)).tolist()
            changes["kl"] += divergence(before, after).tolist()
        else:
            before, after = (at_real_places(output, batch).float() for output in outputs)
            changes["mean_change"] += (after - before).nan_to_num(0, 0, 0).abs().mean(1).tolist()
        if labels and space.facts.task in TASKS:
            for by_index, output in zip(answers.values(), outputs, strict=True):
                by_index.update(readings(fit, feed, indices, output))
    cost = {name: float(np.mean(values)) for name, values in changes.items()}
    for time, by_index in answers.items() if answers["before"] else ():
        try:
            table = judge(by_index, labels, fit.hook_point.model, class_names).examples
        except UnsuitableLabels:  # Labels that merely came with the data need not be the model's classes.
            if feed.examples.labels is None:
                break
            raise
        if table.confidence.notna().all():
            cost[f"accuracy_{time}"] = 1 - float(table.error.mean())
        else:
            cost[f"error_{time}"] = float(abs(np.subtract(list(table.prediction), list(table.label))).mean())
    return cost


def _report(goal: Goal, check: Check, erasure: dict[str, Any]) -> None:
    figures = []
    if "changed" in erasure:
        figures.append(f"{erasure['changed']:.1%} of the predictions changed")
    else:
        figures.append(f"the output moved by {erasure['mean_change']:.3g} on average")
    for measure in ("accuracy", "error"):
        if f"{measure}_after" in erasure:
            before, after = erasure[f"{measure}_before"], erasure[f"{measure}_after"]
            figures.append(f"the {measure} went from {before:.3f} to {after:.3f}")
    logger.warning(
        "The erasure is %s. %s On the %s examples of the data, %s.",
        erasure["where"],
        _effect_in_words(goal, check),
        f"{erasure['n_examples']:,}",
        ", and ".join(figures),
    )
    if erasure.get("accuracy_after", 0) < erasure.get("accuracy_before", 0) - NOTABLE_LOSS:
        warnings.warn(
            f"Accuracy on this data fell from {erasure['accuracy_before']:.2f} to {erasure['accuracy_after']:.2f}. "
            "That is expected if the concept predicts the label here. If it does not, the unit holds real evidence "
            "too: define the concept by examples that differ in nothing else.",
            stacklevel=3,
        )


def erase(
    concepts: LayerConceptGraph,
    units: UnitOrLatent | Iterable[UnitOrLatent],
    data: Any,
    *,
    labels: Any = None,
    class_names: Any = None,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
) -> nn.Module:
    """Return a copy of the model on whose output these units or latents have no effect.

    Only the values of existing weights change, so ``state_dict`` and ``save_pretrained`` keep the fix. The edit is
    folded into a linear layer where that does the job, and is trained into the weights otherwise. It is checked on
    a quarter of the examples, which it is not made from.

    Args:
        units: Units' numbers, or latents. Define a unit by the same examples with and without its concept.
        data: Ordinary examples, on which all else is kept as it was. A few hundred are enough. The best are
            new to the model, since some of those lie near its decisions.
        labels: One for each example. They add the accuracy before and after. For a discovered concept they also
            show what the model has copied from it to other latents, which is then erased too.
        class_names: As in :func:`diagnose`.

    Returns:
        The model. Its dictionary ``erasure`` says ``where`` the edit went. ``effect_before`` and ``effect_after``
        say how far the concept moves the margin, or any other output, on the held-out examples. ``most_left`` is the
        largest share of it that may be left. If ``scatter`` is not 0, those two are about the examples' common shift,
        and each example still moves by so much, up or down. ``changed`` is the share of the predictions on ``data``
        that differ, and ``kl`` their mean divergence.

    Raises:
        ValueError: Unless the held-out examples show, with 95% confidence, that at most a quarter of the
            effect is left or reversed, and the model is not harmed otherwise.

    Example:
        >>> network, rows = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(500, 4)
        >>> fixed = erase(LayerConceptGraph(network, "0").fit(rows), [0], rows)
        >>> abs(fixed.erasure["effect_after"]) < fixed.erasure["effect_before"] / 4
        True
    """
    fit = concepts.fitted
    chosen = Selection.of(fit.units, units).without_emptied_units()
    if not chosen:
        raise ValueError("There is no unit to erase. Pass their numbers, as in erase(concepts, [3], data).")
    if fit.hook_point.width > MAX_NEURONS:
        raise ValueError(
            f"Erasure takes at most {MAX_NEURONS:,} neurons, and this layer has {fit.hook_point.width:,}. "
            "Fit a narrower one."
        )
    feed = fit.feed(data, labels, batch_size, additional_forward_args, show_progress)
    if len(feed.examples) < MIN_EXAMPLES:
        raise ValueError(
            f"An erasure cannot be checked on {len(feed.examples)} examples. Pass a few hundred."
        )
    typed = typed_labels(fit, feed.labels())
    has_classes = typed.kind == "classes" and len(set(typed.values())) <= MAX_CLASSES
    numbers = pd.factorize(
        pd.Series([typed.get(index) if has_classes else None for index in feed.examples.indices])
    )[0]
    classes = pd.DataFrame(numbers[:, None] == np.arange(numbers.max() + 1), feed.examples.indices)
    with torch.inference_mode(False), torch.enable_grad():
        student = ModelCopy(fit.hook_point, feed.first(2).map(Tensor.detach))
        goal = Goal(fit, feed, chosen, classes)
        edit, check = _best_edit(goal, student)
        student.load(edit.weights)
    for name, weight in student.root.named_parameters():
        weight.requires_grad_(student.original_weights[name].requires_grad)
    erasure = {
        "units": chosen.labels,
        "where": edit.where,
        "folded": True,
        "n_examples": len(feed.examples),
        "n_held_out": check.worst.n_examples,
        "effect_before": check.worst.before,
        "effect_after": check.worst.after,
        "effect_left": abs(check.worst.left),
        "most_left": check.worst.most_left,
        "scatter": check.worst.scatter,
        "left": _codes_left(goal, student, edit),
        **_cost(goal, student, typed, class_names),
    }
    defined = [concept for concept, definition in enumerate(chosen.definitions) if definition]
    if defined:
        erasure["paired"] = len(defined) == len(goal.pairs)
    vars(student.root)["erasure"] = erasure
    _report(goal, check, erasure)
    return student.root
