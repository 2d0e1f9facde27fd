"""What a model decides on a batch when nobody names a target, and how far another output strays from it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import at_least_float32
from ..capture.outputs import log_if_probabilities, output_tensor


@dataclass(frozen=True, eq=False)
class Decision:
    """``intact`` is the output ``(places, values)`` of one example, at its real places.

    ``kind`` is ``"margin"`` for one row of class scores, ``"distributions"`` for a row at each position, as
    a tagger or a language model gives, and otherwise ``"values"``.
    """

    intact: Tensor
    kind: str
    places: Tensor | None

    @classmethod
    def of(cls, output: Any, live: Tensor, task: str | None) -> "Decision":
        """From the output's first row. ``live`` is false at the layer's padded positions."""
        values = output_tensor(output).detach()
        has_scores = values.ndim in (2, 3) and values.shape[-1] > 1
        if not has_scores or task in ("labels", "regression", "spans", "embedding"):
            kind = "values"
        else:
            kind = "margin" if values.ndim == 2 else "distributions"
        places = live.to(values.device) if values.ndim == 3 and live.shape == values.shape[1:2] else None
        return cls(cls(values, kind, places)._read(output)[0].detach(), kind, places)

    def _read(self, output: Any) -> Tensor:
        values = at_least_float32(output_tensor(output))
        values = values if self.places is None else values[:, self.places]
        return (
            values.reshape(len(values), 1, -1)
            if self.kind == "values"
            else values.unsqueeze(1).flatten(1, -2)
        )

    def _margins(self, values: Tensor) -> Tensor:
        leaders = values.take_along_dim(self.intact.topk(2).indices[None], -1)
        return leaders[..., 0] - leaders[..., 1]

    def strength(self, output: Any) -> Tensor:
        """``(rows,)``: the sum of the intact prediction's margins, or the values along the intact ones."""
        values = self._read(output)
        return (
            (values * self.intact.sign()).sum((1, 2))
            if self.kind == "values"
            else self._margins(values).sum(1)
        )

    def error(self, output: Any) -> Tensor:
        """``(rows,)``: the squared error of the margin or the values, or the distributions' KL divergence."""
        values = self._read(output)
        if self.kind == "distributions":
            ours, theirs = (
                log_if_probabilities(scores, self.intact).log_softmax(-1) for scores in (self.intact, values)
            )
            return torch.where(ours.isfinite(), ours.exp() * (ours - theirs), 0).sum((1, 2))
        if self.kind == "margin":
            return (self._margins(values) - self._margins(self.intact[None])).square().sum(1)
        return (values - self.intact).square().sum((1, 2))
