"""This package's rankings of features: ``"balanced"``, and ``"concepts"``, which goes through the leading units."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..base.errors import require_choice
from ..evaluation.faithfulness import MIN_JUDGED, deletion_order
from ..modalities import Images
from ..units.excerpts import Prototype
from .case import Case
from .feature_maps import Stop, blanked_copies, input_maps, straight_path
from .games import omission, require_few_players
from .shares import Shares

MAX_UNITS = 10
LITTLE = 0.5  # of what passes outside the leading units
NO_GRADIENT = "no usable gradient, so scored by omission"


@dataclass(frozen=True, eq=False)
class LeadingUnit:
    """One of the units that matter most to a prediction.

    Attributes:
        index: Its place in ``concepts.units``.
        contribution: Its share in the target, by one gradient: its part of the layer times the gradient there.
        scores: ``(features,)``: what each feature adds to the target through this unit alone.
    """

    index: int
    name: str
    contribution: float
    scores: np.ndarray = field(repr=False)
    prototypes: tuple[Prototype, ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Finding:
    """``scores`` is ``(features,)``. A method that works through ``units`` names them, and has a ``remainder``.

    ``flags`` are the method's doubts. ``is_complete`` promises that the scores sum to the target's change from the
    blank, which ``compare`` checks.
    """

    scores: np.ndarray
    units: tuple[LeadingUnit, ...] = ()
    remainder: np.ndarray | None = None
    flags: tuple[str, ...] = ()
    is_complete: bool = False


def _rule_flags(unknown: list[str]) -> tuple[str, ...]:
    return (f"has no rule for {', '.join(unknown)}",) if unknown else ()


def by_omission(case: Case, signed: bool = True) -> Finding:
    """What stands in for a gradient that would miss part of the model."""
    scores = omission(case.feature_game()) if case.n_features else np.zeros(0)
    return Finding(scores if signed else abs(scores), flags=(NO_GRADIENT,))


def by_balanced(case: Case, seed: int, n_samples: int = 1) -> Finding:
    if not case.has_gradient():
        return by_omission(case)
    (scores,), unknown = input_maps(case, blanked_copies(case, seed, n_samples))
    return Finding(scores, flags=_rule_flags(unknown))


def by_concepts(
    case: Case,
    seed: int,
    n_units: int = MAX_UNITS,
    n_steps: int | None = None,
    maps: str = "auto",
    n_samples: int = 1,
) -> Finding:
    """The leading units' shares, traced to the features by the input's gradient, by position or by removal."""
    if not 1 <= n_units <= MAX_UNITS:
        raise ValueError(f"n_units must be from 1 to {MAX_UNITS}, not {n_units}.")
    require_choice("maps", maps, ("auto", "input"))
    if not case.has_gradient(at_layer=True):
        return by_omission(case)
    units, contributions = case.fit.units, None

    def leading_shares(rows: Tensor, gradient: Tensor) -> Tensor:
        """``(leaders + 1, batch, *positions)``, with the whole layer last. The first row seen chooses the leaders."""
        nonlocal contributions
        shares = Shares.at(units.dictionary, rows, gradient)
        if contributions is None:
            totals = shares.totals[0].detach().cpu().double().numpy()
            contributions = {
                unit: totals[unit] for unit in deletion_order(abs(totals))[:n_units].tolist() if totals[unit]
            }
        return torch.cat(
            [shares.units[..., list(contributions)].movedim(-1, 0), (rows * gradient).sum(-1)[None]]
        )

    flags: tuple[str, ...] = ()
    if maps == "auto" and _has_fine_grid(case):
        feature_maps = _maps_by_position(case, leading_shares)
    elif case.has_gradient():
        stops: Iterable[Stop] = blanked_copies(case, seed, n_samples)
        if n_steps is not None:  # The example itself comes first, with no weight, to choose the leaders.
            intact = case.ends()[1]
            stops = chain([Stop(case.batch, intact, torch.zeros_like(intact))], straight_path(case, n_steps))
        gradient = "balanced" if n_steps is None else "plain"
        feature_maps, unknown = input_maps(case, stops, gradient, lambda *layer: leading_shares(*layer)[:-1])
        flags = _rule_flags(unknown)
    else:
        feature_maps, flags = _maps_by_removal(case, leading_shares), (NO_GRADIENT,)

    assert contributions is not None
    leaders = tuple(
        LeadingUnit(unit, units[unit].name, float(contribution), scores, units[unit].prototypes)
        for (unit, contribution), scores in zip(contributions.items(), feature_maps[:-1], strict=True)
    )
    scores = feature_maps[:-1].sum(0)
    remainder = feature_maps[-1] - scores
    if len(scores) >= MIN_JUDGED and abs(scores).sum() < LITTLE * abs(remainder).sum():
        flags += ("mostly outside the units",)
    return Finding(scores, leaders, remainder, flags)


def _has_fine_grid(case: Case) -> bool:
    """Whether the example is a picture, and the layer a grid with a cell or more for each region."""
    if not (isinstance(case.removal, Images) and case.hook_point.ndim == 4):
        return False
    case.meter.forward += 1
    return case.hook_point.read(case.batch)[0].shape[1:-1].numel() >= case.n_features


def _maps_by_position(case: Case, shares_at: Callable[[Tensor, Tensor], Tensor]) -> np.ndarray:
    """The shares' change from the blank picture's, over each region. It is far less noisy than the pixels' gradient."""
    rows, gradient = case.layer_gradients("balanced")
    case.meter.forward += 1
    cells = shares_at(rows, gradient) - shares_at(case.hook_point.read(case.blank())[0].to(rows), gradient)
    picture = case.batch.inputs[case.batch.main][0]
    stretched = interpolate(cells, picture.shape[1:]) * cells.shape[2:].numel() / picture.numel()
    return np.array([case.per_feature(plane.expand_as(picture)) for plane in stretched])


def _maps_by_removal(case: Case, shares_at: Callable[[Tensor, Tensor], Tensor]) -> np.ndarray:
    """What the shares lose when each feature goes."""
    require_few_players(case.n_features)
    rows, gradient = case.layer_gradients("balanced")
    intact = shares_at(rows, gradient)
    maps = np.zeros((len(intact), case.n_features))
    for feature, keep in enumerate(~torch.eye(case.n_features, dtype=torch.bool)):
        case.meter.forward += 1
        without = case.hook_point.read(case.variants(keep[None]))[0].to(rows)
        maps[:, feature] = (intact - shares_at(without, gradient)).flatten(1).sum(1).cpu()
    return maps
