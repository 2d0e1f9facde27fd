"""Neighbourhood selection as a scikit-learn estimator."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, vstack
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from .dependency import learn_graph, learn_sparse_graph
from .moments import Moments
from .sparse import as_csr

_DENSE_BATCH = 2**24  # entries of sparse rows that are made dense at once


class NeighborhoodLasso(BaseEstimator):
    """Learn which columns depend on each other, by Meinshausen and Bühlmann's neighbourhood selection.

    SciPy sparse input goes through ``learn_sparse_graph``, which forms nothing ``(features, features)``.
    The first batch decides: later batches are converted to its kind.

    Args:
        alpha: The error level, not the penalty: for independent Gaussian rows, a bound on the chance of
            joining two separate components of the true graph.
        rule: ``"or"`` joins two columns if either predicts the other; ``"and"`` needs both.
        standardize: Scale the columns to unit variance first.
        n_threads: Every available core by default.

    Attributes:
        coef_: Signed coefficients, ``(features, features)``; row i predicts column i. It is a dense array
            after dense input, and a sparse one after sparse input.
        adjacency_: Symmetric, non-negative edge weights, sparse ``(features, features)``.
        graph_: The ``DependencyGraph``, with sparse coefficients, penalties and KKT residuals.
        moments_: The ``Moments`` of all rows so far, after dense input.
        rows_: All rows so far, after sparse input.

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> x[:, 1] += x[:, 0]
    >>> NeighborhoodLasso().fit(x).adjacency_.nnz
    2
    """

    def __init__(
        self, alpha: float = 0.05, *, rule: str = "or", standardize: bool = True, n_threads: int | None = None
    ) -> None:
        self.alpha = alpha
        self.rule = rule
        self.standardize = standardize
        self.n_threads = n_threads

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def coef_(self) -> np.ndarray | csr_array:
        return self.graph_.coefficients if hasattr(self, "rows_") else self.graph_.coefficients.toarray()

    def fit(self, X: ArrayLike, y: object = None) -> NeighborhoodLasso:
        """Learn the graph of ``X``, of shape ``(samples, features)``. ``y`` is ignored."""
        return self._learn(X, None)

    def partial_fit(self, X: ArrayLike, y: object = None) -> NeighborhoodLasso:
        """Add the rows of ``X`` to those seen so far, and learn the graph of them all."""
        return self._learn(X, getattr(self, "moments_", getattr(self, "rows_", None)))

    def _learn(self, X: ArrayLike, seen: Moments | csr_array | None) -> NeighborhoodLasso:
        rows = validate_data(
            self,
            as_csr(X) if issparse(X) else X,
            reset=seen is None,
            accept_sparse=True,
            dtype=[np.float64, np.float32, np.float16],
        )
        # Each total is a new one, so that a call that fails or is interrupted can be repeated.
        if issparse(rows if seen is None else seen):
            if not issparse(rows):
                rows = csr_array(rows.astype(np.promote_types(rows.dtype, np.float32)))
            total = rows if seen is None else vstack([seen, rows], format="csr")
            self.graph_ = learn_sparse_graph(total, **self.get_params())
            self.rows_ = total.copy() if seen is None else total  # the caller may reuse its arrays
            self.__dict__.pop("moments_", None)
        else:
            moments = _moments(rows).merge(seen or Moments())
            self.graph_ = learn_graph(moments, **self.get_params())
            self.moments_ = moments
            self.__dict__.pop("rows_", None)
        self.adjacency_ = self.graph_.adjacency
        return self


def _moments(rows: np.ndarray | csr_array) -> Moments:
    if isinstance(rows, np.ndarray):
        return Moments().update(rows)
    moments, step = Moments(), _DENSE_BATCH // rows.shape[1]
    for start in range(0, rows.shape[0], step):
        moments.update(rows[start : start + step].toarray())
    return moments
