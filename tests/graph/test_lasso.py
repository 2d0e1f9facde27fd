import _thread
import signal
import threading

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

from netinterp_captum.graph import lasso_path, neighborhood_lasso, paper_penalty
from netinterp_captum.graph.lasso import solve

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def activations(seed, n, p, rank=5, noise=1.0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, p)) + noise * rng.normal(size=(n, p))
    return (rows - rows.mean(0)) / rows.std(0)


def gram(rows):
    return rows.T @ rows / len(rows)


def kkt(matrix, coefficients, penalty):
    b, matrix = coefficients.toarray(), matrix.astype(np.float64)
    gradient, penalty = matrix - b @ matrix, np.reshape(penalty, (-1, 1))
    violation = np.where(b == 0, abs(gradient) - penalty, abs(gradient - penalty * np.sign(b)))
    np.fill_diagonal(violation, 0)
    return violation.max(1)


def awkward_matrix(kind, rng):
    p = int(rng.integers(8, 140))
    n = int(rng.integers(3, p)) if kind == "few rows" else 300
    rows = activations(rng, n, p, noise=10 ** rng.uniform(-4, -1) if kind == "collinear" else 1)
    if kind == "duplicates":
        rows = rows[:, rng.integers(p // 2, size=p)] * rng.choice([-1, 1], p)
    if kind == "near duplicates":
        rows = rows[:, rng.integers(p // 2, size=p)] + 10 ** rng.uniform(-6, -2, p) * rng.normal(size=(n, p))
    if kind == "scaled and dead":
        rows *= 10 ** rng.uniform(-3, 1, p) * (rng.random(p) < 0.9)
    return gram(rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matches_scikit_learn(vector_path, dtype):
    rows = activations(0, 400, 45)
    found = neighborhood_lasso(gram(rows).astype(dtype), 0.03, tol=1e-7).toarray()
    for node in range(0, 45, 4):
        lasso = Lasso(alpha=0.03, tol=1e-12, max_iter=10_000).fit(np.delete(rows, node, 1), rows[:, node])
        np.testing.assert_allclose(found[node], np.insert(lasso.coef_, node, 0), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "kind", ["plain", "collinear", "duplicates", "near duplicates", "few rows", "scaled and dead"]
)
def test_certificate_is_true(vector_path, kind, dtype):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        matrix = awkward_matrix(kind, rng).astype(dtype)
        penalty = 10 ** rng.uniform(-3.5, -0.3, len(matrix))
        tol = 1e-10 if seed == 0 else 1e-5
        coefficients, certificate = solve(matrix, penalty, tol=tol)
        assert (kkt(matrix, coefficients, penalty) <= certificate + 1e-12).all()
        assert certificate.max() <= tol
        assert not coefficients.diagonal().any()
        assert coefficients.has_canonical_format and coefficients.data.all()


def test_no_penalty_is_least_squares(vector_path):
    matrix = gram(activations(1, 200, 30))
    precision = np.linalg.inv(matrix)
    expected = np.eye(30) - precision / np.diag(precision)[:, None]
    np.testing.assert_allclose(neighborhood_lasso(matrix, 0, tol=1e-10).toarray(), expected, atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("penalty", [0, 1e-7])
def test_singular_matrix_with_almost_no_penalty(dtype, penalty):
    matrix = gram(activations(2, 12, 80)).astype(dtype)
    assert kkt(matrix, neighborhood_lasso(matrix, penalty), penalty).max() <= 1e-5


@pytest.mark.parametrize("noise", [0.05, 2])
def test_bitwise_the_same_on_any_threads_and_for_any_subset(vector_path, noise):
    matrix = gram(activations(3, 300, 200, noise=noise)).astype(np.float32)
    whole = neighborhood_lasso(matrix, 0.02, n_threads=1).toarray()
    for n_threads in (2, 7, 1000):
        np.testing.assert_array_equal(neighborhood_lasso(matrix, 0.02, n_threads=n_threads).toarray(), whole)
    parts = [neighborhood_lasso(matrix, 0.02, nodes=nodes) for nodes in ([], range(199, 50, -1), range(51))]
    np.testing.assert_array_equal(sum(parts).toarray(), whole)


def test_path_agrees_with_cold_starts(vector_path):
    matrix, penalties = gram(activations(4, 300, 60)), [2, 0.3, 0.1, 0.1, 0.02, 0.2, 1e300]
    for penalty, step in zip(penalties, lasso_path(matrix, penalties), strict=True):
        assert kkt(matrix, step, penalty).max() <= 1e-5
        np.testing.assert_allclose(step.toarray(), neighborhood_lasso(matrix, penalty).toarray(), atol=1e-3)


def test_path_starts_warm():
    matrix = gram(activations(5, 300, 150))
    with pytest.warns(ConvergenceWarning):
        first, *_, last = lasso_path(matrix, [0.01] * 12, max_iter=1)
    assert kkt(matrix, first, 0.01).max() > 1e-2
    assert kkt(matrix, last, 0.01).max() < 2e-4


def test_running_out_of_rounds_warns_and_keeps_a_true_certificate():
    matrix = gram(activations(5, 300, 150))
    with pytest.warns(ConvergenceWarning, match="of 150 nodes did not reach"):
        coefficients, certificate = solve(matrix, 0.01, max_iter=1)
    np.testing.assert_array_less(kkt(matrix, coefficients, 0.01), certificate + 1e-12)


def test_indefinite_matrix_warns(vector_path):
    entries = np.random.default_rng(0).uniform(-0.5, 0.5, (40, 40))
    matrix = entries + entries.T
    np.fill_diagonal(matrix, 1)
    with pytest.warns(ConvergenceWarning, match="positive semi-definite"):
        assert np.isfinite(neighborhood_lasso(matrix, 0.01).data).all()


def test_any_layout_and_the_smallest_sizes():
    matrix = gram(activations(6, 100, 40))
    expected = neighborhood_lasso(matrix[::2, ::2].copy(), 0.1).toarray()
    for layout in (matrix[::2, ::2], np.asfortranarray(matrix[::2, ::2]), matrix[::2, ::2].astype(">f8")):
        np.testing.assert_allclose(neighborhood_lasso(layout, 0.1).toarray(), expected, atol=1e-12)
    for p in (0, 1):
        assert neighborhood_lasso(np.eye(p), 0.1).shape == (p, p)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"correlation": np.ones((2, 3))}, "square"),
        ({"correlation": np.ones(3)}, "square"),
        ({"correlation": np.eye(3, dtype=complex)}, "real"),
        ({"correlation": np.diag([1, np.nan, 1])}, "NaN"),
        ({"correlation": [[1, np.nan], [np.nan, 1]]}, "NaN"),
        ({"correlation": [[1, np.inf], [np.inf, 1]]}, "infinity"),
        ({"correlation": -np.eye(3)}, "negative diagonal"),
        ({"correlation": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"penalty": -0.1}, "negative"),
        ({"penalty": [0.1, np.nan, 0.1]}, "finite"),
        ({"penalty": [0.1, 0.1]}, "each of 3 nodes"),
        ({"tol": 0}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"n_threads": 0}, "n_threads"),
        ({"nodes": [3]}, "0 to 2"),
        ({"nodes": [0.5]}, "integers"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        neighborhood_lasso(**{"correlation": np.eye(3), "penalty": 0.1, **change})


def test_unknown_vector_path(monkeypatch):
    monkeypatch.setenv("NETINTERP_VECTOR_PATH", "mmx")
    with pytest.raises(ValueError, match=r"Choose from: .*generic"):
        neighborhood_lasso(np.eye(3), 0.1)


@pytest.mark.parametrize("n_threads", [1, 2])
def test_releases_the_gil_and_answers_ctrl_c(n_threads, request):
    # A background job starts with it ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    matrix = gram(activations(7, 1000, 2000))  # many minutes of work
    timer = threading.Timer(0.2, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        neighborhood_lasso(matrix, 1e-5, n_threads=n_threads)
    timer.join()


def test_paper_penalty():
    assert norm.sf(paper_penalty(600, 1000, 0.1) * 600**0.5) == pytest.approx(0.1 / 2e6, rel=1e-9, abs=0)
    assert paper_penalty(10, np.int32(60_000)) == paper_penalty(10, 60_000)
    with pytest.raises(ValueError, match="error level"):
        paper_penalty(600, 1000, 1.5)
