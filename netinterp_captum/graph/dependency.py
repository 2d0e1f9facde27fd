"""The graph of conditional dependence among neurons, and how it is learned from their moments."""

import bz2
import gzip
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, sparray, spmatrix

from ..base.errors import require_choice
from ..base.files import write_atomically
from .lasso import paper_penalty, solve
from .moments import Moments
from .sparse import SparseRows

RULES = ("or", "and")
# The endings by which NetworkX chooses to compress a file, and to read it back.
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.compress,
    ".gzip": gzip.compress,
    ".bz2": bz2.compress,
}


@dataclass(frozen=True, eq=False, repr=False)
class DependencyGraph:
    """Which neurons predict each other, given all the rest.

    Attributes:
        coefficients: Signed, sparse ``(neurons, neurons)``; row i predicts neuron i.
        penalty: Each neuron's soft threshold, ``(neurons,)``.
        residuals: A bound on each neuron's KKT residual, ``(neurons,)``.
        rule: ``"or"`` joins two neurons if either predicts the other, with the larger absolute
            coefficient as the weight. ``"and"`` needs both and takes the smaller.
        communities: Each neuron's unit or -1, ``(neurons,)``, once units have been found.
    """

    coefficients: csr_array
    penalty: np.ndarray
    residuals: np.ndarray
    rule: str = "or"
    communities: np.ndarray | None = None

    def __post_init__(self) -> None:
        require_choice("rule", self.rule, RULES)

    def __repr__(self) -> str:
        return f"DependencyGraph({self.coefficients.shape[0]} neurons, {self.n_edges} edges)"

    @cached_property
    def adjacency(self) -> csr_array:
        """Symmetric, non-negative edge weights, sparse ``(neurons, neurons)``."""
        size = abs(self.coefficients)
        return csr_array(size.maximum(size.T) if self.rule == "or" else size.minimum(size.T))

    @property
    def n_edges(self) -> int:
        return self.adjacency.nnz // 2

    @property
    def density(self) -> float:
        """The share of pairs of neurons that are joined."""
        n_nodes = self.adjacency.shape[0]
        return self.adjacency.nnz / max(1, n_nodes * (n_nodes - 1))

    @property
    def modularity(self) -> float:
        """Newman's weighted modularity of ``communities``. A neuron in no unit is its own community."""
        if not self.n_edges:
            return 0.0
        if self.communities is None:
            raise ValueError("This graph has no communities, so it has no modularity. Find its units first.")
        singletons = self.communities.max() + 1 + np.arange(len(self.communities))
        labels = np.where(self.communities < 0, singletons, self.communities)
        edges = self.adjacency.tocoo()
        weights = edges.data / edges.data.sum(dtype=np.float64)
        inside = weights[labels[edges.row] == labels[edges.col]].sum()
        return float(inside - np.square(np.bincount(labels[edges.row], weights)).sum())

    def to_networkx(self) -> nx.Graph:
        """Every neuron as a node, with its ``unit`` if there are communities. Edges have a ``weight``."""
        graph = nx.from_scipy_sparse_array(self.adjacency)
        if self.communities is not None:
            nx.set_node_attributes(graph, dict(enumerate(self.communities.tolist())), "unit")
        return graph

    def to_graphml(self, path: str | os.PathLike[str]) -> None:
        """Write ``to_networkx()`` in the format that Gephi and Cytoscape read."""
        content = io.BytesIO()
        nx.write_graphml(self.to_networkx(), content)
        compress = COMPRESSORS.get(Path(path).suffix, bytes)
        write_atomically(path, compress(content.getvalue()))


def learn_graph(
    moments: Moments,
    *,
    alpha: float = 0.05,
    min_penalty: float = 0.0,
    rule: str = "or",
    standardize: bool = True,
    n_threads: int | None = None,
    nodes: ArrayLike | None = None,
) -> DependencyGraph:
    """Regress each neuron on all the others, at the penalty ``max(paper_penalty(...), min_penalty)``.

    With ``standardize=False`` neurons keep their scales: each penalty is multiplied by its neuron's standard
    deviation, and the tolerance by the mean variance. ``nodes`` limits the work to some rows of the
    coefficients, so that several processes can share it and add up their coefficients and residuals.

    >>> from netinterp_captum.graph import synthetic_graph
    >>> samples, truth = synthetic_graph(2000, 50)
    >>> graph = learn_graph(Moments().update(samples))
    >>> bool(graph.adjacency[truth.nonzero()].all())  # every true edge was found
    True
    """
    require_choice("rule", rule, RULES)
    std = moments.std
    penalty = _penalties(moments.count, len(std), alpha, min_penalty)
    if standardize:
        correlation = moments.correlation(copy=False)
        coefficients, residuals = solve(correlation, penalty, n_threads=n_threads, nodes=nodes)
    else:
        penalty *= std
        covariance, unit = moments.covariance(), np.mean(std**2) or 1.0
        covariance /= unit
        coefficients, residuals = solve(covariance, penalty / unit, n_threads=n_threads, nodes=nodes)
        residuals *= unit
    return DependencyGraph(coefficients, penalty, residuals, rule)


def learn_sparse_graph(
    rows: sparray | spmatrix,
    *,
    alpha: float = 0.05,
    min_penalty: float = 0.0,
    rule: str = "or",
    standardize: bool = True,
    n_threads: int | None = None,
    nodes: ArrayLike | None = None,
) -> DependencyGraph:
    """``learn_graph`` for SciPy sparse ``(rows, neurons)``, without their ``(neurons, neurons)`` moments.

    The columns are centred implicitly, so the rows stay sparse. Dead and constant columns get no edges.
    Any sparse format works; float32 CSR with 32-bit indices takes the least memory. The rows are not changed.

    It holds a second copy of the rows, up to 640 MiB of shared correlations, and up to about 400 MiB for each thread.
    Its time grows with the stored entries times the entries in a row, and with the number of neighbours.

    >>> from scipy.sparse import csr_array
    >>> active = np.random.default_rng(0).random((2000, 3)) < 0.02
    >>> learn_sparse_graph(csr_array(active[:, [0, 1, 2, 0]])).adjacency.nonzero()[0].tolist()
    [0, 3]
    """
    require_choice("rule", rule, RULES)
    sparse_rows = SparseRows(rows)
    std = sparse_rows.std
    penalty = _penalties(rows.shape[0], len(std), alpha, min_penalty)
    if standardize:
        spread, unit = std, 1.0
    else:
        penalty *= std
        unit = np.mean(std**2) or 1.0
        spread = np.sqrt(unit)
    scale = np.divide(1, spread, out=np.zeros_like(std), where=std > 0)
    coefficients, residuals = sparse_rows.solve(scale, penalty / unit, n_threads, nodes)
    return DependencyGraph(coefficients, penalty, residuals * unit, rule)


def _penalties(n_rows: int, n_neurons: int, alpha: float, min_penalty: float) -> np.ndarray:
    if not 0 <= min_penalty < np.inf:
        raise ValueError(f"min_penalty must be finite and not negative, got {min_penalty}.")
    return np.full(n_neurons, max(paper_penalty(n_rows, n_neurons, alpha), min_penalty))
