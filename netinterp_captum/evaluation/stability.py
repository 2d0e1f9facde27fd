"""Whether two fits find the same units, and whether one fit finds the same unit twice."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score


def _standardized(scores: ArrayLike) -> NDArray:
    """Centred columns of unit length; a constant column becomes zero, and so correlates with nothing."""
    scores = np.asarray(scores, dtype=np.float64)
    if scores.ndim != 2 or len(scores) < 2 or not np.isfinite(scores).all():
        raise ValueError(
            f"Scores must be a finite (rows, units) array of two or more rows; got {scores.shape}."
        )
    centred = scores - scores.mean(axis=0)
    return centred / np.where(np.ptp(scores, axis=0) > 0, np.linalg.norm(centred, axis=0), np.inf)


def pair_units(scores: ArrayLike, other: ArrayLike) -> tuple[NDArray, NDArray, NDArray]:
    """Pair the units of two fits one to one, so that the total of their absolute correlations is largest.

    Both arrays are ``(rows, units)`` scores of the same rows. Returns, for each unit of the first, its partner
    (-1 for none), their correlation, and its largest absolute correlation with any other unit of the second.
    """
    first, second = _standardized(scores), _standardized(other)
    if len(first) != len(second):
        raise ValueError(f"Both fits must score the same rows; got {len(first)} and {len(second)} rows.")
    correlations = first.T @ second
    units, partners = linear_sum_assignment(abs(correlations), maximize=True)
    partner, correlation = np.full(len(correlations), -1), np.zeros(len(correlations))
    partner[units], correlation[units] = partners, correlations[units, partners]
    correlations[units, partners] = 0
    return partner, correlation, abs(correlations).max(axis=1, initial=0)


def unit_stability(scores: ArrayLike, other: ArrayLike) -> NDArray:
    """Each unit's absolute correlation with its partner by :func:`pair_units`, or 0 without one, ``(units,)``.

    Example:
        >>> scores = np.random.default_rng(0).normal(size=(100, 3))
        >>> unit_stability(scores, scores[:, [2, 0]]).round(2).tolist()
        [1.0, 0.0, 1.0]
    """
    return abs(pair_units(scores, other)[1])


def unit_redundancy(scores: ArrayLike) -> NDArray:
    """Each unit's largest absolute correlation with another, ``(units,)``, from ``(rows, units)`` scores."""
    columns = _standardized(scores)
    correlation = np.abs(columns.T @ columns)
    np.fill_diagonal(correlation, 0)
    return correlation.max(axis=1, initial=0)


def membership_agreement(membership: ArrayLike, other: ArrayLike) -> float:
    """The adjusted Rand index of two fits' memberships. A neuron in no unit (-1) is a group by itself."""

    def separated(units: ArrayLike) -> NDArray:
        units = np.asarray(units)
        return np.where(units < 0, -1 - np.arange(len(units)), units)

    return float(adjusted_rand_score(separated(membership), separated(other)))
