"""What one method finds on one example."""

from dataclasses import dataclass, field

import numpy as np

from ..units.excerpts import Prototype


@dataclass(frozen=True, eq=False)
class LeadingUnit:
    """One of the units that matter most to a prediction.

    Attributes:
        index: Its place in ``concepts.units``.
        contribution: Its share in the target, by one gradient: its code times the balanced gradient along its
            direction or, without directions, as ``concepts.attribute`` gives it.
        scores: ``(features,)``: what each feature adds to the target through this unit alone.
    """

    index: int
    name: str
    contribution: float
    scores: np.ndarray = field(repr=False)
    prototypes: tuple[Prototype, ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Finding:
    """``scores`` is ``(features,)``. A method that works through ``units`` names them, and may have a ``remainder``.

    ``flags`` are the method's own doubts. ``is_complete`` promises that the scores sum to the target's change
    from the blank, which ``compare`` checks.
    """

    scores: np.ndarray
    units: tuple[LeadingUnit, ...] = ()
    remainder: np.ndarray | None = None
    flags: tuple[str, ...] = ()
    is_complete: bool = False
