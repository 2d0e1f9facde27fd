"""What a comparison of explanation methods returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
import pandas as pd

from ..evaluation.faithfulness import DEGENERATE
from ..explain.findings import LeadingUnit
from ..units.excerpts import Excerpt


@dataclass(frozen=True, eq=False, repr=False)
class ExampleComparison:
    """Every method's explanation of one example. The mappings are keyed by method, in the order asked for.

    Attributes:
        example: The example as it was given.
        excerpt: The example as a whole, on which the scores are drawn.
        target: What is explained: a class index, or a short description.
        target_name: The class's name, if the model's ``config.id2label`` has it.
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
            ranking. None without ``"concepts"``, and for a fit without directions.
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
    excerpt: Excerpt = field(default_factory=Excerpt)
    remainder: np.ndarray | None = None

    @property
    def methods(self) -> list[str]:
        return list(self.scores)

    def to_dataframe(self) -> pd.DataFrame:
        """The scores: one row a feature, one column a method."""
        return pd.DataFrame(dict(self.scores), index=pd.Index(self.features, name="feature"))

    def by_unit(self) -> pd.DataFrame:
        """The scores of ``"concepts"``: one row a feature, one column a leading unit, and then any remainder."""
        if not self.units and self.remainder is None:
            raise ValueError(
                'This result has no units. Compare with "concepts" among the methods, on a fit with units.'
            )
        columns: dict[int | str, np.ndarray] = {unit.index: unit.scores for unit in self.units}
        columns |= {} if self.remainder is None else {"remainder": self.remainder}
        return pd.DataFrame(columns, index=pd.Index(self.features, name="feature")).rename_axis(
            columns="unit"
        )

    def agreement(self) -> pd.DataFrame:
        """Spearman's correlation between the methods' scores; NaN for a degenerate explanation."""
        return self.to_dataframe().corr(method="spearman")

    def summary(self) -> pd.DataFrame:
        """One row a method. The areas are the curves' mean heights, times ``direction``."""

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
        table = self.summary()[["switching_point", "calls", "flag"]]
        table["top_features"] = [
            ", ".join(self.features[i] for i in self.rankings[name][:3]) for name in self.scores
        ]
        title = f"Target {self.target_name or self.target} = {self.output:.3g}, {len(self.features)} features"
        units = [
            f"Unit {unit.index} {unit.name!r}".removesuffix(f" 'unit {unit.index}'")
            + f": {unit.contribution:+.3g}{self._strongest(unit.scores)}"
            for unit in self.units[:3]
        ]
        rest = (
            [] if self.remainder is None else [f"Outside the leading units{self._strongest(self.remainder)}"]
        )
        return "\n".join([title, table.round(3).to_string(), *units, *rest])

    def _strongest(self, scores: np.ndarray) -> str:
        best = [
            i for i in np.argsort(-abs(scores), kind="stable")[:3] if abs(scores[i]) > 0.2 * abs(scores).max()
        ]
        return ", from " * bool(best) + ", ".join(f"{self.features[i]} ({scores[i]:+.2g})" for i in best)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Sequence[ExampleComparison]):
    """A sequence of :class:`ExampleComparison`, one an example."""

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
        return pd.concat(dict(enumerate(each.summary() for each in self)), names=["example"]).reset_index()

    def summary(self) -> pd.DataFrame:
        """One row a method: means of the measures, and totals of the counts and the time.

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
        tables = pd.concat(each.agreement() for each in self)
        return tables.groupby(level=0, sort=False).mean()

    def __repr__(self) -> str:
        if len(self) < 2:
            return repr(self[0]) if self else "Comparison of no examples"
        return f"Comparison of {len(self)} examples\n{self.summary().round(3).to_string()}"
