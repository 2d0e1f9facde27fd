"""The names and colours of labels, classes and units, which are the same in every plot and page."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..analysis.comparison import ExampleComparison
from ..base.classes import configured_names
from ..base.labels import as_text
from ..concept_graph import LayerConceptGraph
from ..units.class_names import RAISES, SHARED
from ..units.concept_units import ConceptUnit, ConceptUnits
from ..units.naming import SLASH, placeholder_name
from .style import COLOURS, GREY, shorten

NUMBERING = re.compile(r" (#\d+|\(\d+\))$")  # What makes a name unique. Older saved fits have brackets.
BY_CLASSES = "mostly on "  # How the name of a latent starts if it comes from classes or labels.
MIN_PURITY = (
    0.7  # For a unit to take its label's colour. Between two labels, a smaller share is often chance.
)

Source = LayerConceptGraph | ConceptUnits
ClassNames = Sequence[Any] | Mapping[Any, Any] | None


def units_of(source: Source) -> ConceptUnits:
    if not isinstance(source, Source):
        raise TypeError(f"Pass a fitted LayerConceptGraph or its .units, not a {type(source).__name__}.")
    return source if isinstance(source, ConceptUnits) else source.units


def _label_colours(units: Sequence[ConceptUnit]) -> dict[Hashable, str]:
    """Only the labels that lead most units get a colour."""
    totals = sum((Counter(unit.label_counts) for unit in units), Counter[Hashable]())
    n_led = Counter(unit.label for unit in units if unit.purity >= MIN_PURITY)
    if len(totals) > 4 * len(COLOURS):  # Ten colours among hundreds of labels would only mislead.
        chosen = [label for label, count in n_led.most_common(len(COLOURS)) if count > 1]
    else:
        chosen = sorted(totals, key=lambda label: (-n_led[label], -totals[label]))[: len(COLOURS)]
    return dict(zip(sorted(chosen, key=str), COLOURS, strict=False))


@dataclass(frozen=True)
class Legend:
    """``class_names`` are the names to show, by class number, and ``model_names`` are those that the fit used."""

    class_names: Mapping[Any, str] = field(default_factory=dict)
    colours: Mapping[Hashable, str] = field(default_factory=dict)
    model_names: Mapping[Any, str] = field(default_factory=dict)
    labels_are_classes: bool = True

    @classmethod
    def of(cls, source: Source | Sequence[ConceptUnit], class_names: ClassNames = None) -> "Legend":
        if isinstance(class_names, str):
            raise TypeError("class_names must be a list or a mapping of names, not one string.")
        names = model_names = {}
        if isinstance(source, LayerConceptGraph):
            names = model_names = configured_names(source.fitted.hook_point.model.class_labels)
            source = source.units
        label_names = source[0].label_names if len(source) else None
        if not names and label_names:  # Without the model, only the names of the fitted labels are known.
            names = model_names = {
                label: name for label, name in label_names.items() if name != f"class {label}"
            }
        if class_names is not None:
            pairs = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
            names = {key: str(name) for key, name in pairs}
        return cls(names, _label_colours(source), model_names, class_names is not None or label_names != {})

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """From what a fit calls a class to what is shown."""
        return {
            self.model_names.get(index, f"class {index}"): name for index, name in self.class_names.items()
        }

    def label_name(self, label: Hashable) -> str:
        if self.labels_are_classes and label in self.class_names:
            return self.class_names[label]
        return f"{label:.4g}" if isinstance(label, float) else as_text(label)

    def label_phrase(self, label: Hashable) -> str:
        """The label's name, for places where a bare number would be taken for a count or for a unit's."""
        name = self.label_name(label)
        return f"label {label}" if type(label) is int and name == str(label) else name

    def target_name(self, target: Any) -> str:
        """A class's number or a target's description, with the names of the classes."""
        if isinstance(target, int):
            return self.class_names.get(target, f"class {target}")
        return " over ".join(self._renamed.get(part, part) for part in str(target).split(" over "))

    def compared_target(self, result: ExampleComparison) -> str:
        """What a comparison explains. For a margin, its ``target`` is only the first class."""
        is_one_class = isinstance(result.target, int) and " over " not in (result.target_name or "")
        if is_one_class and result.target in self.class_names:
            return self.class_names[result.target]
        return self.target_name(result.target_name or result.target)

    def unit_name(self, unit: ConceptUnit) -> str:
        """A unit that is named after class numbers gets the classes' names."""
        names = {str(prototype.label): self.label_phrase(prototype.label) for prototype in unit.prototypes}
        names |= self._renamed
        stem = NUMBERING.sub("", unit.name)
        parts = stem.split(SLASH)
        if unit.top_words or not all(part in names for part in parts):
            return unit.name
        return SLASH.join(names[part] for part in parts) + unit.name[len(stem) :]

    def latent_name(self, name: str) -> str:
        """A latent that is named after class numbers gets the classes' names."""
        opening, raises, raised = name.partition(RAISES)
        if raises and opening in ("", f"{SHARED}; "):
            return opening + RAISES + self._renamed.get(raised, raised)
        if not name.startswith(BY_CLASSES):
            return name
        names = {str(index): text for index, text in self.class_names.items()} | self._renamed
        return BY_CLASSES + SLASH.join(
            names.get(part, part) for part in name.removeprefix(BY_CLASSES).split(SLASH)
        )

    def concept_name(self, name: str) -> str:
        """A unit's or latent's name without the number that only makes it unique, and with the classes' names."""
        parts = NUMBERING.sub("", self.latent_name(name)).split(SLASH)
        are_classes = all(part in self._renamed for part in parts)
        return SLASH.join(self._renamed[part] if are_classes else part for part in parts)

    def numbered(self, unit: ConceptUnit, length: float, form: str = "{name}  {index}") -> str:
        """The name beside the number. An unnamed unit gives its number once."""
        name = self.unit_name(unit)
        if name == placeholder_name(unit.index):
            return name
        return form.format(name=shorten(name, length), index=unit.index)

    def promoted(self, unit: ConceptUnit) -> list[str]:
        return [self._renamed.get(name, name.strip() or repr(name)) for name in unit.promotes]

    def label_colour(self, label: Hashable) -> str:
        return self.colours.get(label, GREY)

    def unit_colour(self, unit: ConceptUnit) -> str:
        return self.label_colour(unit.label) if unit.purity >= MIN_PURITY else GREY

    def colour_key(self, units: Sequence[ConceptUnit]) -> dict[str, str]:
        """What the colours of these units mean, as ``{name: colour}``."""
        used = {self.unit_colour(unit) for unit in units}
        key = {self.label_phrase(label): colour for label, colour in self.colours.items() if colour in used}
        if key and GREY in used:
            key["mixed or other"] = GREY
        return key
