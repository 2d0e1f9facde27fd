"""A concept that a user defined: one latent, whose code is a linear reading of the row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..base.tensors import in_full_precision


@dataclass(frozen=True, eq=False)
class Definition:
    """A linear reading of a row: how far it lies along ``direction`` from the counterexamples' rows.

    Attributes:
        direction: ``(neurons,)``, of length 1.
        weights, bias: The reading. Its weights times the direction make 1.
        threshold: The reading above which the unit fires. Its code is then the whole reading.
        spread: The reading's standard deviation on the counterexamples, in which the score is given.
        trials: A few of the examples and of the counterexamples, on which an erasure is checked.
    """

    direction: Tensor
    weights: Tensor
    bias: float
    threshold: float
    spread: float
    trials: tuple[Sequence[Any], Sequence[Any]] = ((), ())

    def reading(self, rows: Tensor) -> Tensor:
        with in_full_precision(rows):
            return functional.linear(rows, self.weights[None].to(rows)) + self.bias

    def score(self, rows: Tensor) -> Tensor:
        return self.reading(rows) / self.spread

    def code(self, rows: Tensor) -> Tensor:
        reading = self.reading(rows)
        return reading.where(reading > self.threshold, 0)
