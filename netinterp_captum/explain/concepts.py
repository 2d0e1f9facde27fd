"""The ``"concepts"`` method: features ranked by what they add to the output through the leading units."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..base.errors import require_choice
from ..base.tensors import at_least_float32
from ..evaluation.faithfulness import MIN_JUDGED, deletion_order
from .case import Case
from .copies import Pass, averaged, pull
from .fallback import FLAG, by_omission, has_gradient
from .findings import Finding, LeadingUnit
from .routes import has_fine_grid, through_units, where_units_act
from .surrogates import require_few_players

MAX_UNITS = 10
LITTLE = 0.5  # of what passes outside the leading units


def _leaders(shares: np.ndarray, n_units: int) -> list[int]:
    return list(deletion_order(abs(shares))[:n_units].tolist())


def _finding(
    case: Case,
    shares: np.ndarray,
    chosen: Sequence[int],
    maps: np.ndarray,
    total: np.ndarray | None = None,
    flags: tuple[str, ...] = (),
) -> Finding:
    units, scores = case.fit.units, maps.sum(0)
    leading = (
        LeadingUnit(i, units[i].name, float(shares[i]), own, units[i].prototypes)
        for i, own in zip(chosen, maps, strict=True)
    )
    remainder = None if total is None else total - scores
    if (
        remainder is not None
        and len(scores) >= MIN_JUDGED
        and abs(scores).sum() < LITTLE * abs(remainder).sum()
    ):
        flags += ("mostly outside the units",)
    return Finding(scores, tuple(leading), remainder, flags)


def _through_neurons(case: Case, n_units: int, n_steps: int, at_layer: bool) -> Finding:
    groups = case.fit.units.groups
    shares = groups.total_shares(*case.layer_gradients())
    chosen = _leaders(shares, n_units)
    if at_layer and len(chosen):
        return _finding(case, shares, chosen, where_units_act(case, groups, chosen)[:-1])
    return _finding(
        case, shares, chosen, through_units(case, [groups.select([unit]) for unit in chosen], n_steps)
    )


def _codes_on_a_grid(case: Case, n_units: int) -> Finding:
    dictionary = case.fit.units.dictionary
    shares = dictionary.total_shares(*case.layer_gradients())
    chosen = _leaders(shares, n_units)
    maps = where_units_act(case, dictionary, chosen)
    return _finding(case, shares, chosen, maps[:-1], maps[-1])


def _without_input_gradient(case: Case, n_units: int) -> Finding:
    """What the units' parts lose when a feature goes, weighed by the gradient at the layer."""
    require_few_players(case.n_features)
    dictionary, (values, gradient) = case.fit.units.dictionary, case.layer_gradients()
    shares, drops = dictionary.total_shares(values, gradient), []
    for keep in ~torch.eye(case.n_features, dtype=torch.bool):
        case.meter.forward += 1
        rows = case.tap.read(case.variants(keep[None]))[0].to(values)
        drops.append(
            [*(shares - dictionary.total_shares(rows, gradient)), float(((values - rows) * gradient).sum())]
        )
    maps, chosen = np.reshape(drops, (case.n_features, len(shares) + 1)).T, _leaders(shares, n_units)
    return _finding(case, shares, chosen, maps[chosen], maps[-1], (FLAG,))


def _through_codes(case: Case, seed: int, n_units: int, n_samples: int) -> Finding:
    dictionary = case.fit.units.dictionary
    intact: list[np.ndarray] = []

    def gradients(run: Pass) -> list[Tensor]:
        """By way of each leading unit's code, and then by all ways."""
        if run.layer.requires_grad:
            at_layer, total = pull(run.target, (run.layer, run.points))
        else:  # The layer reads only the model's other inputs.
            at_layer, total = torch.zeros_like(run.layer), pull(run.target, run.points)[0]
        case.meter.backward += len(run.points)
        rows = at_least_float32(run.layer.detach()).requires_grad_()
        shares = dictionary.shares(rows, at_least_float32(at_layer))
        if not intact:  # The first copy is the example itself.
            intact.append(shares[:1].detach().flatten(0, -2).sum(0).cpu().double().numpy())
        found: list[Tensor] = []
        for unit in firing_leaders():
            case.meter.backward += len(run.points)
            found += pull(run.layer, run.points, pull(shares[..., unit].sum(), rows)[0].to(run.layer))
        return [*found, total]

    def firing_leaders() -> list[int]:
        return [unit for unit in _leaders(intact[0], n_units) if intact[0][unit]]

    maps, flags = averaged(case, seed, n_samples, gradients)
    return _finding(case, intact[0], firing_leaders(), maps[:-1], maps[-1], flags)


def by_concepts(
    case: Case,
    seed: int,
    n_units: int = MAX_UNITS,
    n_steps: int = 4,
    maps: str = "auto",
    n_samples: int = 1,
) -> Finding:
    if not 1 <= n_units <= MAX_UNITS:
        raise ValueError(f"n_units must be from 1 to {MAX_UNITS}, not {n_units}.")
    require_choice("maps", maps, ("auto", "input"))
    if not has_gradient(case, at_layer=True):
        return by_omission(case)
    on_a_grid = maps == "auto" and has_fine_grid(case)
    if not (has_gradient(case) or on_a_grid):
        return _without_input_gradient(case, n_units)
    if case.fit.units.directions is None:
        return _through_neurons(case, n_units, n_steps, on_a_grid)
    if on_a_grid:
        return _codes_on_a_grid(case, n_units)
    return _through_codes(case, seed, n_units, n_samples)
