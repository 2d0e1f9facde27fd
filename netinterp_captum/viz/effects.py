"""The units' effects on the output, named and scaled for a page."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis.effects import MeanEffects
from .labels import Legend
from .pages import counted

N_SHOWN = 6
N_CLASSES = 12


@dataclass(frozen=True, eq=False)
class Effects:
    """``values`` is ``(units, outputs)``, and ``counts`` has the predictions behind each of its columns."""

    values: np.ndarray
    outputs: list[str]
    counts: np.ndarray
    has_classes: bool
    examples: str

    @classmethod
    def named(cls, found: MeanEffects, legend: Legend, target: Any, on_prototypes: bool) -> "Effects":
        single = legend.class_name(target) if isinstance(target, int) else "the output"
        source = "drawn from the units' prototypes" if on_prototypes else "of the data"
        return cls(
            np.stack(list(found.means.values()), 1),
            list(map(legend.class_name, found.means)) if found.has_classes else [single],
            np.array([found.counts[each] for each in found.means]),
            found.has_classes,
            f"{counted(found.n_examples, 'example')} {source}",
        )

    @property
    def importance(self) -> np.ndarray:
        return np.asarray(abs(self.values) @ self.counts / self.counts.sum())

    def of(self, unit: int) -> list[tuple[str, float, float]]:
        """The outputs that the unit moves most, from most raised to most lowered, with each bar's length."""
        row, strongest = self.values[unit], abs(self.values).max(1)
        # A weak unit's bars stay short, but one outstanding unit does not flatten all the others'.
        scale = max(strongest[unit], np.quantile(strongest, 0.9)) or 1
        shown = sorted(np.argsort(-abs(row))[:N_SHOWN], key=row.__getitem__, reverse=True)
        return [(self.outputs[column], float(row[column]), row[column] / scale) for column in shown]

    def leaders(self) -> list[tuple[str, list[tuple[int, float]]]]:
        """For the commonest outputs, the units that raise each most."""
        limit = N_CLASSES if len(self.outputs) <= N_CLASSES else N_CLASSES // 2
        leaders = []
        for column in sorted(np.lexsort((-self.values.max(0), -self.counts))[:limit]):
            values = self.values[:, column]
            best = np.argsort(-values)[: N_SHOWN if len(self.outputs) <= 4 else N_SHOWN // 2].tolist()
            leaders.append((self.outputs[column], [(i, float(values[i])) for i in best if values[i] > 0]))
        return leaders

    def champions(self) -> list[int]:
        """Each output's leading unit, and then all by their importance."""
        return [
            *(units[0][0] for _, units in self.leaders() if units),
            *np.argsort(-self.importance).tolist(),
        ]

    @property
    def method(self) -> str:
        what = "The unit's share in the ledger of"
        if not self.has_classes:
            return f"{what} {self.outputs[0]}, averaged over {self.examples}."
        return f"{what} a class's score, averaged over the predictions of that class in {self.examples}."
