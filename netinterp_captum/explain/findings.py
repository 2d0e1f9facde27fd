"""What one method finds on one example."""

from dataclasses import dataclass, field

import numpy as np

from ..units.excerpts import Prototype


@dataclass(frozen=True, eq=False)
class LeadingUnit:
    """One of the units that matter most to a prediction.

    Attributes:
        index: Its place in ``concepts.units``.
        contribution: Its share in the target, as ``concepts.attribute`` gives it.
        scores: ``(features,)``: what each feature adds to the target through this unit alone.
    """

    index: int
    name: str
    contribution: float
    scores: np.ndarray = field(repr=False)
    prototypes: tuple[Prototype, ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Finding:
    """``scores`` is ``(features,)``. A method that works through ``units`` names them."""

    scores: np.ndarray
    units: tuple[LeadingUnit, ...] = ()
