"""The measures that a report lists for each unit, and sorts by."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..analysis.quality.measures import evaluate
from ..concept_graph import LayerConceptGraph
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from .effects import Effects
from .style import number

MAX_WIDTH, MIN_EXAMPLES = 4096, 20  # For stability to be measured by default.
MEANINGS = {
    "stability": "The correlation of its scores with those of its match in a second fit, on half of the examples.",
    "redundancy": "The largest absolute correlation with another unit. Lower is better.",
}


class Measure(NamedTuple):
    title: str
    meaning: str
    values: list[float]
    format: Callable[[Any], str] = number

    def of_unit(self, unit: int) -> tuple[float | None, str]:
        value = self.values[unit]
        return (value, self.format(value)) if np.isfinite(value) else (None, number(None))


def evaluation_table(evaluation: pd.DataFrame | pd.Series, n_units: int) -> pd.DataFrame:
    """A user's table, with its index in a column. If it has a row for each unit, the index is named "unit"."""
    if not isinstance(evaluation, pd.DataFrame | pd.Series):
        raise TypeError(f"evaluation must be a DataFrame, not a {type(evaluation).__name__}.")
    table = pd.DataFrame(evaluation)
    if table.index.name is not None or not pd.api.types.is_integer_dtype(table.index):
        table = table.rename_axis([name or "" for name in table.index.names]).reset_index()
    table = table.rename(columns=str)
    if "unit" in table and table.unit.is_unique:
        if not table.unit.isin(range(n_units)).all():
            raise ValueError(
                f"The evaluation names units beyond the {n_units} of this fit. Evaluate this fit."
            )
        table = table.astype({"unit": int}).set_index("unit").drop(columns="name", errors="ignore")
    table.attrs = {name: value for name, value in evaluation.attrs.items() if isinstance(value, int | float)}
    return table


def _is_stability_cheap(concepts: LayerConceptGraph) -> bool:
    """Whether a second discovery can run on the kept activations at a fraction of the fit's cost."""
    fit = concepts.fitted
    if fit.recording is None or len(fit.recording.kept_examples) < MIN_EXAMPLES:
        return False
    return isinstance(fit.discovery, GraphCommunities | SVD) and fit.hook_point.width <= MAX_WIDTH


def unit_measures(
    concepts: LayerConceptGraph,
    effects: Effects | None,
    table: pd.DataFrame | None,
    stability: bool | None,
    show_progress: bool | None,
) -> dict[str, Measure]:
    """The first is the one by which the list is sorted at the start."""
    units, measures = concepts.units, {}
    if effects is not None:
        meaning = "How much the unit adds to the output or takes from it, on average."
        measures["importance"] = Measure("importance", meaning, effects.importance.tolist())
    n_latents: list[float] = [len(unit.latents) for unit in units]
    # In a language model the units with most neurons are signs, and those with most latents are topics.
    if units.member_kind == "neuron" and units.has_directions and max(n_latents, default=0) > 1:
        measures["latents"] = Measure("latents", "The number of the unit's latents.", n_latents)
    sizes: list[float] = [len(unit.members) for unit in units]
    measures["size"] = Measure("size", f"The number of the unit's {units.member_kind}s.", sizes)
    if any(unit.label_counts for unit in units):
        meaning = "The share of the unit's top examples that have their commonest label."
        measures["purity"] = Measure(
            "label purity", meaning, [unit.purity for unit in units], "{:.0%}".format
        )
    if table is not None and table.index.name == "unit":
        numbers = table.select_dtypes("number").drop(columns=["size", "purity"], errors="ignore")
        for key, column in numbers.astype(float).reindex(range(len(units))).items():
            measures[key] = Measure(
                key.replace("_", " "), MEANINGS.get(key, "From the evaluation."), column.tolist()
            )
    if (
        units
        and "stability" not in measures
        and (_is_stability_cheap(concepts) if stability is None else stability)
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about measures that the report does not show.
            values = evaluate(concepts, resamples=1, show_progress=show_progress).stability.tolist()
        measures["stability"] = Measure("stability", MEANINGS["stability"], values)
    return measures
