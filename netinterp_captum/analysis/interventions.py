"""Changing units while the user runs the model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attributor import LayerConceptGraph
from ..base.tensors import at_least_float32
from ..capture.tap import Edit, editing
from ..fitting.fit import Fit
from ..units.collection import ConceptUnits
from ..units.dictionary import reconstruction, without
from ..units.scores import Scorer

SINK = 5


def _direction(units: ConceptUnits, unit: int) -> Tensor:
    """The unit's direction or, if it has none, the weights of its score, at length 1."""
    if (definition := units.definition(unit)) is not None:
        return definition.direction
    directions = units.directions
    if directions is None:
        assert isinstance(units.scorer, Scorer)
        directions = units.scorer.weights
    weights = directions[units[unit].index].float()
    return weights / weights.norm().clamp(min=1e-12)


def _by_unit(name: str, amounts: Mapping[int, float] | None) -> Mapping[int, float]:
    if not isinstance(amounts, Mapping | None):
        raise TypeError(f"{name} maps units to amounts, as in {name}={{7: 2.0}}, not {amounts!r:.60}.")
    if amounts and not np.isfinite(list(amounts.values())).all():
        raise ValueError(f"The amounts in {name} must be finite, not {dict(amounts)}.")
    return amounts or {}


def chosen_units(units: ConceptUnits, chosen: Any) -> Tensor:
    marked = torch.zeros(len(units), dtype=torch.bool)
    chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
    chosen = list(chosen) if isinstance(chosen, Iterable) else [chosen]
    if any(isinstance(each, bool | np.bool_) for each in chosen):
        if len(chosen) != len(units):
            raise ValueError(
                f"A mask needs one boolean for each of the {len(units)} units, not {len(chosen)}."
            )
        chosen = np.flatnonzero(chosen).tolist()
    for unit in chosen:
        marked[units[unit].index] = True
    return marked


def steered(fit: Fit, strengths: Mapping[int, float], typical: float | None) -> Edit:
    """A causal model parks its attention on a first row of many times the usual length. That one is left alone."""
    shift = sum(
        (x * _direction(fit.units, unit) for unit, x in strengths.items()), torch.zeros(fit.tap.width)
    )

    def edit(values: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(at_least_float32(values), dim=-1, keepdim=True)
        if typical and fit.tap.model.facts.task == "next_token":
            return values + (typical * (lengths < SINK * typical) * shift.to(lengths)).to(values)
        return values + ((typical or lengths) * shift.to(lengths)).to(values)

    return edit


@contextmanager
def intervene(
    concepts: LayerConceptGraph,
    *,
    remove: int | Iterable[int] = (),
    only: int | Iterable[int] | None = None,
    ablate: int | Iterable[int] = (),
    amplify: Mapping[int, float] | None = None,
    steer: Mapping[int, float] | None = None,
) -> Iterator[None]:
    """Change units at every position while you run the model as usual, ``generate`` included.

    Args:
        remove: Units whose parts, code times direction, are taken away. It changes nothing where they are silent.
        only: The layer becomes its offset and these units' parts, without the other units and the remainder.
        ablate: Units whose neurons are set to 0.
        amplify: ``{unit: factor}``: the unit's neurons are multiplied. A silent unit stays silent.
        steer: ``{unit: strength}``: the unit's direction is added, which wakes a silent unit too. At strength
            1 the addition is about as long as a row of the layer. A negative strength suppresses the unit.
            :func:`steering_curve` finds a strength.

    Example:
        >>> with intervene(language_concepts, remove=[0], steer={1: 0.5}):
        ...     tokens = language_model.generate(**tokenizer("the film was", return_tensors="pt"), max_new_tokens=5)
    """
    fit = concepts.fitted
    factors = torch.ones(len(fit.units))
    for unit, factor in _by_unit("amplify", amplify).items():
        factors[fit.units[unit].index] *= factor
    factors[chosen_units(fit.units, ablate)] = 0
    removed = chosen_units(fit.units, remove)
    kept = None if only is None else chosen_units(fit.units, only) & ~removed
    steer_rows = steered(fit, _by_unit("steer", steer), fit.row_length() if steer else 1.0)

    def edit(values: Tensor) -> Tensor:
        if kept is not None:
            values = reconstruction(fit.units.dictionary, values, kept)
        elif removed.any():
            values = without(fit.units.dictionary, values, removed)
        return steer_rows(without(fit.units.groups, values, 1 - factors) if (factors != 1).any() else values)

    with editing({fit.tap: edit}):
        yield
