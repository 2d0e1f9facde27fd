"""The units' effects on the output, measured for a report and ranked for its bar charts."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis.reporting.measurements import NoClasses, measure_effects
from ..analysis.sharing import has_examples
from ..base.failures import is_model_failure
from ..concept_graph import LayerConceptGraph
from .legend import Legend
from .style import counted

N_BARS, N_CLASSES = 6, 12


@dataclass(frozen=True, eq=False)
class Effects:
    """``values`` is ``(units, outputs)``, and ``counts`` has the predictions behind each of its columns."""

    values: np.ndarray
    outputs: list[str]
    counts: np.ndarray
    has_classes: bool

    @property
    def importance(self) -> np.ndarray:
        return np.average(abs(self.values), axis=1, weights=self.counts)

    def of_unit(self, unit: int) -> list[tuple[str, float, float]]:
        """The outputs that the unit moves most, from most raised to most lowered, with each bar's length."""
        row, strongest = self.values[unit], abs(self.values).max(1)
        # A weak unit's bars stay short, but one outstanding unit does not flatten all the others'.
        scale = max(strongest[unit], np.quantile(strongest, 0.9)) or 1
        shown = sorted(np.argsort(-abs(row))[:N_BARS], key=row.__getitem__, reverse=True)
        return [(self.outputs[column], float(row[column]), row[column] / scale) for column in shown]

    def leaders(self) -> list[tuple[str, list[tuple[int, float]]]]:
        """For the commonest outputs, the units that raise each most."""
        n_outputs = N_CLASSES if len(self.outputs) <= N_CLASSES else N_CLASSES // 2
        leaders = []
        for column in sorted(np.lexsort((-self.values.max(0), -self.counts))[:n_outputs]):
            values = self.values[:, column]
            best = np.argsort(-values)[: N_BARS if len(self.outputs) <= 4 else N_BARS // 2].tolist()
            leaders.append((self.outputs[column], [(i, float(values[i])) for i in best if values[i] > 0]))
        return leaders

    def ranked_units(self) -> list[int]:
        """Each output's leading unit, and then all the units by their importance."""
        return [units[0][0] for _, units in self.leaders() if units] + np.argsort(-self.importance).tolist()


def report_effects(
    concepts: LayerConceptGraph,
    legend: Legend,
    data: Any,
    target: Any,
    extra: Any,
    show_progress: bool | None,
) -> tuple[Effects | None, str]:
    """The effects and how they were measured, or None and why they were not."""
    if data is None and not has_examples(concepts):
        return None, "Not measured: the fit holds no examples. Pass data= to write_report."
    try:
        measured = measure_effects(concepts.fitted, data, target, extra, show_progress)
    except NoClasses as error:
        return None, f"Not measured: {error}. Pass target= to write_report."
    except (ValueError, TypeError, RuntimeError) as error:
        if data is not None or target is not None or not is_model_failure(error):
            raise
        warnings.warn(
            f"The report leaves out the units' effects, because the model failed on the prototypes: {error} "
            "Pass data=, or effects=False to silence this.",
            stacklevel=3,
        )
        return None, f"Not measured: {error}"
    if measured.has_classes:
        outputs = [legend.target_name(index) for index in measured.means]
        average = "the predicted class's score, averaged for each class over"
    else:
        outputs = [legend.target_name(target) if isinstance(target, int | str) else "the output"]
        average = f"{outputs[0]}, averaged over"
    counts = np.array([measured.counts[index] for index in measured.means])
    effects = Effects(np.stack(list(measured.means.values()), 1), outputs, counts, measured.has_classes)
    source = "drawn from the units' top examples" if data is None else "of the data"
    return (
        effects,
        f"Each bar is what a unit adds to {average} {counted(measured.n_examples, 'example')} {source}.",
    )
