"""Units that a user defined, and the dictionary that holds them beside the discovered ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.tensors import in_full_precision
from .dictionary import Dictionary


@dataclass(frozen=True, eq=False)
class Definition:
    """A linear reading of a row: how far it lies along ``direction`` from the counterexamples' rows.

    Attributes:
        direction: ``(neurons,)``, of length 1.
        weights, bias: The reading. Its weights times the direction make 1.
        threshold: The reading above which the unit fires. Its code is then the whole reading.
        spread: The reading's standard deviation on the counterexamples, in which the score is given.
        traces: ``(kinds, neurons)``: what the concept adds to the rows where it fires, and to the other rows.
        at_input: The same concept in the input of a first linear layer, if it shows at least as clearly there.
        trials: A few of the examples and of the counterexamples, on which an erasure is checked.
    """

    direction: Tensor
    weights: Tensor
    bias: float
    threshold: float
    spread: float
    traces: Tensor
    at_input: "Definition | None" = None
    trials: tuple[Sequence[Any], Sequence[Any]] = ((), ())

    def reading(self, rows: Tensor) -> Tensor:
        with in_full_precision(rows):
            return functional.linear(rows, self.weights[None].to(rows)) + self.bias

    def score(self, rows: Tensor) -> Tensor:
        return self.reading(rows) / self.spread

    def code(self, rows: Tensor) -> Tensor:
        return (reading := self.reading(rows)).where(reading > self.threshold, 0)


@dataclass(frozen=True, eq=False)
class WithDefinition:
    """The last unit takes its part of a row first. The ``others`` code what is left, so nothing counts twice."""

    others: Dictionary
    last: Definition

    def __len__(self) -> int:
        return len(self.others) + 1

    def _own(self, rows: Tensor) -> Tensor:
        return self.last.code(rows) * self.last.direction.to(rows)

    def codes(self, rows: Tensor) -> Tensor:
        return torch.cat([self.others.codes(rows - self._own(rows)), self.last.code(rows)], -1)

    def offset(self, rows: Tensor) -> Tensor:
        return self.others.offset(rows - self._own(rows))

    def part(self, rows: Tensor, weights: Tensor) -> Tensor:
        own, weights = self._own(rows), weights.expand(*weights.shape[:-1], len(self))
        return self.others.part(rows - own, weights[..., :-1]) + own * weights[..., -1:]

    def shares(self, rows: Tensor, gradient: Tensor) -> Tensor:
        own = self._own(rows)
        return torch.cat(
            [self.others.shares(rows - own, gradient), (own * gradient).sum(-1, keepdim=True)], -1
        )
