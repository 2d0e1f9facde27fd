"""The dictionary in which a unit's part of a row is its code times its direction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import in_full_precision, on_device_of
from ..graph.dense import inner
from ..graph.lasso import nonnegative_lasso
from .offsets import Offsets

MAX_ACTIVE = 10
TINY = 1e-30
NO_PENALTY, BARRED = 1e-6, -1e6  # Projections are at most 1.


def stressed_length(vectors: Tensor, emphasis: Tensor) -> Tensor:
    """``(rows, 1)``: the length in which the ``emphasis`` axes count a second time."""
    plain = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return torch.linalg.vector_norm(torch.cat([plain, vectors @ emphasis.T], -1), dim=-1, keepdim=True)


@dataclass(frozen=True, eq=False)
class SparseCodes:
    """A non-negative lasso of a row's deviation from the offset chooses its units, and least squares their codes.

    The penalty is a share of the deviation's length, so codes grow in step with it.

    Attributes:
        directions: ``(units, neurons)``, each of length 1.
        emphasis: ``(axes, neurons)``. An error ``e`` costs ``|e|² + |emphasis @ e|²``.
        min_length: A shorter deviation has the penalty of this length, so that rounding error fires nothing.
        n_hidden: The last so many directions compete for a row but are not units: their parts are remainder.
    """

    directions: Tensor
    offsets: Offsets
    emphasis: Tensor
    penalty: float
    min_length: float
    max_active: int = MAX_ACTIVE
    n_hidden: int = 0

    def __post_init__(self) -> None:
        with torch.inference_mode(
            False
        ):  # Gradients pass through these later, whatever mode they were made in.
            for name in ("directions", "emphasis"):
                if getattr(self, name).is_inference():
                    object.__setattr__(self, name, getattr(self, name).clone())

    def __len__(self) -> int:
        return len(self.directions) - self.n_hidden

    def select(self, units: Sequence[int]) -> "SparseCodes":
        return replace(self, directions=self.directions[[*units, *range(len(self), len(self.directions))]])

    @cached_property
    def _geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under the emphasis: the directions' lengths and, at length 1, their projector and Gram matrix."""
        directions, emphasis = self.directions.double(), self.emphasis.double()
        lengths = stressed_length(directions, emphasis).clamp(min=TINY)
        scaled = directions / lengths
        projector = scaled + scaled @ emphasis.T @ emphasis
        return lengths[:, 0].float().numpy(), projector.float().numpy(), (projector @ scaled.T).numpy()

    def _solve(self, projections: np.ndarray, penalty: float) -> np.ndarray:
        penalties = np.full(len(projections), penalty)
        return nonnegative_lasso(
            self._geometry[2], projections, penalties, self.max_active, torch.get_num_threads()
        )

    def code_deviations(self, deviations: Tensor, smooth: bool = False) -> Tensor:
        """Codes of ``(rows, neurons)`` that have lost their offset already, hidden directions included.

        ``smooth`` codes are the lasso's own, times one factor a row that undoes its shrinkage. They fit less
        well, but do not jump when a unit enters, so directions that are learned from them repeat better.
        """
        lengths, projector, gram = (
            on_device_of(deviations, each.astype(np.float32, copy=False)) for each in self._geometry
        )
        size = stressed_length(deviations, self.emphasis.to(deviations)).clamp(min=self.min_length)
        projections = inner(deviations, projector.to(deviations)) / size
        wanted = projections.detach().cpu().numpy()
        found = self._solve(wanted, self.penalty)
        if not smooth:
            found = self._solve(np.where(found == 0, BARRED, wanted), NO_PENALTY)
        codes = on_device_of(deviations, found).to(deviations)
        if smooth:
            fitted = (codes @ gram * codes).sum(-1, keepdim=True)
            codes = codes * (codes * projections).sum(-1, keepdim=True) / fitted.clamp(min=TINY)
        elif projections.requires_grad:
            codes = _differentiable(codes, projections, gram.to(deviations), self.max_active)
        return codes * size / lengths

    def codes(self, rows: Tensor) -> Tensor:
        with in_full_precision(rows):
            flat = rows.reshape(-1, rows.shape[-1])
            codes = self.code_deviations(flat - self.offset(flat))
        return codes[:, : len(self)].reshape(*rows.shape[:-1], len(self))

    def offset(self, rows: Tensor) -> Tensor:
        return self.offsets.origin_of(rows)

    def part(self, rows: Tensor, weights: Tensor) -> Tensor:
        with in_full_precision(rows):
            return (self.codes(rows) * weights) @ self.directions[: len(self)].to(rows)

    def shares(self, rows: Tensor, gradient: Tensor) -> Tensor:
        with in_full_precision(rows):
            return self.codes(rows) * (gradient @ self.directions[: len(self)].to(rows).T)


def _differentiable(codes: Tensor, projections: Tensor, gram: Tensor, max_active: int) -> Tensor:
    """The same codes, with the derivative that they have while their support stays as it is."""
    values, support = codes.topk(min(max_active, codes.shape[1]))
    active = values > 0
    block = gram[support[:, :, None], support[:, None]] * (active[:, :, None] & active[:, None])
    inverse = torch.linalg.inv_ex(block + torch.diag_embed(~active)).inverse
    change = (projections - projections.detach()).gather(1, support) * active
    return codes.scatter_add(1, support, (inverse @ change[..., None])[..., 0])
