"""Plots, notebook views and the HTML report."""

from .adjacency import plot_adjacency, plot_adjacency_grid
from .alignments import plot_alignment
from .circuits import plot_circuit, write_circuit
from .class_concepts import plot_class_importance
from .comparisons import plot_comparison, plot_deletion_curves
from .continuations import plot_continuation
from .explanations import plot_explanation
from .label_shares import plot_labels
from .notebook import register_views as _register_views
from .prototypes import plot_prototypes
from .report import write_report
from .unit_map import plot_graph

__all__ = [
    "plot_adjacency",
    "plot_adjacency_grid",
    "plot_alignment",
    "plot_circuit",
    "plot_class_importance",
    "plot_comparison",
    "plot_continuation",
    "plot_deletion_curves",
    "plot_explanation",
    "plot_graph",
    "plot_labels",
    "plot_prototypes",
    "write_circuit",
    "write_report",
]

_register_views()
