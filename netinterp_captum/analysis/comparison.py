"""``compare``: explanation methods side by side, and measures of which to trust."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..concept_graph import LayerConceptGraph
from ..evaluation.faithfulness import (
    MIN_JUDGED,
    adds_up,
    curve,
    degeneracy,
    deletion_order,
    even_counts,
    is_behind_chance,
    switching_point,
)
from ..explain.case import Case, cases
from ..explain.findings import Finding
from ..explain.games import Game
from ..explain.goals import one_each
from ..explain.methods import Method, named_methods
from ..explain.substitutes import Substitutes, with_removal
from ..explain.tasks import require_known_threshold
from .results import Comparison, ExampleComparison

METHODS = ("concepts", "saliency", "gradient_x_input", "integrated_gradients", "lime", "omission", "random")


def _doubts(
    case: Case, game: Game, method: Method, found: Finding, order: np.ndarray, counts: np.ndarray
) -> list[str]:
    """Why the explanation should not be trusted. But for a pair's two blanks, the curves have run all its rows."""
    if flag := degeneracy(found.scores):
        return [flag]
    doubts, sizes = list(found.flags), [side.n_features for side in case.sides()]
    sides = np.repeat(np.arange(len(sizes)), sizes) == np.arange(len(sizes))[:, None]
    if found.is_complete and not all(
        adds_up(found.scores[side], case.output - blank)
        for side, blank in zip(sides, game.play(~sides)[0], strict=True)
    ):
        doubts.append("does not add up")
    if method.is_judged and case.n_features >= MIN_JUDGED:
        drops = (
            case.goal.direction * (case.output - curve(game, order, counts, insert)[0])
            for insert in (False, True)
        )
        if is_behind_chance(
            counts / case.n_features, *(each if method.signed else abs(each) for each in drops)
        ):
            doubts.append("no better than random")
    return doubts


def _compare(case: Case, methods: Mapping[str, Method], seed: int, curve_steps: int) -> ExampleComparison:
    game, counts = case.feature_game(), even_counts(case.n_features, curve_steps)
    scores, rankings, flags, meters, seconds = {}, {}, {}, {}, {}
    through_units = Finding(np.zeros(0))
    for name, method in methods.items():
        own, started = case.metered(), time.perf_counter()
        found = method.run(own, seed)
        meters[name], seconds[name] = own.meter, time.perf_counter() - started
        scores[name], through_units = found.scores, through_units if through_units.units else found
        rankings[name] = deletion_order(scores[name], case.goal.direction if method.signed else 1)
        if doubts := _doubts(case, game, method, found, rankings[name], counts):
            flags[name] = "; ".join(doubts)
    class_names = getattr(getattr(case.tap.model.root, "config", None), "id2label", None) or {}
    return ExampleComparison(
        example=case.example,
        target=case.goal.label,
        output=case.output,
        direction=case.goal.direction,
        features=list(case.features.names),
        feature_index=case.features.index.cpu().numpy(),
        scores=scores,
        rankings=rankings,
        switching_points={name: switching_point(game, order) for name, order in rankings.items()},
        fractions=counts / max(1, case.n_features),
        deletion={name: curve(game, order, counts)[0] for name, order in rankings.items()},
        insertion={name: curve(game, order, counts, insert=True)[0] for name, order in rankings.items()},
        flags=flags,
        calls={name: meter.forward for name, meter in meters.items()},
        backward_passes={name: meter.backward for name, meter in meters.items()},
        seconds=seconds,
        units=through_units.units,
        remainder=through_units.remainder,
        target_name=class_names.get(case.goal.label),
        excerpt=case.fit.modality.outline(case.example, case.features),
    )


def _is_stuck_between_0_and_1(result: ExampleComparison) -> bool:
    values = np.concatenate([*result.deletion.values(), *result.insertion.values()])
    never = np.isnan(list(result.switching_points.values())).all()
    return bool(never and 0 <= values.min() <= values.max() <= 1 and np.ptp(values) > 0)


def compare(
    concepts: LayerConceptGraph,
    inputs: Any,
    target: Any = None,
    *,
    methods: Any = METHODS,
    seed: int = 0,
    removal: Substitutes | None = None,
    threshold: float | None = None,
    curve_steps: int = 10,
    batch_size: int = 16,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> Comparison:
    """Explain each example by several methods, and measure each explanation by deleting its features.

    All methods get the same features, target and removal rule. A result does not depend on its batch.

    Args:
        target: One for all examples, or a list. A class index or another of Captum's forms, a :class:`Tag`, a
            :class:`Token`, a :class:`Structured`, or a function ``(output, batch)``. The default is the
            prediction: the top class, a tagger's tags, or a language model's next token.
        methods: A list, or a mapping from names of your choice. A method is ``"concepts"``, ``"balanced"``,
            ``"saliency"``, ``"gradient_x_input"``,
            ``"integrated_gradients"``, ``"lime"``, ``"omission"``, ``"random"``, a
            Captum class or instance, or a ``function(predict, features)``. Options go with it in a pair,
            as in ``("lime", {"n_samples": 5000, "n_features": 10})``. By default LIME draws 5 samples a
            feature, and at least 300.
        removal: :class:`Substitutes` puts in a masked language model's words instead of the modality's blank.
        threshold: The decision flips when the target crosses it. For a model with one output and for a
            function, the default is 0.5 if the value is a probability, and otherwise 0.
        curve_steps: The most steps in a deletion or insertion curve. Switching points are exact regardless.
        batch_size: The most rows in one call of the model.

    Returns:
        A sequence with one result an example. Its ``summary()`` has one row a method.

    Example:
        >>> results = compare(concepts, ["not bad at all"])
        >>> results[0].features, results[0].scores["lime"].shape
        (['not', 'bad', 'at', 'all'], (4,))
        >>> leading_unit, share_deleted = results[0].units[0], results[0].switching_points["concepts"]
    """
    if curve_steps < 1:
        raise ValueError(f"curve_steps must be at least 1, not {curve_steps}.")
    fit = concepts.fitted
    chosen = named_methods(methods)
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    each = with_removal(cases(fit, feed, target, threshold), removal)
    results = Comparison(tuple(_compare(case, chosen, case.seed(seed), curve_steps) for case in each))
    if threshold is None and all(map(_is_stuck_between_0_and_1, results)):
        require_known_threshold(fit.tap.model, feed.first(1), one_each(target, len(results))[0])
    return results
