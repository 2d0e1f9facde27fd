"""One lasso for each node of a correlation matrix, by the C++ solver."""

import math
import operator
import os
import warnings
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.special import ndtri
from sklearn.exceptions import ConvergenceWarning

from . import _solver

TOL = 1e-5
MAX_ITER = 1000


def paper_penalty(n_rows: int, n_neurons: int, alpha: float = 0.05) -> float:
    """The soft threshold for unit-variance neurons at error level ``alpha``.

    This is half of Meinshausen and Bühlmann's λ = (2/√n)·Φ̃⁻¹(alpha/2p²), whose objective has no ½.

    >>> round(paper_penalty(600, 1000), 4)
    0.2225
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha is an error level and must lie between 0 and 1, got {alpha}.")
    if n_rows < 1 or n_neurons < 1:
        raise ValueError(f"Need at least one row and one neuron, got {n_rows} and {n_neurons}.")
    return float(-ndtri(alpha / (2 * int(n_neurons) ** 2)) / math.sqrt(n_rows))


def neighborhood_lasso(
    correlation: ArrayLike,
    penalty: ArrayLike,
    *,
    tol: float = TOL,
    n_threads: int | None = None,
    nodes: ArrayLike | None = None,
    max_iter: int = MAX_ITER,
) -> csr_array:
    """For each node i, minimise ``½ bᵀRb - R[i]ᵀb + penalty[i]·‖b‖₁`` with ``b[i] = 0``.

    The solver needs 2 bytes for each entry of R. It is built for sparse solutions: a node's time grows with the
    square to the cube of its number of neighbours. Where R is singular, it returns one of the minimisers.

    R is not checked for being positive semi-definite. Rounding a singular matrix to float32 makes it slightly
    indefinite, so use float64 for penalties of about 1e-6 or less. A node without a minimum gets an empty row and a
    warning.

    Args:
        correlation: R, a symmetric positive semi-definite ``(nodes, nodes)`` matrix, float32 or float64.
            A covariance matrix works too.
        penalty: The soft threshold, a number or ``(nodes,)``.
        tol: The largest absolute KKT residual allowed. Missing it gives a ``ConvergenceWarning``.
        n_threads: Every available core by default. The result does not depend on it.
        nodes: Solve only these rows; the others are left empty.
        max_iter: The most rounds that one node may take.

    Returns:
        A sparse float64 ``(nodes, nodes)`` array whose row i predicts node i.

    >>> neighborhood_lasso([[1.0, 0.5], [0.5, 1.0]], 0.1).toarray().round(3).tolist()
    [[0.0, 0.4], [0.4, 0.0]]
    """
    return solve(correlation, penalty, tol, n_threads, nodes, max_iter)[0]


def lasso_path(
    correlation: ArrayLike,
    penalties: Iterable[ArrayLike],
    *,
    tol: float = TOL,
    n_threads: int | None = None,
    nodes: ArrayLike | None = None,
    max_iter: int = MAX_ITER,
) -> list[csr_array]:
    """``neighborhood_lasso`` at each penalty in turn, each started from the solution before it.

    >>> [step.nnz for step in lasso_path([[1.0, 0.5], [0.5, 1.0]], [0.6, 0.3, 0.1])]
    [0, 2, 2]
    """
    matrix = _as_matrix(correlation)
    path: list[csr_array] = []
    for penalty in penalties:
        start = path[-1] if path else None
        path.append(solve(matrix, penalty, tol, n_threads, nodes, max_iter, start)[0])
    return path


def solve(
    correlation: ArrayLike,
    penalty: ArrayLike,
    tol: float = TOL,
    n_threads: int | None = None,
    nodes: ArrayLike | None = None,
    max_iter: int = MAX_ITER,
    start: csr_array | None = None,
) -> tuple[csr_array, np.ndarray]:
    """The coefficients and a bound on each node's KKT residual (0 for nodes that were not asked for)."""
    matrix = _as_matrix(correlation)
    begin = None if start is None else (start.indptr, start.indices, start.data)
    call = partial(_solver.solve, matrix, start=begin)
    return run_solver(call, len(matrix), penalty, tol, n_threads, nodes, max_iter)


def run_solver(
    call: Callable[..., tuple[np.ndarray, ...]],
    n_nodes: int,
    penalty: ArrayLike,
    tol: float,
    n_threads: int | None,
    nodes: ArrayLike | None,
    max_iter: int,
) -> tuple[csr_array, np.ndarray]:
    penalties = np.asarray(penalty, dtype=np.float64)
    if penalties.shape not in ((), (n_nodes,)):
        raise ValueError(
            f"penalty must be one number or one for each of {n_nodes} nodes, got {penalties.shape}."
        )
    indptr, indices, values, residuals = call(
        np.full(n_nodes, penalties),
        _as_nodes(nodes, n_nodes),
        tol=tol,
        max_iter=operator.index(max_iter),
        n_threads=_available_cores() if n_threads is None else operator.index(n_threads),
        vector_path=os.environ.get("NETINTERP_VECTOR_PATH") or _solver.vector_paths()[0],
    )
    missed = np.count_nonzero(~(residuals <= tol))
    if missed:
        warnings.warn(
            f"{missed} of {n_nodes} nodes did not reach a KKT residual of {tol:g} (the worst is "
            f"{residuals.max():.3g}). Raise the penalty, tol or max_iter, and check that the matrix is "
            "positive semi-definite.",
            ConvergenceWarning,
            stacklevel=4,
        )
    if indptr[-1] < 2**31:
        indptr = indptr.astype(np.int32)  # or SciPy would widen the indices, which scikit-learn refuses
    return csr_array((values, indices, indptr), shape=(n_nodes, n_nodes)), residuals


def _as_matrix(correlation: ArrayLike) -> np.ndarray:
    matrix = np.asarray(correlation)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind not in "fiu":
        raise ValueError(
            f"correlation must be a dense square matrix of real numbers, got {matrix.dtype} of shape "
            f"{matrix.shape}. For rows of activations, use NeighborhoodLasso."
        )
    if matrix.flags.f_contiguous:
        matrix = matrix.T  # the same matrix, without a copy
    return np.require(matrix, np.float32 if matrix.dtype == np.float32 else np.float64, ("C", "A"))


def _as_nodes(nodes: ArrayLike | None, n_nodes: int) -> np.ndarray:
    if nodes is None:
        return np.arange(n_nodes, dtype=np.int32)
    chosen = np.unique(np.asarray(nodes))
    if chosen.size and (chosen.dtype.kind not in "iu" or chosen[0] < 0 or chosen[-1] >= n_nodes):
        raise ValueError(f"nodes must be integers from 0 to {n_nodes - 1}.")
    return chosen.astype(np.int32)


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
