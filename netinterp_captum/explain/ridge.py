"""Weighted ridge regression for LIME's samples, whose penalty is chosen on samples that it has not seen."""

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

PENALTIES = (1e-8, 0.01, 0.1, 1.0, 10.0)
EXACT_UP_TO = 2**21  # cells of the design
HELD_OUT, MAX_STEPS, TOLERANCE = 10, 100, 1e-5


def _solve(keep: Tensor, values: Tensor, weights: Tensor, penalties: Tensor, tolerance: float) -> Tensor:
    """``(penalties, players)`` by conjugate gradients. The design is neither copied nor squared."""

    def back(errors: Tensor) -> Tensor:
        """Centring the errors fits the intercept."""
        return ((errors - (errors @ weights / weights.sum())[:, None]) * weights) @ keep

    left = step = back(values[None]).expand(len(penalties), -1)
    found, size = torch.zeros_like(left), left.square().sum(1, True)
    enough = tolerance**2 * size
    for _ in range(MAX_STEPS):
        if not (is_open := size > enough).any():
            break
        image = back(step @ keep.T) + penalties[:, None] * step
        rate = torch.where(is_open, size / (step * image).sum(1, True), 0)
        found, left = found + rate * step, left - rate * image
        size, before = left.square().sum(1, True), size
        step = left + size / before.clamp(min=1e-30) * step
    return found


def ridge(keep: Tensor, values: Tensor, weights: Tensor) -> np.ndarray:
    """The coefficients of ``values`` on float32 ``keep``, ``(samples, players)``.

    A small problem gets leave-one-out error, whose cost is cubic. A large one holds out every tenth sample, unless
    it has so many that no penalty matters.
    """
    if keep.numel() <= EXACT_UP_TO:
        return np.asarray(
            RidgeCV(PENALTIES).fit(*(x.double().numpy() for x in (keep, values, weights))).coef_
        )
    scale = values.double().std()
    values, weights = ((values.double() - values.double().mean()) / scale).float(), weights.float()
    penalties = torch.tensor(PENALTIES)
    with torch.autocast("cpu", enabled=False):
        best = 0
        if len(keep) < 4 * keep.shape[1]:
            unseen = weights * (torch.arange(len(keep)) % HELD_OUT == HELD_OUT - 1)
            seen = weights - unseen
            errors = _solve(keep, values, seen, penalties, 1e-4) @ keep.T - values
            best = int(((errors - (errors @ seen / seen.sum())[:, None]).square() @ unseen).argmin())
        return (scale * _solve(keep, values, weights, penalties[[best]], TOLERANCE)[0].double()).numpy()
