"""Whether errors gather in a part of the data: a measure for searching, and tests for the held-out examples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

from ..repeats import one_per_group

MAX_SEARCHED = 10_000
SHRINKAGE = 15  # examples


@dataclass(frozen=True, eq=False)
class Halves:
    """Masks of the examples. Copies lie in one half, and only one of them is ``counted``."""

    held_out: np.ndarray
    counted: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray, seed: int) -> "Halves":
        """``groups`` numbers the examples from 0 up, with one number for copies."""
        count = groups.max() + 1
        ranks = np.random.default_rng([seed, count]).permutation(count)
        return cls(ranks[groups] >= min(count // 2, MAX_SEARCHED), one_per_group(groups, seed))

    @property
    def searched(self) -> np.ndarray:
        return np.asarray(self.counted & ~self.held_out)

    @property
    def tested(self) -> np.ndarray:
        return np.asarray(self.counted & self.held_out)


def evidence(n_wrong: Any, size: Any, errors: np.ndarray) -> np.ndarray:
    """The log-likelihood ratio of a higher error rate in parts of these ``errors``, against one rate for all."""

    def likelihood(n_wrong: Any, size: Any) -> Any:
        rate = np.clip(np.divide(n_wrong, np.maximum(size, 1), dtype=float), 0, 1)
        return -size * (special.entr(rate) + special.entr(1 - rate))

    all_wrong, total = float(errors.sum()), len(errors)
    split = likelihood(n_wrong, size) + likelihood(all_wrong - n_wrong, total - size)
    return np.where(n_wrong * total > all_wrong * size, split - likelihood(all_wrong, total), 0)


def merit(n_wrong: Any, size: Any, errors: np.ndarray, cost: Any = 0) -> np.ndarray:
    """The evidence beyond its ``cost``, times the squared excess of the error rate.

    Evidence alone favours a wide part that holds the failing group among others, and a user needs the group itself.
    The excess is shrunk, or a lucky piece of the group would beat the whole.
    """
    excess = (n_wrong - size * errors.mean()) / (size + SHRINKAGE)
    return np.asarray((evidence(n_wrong, size, errors) - cost).clip(min=0) * excess**2)


def p_value(errors: np.ndarray, inside: np.ndarray) -> float:
    """Fisher's exact test or, for shares of errors, Mann and Whitney's."""
    if inside.all() or not inside.any() or not np.ptp(errors):
        return 1.0
    if np.isin(errors, (0, 1)).all():
        return float(stats.hypergeom.sf(errors[inside].sum() - 1, len(errors), errors.sum(), inside.sum()))
    return float(stats.mannwhitneyu(errors[inside], errors[~inside], alternative="greater").pvalue)


def p_value_both_ways(*groups: tuple[np.ndarray, np.ndarray]) -> float:
    """The exact test of Mantel and Haenszel. For each group of examples: which are errors, and which are inside."""
    n_inside, null = 0, np.ones(1)
    for errors, inside in groups:
        if errors.any():
            counts = np.arange(errors.sum() + 1)
            null = np.convolve(
                null, np.exp(stats.hypergeom.logpmf(counts, len(errors), errors.sum(), inside.sum()))
            )
            n_inside += int((errors & inside).sum())
    return min(1.0, float(null[n_inside:].sum()))


def against_confidence(
    errors: np.ndarray, confidence: np.ndarray, members: np.ndarray
) -> tuple[float, float]:
    """The error rate that confidence alone predicts in a slice, and the p-value of the slice's excess over it.

    It is the score test for adding the slice to a logistic regression on a broken line in the confidence's rank.
    """
    n_pieces = int(np.clip(len(errors) // 40, 2, 20))
    places = n_pieces * stats.rankdata(confidence)[:, None] / len(errors)
    design = (1 - abs(places - np.arange(n_pieces + 1))).clip(min=0)
    # Each example stands twice, weighted, so that its error may be a share.
    regression = LogisticRegression(C=30, max_iter=1000)
    regression.fit(np.tile(design, (2, 1)), np.repeat([1, 0], len(errors)), np.r_[errors, 1 - errors])
    expected = regression.predict_proba(design)[:, 1]
    deviation = np.sqrt(expected * (1 - expected))
    unexplained = (
        members - design @ np.linalg.lstsq(design * deviation[:, None], members * deviation, rcond=None)[0]
    )
    spread = np.linalg.norm(unexplained * (deviation if np.isin(errors, (0, 1)).all() else errors - expected))
    return float(expected[members].mean()), float(
        stats.norm.sf(unexplained @ (errors - expected) / max(spread, 1e-12))
    )
