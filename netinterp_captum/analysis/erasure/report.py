"""What an erasure did and what it cost, as figures and in words."""

import logging
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...base.labels import Labels
from ...model.outputs import output_tensor
from ...model.surgery import ModelCopy
from ..diagnosis.classes import UnsuitableLabels
from ..diagnosis.outcomes import TASKS, Readings, judge, readings
from ..outputs import at_real_places, divergence
from .checks import MAX_CHECKED, MAX_DAMAGE, MAX_LEFT, Check
from .goal import HOW_TO_PAIR, Goal
from .search import Edit

NOTABLE_LOSS = 0.03

logger = logging.getLogger("netinterp_captum")


def _effect_in_words(goal: Goal, check: Check) -> str:
    output, sentences = "the margin" if goal.space.has_logits else "the output", []
    for effect in check.effects:
        digits = int(np.clip(2 - np.floor(np.log10(max(1e-9, effect.before))), 0, 9))
        percent = np.ceil(100 * effect.most_left)
        bound = f", so at most {percent:.0f}% is left" if 0 < effect.most_left < 1 else ""
        sentences.append(
            f"On {effect.n_examples} held-out examples, {effect.concept} moved {output} by {effect.before:.3g} "
            f"before the edit, and by {round(effect.after, digits) + 0:.2g} after it{bound}."
        )
        if effect.scatter:
            sentences.append(
                f"That is the shift that they share. Each still moves by about {effect.scatter:.2g}, up or down."
            )
    return " ".join(sentences)


def require_fixed(goal: Goal, check: Check) -> None:
    if check.passes:
        return
    worst = check.worst
    if worst.left < -MAX_LEFT:
        fault = "The best edit reversed the concept's effect."
    elif not worst.left <= MAX_LEFT:
        fault = "At most a quarter of the effect may be left. No edit of the weights removed the concept."
    elif worst.most_left > MAX_LEFT:
        fault = "The held-out examples are too few or too varied to show that the concept's effect is gone."
    elif check.damage_to_kept > MAX_DAMAGE:
        fault = (
            f"The best edit also moved the outputs of the examples in keep, by {check.damage_to_kept:.0%} of the "
            "output's standard deviation. None of those may hold the concept."
        )
    else:
        fault = f"The best edit also moved other outputs, by {check.damage:.0%} of their standard deviation."
    advice = "Pass more pairs, and more varied ones" if goal.pairs else HOW_TO_PAIR
    raise ValueError(
        f"{fault} {_effect_in_words(goal, check)} So no model is returned. {advice}; pass more data; or fit "
        "a later layer, below which more weights can change."
    )


@torch.no_grad()
def codes_left(goal: Goal, student: ModelCopy, edit: Edit) -> float:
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
def cost_of(goal: Goal, student: ModelCopy, labels: Labels, class_names: Any) -> dict[str, float]:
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


@torch.no_grad()
def cost_to_kept(goal: Goal, student: ModelCopy) -> dict[str, float]:
    """The share of the predictions that changed on the held-out examples of ``keep``."""
    space, kept = goal.space, goal.kept
    if kept is None or not space.has_logits:
        return {}
    is_changed = [
        edited.argmax(1) != original.argmax(1)
        for chunk in space.chunks(kept.held_out)
        for edited, original in zip(
            space.run(student.hook_point.model, kept.feed, chunk), kept.outputs(chunk), strict=True
        )
    ]
    return {"changed_in_keep": float(torch.cat(is_changed).float().mean())}


def _scope_in_words(goal: Goal, check: Check, erasure: dict[str, Any]) -> str:
    if goal.kept is None:
        return (
            "No other examples were checked. Pass any that resemble the concept and must not change as keep=."
        )
    opening = f"On {len(goal.kept.held_out)} held-out examples of keep,"
    if "changed_in_keep" in erasure:
        return f"{opening} {erasure['changed_in_keep']:.1%} of the predictions changed."
    return f"{opening} the output moved by {check.damage_to_kept:.0%} of its standard deviation."


def announce(goal: Goal, check: Check, erasure: dict[str, Any]) -> None:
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
        "The erasure is %s. %s On the %s examples of the data, %s. %s",
        erasure["where"],
        _effect_in_words(goal, check),
        f"{erasure['n_examples']:,}",
        ", and ".join(figures),
        _scope_in_words(goal, check, erasure),
    )
    if erasure.get("accuracy_after", 0) < erasure.get("accuracy_before", 0) - NOTABLE_LOSS:
        warnings.warn(
            f"Accuracy on this data fell from {erasure['accuracy_before']:.2f} to {erasure['accuracy_after']:.2f}. "
            "That is expected if the concept predicts the label here. If it does not, the unit holds real evidence "
            "too: define the concept by examples that differ in nothing else.",
            stacklevel=3,
        )
