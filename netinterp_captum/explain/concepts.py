"""The ``"concepts"`` method: features ranked by what they add to the output through the leading units."""

from ..base.errors import require_choice
from ..evaluation.faithfulness import deletion_order
from ..units.dictionary import total_shares
from .case import Case
from .findings import Finding, LeadingUnit
from .routes import has_fine_grid, through_units, where_units_act

MAX_UNITS = 10


def by_concepts(
    case: Case, seed: int, n_units: int = MAX_UNITS, n_steps: int = 4, maps: str = "auto"
) -> Finding:
    if not 1 <= n_units <= MAX_UNITS:
        raise ValueError(f"n_units must be from 1 to {MAX_UNITS}, not {n_units}.")
    require_choice("maps", maps, ("auto", "input"))
    units = case.fit.units
    shares = total_shares(units.groups, *case.layer_gradients())
    chosen = deletion_order(abs(shares))[:n_units].tolist()
    if maps == "auto" and len(chosen) and has_fine_grid(case):
        found = where_units_act(case, units.groups, chosen)
    else:
        found = through_units(case, units.groups, chosen, n_steps)
    leading = (
        LeadingUnit(i, units[i].name, float(shares[i]), scores, units[i].prototypes)
        for i, scores in zip(chosen, found, strict=True)
    )
    return Finding(found.sum(0), tuple(leading))
