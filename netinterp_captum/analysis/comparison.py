"""``compare``: explanation methods side by side, and measures of which to trust."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
import pandas as pd

from ..concept_graph import LayerConceptGraph
from ..evaluation.faithfulness import (
    DEGENERATE,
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
from ..explain.games import Game
from ..explain.methods import BUILT_IN, Method, named_methods
from ..explain.rankings import Finding, LeadingUnit
from ..explain.regions import region_places
from ..explain.substitutes import Substitutes, with_removal
from ..explain.targets import Structured, Target, per_example
from ..explain.tasks import require_known_threshold
from ..units.excerpts import Excerpt
from .flags import explain_flags

METHODS = tuple(BUILT_IN)
SWITCHING_POINT = (
    "The switching point is the share of the features that must be deleted, best first, to flip the decision. "
    "Lower is better."
)


@dataclass(frozen=True, eq=False, repr=False)
class ExampleComparison:
    """Every method's explanation of one example. The mappings are keyed by method, in the order asked for.

    Attributes:
        example: The example as it was given.
        excerpt: The example as a whole, on which the scores are drawn.
        target: What is explained: a class index, or a short description.
        target_name: The target in words, with the names that the model's ``config.id2label`` has.
        given_target: The target as it was passed for this example. None if it held functions.
        output: The target's value on the intact example.
        direction: 1 where a high value upholds the model's decision. -1 where a low one does, as for a class
            that was not predicted: signed methods then rank their lowest scores first.
        features: The names of the words, regions or columns.
        feature_index: The feature of each cell of the model's input, broadcast against it; -1 for none.
        scores: ``(features,)``. A positive score raises the target; ``"saliency"`` has no sign.
        rankings: ``(features,)``: the features' indices, in the order in which they are deleted.
        switching_points: The share of the features deleted when the decision first flips; NaN: never.
        fractions: ``(points,)``: the shares of the features at which the curves are measured, from 0 to 1.
        deletion: ``(points,)``: the target without that share of the best-ranked features.
        insertion: ``(points,)``: the target with only those features.
        flags: Why not to trust an explanation, such as ``"all zeros"`` or ``"does not add up"``. Those that
            pass every check have no entry.
        calls: Rows that the method ran forward through the model.
        backward_passes: Rows that it ran backward.
        seconds: The time it took, without the measures.
        units: The leading units, largest absolute contribution first. Empty without ``"concepts"``.
        remainder: ``(features,)``: what each feature adds by any other way than those units. It is in no
            ranking. None without ``"concepts"``.
    """

    example: Any
    target: Any
    output: float
    direction: int
    features: list[str]
    feature_index: np.ndarray
    scores: Mapping[str, np.ndarray]
    rankings: Mapping[str, np.ndarray]
    switching_points: Mapping[str, float]
    fractions: np.ndarray
    deletion: Mapping[str, np.ndarray]
    insertion: Mapping[str, np.ndarray]
    flags: Mapping[str, str]
    calls: Mapping[str, int]
    backward_passes: Mapping[str, int]
    seconds: Mapping[str, float]
    units: tuple[LeadingUnit, ...] = ()
    target_name: str | None = None
    given_target: Any = None
    excerpt: Excerpt = field(default_factory=Excerpt)
    remainder: np.ndarray | None = None

    @property
    def methods(self) -> list[str]:
        return list(self.scores)

    def to_dataframe(self) -> pd.DataFrame:
        """The scores: a row for each feature, and a column for each method."""
        return pd.DataFrame(dict(self.scores), index=pd.Index(self.features, name="feature"))

    def by_unit(self) -> pd.DataFrame:
        """The scores of ``"concepts"``, by feature: a column for each leading unit, and one for the remainder."""
        if not self.units and self.remainder is None:
            raise ValueError(
                'This result has no units. Compare with "concepts" among the methods, on a fit with units.'
            )
        columns: dict[int | str, np.ndarray] = {unit.index: unit.scores for unit in self.units}
        if self.remainder is not None:
            columns["remainder"] = self.remainder
        return pd.DataFrame(columns, pd.Index(self.features, name="feature")).rename_axis(columns="unit")

    def agreement(self) -> pd.DataFrame:
        """Spearman's correlation between the methods' scores; NaN for a degenerate explanation."""
        return self.to_dataframe().corr(method="spearman")

    def summary(self) -> pd.DataFrame:
        """One row for each method. The areas are the curves' mean heights, times ``direction``."""

        def areas(curves: Mapping[str, np.ndarray]) -> dict[str, float]:
            widths = np.diff(self.fractions)
            return {name: self.direction * widths @ (y[1:] + y[:-1]) / 2 for name, y in curves.items()}

        columns = {
            "switching_point": self.switching_points,
            "deletion_area": areas(self.deletion),
            "insertion_area": areas(self.insertion),
            "calls": self.calls,
            "backward_passes": self.backward_passes,
            "seconds": self.seconds,
            "flag": {name: self.flags.get(name, "") for name in self.scores},
        }
        return pd.DataFrame(columns, index=pd.Index(self.methods, name="method"))

    def __repr__(self) -> str:
        table = self.summary()[["switching_point", "calls"]]
        table["top_features"] = [self._top_features(scores) for scores in self.scores.values()]
        target, count = self.target_name or self.target, len(self.features)
        title = f"The target, {target}, is {self.output:.3g}. Each method ranked {count} features."
        lines = [title, table.round(3).to_string(na_rep="never flips"), SWITCHING_POINT]
        lines += [f"Note on {method}: {explain_flags(flags)}" for method, flags in self.flags.items()]
        for unit in self.units[:3]:
            name = f"Unit {unit.index} {unit.name!r}".removesuffix(f" 'unit {unit.index}'")
            lines.append(f"{name} adds {unit.contribution:+.3g}{self._strongest(unit.scores)}")
        if self.remainder is not None:
            lines.append(f"The rest does not pass through the leading units{self._strongest(self.remainder)}")
        return "\n".join(lines)

    def _top_features(self, scores: np.ndarray) -> str:
        best = [i for i in deletion_order(scores)[:3] if scores[i] > 0]
        if self.excerpt.box is None:
            return ", ".join(self.features[i] for i in best)
        return ", ".join(dict.fromkeys(region_places(self.feature_index)[best]))

    def _strongest(self, scores: np.ndarray) -> str:
        names = self.features
        if self.excerpt.box is not None:
            by_place = pd.Series(scores).groupby(region_places(self.feature_index)).sum()
            names, scores = list(by_place.index), by_place.to_numpy()
        best = [i for i in deletion_order(abs(scores))[:3] if abs(scores[i]) > 0.2 * abs(scores).max()]
        return ", mostly from " + ", ".join(f"{names[i]} ({scores[i]:+.2g})" for i in best) if best else ""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Sequence[ExampleComparison]):
    """A sequence of :class:`ExampleComparison`, one for each example."""

    results: tuple[ExampleComparison, ...]

    @overload
    def __getitem__(self, index: int) -> ExampleComparison: ...
    @overload
    def __getitem__(self, index: slice) -> "Comparison": ...
    def __getitem__(self, index: int | slice) -> "ExampleComparison | Comparison":
        return Comparison(self.results[index]) if isinstance(index, slice) else self.results[index]

    def __len__(self) -> int:
        return len(self.results)

    def to_dataframe(self) -> pd.DataFrame:
        """One row for each example and method, with the columns of :meth:`ExampleComparison.summary`."""
        return pd.concat(
            dict(enumerate(result.summary() for result in self)), names=["example"]
        ).reset_index()

    def summary(self) -> pd.DataFrame:
        """One row for each method: means of the measures, and totals of the counts and the time.

        In the mean switching point, a decision that never flipped counts as 1.
        """
        table = self.to_dataframe()
        table = table.assign(
            never_flipped=table.switching_point.isna(),
            switching_point=table.switching_point.fillna(1.0),
            degenerate=table.flag.isin(DEGENERATE),
            flagged=table.flag != "",
        )
        means = dict.fromkeys(["switching_point", "deletion_area", "insertion_area"], "mean")
        totals = dict.fromkeys(
            ["never_flipped", "degenerate", "flagged", "calls", "backward_passes", "seconds"], "sum"
        )
        return table.groupby("method", sort=False).agg(means | totals)

    def agreement(self) -> pd.DataFrame:
        """The mean of the examples' rank correlations, where they have one."""
        tables = pd.concat(result.agreement() for result in self)
        return tables.groupby(level=0, sort=False).mean()

    def __repr__(self) -> str:
        if len(self) < 2:
            return repr(self[0]) if self else "Comparison of no examples"
        return f"Comparison of {len(self)} examples\n{self.summary().round(3).to_string()}\n{SWITCHING_POINT}"


def _doubts(
    case: Case, game: Game, method: Method, finding: Finding, order: np.ndarray, counts: np.ndarray
) -> list[str]:
    """Why the explanation should not be trusted. But for a pair's two blanks, the curves have run all its rows."""
    reason = degeneracy(finding.scores)
    if reason:
        return [reason]
    doubts, sizes = list(finding.flags), [side.n_features for side in case.sides()]
    if finding.is_complete:
        sides = np.repeat(np.eye(len(sizes), dtype=bool), sizes, axis=1)
        changes = case.output - game.play(~sides)[0]
        if not all(
            adds_up(finding.scores[side], change) for side, change in zip(sides, changes, strict=True)
        ):
            doubts.append("does not add up")
    if method.is_judged and case.n_features >= MIN_JUDGED:
        drops = case.output - np.array([curve(game, order, counts, insert)[0] for insert in (False, True)])
        if is_behind_chance(
            counts / case.n_features, *(case.target.direction * drops if method.signed else abs(drops))
        ):
            doubts.append("no better than random")
    return doubts


def _compare(
    case: Case, target: Any, methods: Mapping[str, Method], seed: int, curve_steps: int
) -> ExampleComparison:
    game, counts = case.feature_game(), even_counts(case.n_features, curve_steps)
    findings, rankings, flags, meters, seconds = {}, {}, {}, {}, {}
    for name, method in methods.items():
        metered, started = case.metered(), time.perf_counter()
        findings[name] = method.run(metered, case.seed(seed))
        meters[name], seconds[name] = metered.meter, time.perf_counter() - started
        rankings[name] = deletion_order(findings[name].scores, case.target.direction if method.signed else 1)
        flags[name] = "; ".join(_doubts(case, game, method, findings[name], rankings[name], counts))
    by_concepts = max(
        findings.values(), key=lambda finding: (bool(finding.units), finding.remainder is not None)
    )
    return ExampleComparison(
        example=case.example,
        target=case.target.label,
        output=case.output,
        direction=case.target.direction,
        features=list(case.features.names),
        feature_index=case.features.index.cpu().numpy(),
        scores={name: finding.scores for name, finding in findings.items()},
        rankings=rankings,
        switching_points={name: switching_point(game, order) for name, order in rankings.items()},
        fractions=counts / max(1, case.n_features),
        deletion={name: curve(game, order, counts)[0] for name, order in rankings.items()},
        insertion={name: curve(game, order, counts, insert=True)[0] for name, order in rankings.items()},
        flags={name: flag for name, flag in flags.items() if flag},
        calls={name: meter.forward for name, meter in meters.items()},
        backward_passes={name: meter.backward for name, meter in meters.items()},
        seconds=seconds,
        units=by_concepts.units,
        remainder=by_concepts.remainder,
        target_name=case.target.description,
        given_target=None if callable(target) or isinstance(target, Structured | Target) else target,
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
    show_progress: bool | None = None,
) -> Comparison:
    """Explain each example by several methods, and measure each explanation by deleting its features.

    All methods get the same features, target and removal rule. A result does not depend on its batch.

    ``"concepts"`` takes the options ``n_units``, ``n_samples``, ``maps`` and ``n_steps``, and ``"balanced"`` takes
    ``n_samples``. That is the number of passes over the example and partly blanked copies of it. ``maps="input"``
    reads a picture's maps at its pixels, and ``n_steps`` integrates the plain gradient from the blank input.

    Each of LIME's samples drops a uniformly drawn number of features, and is weighted by a Gaussian kernel of width
    0.25 on its cosine distance. The local model is a ridge regression, on the ``n_features`` that a lasso selects.

    A Captum method that takes a ``feature_mask`` removes whole features. The others get the continuous input, and the
    blank as their ``baselines``. For a function of your own, ``predict`` maps booleans ``(variants, features)`` to
    the target's values. Methods that remove features take at most 5,000 of them.

    Args:
        target: One for all examples, or a list. A class's or token's name, a class index or another of Captum's
            forms, a :class:`Versus`, a :class:`Tag`, a :class:`Token`, a :class:`Structured`, or a function
            ``(output, batch)``. The default is the prediction's margin over the runner-up.
        methods: A list, or a mapping from names of your choice. A method is ``"concepts"``, ``"balanced"``,
            ``"saliency"``, ``"gradient_x_input"``, ``"integrated_gradients"``, ``"lime"``, ``"omission"``,
            ``"random"``, a Captum class or instance, or a ``function(predict, features)``. Options go with it in a
            pair, as in ``("lime", {"n_samples": 5000, "n_features": 10})``. By default LIME draws 5 samples for
            each feature, and at least 300.
        removal: :class:`Substitutes` puts in a masked language model's words instead of the modality's blank.
        threshold: The decision flips when the target crosses it. For a model with one output and for a
            function, the default is 0.5 if the value is a probability, and otherwise 0.
        curve_steps: The most steps in a deletion or insertion curve. Switching points do not depend on it.
        batch_size: The most rows in one call of the model.

    Returns:
        A sequence with one result for each example. Its ``summary()`` has a row for each method.

    Example:
        >>> results = compare(concepts, ["not bad at all"])
        >>> results[0].features, results[0].scores["lime"].shape
        (['not', 'bad', 'at', 'all'], (4,))
        >>> leading_unit, share_deleted = results[0].units[0], results[0].switching_points["concepts"]
    """
    if curve_steps < 1:
        raise ValueError(f"curve_steps must be at least 1, not {curve_steps}.")
    fit, chosen = concepts.fitted, named_methods(methods)
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    targets = per_example(target, len(feed.examples))
    pairs = zip(with_removal(cases(fit, feed, targets, threshold), removal), targets, strict=True)
    results = Comparison(tuple(_compare(case, given, chosen, seed, curve_steps) for case, given in pairs))
    if threshold is None and all(map(_is_stuck_between_0_and_1, results)):
        require_known_threshold(fit.hook_point.model, feed.first(1), targets[0])
    return results
