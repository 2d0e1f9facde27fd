"""Everything that a page says about one unit or latent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..analysis.latents import LatentSummary
from ..units.collection import ConceptUnit
from ..units.excerpts import Prototype
from ..units.naming import placeholder_name
from .labels import Legend
from .pictures import Album
from .specimens import Specimen, latent_specimen, specimens

N_LABELS = 6


@dataclass(frozen=True)
class Shown:
    prototype: Prototype
    specimen: Specimen


@dataclass(frozen=True, eq=False)
class LatentCard:
    index: int
    name: str
    top: Sequence[Shown]

    @classmethod
    def of(cls, latent: LatentSummary) -> "LatentCard":
        top = [Shown(prototype, latent_specimen(prototype, latent.name)) for prototype in latent.prototypes]
        return cls(latent.index, latent.name, top)


@dataclass(frozen=True, eq=False)
class Card:
    unit: ConceptUnit
    legend: Legend
    top: Sequence[Shown]
    lower: dict[float, Sequence[Shown]]

    @classmethod
    def of(cls, unit: ConceptUnit, legend: Legend, album: Album, k: int | None = None) -> "Card":
        """With ``k``, only that many top prototypes and none from lower down."""

        def shown(prototypes: Sequence[Prototype]) -> Sequence[Shown]:
            return list(map(Shown, prototypes, specimens(unit, prototypes, album)))

        lower = {quantile: shown(some) for quantile, some in unit.quantiles.items() if some and k is None}
        return cls(unit, legend, shown(unit.prototypes[:k]), lower)

    @property
    def name(self) -> str:
        return self.legend.unit_name(self.unit)

    @property
    def is_named(self) -> bool:
        return self.name != placeholder_name(self.unit.index)

    @property
    def labels(self) -> list[tuple[str, float, str]]:
        """The commonest labels' names, shares and colours."""
        counts = self.unit.label_counts
        common = sorted(counts, key=counts.__getitem__, reverse=True)[:N_LABELS]
        total = sum(counts.values())
        return [(self.legend.name(each), counts[each] / total, self.legend.colour(each)) for each in common]

    @property
    def keywords(self) -> str:
        """What a search finds first. It looks in the examples too."""
        peaks = [each.excerpt.word or "" for each in self.unit.prototypes]
        labels = [name for name, share, _ in self.labels if share >= 0.5]
        return " ".join(dict.fromkeys([self.name, *self.unit.top_words, *peaks, *labels]))

    @property
    def histogram(self) -> list[tuple[float, bool]]:
        """Each bar's height, on a square-root scale that keeps the rare high scores in sight, and whether
        prototypes lie in it."""
        assert self.unit.histogram is not None
        counts, edges = self.unit.histogram
        least = min((each.score for each in self.unit.prototypes), default=math.inf)
        return [(math.sqrt(n / counts.max()), end > least) for n, end in zip(counts, edges[1:], strict=True)]
