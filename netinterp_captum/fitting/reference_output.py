"""A model's intact output on a batch, and how far another output strays from it."""

import math
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import at_least_float32
from ..model.facts import ModelFacts
from ..model.outputs import output_tensor


class ReferenceOutput:
    """``live`` is false at the layer's padded positions. Distributions are kept at ``max_places`` of the others.

    Attributes:
        intact: The output as ``(places, values)``, with a place for each example or real position.
        kind: ``"margin"`` for one row of class scores, ``"distributions"`` for a row at each position, as a
            tagger or a language model gives, and otherwise ``"values"``.
    """

    def __init__(self, output: Any, live: Tensor, facts: ModelFacts, max_places: int | None = None) -> None:
        values = output_tensor(output)
        has_scores = values.ndim in (2, 3) and values.shape[-1] > 1
        if not has_scores or facts.task in ("labels", "regression", "spans", "embedding"):
            self.kind = "values"
        else:
            self.kind = "margin" if values.ndim == 2 else "distributions"
        self._facts = facts
        self._places: tuple[Tensor, ...] | None = None
        if values.ndim == 3:
            real = live if live.shape == values.shape[:2] else torch.ones(values.shape[:2], dtype=torch.bool)
            cells = real.nonzero().to(values.device)
            if max_places and self.kind == "distributions" and len(cells) > max_places:
                cells = cells[((torch.arange(max_places) + 0.5) * len(cells) / max_places).long()]
            self._places = tuple(cells.T)
        self.intact = self._read(output).detach()

    def _read(self, output: Any) -> Tensor:
        values = output_tensor(output)
        values = at_least_float32(values if self._places is None else values[self._places])
        if self._facts.task == "dense":  # The classes come before the cells.
            return values.movedim(1, -1).flatten(0, -2)
        return values.reshape(len(values) if values.ndim else 1, -1)

    def _margins(self, values: Tensor) -> Tensor:
        leaders = values.gather(1, self.intact.topk(2).indices)
        return leaders[:, 0] - leaders[:, 1]

    def strength(self, output: Any) -> Tensor:
        """The sum of the intact predictions' margins, or of the values along the intact ones."""
        values = self._read(output)
        return (values * self.intact.sign() if self.kind == "values" else self._margins(values)).sum()

    def errors(self, output: Any) -> tuple[float, float]:
        """The total error, and the total KL divergence, which is NaN unless the output holds class scores.

        The error is the squared one of the margins or the values. For distributions it is the divergence.
        """
        values = self._read(output)
        if self.kind == "values":
            return float((values - self.intact).square().sum()), math.nan
        ours, theirs = (self._facts.logits(x).log_softmax(-1) for x in (self.intact, values))
        divergence = float(torch.where(ours.isfinite(), ours.exp() * (ours - theirs), 0).sum())
        if self.kind == "distributions":
            return divergence, divergence
        return float((self._margins(values) - self._margins(self.intact)).square().sum()), divergence

    def n_kept(self, output: Any) -> float:
        """How many predictions are the intact ones. NaN for amounts."""
        values, task, threshold = self._read(output), self._facts.task, self._facts.threshold
        if self.kind != "values" or task == "spans" or (task == "dense" and values.shape[1] > 1):
            return float((values.argmax(1) == self.intact.argmax(1)).sum())
        if task in ("labels", "score", "dense"):
            return float(((values > threshold) == (self.intact > threshold)).all(1).sum())
        return math.nan
