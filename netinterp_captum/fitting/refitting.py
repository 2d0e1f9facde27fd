"""A fit with other units, from the activations that it kept. The model does not run."""

import warnings
from dataclasses import replace

from ..discovery.activations import Discovery
from ..discovery.opening import open_unit
from ..units.concept_units import ConceptUnits
from .discovery import with_a_graph
from .fit import Fit
from .placement import require_place
from .prototypes import with_prototypes


def rediscover(fit: Fit, discovery: Discovery) -> Fit:
    recording, activations = fit.kept()
    require_place(fit.hook_point, discovery, fit.trial_batch)
    if not activations.serves(discovery):
        activations = activations.refilled(discovery, recording.kept)
    units = activations.units(discovery, recording.feed.show_progress)
    return _with_units(replace(fit, activations=activations), discovery, units)


def opened(fit: Fit, unit: int, n_units: int | None) -> Fit:
    return _with_units(fit, *open_unit(fit.units, unit, fit.discovery, n_units, fit.kept()[1]))


def _with_units(fit: Fit, discovery: Discovery, units: ConceptUnits) -> Fit:
    recording, activations = fit.kept()
    kept, among = recording.kept_examples, None
    if len(kept) < fit.n_examples:
        among = kept
        warnings.warn(
            f"The activations of only {len(kept):,} of the {fit.n_examples:,} examples fitted in memory_budget, "
            "so the new units draw on those. Fit with a larger memory_budget to use all.",
            stacklevel=4,
        )
    units = with_a_graph(units, discovery, activations)
    units = with_prototypes(units, recording, fit.modality, activations, among)
    return replace(fit, discovery=discovery, units=units, recovery=None)
