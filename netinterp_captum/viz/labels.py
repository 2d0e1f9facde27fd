"""Names and colours of labels and classes, the same in every plot and page."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..analysis.results import ExampleComparison
from ..base.classes import configured_names
from ..base.labels import as_text
from ..concept_graph import LayerConceptGraph
from ..units.collection import ConceptUnit, ConceptUnits
from ..units.naming import placeholder_name

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness, then three of Tol's.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442"),
    *("#882255", "#6655bb", "#999933"),
)
GREY = "#a9afb8"
FOR, AGAINST = "#f59a23", "#3d96dc"
BY_CLASSES = "mostly on "  # How the name of a latent starts if it comes from classes or labels.
PURE = 0.7  # Between two labels, a smaller share is often chance.

Source = LayerConceptGraph | ConceptUnits
ClassNames = Sequence[Any] | Mapping[Any, Any] | None


def units_of(source: Source) -> ConceptUnits:
    if not isinstance(source, Source):
        raise TypeError(f"Pass a fitted LayerConceptGraph or its .units, not a {type(source).__name__}.")
    return source if isinstance(source, ConceptUnits) else source.units


def model_config(concepts: LayerConceptGraph) -> Any:
    return getattr(concepts.fitted.tap.model.root, "config", None)


@dataclass(frozen=True)
class Legend:
    """``names`` are for class numbers. Only the labels that lead most units have a colour."""

    names: Mapping[Any, str]
    colours: Mapping[Hashable, str]
    configured: Mapping[Any, str] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source | Sequence[ConceptUnit], class_names: ClassNames = None) -> "Legend":
        if isinstance(class_names, str):
            raise TypeError("class_names must be a list or a mapping of names, not one string.")
        names = own = configured_names(model_config(source)) if isinstance(source, LayerConceptGraph) else {}
        if class_names is not None:
            pairs = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
            names = {key: str(name) for key, name in pairs}
        units = source.units if isinstance(source, LayerConceptGraph) else source
        totals = sum((Counter(unit.label_counts) for unit in units), Counter[Hashable]())
        leading = Counter(unit.label for unit in units if unit.purity >= PURE)
        if len(totals) > 4 * len(COLOURS):  # Ten colours among hundreds of labels would only mislead.
            chosen = [label for label, count in leading.most_common(len(COLOURS)) if count > 1]
        else:
            chosen = sorted(totals, key=lambda label: (-leading[label], -totals[label]))[: len(COLOURS)]
        return cls(names, dict(zip(sorted(chosen, key=str), COLOURS, strict=False)), own)

    @property
    def _renamed(self) -> dict[str, str]:
        """From what a fit calls a class to what the page does."""
        return {self.configured.get(index, f"class {index}"): name for index, name in self.names.items()}

    def name(self, label: Hashable) -> str:
        if isinstance(label, float) and label not in self.names:
            return f"{label:.4g}"
        return self.names.get(label, as_text(label))

    def phrase(self, label: Hashable) -> str:
        """The name where a bare number would be taken for a count or for a unit's own."""
        return f"label {label}" if type(label) is int and label not in self.names else self.name(label)

    def class_name(self, target: Any) -> str:
        return (
            self.names.get(target, f"class {target}")
            if isinstance(target, int)
            else self.in_words(str(target))
        )

    def in_words(self, target: str) -> str:
        """A target's description, with the page's names for the classes."""
        return " over ".join(self._renamed.get(part, part) for part in target.split(" over "))

    def target_name(self, result: ExampleComparison) -> str:
        unnamed = isinstance(result.target, int) and result.target not in self.names
        if unnamed and result.target_name not in (None, f"LABEL_{result.target}"):
            return str(result.target_name)
        return self.class_name(result.target)

    def colour(self, label: Hashable) -> str:
        return self.colours.get(label, GREY)

    def unit_colour(self, unit: ConceptUnit) -> str:
        return self.colour(unit.label) if unit.purity >= PURE else GREY

    def unit_name(self, unit: ConceptUnit) -> str:
        """A unit that is named after class numbers gets the classes' names."""
        known = {str(each.label): self.phrase(each.label) for each in unit.prototypes}
        known |= self._renamed
        stem = re.sub(r" \(\d+\)$", "", unit.name)
        parts = stem.split(" / ")
        if unit.top_words or not all(part in known for part in parts):
            return unit.name
        return " / ".join(known[part] for part in parts) + unit.name[len(stem) :]

    def latent_name(self, name: str) -> str:
        """A latent that is named after classes gets the page's names for them."""
        if not name.startswith(BY_CLASSES):
            return name
        known = {str(index): text for index, text in self.names.items()} | self._renamed
        parts = name.removeprefix(BY_CLASSES).split(" / ")
        return BY_CLASSES + " / ".join(known.get(part, part) for part in parts)

    def numbered(self, unit: ConceptUnit, length: int, form: str = "{name}  {index}") -> str:
        """The name beside the number. An unnamed unit gives its number once."""
        name = self.unit_name(unit)
        return (
            name
            if name == placeholder_name(unit.index)
            else form.format(name=shorten(name, length), index=unit.index)
        )

    def promoted(self, unit: ConceptUnit) -> list[str]:
        return [self._renamed.get(each, each.strip() or repr(each)) for each in unit.promotes]

    def key(self, units: Sequence[ConceptUnit]) -> dict[str, str]:
        """What the colours of these units mean: ``{caption: colour}``."""
        used = {self.unit_colour(unit) for unit in units}
        key = {self.phrase(label): colour for label, colour in self.colours.items() if colour in used}
        return key | ({"mixed or other": GREY} if key and GREY in used else {})


def shorten(text: str, length: int) -> str:
    """One line of at most ``length`` characters."""
    text = " ".join(text.split())
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"
