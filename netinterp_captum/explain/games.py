"""A target as a function of which players are kept, and LIME, omission and Shapley values on it, by Captum.

The players are an example's features or a layer's units.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from captum.attr import FeatureAblation, LimeBase, ShapleyValueSampling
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


def ridge(keep: Tensor, values: Tensor, weights: Tensor) -> np.ndarray:
    """The weighted ridge coefficients of ``values`` on ``keep``, with the penalty that predicts unseen samples best.

    Leave-one-out error has a cubic cost. So a large problem holds out every tenth sample instead, unless it has so
    many samples that the penalty does not matter.
    """
    x, y, w = keep.numpy(), values.double().numpy(), weights.double().numpy()
    if x.size <= EXACT_UP_TO:
        return np.asarray(RidgeCV(PENALTIES).fit(x.astype(float), y, w).coef_)
    standardized, is_unseen = (
        (y - y.mean()) / y.std(),
        np.arange(len(y)) % 10 == 9,
    )  # The solver works in float32.

    def fitted(penalty: float, sample_weights: np.ndarray) -> Ridge:
        return Ridge(penalty, solver="lsqr", tol=1e-6, max_iter=100).fit(x, standardized, sample_weights)

    def score(penalty: float) -> float:
        return float(
            fitted(penalty, np.where(is_unseen, 0, w)).score(x, standardized, np.where(is_unseen, w, 0))
        )

    penalty = max(PENALTIES, key=score) if len(x) < 4 * x.shape[1] else PENALTIES[0]
    return np.asarray(y.std() * fitted(penalty, w).coef_, float)


class _Surrogate:
    """Ridge regression, on the first ``n_kept`` players of the lasso's path if given.

    Held-out error picks the penalty, so a linear model is recovered exactly and noise is shrunk.
    """

    def __init__(self, n_kept: int | None) -> None:
        self.n_kept = n_kept

    def fit(self, loader: Any) -> None:
        keep, values, weights = loader.dataset.tensors
        self.weights = np.zeros(keep.shape[1])
        if not values.isfinite().all():
            self.weights[:] = np.nan
        elif values.max() == values.min():
            return
        elif self.n_kept is None or self.n_kept >= keep.shape[1]:
            self.weights = ridge(keep, values, weights)
        else:
            chosen = self._select(keep, values.double(), weights.double(), self.n_kept)
            if len(chosen):
                self.weights[chosen] = ridge(keep[:, chosen], values, weights)

    @staticmethod
    def _select(keep: Tensor, values: Tensor, weights: Tensor, count: int) -> np.ndarray:
        x = keep.T.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        x.sub_((x @ weights / weights.sum())[:, None]).mul_(weights.sqrt())
        y = ((values - values @ weights / weights.sum()) * weights.sqrt()).numpy()
        path = lars_path(x.numpy().T, y / y.std(), method="lasso", max_iter=4 * count, copy_X=False)[2] != 0
        return np.flatnonzero(path[:, path.sum(0) <= count][:, -1])

    def representation(self) -> Tensor:
        return torch.from_numpy(self.weights)


def lime(
    game: Game,
    seed: int,
    n_samples: int | None = None,
    n_features: int | None = None,
    n_first: int | None = None,
) -> np.ndarray:
    """LIME as Ribeiro et al. (2016) run it on text. ``n_features`` is the K of the K-sparse form.

    The first sample is the intact example. Each other one lacks a uniformly drawn number of players, and
    weighs ``exp(-d**2 / 2 / KERNEL_WIDTH**2)`` at cosine distance ``d`` from it. If the first ``n_first`` players
    are one side of a pair, each sample draws from one side alone.
    """
    n = game.n_players
    require_few_players(n)
    n_samples = max(MIN_SAMPLES, SAMPLES_A_PLAYER * n) if n_samples is None else n_samples
    if n_samples < 2 or (n_features is not None and n_features < 1):
        raise ValueError(f"LIME needs at least 2 samples and 1 feature, not {n_samples} and {n_features}.")
    rng = np.random.default_rng(seed)
    keep, distances = np.ones((n_samples, n), bool), np.zeros(n_samples)
    border = n if n_first is None else n_first
    first_rows = 1 + round((n_samples - 1) * (1 if border == n else 0.5))
    for rows, side in ((slice(1, first_rows), slice(0, border)), (slice(first_rows, None), slice(border, n))):
        count, size = keep[rows, side].shape
        if count and size:
            n_removed = rng.integers(1, size + 1, count)
            keep[rows, side] = rng.permuted(np.arange(size) >= n_removed[:, None], axis=1)
            distances[rows] = 1 - np.sqrt(keep[rows, side].mean(1))
    samples = iter(torch.from_numpy(keep).split(1))
    similarities = iter(torch.from_numpy(np.exp(-(distances**2) / 2 / KERNEL_WIDTH**2)).split(1))
    method = LimeBase(
        game,
        _Surrogate(n_features),
        similarity_func=lambda *_, **__: next(similarities),
        perturb_func=lambda *_, **__: next(samples),
        perturb_interpretable_space=True,
        from_interp_rep_transform=lambda sample, *_, **__: sample,
        to_interp_rep_transform=None,
    )
    return np.asarray(
        method.attribute(torch.ones(1, n), n_samples=n_samples, perturbations_per_eval=64 * game.batch_size)
    )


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
