"""The measures that a report lists for each unit, and sorts by."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.quality import evaluate
from ..concept_graph import LayerConceptGraph
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from ..units.collection import ConceptUnits
from .effects import Effects
from .pages import number

MAX_WIDTH = 4096
MIN_EXAMPLES = 20
MEANINGS = {
    "stability": "The correlation with the matching unit of a refit to half of the examples. Higher is better.",
    "redundancy": "The largest absolute correlation with another unit. Lower is better.",
}


@dataclass(frozen=True, eq=False)
class Measure:
    title: str
    meaning: str
    values: Sequence[float] | np.ndarray
    show: Callable[[Any], str] = number

    def of(self, unit: int) -> tuple[float | None, str]:
        value = np.asarray(self.values[unit]).item()
        return (value, self.show(value)) if np.isfinite(value) else (None, number(None))


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A user's table. If it has a row a unit, the unit's number is its first column."""

    table: pd.DataFrame
    by_unit: bool
    figures: dict[Any, float]  # Those of the whole layer.

    @classmethod
    def of(cls, table: pd.DataFrame | pd.Series, n_units: int) -> "Evaluation":
        if not isinstance(table, pd.DataFrame | pd.Series):
            raise TypeError(f"evaluation must be a DataFrame, not a {type(table).__name__}.")
        figures = {key: value for key, value in table.attrs.items() if isinstance(value, int | float)}
        table = pd.DataFrame(table)
        if table.index.name is not None or not pd.api.types.is_integer_dtype(table.index):
            table = table.rename_axis([name or "" for name in table.index.names]).reset_index()
        table = table.rename(columns=str)
        if "unit" not in table or not table.unit.is_unique:
            return cls(table, False, figures)
        if not table.unit.isin(range(n_units)).all():
            raise ValueError(
                f"The evaluation names units beyond the {n_units} of this fit. Evaluate this fit."
            )
        return cls(
            table.astype({"unit": int}).set_index("unit").reset_index().drop(columns="name", errors="ignore"),
            True,
            figures,
        )

    @property
    def rows(self) -> list[tuple[Any, ...]]:
        return list(self.table.itertuples(index=False, name=None))

    def measures(self, n_units: int) -> dict[str, Measure]:
        if not self.by_unit:
            return {}
        numbers = self.table.set_index("unit").select_dtypes("number").reindex(range(n_units))
        return {
            str(key): Measure(
                str(key).replace("_", " "),
                MEANINGS.get(str(key), "From the evaluation."),
                column.to_numpy(float, na_value=np.nan),
            )
            for key, column in numbers.items()
            if key not in ("size", "purity")
        }


def stability_is_cheap(concepts: LayerConceptGraph) -> bool:
    """Whether a second discovery can run on the kept activations at a fraction of the fit's cost."""
    fit = concepts.fitted
    if fit.recording is None or len(fit.recording.kept_examples) < MIN_EXAMPLES:
        return False
    return isinstance(fit.discovery, GraphCommunities | SVD) and fit.tap.width <= MAX_WIDTH


def measure_stability(concepts: LayerConceptGraph, show_progress: bool) -> Measure:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about measures that the report does not show.
        table = evaluate(concepts, resamples=1, show_progress=show_progress)
    return Measure("stability", MEANINGS["stability"], table.stability.to_numpy())


def basic_measures(units: ConceptUnits, effects: Effects | None) -> dict[str, Measure]:
    measures = {
        "size": Measure(
            "size", f"The number of the unit's {units.member_kind}s.", [len(u.members) for u in units]
        )
    }
    if effects is not None:
        meaning = "The size of the unit's mean effect, whichever its sign, averaged over the predictions."
        measures = {"importance": Measure("importance", meaning, effects.importance)} | measures
    if any(unit.label_counts for unit in units):
        meaning = "The commonest label's share of the unit's top examples."
        measures["purity"] = Measure("label purity", meaning, [u.purity for u in units], "{:.0%}".format)
    return measures
