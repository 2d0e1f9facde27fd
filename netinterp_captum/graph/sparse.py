"""The lassos of SciPy sparse rows, which the solver reads by row and by column, with no entry stored twice."""

import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array, csr_array, issparse, sparray, spmatrix

from . import _solver
from .lasso import MAX_ITER, TOL, run_solver

MAX_SIDE = 2**31 - 2**10  # rows or columns; the solver pads 32-bit indices. Stored entries may be more
_OFFSET = 16  # a mean of this many standard deviations is subtracted in earnest


def as_csr(rows: sparray | spmatrix) -> csr_array:
    """Checked float32 or float64 CSR, which shares the caller's arrays where it can."""
    if not issparse(rows):
        raise TypeError(
            f"Expected a SciPy sparse array of shape (rows, neurons), got {type(rows).__name__}. "
            "For dense rows, use learn_graph(Moments().update(rows))."
        )
    if rows.ndim != 2 or 0 in rows.shape or rows.dtype.kind not in "fiub":
        raise ValueError(
            f"Expected real numbers of shape (rows, neurons), at least one of each, got {rows.dtype} of shape "
            f"{rows.shape}."
        )
    if max(rows.shape) > MAX_SIDE:
        raise ValueError(
            f"The limit is {MAX_SIDE:,} rows and as many neurons, got shape {rows.shape}. Use a sample."
        )
    if rows.format in ("csr", "csc"):
        # SciPy's own conversions trust the indices. The check may replace arrays, so it gets a new object.
        rows = (csr_array if rows.format == "csr" else csc_array)(rows)
        try:
            rows.check_format(full_check=True)
        except ValueError as error:
            raise ValueError(f"The sparse rows are malformed: {error}. Check how they were built.") from None
    rows = csr_array(rows)
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64
    index = np.int32 if rows.nnz < 2**31 else np.int64  # SciPy keeps both index arrays in one type
    indices, indptr = rows.indices.astype(index, copy=False), rows.indptr.astype(index, copy=False)
    return csr_array((rows.data.astype(dtype, copy=False), indices, indptr), shape=rows.shape)


def _lines(matrix: csr_array | csc_array) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    values = np.require(matrix.data, requirements=("C", "A"))
    return matrix.indptr, matrix.indices, values, matrix.shape[matrix.format == "csr"]


class SparseRows:
    """The rows both ways, and each column's mean and standard deviation. A column may have been shifted."""

    def __init__(self, rows: sparray | spmatrix) -> None:
        by_row = as_csr(rows)
        by_column = by_row.tocsc()
        by_column.sum_duplicates()
        by_column.eliminate_zeros()
        mean, std = _solver.describe(_lines(by_column))
        broken = np.flatnonzero(~np.isfinite(std))
        if len(broken):
            raise ValueError(
                f"{len(broken)} of {len(std)} neurons (the first is {broken[0]}) had NaN or infinite "
                "activations. Check the inputs, or run a half-precision model in float32."
            )
        offset = np.flatnonzero(abs(mean) > _OFFSET * std)
        if len(offset):
            by_column = _shifted(by_column, offset)
            mean, std = _solver.describe(_lines(by_column))
        if len(offset) or by_column.nnz != by_row.nnz:
            by_row = by_column.tocsr()
        self.by_row, self.by_column, self.mean, self.std = by_row, by_column, mean, std

    def solve(
        self, scale: np.ndarray, penalty: np.ndarray, n_threads: int | None, nodes: ArrayLike | None
    ) -> tuple[csr_array, np.ndarray]:
        """As ``lasso.solve``, for the covariance of the columns times ``scale``."""
        n_rows, n_columns = self.by_row.shape
        lines = _lines(self.by_row), _lines(self.by_column)
        call = partial(_solver.solve_sparse, *lines, self.mean, self.std, scale / math.sqrt(n_rows))
        return run_solver(call, n_columns, penalty, TOL, n_threads, nodes, MAX_ITER)


def _shifted(columns: csc_array, chosen: np.ndarray) -> csc_array:
    """Subtract its median from each chosen column, where implicit centring would cancel most of its digits.

    Such a column has hardly a zero to lose. Unlike a rounded mean, its median leaves a constant one exactly zero.
    """
    n_rows, p = columns.shape
    medians = [
        np.median(columns.data[columns.indptr[j] : columns.indptr[j + 1]].astype(float)) for j in chosen
    ]
    levels = csr_array((medians, chosen, [0, len(chosen)]), shape=(1, p))
    return csc_array(columns - csc_array(np.ones((n_rows, 1))) @ levels)
