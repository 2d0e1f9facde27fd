"""Changing units while the user runs the model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import at_least_float32, unit_length
from ..concept_graph import LayerConceptGraph
from ..fitting.fit import Fit
from ..fitting.latents import Latent
from ..model.tap import Edit, editing
from ..units.collection import ConceptUnits
from ..units.scores import Scorer
from .selection import Selection, UnitOrLatent, checked

SINK = 5


def _direction(units: ConceptUnits, item: UnitOrLatent) -> Tensor:
    """At length 1. A unit whose latents are its neurons is steered along the weights of its score."""
    item = checked(units, item)
    if isinstance(item, Latent):
        direction = item.direction
    elif definition := units.definition(item):
        direction = definition.direction
    elif units.directions is not None:
        direction = units.directions[item]
    else:
        assert isinstance(units.scorer, Scorer)
        direction = units.scorer.weights[item]
    return unit_length(direction.float())


def _by_unit(name: str, amounts: Mapping[Any, float] | None) -> Mapping[Any, float]:
    if not isinstance(amounts, Mapping | None):
        raise TypeError(f"{name} maps units to amounts, as in {name}={{7: 2.0}}, not {amounts!r:.60}.")
    if amounts and not np.isfinite(list(amounts.values())).all():
        raise ValueError(f"The amounts in {name} must be finite, not {dict(amounts)}.")
    return amounts or {}


def steered(fit: Fit, strengths: Mapping[Any, float], typical: float | None) -> Edit:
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
    remove: UnitOrLatent | Iterable[UnitOrLatent] = (),
    only: UnitOrLatent | Iterable[UnitOrLatent] | None = None,
    ablate: UnitOrLatent | Iterable[UnitOrLatent] = (),
    amplify: Mapping[Any, float] | None = None,
    steer: Mapping[Any, float] | None = None,
) -> Iterator[None]:
    """Change units at every position while you run the model as usual, ``generate`` included.

    Wherever a unit's number stands, one of ``concepts.latents`` may. Ablating or amplifying a latent scales its part.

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
    units, latents = fit.units, fit.units.dictionary.per_latent()
    unit_factors, latent_factors = torch.ones(len(units)), torch.ones(len(latents))
    ablated = [(item, 0.0) for item in Selection.of(units, ablate).items]
    for item, factor in (*_by_unit("amplify", amplify).items(), *ablated):
        if isinstance(item := checked(units, item), Latent):
            latent_factors[item.index] *= factor
        else:
            unit_factors[item] *= factor
    latent_factors[Selection.of(units, remove).latent_mask] = 0
    kept = None if only is None else Selection.of(units, only).latent_mask * latent_factors
    steer_rows = steered(fit, _by_unit("steer", steer), fit.row_length() if steer else 1.0)

    def edit(values: Tensor) -> Tensor:
        if kept is not None:
            values = latents.reconstruction(values, kept)
        elif (latent_factors != 1).any():
            values = latents.without(values, 1 - latent_factors)
        if (unit_factors != 1).any():
            values = units.groups.without(values, 1 - unit_factors)
        return steer_rows(values)

    with editing({fit.tap: edit}):
        yield
