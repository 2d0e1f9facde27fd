"""Units from what any method gives: a direction or a group of neurons for each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..base.tensors import unit_length
from ..dictionary import Dictionary
from ..dictionary.pursuit import MAX_LATENTS
from ..graph import DependencyGraph
from ..units.concept_units import ConceptUnits
from ..units.scores import Scorer
from .activations import Activations
from .dictionary_learning.growth import fixed_dictionary
from .partition import indicator

MEAN_ROWS = 16_384


def units_from_directions(activations: Activations, directions: Any) -> ConceptUnits:
    """A unit with one latent for each of the ``directions``, ``(units, neurons)``, in their order.

    A unit's score is the centred row's coordinate along its direction. Codes are sparse and never negative, so they
    cover one side of each direction.

    Example:
        >>> from netinterp_captum.discovery import Discovery
        >>> class FirstRows(Discovery):
        ...     def discover(self, activations):
        ...         rows = activations.sample()
        ...         return units_from_directions(activations, rows[:5] - rows.mean(0))
        >>> len(find_units(torch.randn(200, 12), FirstRows()))
        5
    """
    directions = torch.as_tensor(directions).detach().to("cpu", torch.float32)
    width = activations.moments.n_neurons
    if directions.shape[1:] != (width,) or not 1 <= len(directions) <= MAX_LATENTS:
        raise ValueError(
            f"directions must have the shape (units, {width}), with 1 to {MAX_LATENTS:,} units, not "
            f"{tuple(directions.shape)}."
        )
    if not (directions.isfinite().all() and directions.any(1).all()):
        raise ValueError("Every direction must be finite, and not all zeros. Leave the others out.")
    weights = unit_length(directions)
    scorer = Scorer(weights, -weights @ activations.sample(MEAN_ROWS).mean(0).cpu())
    return units_from_loadings(activations, weights.numpy(), scorer, largest_first=False)


def units_from_neurons(activations: Activations, groups: Sequence[Sequence[int]]) -> ConceptUnits:
    """A unit for each of the ``groups`` of neurons' indices, in their order. Its latents are those neurons.

    A unit's score is the mean activation inside it minus the mean outside.

    Example:
        >>> from netinterp_captum.discovery import Discovery
        >>> class Halves(Discovery):
        ...     def discover(self, activations):
        ...         return units_from_neurons(activations, [[0, 1], [2, 3]])
        >>> find_units(torch.randn(200, 5), Halves()).membership.tolist()
        [0, 0, 1, 1, -1]
    """
    membership = np.full(activations.moments.n_neurons, -1)
    for unit, group in enumerate(groups):
        neurons = np.asarray(group)
        are_indices = neurons.dtype.kind in "iu" and np.isin(neurons, np.flatnonzero(membership < 0)).all()
        if not (neurons.size and are_indices):
            raise ValueError(
                f"Group {unit} must list at least one of the neurons from 0 to {len(membership) - 1}, and none "
                "that is in an earlier group. For units that overlap, use units_from_directions."
            )
        membership[neurons] = unit
    return units_from_membership(activations, membership, mean_difference(membership), largest_first=False)


def mean_difference(membership: np.ndarray) -> Scorer:
    """The mean activation inside each unit minus the mean outside it."""
    inside = torch.from_numpy(indicator(membership))
    weights = inside / inside.sum(1, True) - (1 - inside) / (1 - inside).sum(1, True).clamp(min=1)
    return Scorer(weights, torch.zeros(len(weights)))


def units_from_membership(
    activations: Activations,
    membership: np.ndarray,
    scorer: Scorer,
    graph: DependencyGraph | None = None,
    largest_first: bool = True,
) -> ConceptUnits:
    """Units whose latents are their neurons. ``membership`` gives each neuron's unit, or -1."""
    is_signed = bool(activations.sample().min() < 0)
    neurons = Dictionary.of_membership(membership, scorer.n_units, is_signed)
    return ConceptUnits.from_membership(membership, scorer, graph, neurons, largest_first=largest_first)


def units_from_loadings(
    activations: Activations, loadings: np.ndarray, scorer: Scorer, largest_first: bool = True
) -> ConceptUnits:
    """Units whose directions are the ``loadings``, ``(units, neurons)``, turned the way in which their scores rise.

    Each live neuron goes to the unit on which it loads most, so that units can be ablated.
    """
    shares = np.abs(loadings) / np.maximum(np.linalg.norm(loadings, axis=1, keepdims=True), 1e-30)
    is_live = (activations.moments.std > 0) & shares.any(axis=0)
    membership = np.where(is_live, shares.argmax(axis=0), -1)
    directions = torch.from_numpy(np.array(loadings, np.float32, order="C"))
    if scorer.link == "linear":
        directions *= torch.where((directions * scorer.weights).sum(1, keepdim=True) < 0, -1, 1)
    fixed = fixed_dictionary(activations, scorer, directions, from_zero=scorer.link == "nonnegative")
    return ConceptUnits.from_membership(membership, scorer, None, *fixed, largest_first=largest_first)
