"""Fits and diagnoses as a report shows them: with only the part of each example that the model was given."""

from collections.abc import Sequence
from dataclasses import replace

from ..concept_graph import LayerConceptGraph
from ..io.redaction import Redactor, all_prototypes
from ..units.excerpts import Prototype
from .diagnosis import Diagnosis, Mistake


def has_examples(concepts: LayerConceptGraph) -> bool:
    return any(prototype.example is not None for prototype in all_prototypes(concepts.units))


def page_redactor(concepts: LayerConceptGraph) -> Redactor:
    """It remembers each example by its index, so it serves one data set, and each prototype passes it only once."""
    return Redactor(concepts.fitted.modality, for_page=True)


def redacted_fit(concepts: LayerConceptGraph, redactor: Redactor) -> LayerConceptGraph:
    return concepts._holding(replace(concepts.fitted, units=redactor.units(concepts.units)))


def redacted_diagnosis(diagnosis: Diagnosis, concepts: LayerConceptGraph) -> Diagnosis:
    redactor = page_redactor(concepts)

    def redacted(mistakes: Sequence[Mistake]) -> tuple[Mistake, ...]:
        shown = (redactor.prototype(Prototype(x.index, 0.0, x.example, excerpt=x.excerpt)) for x in mistakes)
        return tuple(
            replace(mistake, example=given.example, excerpt=given.excerpt)
            for mistake, given in zip(mistakes, shown, strict=True)
        )

    return replace(
        diagnosis, mistakes=tuple(map(redacted, diagnosis.mistakes)), surest=redacted(diagnosis.surest)
    )
