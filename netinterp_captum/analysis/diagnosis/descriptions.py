"""A slice's rules in plain words, and with their thresholds."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ...fitting.fit import Fit
from ...fitting.latents import Latent
from .rules import Condition, Slice

MEASURES = ("scores", "has a code", "scores on average")  # In the order of the units' columns.
N_PROTOTYPES = 2


def concept_of(fit: Fit, condition: Condition) -> Any:
    """The unit or latent that the condition is on."""
    return (
        fit.latents[condition.column] if condition.is_latent else fit.units[condition.column % len(fit.units)]
    )


def numbered(kind: str, index: int, name: str) -> str:
    return name if name == f"{kind} {index}" else f"{kind} {index} {name!r}"


def _subject(fit: Fit, condition: Condition) -> str:
    concept = concept_of(fit, condition)
    return numbered("latent" if condition.is_latent else "unit", concept.index, concept.name)


def _measure(fit: Fit, condition: Condition) -> str:
    return "has a code" if condition.is_latent else MEASURES[condition.column // len(fit.units)]


def _exact(fit: Fit, conditions: Sequence[Condition]) -> str:
    return " and ".join(
        f"{_measure(fit, condition)} {'above' if condition.above else 'at most'} {condition.threshold:.3g}"
        for condition in conditions
    )


def _plain(fit: Fit, conditions: Sequence[Condition]) -> str:
    sides = {condition.above for condition in conditions}
    if len(sides) > 1:
        return "is neither strong nor weak"
    if all(condition.threshold == 0 and _measure(fit, condition) == "has a code" for condition in conditions):
        return "fires" if True in sides else "does not fire"
    return "is strong" if True in sides else "is weak"


def describe(fit: Fit, part: Slice, class_names: Sequence[Any]) -> dict[str, Any]:
    """The columns of ``Diagnosis.slices`` that say which examples belong."""
    rules, texts = part.rules, {}
    for column, predicate in (("description", _plain), ("rule", _exact)):
        clauses = []
        for rule in rules:
            phrases = [] if rule.label is None else [f"the label is {class_names[rule.label]}"]
            for subject, on_subject in groupby(rule.conditions, lambda condition: _subject(fit, condition)):
                phrases.append(f"{subject} {predicate(fit, list(on_subject))}")
            clauses.append(" and ".join(phrases))
        texts[column] = ", or ".join(dict.fromkeys(clauses))
    conditions = [condition for rule in rules for condition in rule.conditions]
    if part.marker is not None:
        texts["description"] += (
            f", or roughly where {_subject(fit, part.marker)} {_plain(fit, [part.marker])}"
        )
        conditions.insert(0, part.marker)
    latents = [condition.column for condition in conditions if condition.is_latent]
    concepts = [
        concept_of(fit, condition) for condition in sorted(conditions, key=lambda test: test == part.marker)
    ]
    units = [concept.unit if isinstance(concept, Latent) else concept.index for concept in concepts]
    labels = {rule.label for rule in rules}
    return texts | {
        "units": tuple(dict.fromkeys(unit for unit in units if unit is not None)),
        "latents": tuple(dict.fromkeys([*latents, *part.companions])),
        "label": None if len(labels) > 1 or rules[0].label is None else class_names[rules[0].label],
    }


def illustrate(fit: Fit, part: Slice) -> tuple[str, ...]:
    """For each concept of its first rule whose prototypes can be quoted, a line that does so. Then its companions."""
    lines: dict[str, None] = {}
    for condition in [part.marker] if part.marker else part.rules[0].conditions:
        prototypes = concept_of(fit, condition).prototypes
        quotes = [repr(str(prototype.excerpt)) for prototype in prototypes if prototype.excerpt.text]
        if quotes:
            lines[f"{_subject(fit, condition)} is strongest in {' and '.join(quotes[:N_PROTOTYPES])}"] = None
    if part.companions:
        numbers = ", ".join(map(str, sorted(part.companions)))
        others = f"Latents {numbers} fire" if len(part.companions) > 1 else f"Latent {numbers} fires"
        lines[f"{others} in nearly the same examples. If you erase this concept, erase all its latents."] = (
            None
        )
    return tuple(lines)
