"""A target as a function of which players are kept, and LIME, omission and Shapley values on it.

The players are an example's features or a layer's units.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from captum.attr import FeatureAblation, ShapleyValueSampling
from sklearn.linear_model import Ridge, RidgeCV, lars_path
from torch import Tensor

from ..data.batch import Batch
from .targets import Target

MAX_PLAYERS = 5_000
KERNEL_WIDTH = 0.25
MIN_SAMPLES, SAMPLES_A_PLAYER = 300, 5
PENALTIES = (1e-8, 0.01, 0.1, 1.0, 10.0)
EXACT_UP_TO = 2**21  # cells of LIME's design
_drawing = threading.RLock()


@dataclass
class Meter:
    """Rows that have gone through the model."""

    forward: int = 0
    backward: int = 0


@dataclass(frozen=True, eq=False)
class Game:
    """The target as a function of which players are kept. No variant runs twice.

    ``run`` maps booleans ``(variants, players)`` to the model's output and the batch that gave it.
    """

    n_players: int
    run: Callable[[Tensor], tuple[Any, Batch]]
    target: Target
    decision: Tensor
    batch_size: int
    _known: dict[bytes, tuple[float, bool]] = field(default_factory=dict)

    @torch.no_grad()
    def play(self, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each variant, the target's value and whether the decision has flipped."""
        keys = [row.tobytes() for row in np.packbits(keep, axis=1)]
        new = list({key: row for row, key in enumerate(keys) if key not in self._known}.values())
        for start in range(0, len(new), self.batch_size):
            rows = new[start : start + self.batch_size]
            output, batch = self.run(torch.from_numpy(keep[rows]))
            values = self.target.value(output, batch).tolist()
            flipped = (self.target.decision(output, batch) != self.decision).reshape(len(rows), -1).any(1)
            for row, value, has_flipped in zip(rows, values, flipped.tolist(), strict=True):
                self._known[keys[row]] = value, has_flipped
        outcomes = np.array([self._known[key] for key in keys], dtype=float).reshape(-1, 2)
        return outcomes[:, 0], outcomes[:, 1] > 0

    def __call__(self, keep: Any) -> Tensor:
        """The values alone, as a forward function for Captum's perturbation methods."""
        return torch.from_numpy(self.play(np.asarray(keep) != 0)[0])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Captum draws from the global generators of PyTorch and NumPy. Threads take turns, and put both back."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with _drawing, torch.random.fork_rng(devices=gpus):
        state = np.random.get_state()  # noqa: NPY002
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        finally:
            np.random.set_state(state)  # noqa: NPY002


def require_few_players(n_players: int) -> None:
    if n_players > MAX_PLAYERS:
        raise ValueError(
            f"The example has {n_players:,} features, and methods that remove features take at most "
            f"{MAX_PLAYERS:,}. Group them with a modality such as Images, or choose gradient methods only."
        )


def ridge(keep: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted ridge coefficients of ``values`` on ``keep``, with the penalty that predicts unseen samples best.

    So a linear model is recovered exactly, and noise is shrunk. Leave-one-out error has a cubic cost. A large problem
    holds out every tenth sample instead, unless it has so many samples that the penalty does not matter.
    """
    if keep.size <= EXACT_UP_TO:
        return np.asarray(RidgeCV(PENALTIES).fit(keep.astype(float), values, weights).coef_)
    x, y = keep.astype(np.float32), (values - values.mean()) / values.std()
    unseen = np.where(np.arange(len(y)) % 10 == 9, weights, 0)

    def fitted(penalty: float, sample_weights: np.ndarray) -> Ridge:
        return Ridge(penalty, solver="lsqr", tol=1e-6, max_iter=100).fit(x, y, sample_weights)

    best = PENALTIES[0]
    if len(x) < 4 * x.shape[1]:
        best = max(PENALTIES, key=lambda penalty: fitted(penalty, weights - unseen).score(x, y, unseen))
    return np.asarray(values.std() * fitted(best, weights).coef_, float)


def _first_on_the_lasso_path(
    keep: np.ndarray, values: np.ndarray, weights: np.ndarray, count: int
) -> np.ndarray:
    """Up to ``count`` players, which the weighted lasso takes in first."""
    x = (keep - np.average(keep, 0, weights)) * np.sqrt(weights)[:, None]
    y = (values - np.average(values, 0, weights)) * np.sqrt(weights)
    path = lars_path(x, y / y.std(), method="lasso", max_iter=4 * count, copy_X=False)[2] != 0
    return np.flatnonzero(path[:, path.sum(0) <= count][:, -1])


def lime(
    game: Game,
    seed: int,
    n_samples: int | None = None,
    n_features: int | None = None,
    border: int | None = None,
) -> np.ndarray:
    """LIME as Ribeiro et al. (2016) run it on text. ``n_features`` is the K of the K-sparse form.

    The first sample is the intact example. Each other one lacks a uniformly drawn number of players, and
    weighs ``exp(-d**2 / 2 / KERNEL_WIDTH**2)`` at cosine distance ``d`` from it. If the players before ``border``
    are one side of a pair, each sample draws from one side alone.
    """
    n_players = game.n_players
    require_few_players(n_players)
    n_samples = max(MIN_SAMPLES, SAMPLES_A_PLAYER * n_players) if n_samples is None else n_samples
    if n_samples < 2 or (n_features is not None and n_features < 1):
        raise ValueError(f"LIME needs at least 2 samples and 1 feature, not {n_samples} and {n_features}.")
    rng = np.random.default_rng(seed)
    keep, distances = np.ones((n_samples, n_players), bool), np.zeros(n_samples)
    sides = [(slice(1, None), slice(None))]
    if border is not None:
        half = 1 + round((n_samples - 1) / 2)
        sides = [(slice(1, half), slice(border)), (slice(half, None), slice(border, None))]
    for rows, side in sides:
        count, size = keep[rows, side].shape
        keep[rows, side] = rng.permuted(np.arange(size) >= rng.integers(1, size + 1, (count, 1)), axis=1)
        distances[rows] = 1 - np.sqrt(keep[rows, side].mean(1))

    values, weights = game.play(keep)[0], np.exp(-(distances**2) / 2 / KERNEL_WIDTH**2)
    if not np.isfinite(values).all():
        return np.full(n_players, np.nan)
    if np.ptp(values) == 0:
        return np.zeros(n_players)
    if n_features is None or n_features >= n_players:
        return ridge(keep, values, weights)
    scores, chosen = np.zeros(n_players), _first_on_the_lasso_path(keep, values, weights, n_features)
    if len(chosen):
        scores[chosen] = ridge(keep[:, chosen], values, weights)
    return scores


def omission(game: Game) -> np.ndarray:
    """The target's drop without each player."""
    require_few_players(game.n_players)
    everyone = torch.ones(1, game.n_players, dtype=torch.float64)
    return np.asarray(FeatureAblation(game).attribute(everyone, perturbations_per_eval=game.batch_size)[0])


def shapley(game: Game, seed: int, n_samples: int | None = None) -> np.ndarray:
    """Shapley values from ``n_samples`` orders of the players. They add up to the drop without all."""
    require_few_players(game.n_players)
    n_samples = 25 if n_samples is None else n_samples
    if n_samples < 1:
        raise ValueError(f"n_samples must be at least 1, not {n_samples}.")
    with seeded(seed):
        values = ShapleyValueSampling(game).attribute(
            torch.ones(1, game.n_players), n_samples=n_samples, perturbations_per_eval=game.batch_size
        )
    return np.asarray(values[0].double())
