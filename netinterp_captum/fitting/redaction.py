"""What a fit may pass on of the user's data, in a file or a report."""

from collections.abc import Callable
from dataclasses import replace

from ..units.collection import ConceptUnits
from ..units.excerpts import Prototype


def map_prototypes(units: ConceptUnits, change: Callable[[Prototype], Prototype]) -> ConceptUnits:
    """The units with every prototype changed. This is the only list of the places that hold prototypes."""
    changed = (
        replace(
            unit,
            prototypes=tuple(map(change, unit.prototypes)),
            quantiles={level: tuple(map(change, some)) for level, some in unit.quantiles.items()},
        )
        for unit in units
    )
    return replace(units, units=tuple(changed))


def without_examples(units: ConceptUnits) -> ConceptUnits:
    """Prototypes keep their index, score and position."""
    units = map_prototypes(units, lambda full: Prototype(full.index, full.score, position=full.position))
    definitions = tuple(replace(definition, trials=((), ())) for definition in units.definitions)
    return replace(units, definitions=definitions)
