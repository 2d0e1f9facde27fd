"""From rows of activations to a graph of conditional dependence among neurons. Arrays only."""

from .dependency import DependencyGraph, learn_graph, learn_sparse_graph
from .estimator import NeighborhoodLasso
from .lasso import lasso_path, neighborhood_lasso, paper_penalty
from .moments import MAX_NEURONS, Moments, require_width
from .synthetic import synthetic_graph

__all__ = [
    "MAX_NEURONS",
    "DependencyGraph",
    "Moments",
    "NeighborhoodLasso",
    "lasso_path",
    "learn_graph",
    "learn_sparse_graph",
    "neighborhood_lasso",
    "paper_penalty",
    "require_width",
    "synthetic_graph",
]
