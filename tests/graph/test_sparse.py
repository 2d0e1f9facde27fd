import _thread
import signal
import threading

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Lasso

from netinterp_captum.graph import Moments, NeighborhoodLasso, learn_graph, learn_sparse_graph

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def latents(seed, n, p, rates=(-2.5, -0.2)):
    """Families of four that tend to fire together, from rare to frequent, as a dense array."""
    rng = np.random.default_rng(seed)
    family = np.arange(p) // 4
    fires = rng.random((n, family[-1] + 1)) < 10 ** rng.uniform(*rates, family[-1] + 1)
    active = (fires[:, family] & (rng.random((n, p)) < 0.7)) | (rng.random((n, p)) < 10 ** rates[0] / 3)
    return (active * rng.gamma(3, size=(n, p))).astype(np.float32).astype(np.float64)


def kkt(rows, graph, nodes=None, standardize=True):
    """Each node's residual over all columns, from sparse products in float64."""
    rows = sparse.csc_array(rows, dtype=np.float64)
    n, p = rows.shape
    mean = rows.sum(0) / n
    std = np.sqrt(np.maximum(rows.power(2).sum(0) / n - mean**2, 0))
    scale = np.divide(1, std, out=np.zeros(p), where=std > 1e-6 * abs(mean)) if standardize else np.ones(p)
    nodes = np.arange(p) if nodes is None else np.asarray(nodes)
    b, t = graph.coefficients[nodes].toarray(), graph.penalty[nodes, None]
    weights = -b
    weights[np.arange(len(nodes)), nodes] = 1
    residual = rows @ (weights * scale).T
    gradient = (rows.T @ (residual - residual.mean(0))).T * scale / n
    violation = np.where(b == 0, abs(gradient) - t, abs(gradient - t * np.sign(b)))
    violation[np.arange(len(nodes)), nodes] = 0
    return violation.max(1)


def assert_same(found, expected, atol=0):
    np.testing.assert_allclose(
        found.coefficients.toarray(), expected.coefficients.toarray(), rtol=0, atol=atol
    )


@pytest.mark.parametrize(
    "options", [{}, {"standardize": False}, {"alpha": 0.5}, {"min_penalty": 0.3, "rule": "and"}]
)
def test_equals_the_dense_path(vector_path, options):
    rows = latents(0, 3000, 150)
    rows[:, 7], rows[:, 8], rows[:, 9] = 0, 0.1, 1e9 + rows[:, 10] + rows[:, 20] + rows[::-1, 9]
    found, expected = (
        learn_sparse_graph(sparse.csr_array(rows), **options),
        learn_graph(Moments().update(rows), **options),
    )
    assert expected.n_edges > 50 and not found.adjacency[[7, 8]].nnz and found.rule == expected.rule
    assert_same(found, expected, atol=1e-4 if options.get("standardize", True) else 2e-3)
    np.testing.assert_allclose(found.penalty, expected.penalty, rtol=1e-7)


def test_matches_scikit_learn():
    rows = latents(1, 2000, 40)
    graph, scaled = learn_sparse_graph(sparse.csr_array(rows)), rows / rows.std(0)
    for node in range(0, 40, 3):
        lasso = Lasso(graph.penalty[node], tol=1e-12).fit(np.delete(scaled, node, 1), scaled[:, node])
        np.testing.assert_allclose(
            graph.coefficients[[node]].toarray()[0], np.insert(lasso.coef_, node, 0), atol=5e-5
        )


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("kind", ["rare", "mixed", "twins", "near twins", "signed and scaled", "few rows"])
def test_certificate_is_true(vector_path, kind, standardize):
    rng = np.random.default_rng(2)
    n, p, rates = {"rare": (1500, 900, (-3, -2.5)), "few rows": (90, 200, (-1.5, -0.2))}.get(
        kind, (4000, 120, (-3, 0))
    )
    rows = latents(rng, n, p, rates)
    if "twins" in kind:
        rows = rows[:, rng.integers(p // 3, size=p)] * (
            1 + (kind != "twins") * 1e-3 * rng.normal(size=(n, p))
        )
    if kind == "signed and scaled":
        rows *= rng.choice([-1, 1], p) * 10 ** rng.uniform(-2, 2, p)
    graph = learn_sparse_graph(sparse.csr_array(rows), alpha=0.9, standardize=standardize)
    unit = 1 if standardize else rows.var(0).mean()
    assert (
        graph.n_edges and graph.coefficients.has_canonical_format and not graph.coefficients.diagonal().any()
    )
    assert (kkt(rows, graph, standardize=standardize) <= graph.residuals + 1e-10 * unit).all()
    assert graph.residuals.max() <= 1.000001e-5 * unit


def test_columns_that_never_meet_can_be_neighbours():
    rng = np.random.default_rng(3)
    rows = sparse.csr_array(np.eye(12)[rng.integers(12, size=6000)])
    wide = sparse.hstack([rows, sparse.csr_array((6000, 60_000))], format="csr")
    graph = learn_sparse_graph(wide)
    assert graph.coefficients.nnz and (graph.coefficients.data < 0).all()
    assert kkt(wide, graph, range(12)).max() <= 1e-5


def test_a_hub_with_thousands_of_neighbours():
    """Column 0 is the sum of 4,000 others, each of which has a near twin."""
    rng, n, p = np.random.default_rng(4), 400_000, 4000
    parts = sparse.csc_array((rng.gamma(9, size=n), (np.arange(n), rng.integers(2 * p, size=n))))[:, :p]
    twins = parts.copy()
    twins.data *= 1 + 0.05 * rng.normal(size=twins.nnz)
    rows = sparse.hstack([sparse.csc_array(parts.sum(1)[:, None]), parts, twins])
    graph = learn_sparse_graph(rows, nodes=[0, 1])
    assert graph.coefficients[[0]].nnz > 3200
    assert (kkt(rows, graph, [0, 1]) <= graph.residuals[:2] + 1e-10).all()


def test_bitwise_the_same_on_any_threads_and_for_any_subset(vector_path):
    rows = sparse.csr_array(latents(5, 2000, 300))
    whole = learn_sparse_graph(rows, n_threads=1)
    for n_threads in (2, 7):
        assert_same(learn_sparse_graph(rows, n_threads=n_threads), whole)
    parts = [
        learn_sparse_graph(rows, nodes=nodes).coefficients for nodes in ([], range(299, 50, -1), range(51))
    ]
    assert not (sum(parts) != whole.coefficients).nnz


def test_any_storage_gives_the_same_graph_and_is_left_alone():
    rows = sparse.csr_array(latents(6, 1000, 40).round())
    expected, rng = learn_sparse_graph(rows), np.random.default_rng(0)
    # Every entry as two halves and a zero, in no order, with 64-bit indices, read-only.
    order = np.lexsort((rng.random(3 * rows.nnz), rows.tocoo().row.repeat(3)))
    messy = sparse.csr_array(rows.shape)
    messy.data = np.outer(rows.data, [0.5, 0.5, 0]).ravel()[order]
    messy.indices, messy.indptr = (
        rows.indices.repeat(3)[order].astype(np.int64),
        3 * rows.indptr.astype(np.int64),
    )
    for array in (messy.data, messy.indices, messy.indptr):
        array.flags.writeable = False
    kinds = [rows.asformat(name) for name in ("csc", "coo", "lil", "bsr")] + [sparse.csr_matrix(rows), messy]
    for kind in kinds + [rows.astype(dtype) for dtype in (np.float32, np.uint8, np.int64)]:
        assert_same(learn_sparse_graph(kind), expected, atol=1e-6)
    assert messy.nnz == 3 * rows.nnz


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (5, 1), (5, 5)])
def test_nothing_varies(shape):
    for value in (0, 0.1):
        for standardize in (True, False):
            graph = learn_sparse_graph(sparse.csr_array(np.full(shape, value)), standardize=standardize)
            assert graph.coefficients.shape == (shape[1], shape[1]) and not graph.n_edges


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.eye(3), "SciPy sparse"),
        (sparse.csr_array((0, 3)), "at least one"),
        (sparse.csr_array(np.eye(3, dtype=complex)), "real"),
        (sparse.csr_array(np.diag([1, np.nan, np.inf])), r"2 of 3 neurons \(the first is 1\)"),
        (sparse.coo_array((2**32, 3)), "The limit is"),
        (sparse.csr_array(([1.0], [5], [0, 1]), shape=(1, 3)), "malformed"),
        (sparse.csc_array(([1.0], [-1], [0, 1]), shape=(3, 1)), "malformed"),
    ],
)
def test_bad_input(rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        learn_sparse_graph(rows)


@pytest.mark.parametrize("n_threads", [1, 2])
def test_releases_the_gil_and_answers_ctrl_c(n_threads, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    columns = np.random.default_rng(0).integers(200_000, size=2_000_000)  # minutes of work
    rows = sparse.csr_array((np.ones(len(columns)), columns, np.arange(0, len(columns) + 1, 50)))
    timer = threading.Timer(0.6, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        learn_sparse_graph(rows, n_threads=n_threads)
    timer.join()


def test_the_estimator_takes_batches_of_either_kind():
    rows = latents(7, 1500, 30)
    expected = NeighborhoodLasso().fit(rows).coef_
    first, rest = sparse.csr_array(rows[:500]), sparse.coo_matrix(rows[500:1000])
    streamed = NeighborhoodLasso().partial_fit(first)
    first.data[:] = 0
    streamed.partial_fit(rest).partial_fit(rows[1000:])
    np.testing.assert_allclose(streamed.coef_.toarray(), expected, atol=1e-4)
    streamed.fit(rows[:500]).partial_fit(rest).partial_fit(rows[1000:])
    np.testing.assert_allclose(streamed.coef_, expected, atol=1e-4)


def test_the_estimator_stays_sparse_past_the_dense_limit():
    rows = sparse.csr_array(latents(8, 500, 8, (-1, -0.5)))
    estimator = NeighborhoodLasso().fit(sparse.hstack([sparse.csr_array((500, 70_000)), rows]))
    assert (
        estimator.coef_.shape == (70_008, 70_008)
        and estimator.coef_[70_000:, 70_000:].nnz == estimator.coef_.nnz > 0
    )
