"""How strongly each unit fires on a row of activations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..base.errors import require_choice
from ..base.tensors import in_full_precision, unit_length

CODING_STEPS = 100
FLOOR = 1e-7
CACHED_VALUES = 2**19


def compressed(rows: Tensor) -> Tensor:
    """``asinh(rows / rms)`` at length 1: neither a few long rows nor a few loud neurons outweigh the rest."""
    if rows.requires_grad:
        return unit_length(torch.asinh(unit_length(rows) * rows.shape[-1] ** 0.5))
    # The same, several times faster on a CPU: PyTorch does not vectorise asinh, and blocks stay in the cache.
    width = rows.shape[-1]
    flat, result = rows.reshape(-1, width), rows.new_empty(rows.shape)
    step = CACHED_VALUES // width if rows.is_cpu else len(flat) + 1
    for block, out in zip(flat.split(step), result.view(-1, width).split(step), strict=True):
        scaled = unit_length(block).mul_(width**0.5).abs_()
        torch.addcmul(scaled.new_ones(()), scaled, scaled, out=out)
        out.sqrt_().add_(scaled).log_().copysign_(block)
        out.div_(torch.linalg.vector_norm(out, dim=-1, keepdim=True).clamp_(min=1))
    return result


def _nonnegative_codes(projections: Tensor, gram: Tensor) -> Tensor:
    """Minimise ``c @ gram @ c / 2 - c @ projections`` over ``c >= 0`` by accelerated projected gradient."""
    scale = gram.diagonal().sqrt().clamp(min=1e-12)
    gram, projections = gram / scale / scale[:, None], projections / scale
    step = 1 / torch.linalg.eigvalsh(gram.cpu())[-1].clamp(min=1).item()
    codes = ahead = torch.zeros_like(projections)
    for count in range(CODING_STEPS):
        codes, previous = (ahead + step * (projections - ahead @ gram)).relu(), codes
        ahead = codes + count / (count + 3) * (codes - previous)
    return codes / scale


def _divergence_codes(rows: Tensor, weights: Tensor, beta: float, l1: float, l2: float) -> Tensor:
    """Minimise the beta-divergence of ``c @ weights`` from each row, by multiplicative updates."""
    power = 1 / max(2 - beta, beta - 1, 1)
    start = rows.sum(-1, keepdim=True) / weights.sum().clamp(min=FLOOR)
    codes = start.expand(*rows.shape[:-1], len(weights))
    for _ in range(2 * CODING_STEPS):
        fitted = (codes @ weights).clamp(min=FLOOR)
        slope = fitted ** (beta - 1)
        against = (weights.sum(1) if beta == 1 else slope @ weights.T) + l1 + l2 * codes
        ratio = (rows * slope / fitted) @ weights.T / against.clamp(min=FLOOR)
        codes = (codes * ratio.clamp(min=FLOOR) ** power).clamp(min=FLOOR**2)
    return codes


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores ``(..., units)`` of rows ``(..., neurons)``: a differentiable function of each row alone.

    The core is ``rows @ weights.T + bias``. Every field is a tensor, None or a JSON value, which is what lets
    a fit be saved without pickle.

    Attributes:
        unit_rows: Scale each row to length 1 first.
        link: What follows the core. ``"nonnegative"`` gives the non-negative least-squares codes of the row
            on the weights, as NMF does. ``"distance"`` gives minus the row's distance from each weight
            vector, as k-means does.
        compress: Replace each row by :func:`compressed` of it first.
        loss: For ``"nonnegative"``, NMF's beta and its penalties on the codes, L1 and L2.
    """

    weights: Tensor
    bias: Tensor
    unit_rows: bool = False
    link: str = "linear"
    compress: bool = False
    loss: tuple[float, float, float] = (2.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        require_choice("link", self.link, ("linear", "nonnegative", "distance"))

    @property
    def n_units(self) -> int:
        return len(self.weights)

    def select(self, units: Sequence[int]) -> "Scorer":
        index = torch.tensor(units, dtype=torch.long)
        return replace(self, weights=self.weights[index], bias=self.bias[index])

    def joined(self, other: "Scorer") -> "Scorer":
        """With the units of a scorer of the same kind after its own."""
        weights, bias = torch.cat([self.weights, other.weights]), torch.cat([self.bias, other.bias])
        return replace(self, weights=weights, bias=bias)

    def __call__(self, rows: Tensor) -> Tensor:
        with in_full_precision(rows):
            return self._scores(rows)

    def _scores(self, rows: Tensor) -> Tensor:
        if self.compress or self.unit_rows:
            rows = compressed(rows) if self.compress else unit_length(rows)
        if self.link == "nonnegative":
            rows = rows.relu()
        weights, bias = (part.to(rows, non_blocking=rows.is_cuda) for part in (self.weights, self.bias))
        scores = functional.linear(rows, weights, bias)
        if self.link == "nonnegative" and self.n_units:
            beta, l1, l2 = self.loss
            if beta != 2:
                return _divergence_codes(rows, weights, beta, l1, l2)
            gram = weights @ weights.T + l2 * torch.eye(self.n_units).to(rows)
            return _nonnegative_codes(scores - l1, gram)
        if self.link == "distance":
            squares = rows.square().sum(-1, keepdim=True) - 2 * scores + weights.square().sum(-1)
            return -squares.clamp(min=torch.finfo(rows.dtype).tiny).sqrt()
        return scores
