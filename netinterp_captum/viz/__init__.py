"""Plots, notebook views and the HTML report."""

from .circuits import plot_circuit, write_circuit
from .comparisons import plot_comparison, plot_deletion_curves
from .grid import plot_adjacency_grid
from .notebook import register as _register_notebook_views
from .report import write_report
from .sheets import plot_prototypes
from .structure import plot_adjacency, plot_graph, plot_labels

__all__ = [
    "plot_adjacency",
    "plot_adjacency_grid",
    "plot_circuit",
    "plot_comparison",
    "plot_deletion_curves",
    "plot_graph",
    "plot_labels",
    "plot_prototypes",
    "write_circuit",
    "write_report",
]

_register_notebook_views()
