"""What a page shows of one unit."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ..units.concept_units import ConceptUnit
from .examples import ImageCache, PrototypeRow, unit_prototypes
from .legend import Legend

N_LABELS = 6


@dataclass(frozen=True, eq=False)
class UnitView:
    """With ``k``, it has only that many top prototypes."""

    unit: ConceptUnit
    legend: Legend
    cache: ImageCache
    k: int | None = None

    @cached_property
    def name(self) -> str:
        return self.legend.unit_name(self.unit)

    @cached_property
    def top(self) -> PrototypeRow:
        return unit_prototypes(self.unit, self.unit.prototypes[: self.k], self.cache)

    @cached_property
    def by_quantile(self) -> dict[float, PrototypeRow]:
        rows = self.unit.quantiles.items()
        return {quantile: unit_prototypes(self.unit, row, self.cache) for quantile, row in rows if row}

    @property
    def label_shares(self) -> dict[object, float]:
        counts = Counter(self.unit.label_counts)
        return {label: count / counts.total() for label, count in counts.most_common(N_LABELS)}

    @property
    def keywords(self) -> str:
        """What a search finds first. It looks in the examples too."""
        peaks = [prototype.excerpt.word or "" for prototype in self.unit.prototypes]
        labels = [self.legend.label_name(label) for label, share in self.label_shares.items() if share >= 0.5]
        return " ".join(dict.fromkeys([self.name, *self.unit.top_words, *peaks, *labels]))
