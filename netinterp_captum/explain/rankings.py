"""This package's rankings of features: ``"balanced"``, and ``"concepts"``, which goes through the leading units."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.errors import require_choice
from ..evaluation.faithfulness import MIN_JUDGED, deletion_order
from ..units.excerpts import Prototype
from .case import Case
from .feature_maps import Stop, blanked_copies, input_maps, straight_path
from .games import omission, require_few_players
from .regions import RegionPasses, has_regions
from .shares import Shares

MAX_UNITS = 10
LITTLE = 0.5  # of what passes outside the leading units
NO_GRADIENT = "no usable gradient, so scored by omission"

SharesAt = Callable[[Tensor, Tensor], Tensor]  # From the layer's rows and the gradient at them.


@dataclass(frozen=True, eq=False)
class LeadingUnit:
    """One of the units that matter most to a prediction.

    Attributes:
        index: Its place in ``concepts.units``.
        contribution: Its share in the target, by one gradient: its part of the layer times the gradient there.
        scores: ``(features,)``: what each feature adds to the target through this unit.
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


def _require_samples(n_samples: int | None) -> None:
    if n_samples is not None and n_samples < 1:
        raise ValueError(f"n_samples must be at least 1, not {n_samples}.")


def _cap_first_word(case: Case, maps: np.ndarray, shares_at: SharesAt | None = None) -> None:
    """Limit the first word's score in each map to what that map's value loses when the word is blanked."""
    if not (case.n_features and case.has_sink and case.features.index[0] == 0):
        return
    bounds = case.output - case.feature_game().play(np.arange(case.n_features)[None] > 0)[0]
    if shares_at is not None:
        bounds = np.append(_maps_by_removal(case, shares_at, 1)[:-1], bounds)
    maps[:, 0] = maps[:, 0].clip(bounds.clip(max=0), bounds.clip(min=0))


def by_balanced(case: Case, seed: int, n_samples: int | None = None) -> Finding:
    _require_samples(n_samples)
    if not case.has_gradient():
        return by_omission(case)
    if has_regions(case):
        passes = RegionPasses(case, seed, n_samples)
        return Finding(passes.scores, flags=_rule_flags(passes.unknown))
    maps, unknown = input_maps(case, blanked_copies(case, seed, n_samples or 1))
    _cap_first_word(case, maps)
    return Finding(maps[0], flags=_rule_flags(unknown))


def by_concepts(
    case: Case,
    seed: int,
    n_units: int = MAX_UNITS,
    n_steps: int | None = None,
    maps: str = "auto",
    n_samples: int | None = None,
) -> Finding:
    """The leading units' shares, at a picture's own positions or else traced back to the input."""
    if not 1 <= n_units <= MAX_UNITS:
        raise ValueError(f"n_units must be from 1 to {MAX_UNITS}, not {n_units}.")
    require_choice("maps", maps, ("auto", "input"))
    _require_samples(n_samples)
    if not case.has_gradient(at_layer=True):
        return by_omission(case)
    if maps == "auto" and has_regions(case):
        traced = _at_regions(RegionPasses(case, seed, n_samples), n_units)
    else:
        traced = _at_input(case, seed, n_units, n_steps, n_samples or 1)
    contributions, feature_maps, flags = traced

    units = case.fit.units
    leaders = tuple(
        LeadingUnit(unit, units[unit].name, float(contribution), scores, units[unit].prototypes)
        for (unit, contribution), scores in zip(contributions.items(), feature_maps[:-1], strict=True)
    )
    scores = feature_maps[:-1].sum(0)
    remainder = feature_maps[-1] - scores
    if len(scores) >= MIN_JUDGED and abs(scores).sum() < LITTLE * abs(remainder).sum():
        flags += ("mostly outside the units",)
    return Finding(scores, leaders, remainder, flags)


class _Traced(NamedTuple):
    """The leading units' contributions, and ``(leaders + 1, features)``: their maps, and last that of all ways."""

    contributions: dict[int, float]
    maps: np.ndarray
    flags: tuple[str, ...]


def _leaders(totals: np.ndarray, sizes: np.ndarray, n_units: int) -> dict[int, float]:
    """The totals of the units with the largest ``sizes``, of those that have a share. The largest total is first."""
    chosen = [unit for unit in deletion_order(sizes).tolist() if totals[unit]][:n_units]
    return {unit: totals[unit] for unit in sorted(chosen, key=lambda unit: -abs(totals[unit]))}


def _at_regions(passes: RegionPasses, n_units: int) -> _Traced:
    """A unit leads by the size of its map, since its shares in two regions may cancel."""
    totals, maps = passes.by_unit()
    leaders = _leaders(totals, abs(maps).sum(1), n_units)
    return _Traced(leaders, np.vstack([maps[list(leaders)], passes.scores]), _rule_flags(passes.unknown))


def _at_input(case: Case, seed: int, n_units: int, n_steps: int | None, n_samples: int) -> _Traced:
    """By the input's gradient or, where that would miss part of the model, by removal."""
    leaders: dict[int, float] | None = None

    def leading_shares(rows: Tensor, gradient: Tensor) -> Tensor:
        """``(leaders + 1, batch, *positions)``, with the whole layer last. The first row seen chooses the leaders."""
        nonlocal leaders
        shares = Shares.at(case.fit.units.dictionary, rows, gradient)
        if leaders is None:
            totals = shares.totals[0].detach().cpu().double().numpy()
            leaders = _leaders(totals, abs(totals), n_units)
        return torch.cat([shares.units[..., list(leaders)].movedim(-1, 0), (rows * gradient).sum(-1)[None]])

    if case.has_gradient():
        stops: Iterable[Stop] = blanked_copies(case, seed, n_samples)
        if n_steps is not None:  # The example itself comes first, with no weight, to choose the leaders.
            intact = case.ends()[1]
            stops = chain([Stop(case.batch, intact, torch.zeros_like(intact))], straight_path(case, n_steps))
        gradient = "balanced" if n_steps is None else "plain"
        maps, unknown = input_maps(case, stops, gradient, lambda *layer: leading_shares(*layer)[:-1])
        if n_steps is None:
            _cap_first_word(case, maps, leading_shares)
        flags = _rule_flags(unknown)
    else:
        maps, flags = _maps_by_removal(case, leading_shares, case.n_features), (NO_GRADIENT,)
    assert leaders is not None
    return _Traced(leaders, maps, flags)


def _maps_by_removal(case: Case, shares_at: SharesAt, n_features: int) -> np.ndarray:
    """What the shares lose when each of the first ``n_features`` goes."""
    require_few_players(n_features)
    rows, gradient = case.layer_gradients("balanced")
    intact = shares_at(rows, gradient)
    maps = np.zeros((len(intact), n_features))
    for feature, keep in enumerate(~torch.eye(n_features, case.n_features, dtype=torch.bool)):
        case.meter.forward += 1
        without = case.hook_point.read(case.variants(keep[None]))[0].to(rows)
        maps[:, feature] = (intact - shares_at(without, gradient)).flatten(1).sum(1).cpu()
    return maps
