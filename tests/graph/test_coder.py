"""The C++ non-negative lasso, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import Lasso, lars_path

from netinterp_captum.graph.lasso import nonnegative_lasso


def problem(seed, n_units=24, width=40, likeness=0.0):
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(n_units, width)) + likeness * rng.normal(size=width)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    rows = rng.exponential(size=(30, n_units)) * (rng.random((30, n_units)) < 0.3) @ directions
    return directions, rows + 0.2 * rng.normal(size=rows.shape)


def solve(directions, rows, penalty, max_active, n_threads=2):
    penalties = np.broadcast_to(penalty, len(rows)).copy()
    return nonnegative_lasso(directions @ directions.T, rows @ directions.T, penalties, max_active, n_threads)


@pytest.mark.parametrize(("n_units", "width", "likeness"), [(24, 40, 0), (24, 40, 2), (60, 20, 0), (1, 5, 0)])
def test_codes_are_those_of_scikit_learn(n_units, width, likeness):
    directions, rows = problem(0, n_units, width, likeness)
    penalties = np.geomspace(0.05, 2, len(rows))
    expected = [
        Lasso(penalty / width, positive=True, fit_intercept=False, tol=1e-12, max_iter=10**6)
        .fit(directions.T, row)
        .coef_
        for row, penalty in zip(rows, penalties, strict=True)
    ]
    np.testing.assert_allclose(solve(directions, rows, penalties, n_units), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_capped_row_stops_on_the_path_where_one_more_unit_would_enter(seed):
    directions, rows = problem(seed, likeness=1)
    for row, codes in zip(rows, solve(directions, rows, 1e-6, 4), strict=True):
        path = lars_path(directions.T, row, method="lasso", positive=True)[2].T
        expected = path[((path > 1e-12).sum(1) > 4).argmax() - 1]
        if (path > 1e-12).sum(1).max() > 4:
            np.testing.assert_allclose(codes, expected, atol=1e-4)
        assert (codes > 0).sum() <= 4


def test_twin_directions_still_give_the_best_fit():
    directions, rows = problem(1)
    twins = np.concatenate([directions, directions[:5]])
    np.testing.assert_allclose(
        solve(twins, rows, 0.3, 29) @ twins, solve(directions, rows, 0.3, 24) @ directions, atol=1e-4
    )


def test_threads_change_nothing_and_nan_stays_in_its_row():
    directions, rows = problem(2)
    rows = np.tile(rows, (40, 1))
    rows[7, 0] = np.nan
    one, four = (solve(directions, rows, 0.1, 10, n_threads) for n_threads in (1, 4))
    np.testing.assert_array_equal(one, four)
    assert np.flatnonzero(np.isnan(one).any(1)).tolist() == [7]
