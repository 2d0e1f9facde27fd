"""What a model decides on a batch when nobody names a target, and how far another output strays from it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import at_least_float32
from ..model.facts import ModelFacts
from ..model.outputs import log_if_probabilities, output_tensor


@dataclass(frozen=True, eq=False)
class Decision:
    """``intact`` is a batch's output as ``(places, values)``, with a place for each example or real position.

    ``kind`` is ``"margin"`` for one row of class scores, ``"distributions"`` for a row at each position, as
    a tagger or a language model gives, and otherwise ``"values"``.
    """

    intact: Tensor
    kind: str
    facts: ModelFacts
    places: tuple[Tensor, ...] | None

    @classmethod
    def of(cls, output: Any, live: Tensor, facts: ModelFacts, most_places: int | None = None) -> "Decision":
        """``live`` is false at the layer's padded positions. Distributions are kept at ``most_places`` of the rest."""
        values = output_tensor(output).detach()
        has_scores = values.ndim in (2, 3) and values.shape[-1] > 1
        if not has_scores or facts.task in ("labels", "regression", "spans", "embedding"):
            kind = "values"
        else:
            kind = "margin" if values.ndim == 2 else "distributions"
        places = None
        if values.ndim == 3:
            real = live if live.shape == values.shape[:2] else torch.ones(values.shape[:2], dtype=torch.bool)
            cells = real.nonzero().to(values.device)
            if most_places and kind == "distributions" and len(cells) > most_places:
                cells = cells[((torch.arange(most_places) + 0.5) * len(cells) / most_places).long()]
            places = tuple(cells.T)
        return cls(cls(values, kind, facts, places)._read(output).detach(), kind, facts, places)

    def _read(self, output: Any) -> Tensor:
        values = output_tensor(output)
        values = at_least_float32(values if self.places is None else values[self.places])
        if self.facts.task == "dense":  # The classes come before the cells.
            return values.movedim(1, -1).flatten(0, -2)
        return values.reshape(len(values) if values.ndim else 1, -1)

    def _margins(self, values: Tensor) -> Tensor:
        leaders = values.gather(1, self.intact.topk(2).indices)
        return leaders[:, 0] - leaders[:, 1]

    def strength(self, output: Any) -> Tensor:
        """The sum of the intact predictions' margins, or of the values along the intact ones."""
        values = self._read(output)
        return (values * self.intact.sign() if self.kind == "values" else self._margins(values)).sum()

    def divergence(self, output: Any) -> float:
        """The total KL divergence from the intact distributions. NaN unless the output holds class scores."""
        if self.kind == "values":
            return math.nan
        both = self.intact, self._read(output)
        ours, theirs = (log_if_probabilities(scores, self.intact).log_softmax(-1) for scores in both)
        return float(torch.where(ours.isfinite(), ours.exp() * (ours - theirs), 0).sum())

    def error(self, output: Any) -> float:
        """The total squared error of the margins or the values, or the distributions' total KL divergence."""
        if self.kind == "distributions":
            return self.divergence(output)
        values = self._read(output)
        if self.kind == "margin":
            return float((self._margins(values) - self._margins(self.intact)).square().sum())
        return float((values - self.intact).square().sum())

    def agreement(self, output: Any) -> tuple[float, int]:
        """How many predictions are the intact ones, and how many there are. The first is NaN for amounts."""
        values, task = self._read(output), self.facts.task
        if self.kind != "values" or task == "spans" or (task == "dense" and values.shape[1] > 1):
            is_kept = values.argmax(1) == self.intact.argmax(1)
        elif task in ("labels", "score", "dense"):
            is_kept = ((values > self.facts.threshold) == (self.intact > self.facts.threshold)).all(1)
        else:
            return math.nan, len(values)
        return float(is_kept.sum()), len(values)
