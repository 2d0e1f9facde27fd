"""A circuit as a figure, a notebook view and a page that needs no network."""

from pathlib import Path
from typing import Any

import matplotlib.path
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon

from ..analysis.circuits.circuit import Circuit
from ..base.files import PathLike, write_atomically
from .axes import LITERAL, axes_for, draw_colour_key, set_title, size_in_points
from .circuit_diagram import (
    CLEAR,
    NARROW,
    THUMBNAIL,
    Arrow,
    Box,
    illustrated_nodes,
    input_view,
    lay_out_circuit,
)
from .legend import Legend
from .pages import render
from .style import AGAINST, FOR, MUTED, shorten


def _draw_box(ax: Axes, box: Box, scale: float) -> None:
    frame = FancyBboxPatch((box.x, box.y), box.width, box.height, "round,pad=0,rounding_size=6")
    frame.set(facecolor=to_rgba(box.colour, box.opacity), edgecolor=box.colour)
    ax.add_patch(frame)
    for y, line in box.placed_lines():
        # Matplotlib's font is wider than a browser's.
        text = ax.text(box.centre, box.y + y, line.text, ha="center", size=0.9 * scale * line.size, **LITERAL)
        text.set(weight="bold" if line.is_bold else "normal", alpha=0.65 if line.is_muted else 1)
        text.set(clip_on=True, clip_path=frame, in_layout=False)
    for x, y, image in box.placed_images():
        left, top = box.x + x, box.y + y
        ax.imshow(image.convert("RGB"), extent=(left, left + THUMBNAIL, top + THUMBNAIL, top), zorder=3)


def _draw_arrow(ax: Axes, arrow: Arrow, scale: float) -> None:
    codes = [matplotlib.path.Path.MOVETO] + [matplotlib.path.Path.CURVE4] * (len(arrow.points) - 1)
    curve = PathPatch(
        matplotlib.path.Path(arrow.points, codes), fill=False, color=arrow.colour, alpha=arrow.opacity
    )
    curve.set(linewidth=scale * arrow.width, linestyle="-" if arrow.edge.weight > 0 else (0, (3, 1.5)))
    ax.add_patch(curve)
    ax.add_patch(Polygon(arrow.head, color=arrow.colour, linewidth=0, alpha=arrow.opacity))


def plot_circuit(circuit: Circuit, *, per_layer: int | None = None, ax: Axes | None = None) -> Axes:
    """The input at the top, each layer's leading units below it, and the output last.

    A box has its unit's name, its leading latent's, a prototype, its place, and the measured drop in the output
    without it. An arrow is thicker the more of its target's effect it makes, and dashed where it lowers it.

    Args:
        per_layer: How many units to draw in each layer. The default is up to five, without the minor ones.

    Example:
        >>> ax = plot_circuit(trace([concepts], "the plot was never good"))
    """
    if per_layer is not None and per_layer < 1:
        raise ValueError(f"per_layer must be at least 1, not {per_layer}.")
    diagram = lay_out_circuit(circuit, illustrated_nodes(circuit), per_layer=per_layer)
    ax = axes_for(ax, diagram.width / 90, diagram.height / 90 + 0.9)
    width, height = size_in_points(ax)
    scale = min(width / diagram.width, height / diagram.height)  # From pixels to points.
    for y, name, aside in diagram.headings:
        ax.axhline(y, color=MUTED, alpha=0.25, linewidth=0.6, zorder=0)
        for x, text, side in ((2, name, "left"), (diagram.width - 2, aside, "right")):
            ax.text(x, y + 13, text, ha=side, size=9.5 * scale, color=MUTED, in_layout=False, **LITERAL)
    for arrow in diagram.arrows:
        _draw_arrow(ax, arrow, scale)
    for box in diagram.boxes:
        _draw_box(ax, box, scale)
    ax.set(
        xlim=(-4, diagram.width + 4),
        ylim=(diagram.height, -1),
        aspect="equal",
        xticks=[],
        yticks=[],
        frame_on=False,
    )
    set_title(ax, shorten(circuit.title, width / 6))
    is_unit = circuit.nodes.kind == "unit"
    drawn = f"{sum(is_unit[box.label] for box in diagram.boxes)} of {is_unit.sum()} units are drawn."
    ax.set_xlabel(
        f"Numbers: the measured drop in the output without the node. {drawn}",
        size=min(9, 11 * scale),
        color=MUTED,
    )
    draw_colour_key(ax, {"raises what it points to": FOR, "lowers it": AGAINST}, "s", drop=14)
    return ax


def _main_sources(circuit: Circuit, label: str) -> pd.Series:
    """The one or two inputs or units that do most to make a node fire."""
    edges = circuit.sources(label)
    edges = edges[(edges.weight > 0) & (edges.source.map(circuit.nodes.kind) != "remainder")][:2]
    strengths = edges[["weight", "direct"]].min(axis=1)
    return edges.source[strengths >= CLEAR * strengths.max()]


def circuit_context(circuit: Circuit) -> dict[str, Any]:
    """What circuit.html needs."""
    nodes = illustrated_nodes(circuit)
    units = nodes[nodes.kind == "unit"].sort_values("effect", key=abs, ascending=False)
    return {
        "circuit": circuit,
        "nodes": nodes,
        "nodes_by_layer": {layer: list(units[units.layer == layer].itertuples()) for layer in circuit.order},
        "main_sources": _main_sources,
        "diagrams": {
            "wide": lay_out_circuit(circuit, nodes),
            "narrow": lay_out_circuit(circuit, nodes, NARROW),
        },
        "traced_picture": input_view(circuit).picture,
    }


def circuit_html(circuit: Circuit, template: str = "notebook/circuit.html") -> str:
    return render(template, **circuit_context(circuit), legend=Legend(circuit.context.class_names))


def write_circuit(circuit: Circuit, path: PathLike) -> Path:
    """Write the drawing, the test and every node to one HTML file that needs no network. Returns the path.

    The file holds prototypes' texts and pictures, so share it only where you could share the data.

    Example:
        >>> path = write_circuit(trace([concepts], "the plot was never good"), "circuit.html")
    """
    write_atomically(path, circuit_html(circuit, "circuit_document.html").encode())
    return Path(path)
