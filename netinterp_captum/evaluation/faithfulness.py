"""Testing a ranking by deleting in its order."""

from bisect import bisect_left
from typing import Protocol

import numpy as np

EVERY_COUNT_UP_TO = 64  # So a sentence's words and a picture's 49 regions are scanned in full.
GROWTH = 1.1
LOOKAHEAD = 0.25  # A call of the model tries this share of the counts that have been tried, and one more.
MIN_JUDGED = 5  # With fewer features, chance too often gives the best order.
DEGENERATE = ("no features", "not finite", "all zeros", "all equal")


class Playable(Protocol):
    """A target as a function of which players are kept."""

    @property
    def n_players(self) -> int: ...
    @property
    def batch_size(self) -> int: ...
    def play(self, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of booleans, the target's value and whether the decision has flipped."""


def deletion_order(scores: np.ndarray, direction: int = 1) -> np.ndarray:
    """The players' indices, strongest first. Ties keep their order, and NaN comes last."""
    return np.argsort(-direction * scores, kind="stable")


def degeneracy(scores: np.ndarray) -> str | None:
    """Why these scores rank nothing, if so."""
    if not len(scores):
        return "no features"
    if not np.isfinite(scores).all():
        return "not finite"
    if not scores.any():
        return "all zeros"
    return "all equal" if len(scores) > 1 and np.ptp(scores) <= 1e-9 * abs(scores).max() else None


def even_counts(n_players: int, n_steps: int) -> np.ndarray:
    """From none of the players to all, in at most ``n_steps`` steps."""
    return np.unique(np.linspace(0, n_players, n_steps + 1).round().astype(int))


def curve(
    game: Playable, order: np.ndarray, counts: np.ndarray, insert: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Values and flips without the first ``counts`` players in this order or, if ``insert``, with only them."""
    return game.play((np.argsort(order) < counts[:, None]) == insert)


def switching_point(game: Playable, order: np.ndarray) -> float:
    """The share of players deleted when the decision first flips, or NaN.

    A decision can flip and come back, so the counts are tried in turn: each one up to 64, and from there each a tenth
    above the last. The step in which it flips is then bisected.
    """
    counts = list(range(min(game.n_players, EVERY_COUNT_UP_TO) + 1))
    while counts[-1] < game.n_players:
        counts.append(min(game.n_players, int(GROWTH * counts[-1])))

    def has_flipped(count: int) -> bool:
        return bool(curve(game, order, np.array([count]))[1][0])

    first = 1
    while first < len(counts):
        trials = counts[first : first + min(game.batch_size, 1 + int(LOOKAHEAD * (first - 1)))]
        _, flipped = curve(game, order, np.array(trials))
        if flipped.any():
            low, high = counts[first + int(flipped.argmax()) - 1 :][:2]
            return bisect_left(range(high), True, low + 1, key=has_flipped) / game.n_players
        first += len(trials)
    return float("nan")


def adds_up(scores: np.ndarray, change: float) -> bool:
    """Whether the scores sum to the target's ``change``, near enough for a ranking."""
    return bool(abs(scores.sum() - change) <= 0.2 * abs(change) + 0.02 * abs(scores).sum())


def is_behind_chance(fractions: np.ndarray, best_first: np.ndarray, worst_first: np.ndarray) -> bool:
    """From the target's drops as features are deleted from either end of a ranking.

    A random ranking is as likely as its reverse, so on average the two areas are equal.
    """
    lead = best_first - worst_first
    return bool(np.diff(fractions) @ (lead[1:] + lead[:-1]) / 2 < -1e-4 * abs(best_first).max())
