"""A unit as a part of the layer: ``row = offset + the units' parts + remainder``.

Shares, ablation, interventions and games over units are written against :class:`Dictionary` alone.
"""

from typing import Protocol

import numpy as np
from torch import Tensor

from ..base.tensors import at_least_float32


class Dictionary(Protocol):
    """Each method is a differentiable function of each row alone. ``rows`` are ``(..., neurons)``."""

    def __len__(self) -> int:
        """The number of units."""

    def codes(self, rows: Tensor) -> Tensor:
        """``(..., units)``: how much of each unit a row holds. Never negative, and 0 where its part is."""

    def offset(self, rows: Tensor) -> Tensor:
        """What the rows would be with no unit and no remainder, shaped like them."""

    def part(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The sum of the units' parts, each times its weight. ``weights`` broadcast against the codes."""

    def shares(self, rows: Tensor, gradient: Tensor) -> Tensor:
        """``(..., units)``: each unit's part of a row, dotted with the gradient at that row."""


def without(dictionary: Dictionary, rows: Tensor, removed: Tensor, baseline: Tensor | None = None) -> Tensor:
    """The rows less the parts of the ``removed`` units, or with the baseline's parts in their place.

    ``removed`` holds booleans, or the share of each part to take away. A negative share adds more of it.
    """
    precise = at_least_float32(rows)
    removed = removed.to(precise)
    rest = precise - dictionary.part(precise, removed)
    return (rest if baseline is None else rest + dictionary.part(baseline.to(precise), removed)).to(
        rows.dtype
    )


def total_shares(dictionary: Dictionary, rows: Tensor, gradient: Tensor) -> np.ndarray:
    """``(units,)``: the shares, summed over all the rows."""
    return dictionary.shares(rows, gradient).flatten(0, -2).sum(0).cpu().double().numpy()


def reconstruction(dictionary: Dictionary, rows: Tensor, kept: Tensor | None = None) -> Tensor:
    """The offset and the parts of the ``kept`` units, or of all, without the remainder."""
    precise = at_least_float32(rows)
    weights = precise.new_ones(len(dictionary)) if kept is None else kept.to(precise)
    return (dictionary.offset(precise) + dictionary.part(precise, weights)).to(rows.dtype)
