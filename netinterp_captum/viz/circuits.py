"""A circuit as a figure, a notebook view and a page that needs no network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path as Curve

from ..analysis.circuits.result import OUTPUT, Circuit
from ..base.files import PathLike, write_atomically
from .canvas import LITERAL, MUTED, axes_for, extent, ink, key_below, titled
from .cards import Card, LatentCard
from .circuit_boxes import THUMB, Box, Painter
from .circuit_layout import CLEAR, NARROW, WIDE, Diagram, diagram
from .labels import AGAINST, FOR, Legend, shorten
from .pages import render
from .pictures import Picture

KEY = {"raises what it points to": FOR, "lowers it": AGAINST}


def _require_circuit(circuit: Circuit) -> None:
    if not isinstance(circuit, Circuit):
        raise TypeError(f"Pass what trace(fits, example) returns, not a {type(circuit).__name__}.")


def _draw_box(ax: Axes, box: Box, scale: float) -> None:
    colours: dict[str, Any] = {"facecolor": to_rgba(box.colour, box.opacity), "edgecolor": box.colour}
    frame = FancyBboxPatch((box.x, box.y), box.width, box.height, "round,pad=0,rounding_size=6", **colours)
    ax.add_patch(frame)
    for y, line in box.placed_lines:
        # Matplotlib's font is wider than a browser's.
        style = {"size": 0.9 * scale * line.size, "weight": "bold" if line.is_bold else "normal", **LITERAL}
        text = ax.text(box.centre, box.y + y, line.text, ha="center", color=ink(), clip_on=True, **style)
        text.set(alpha=0.65 if line.is_muted else 1, clip_path=frame, in_layout=False)
    for x, y, picture in box.placed_pictures:
        ax.imshow(picture, extent=(box.x + x, box.x + x + THUMB, box.y + y + THUMB, box.y + y), zorder=3)


def plot_circuit(circuit: Circuit, *, per_layer: int | None = None, ax: Axes | None = None) -> Axes:
    """The input at the top, each layer's leading units below it, and the output last.

    A box has its unit's name, its leading latent's, a prototype, its place, and the measured drop in the output
    without it. An arrow is thicker the more of its target's effect it makes, and dashed where it lowers it.

    Args:
        per_layer: How many units to draw in each layer. The default is up to five, without the minor ones.

    Example:
        >>> ax = plot_circuit(trace([concepts], "the plot was never good"))
    """
    _require_circuit(circuit)
    if per_layer is not None and per_layer < 1:
        raise ValueError(f"per_layer must be at least 1, not {per_layer}.")
    plan = diagram(circuit, WIDE, per_layer)
    ax = axes_for(ax, plan.width / 90, plan.height / 90 + 0.9)
    scale = min(extent(ax)[0] / plan.width, extent(ax)[1] / plan.height)  # points a pixel
    for y, name, aside in plan.headings:
        ax.plot([0, plan.width], [y, y], color=MUTED, alpha=0.25, linewidth=0.6, zorder=0)
        for x, text, side in ((2, name, "left"), (plan.width - 2, aside, "right")):
            ax.text(x, y + 13, text, ha=side, size=9.5 * scale, color=MUTED, in_layout=False, **LITERAL)
    for arrow in plan.arrows:
        curve = Curve(arrow.points, [Curve.MOVETO] + [Curve.CURVE4] * (len(arrow.points) - 1))
        style: dict[str, Any] = {
            "linewidth": scale * arrow.width,
            "linestyle": "-" if arrow.raises else (0, (3, 1.5)),
        }
        ax.add_patch(PathPatch(curve, fill=False, color=arrow.colour, alpha=arrow.opacity, **style))
        ax.add_patch(Polygon(arrow.head, color=arrow.colour, linewidth=0, alpha=arrow.opacity))
    for box in plan.boxes:
        _draw_box(ax, box, scale)
    ax.set(xlim=(-4, plan.width + 4), ylim=(plan.height, -1), aspect="equal")
    ax.set_axis_off()
    titled(ax, shorten(circuit.title, int(extent(ax)[0] / 6)))
    count = int((circuit.nodes.kind == "unit").sum())
    note = f"Numbers: the measured drop in the output without the node. {plan.n_drawn} of {count} units are drawn."
    place: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "top"}
    ax.annotate(note, (0.5, 0), (0, -4), ha="center", size=min(9, 11 * scale), color=MUTED, **place)
    key_below(ax, KEY, "s", drop=14)
    return ax


@dataclass(frozen=True, eq=False)
class Entry:
    """A unit node in the list below the drawing. ``sources`` are descriptions, weights and shares of its code."""

    node: Any
    card: Card
    latent: LatentCard | None
    sources: list[tuple[str, float, float]]


@dataclass(frozen=True, eq=False)
class CircuitView:
    """All that the macro ``circuit`` of ``circuit.html`` needs."""

    circuit: Circuit
    wide: Diagram
    narrow: Diagram
    picture: Picture | None
    layers: list[tuple[int, list[Entry]]]
    legend: Legend

    @classmethod
    def of(cls, circuit: Circuit) -> "CircuitView":
        _require_circuit(circuit)
        legend, units = Legend(circuit.setting.class_names, {}), circuit.nodes[circuit.nodes.kind == "unit"]
        painter, layers = Painter(circuit), []
        for layer in circuit.order:
            entries = []
            own = units[units.layer == layer].sort_values("effect", key=abs, ascending=False)
            for node in own.itertuples():
                edges = circuit.sources(node.Index).itertuples()
                sources = [
                    (circuit.describe(each.source), each.weight, each.weight / node.code) for each in edges
                ]
                entries.append(Entry(node, painter.card(node), painter.latent(node), sources))
            layers.append((layer, entries))
        return cls(
            circuit, diagram(circuit), diagram(circuit, NARROW), painter.backdrop.original, layers, legend
        )

    @property
    def steps(self) -> list[tuple[Entry, list[tuple[str | None, Any]]]]:
        """In each layer the unit that matters most, and the nodes that fire it, each with its unit's name."""
        nodes, steps = self.circuit.nodes, []
        for entry in (entries[0] for _, entries in self.layers if entries):
            edges = self.circuit.sources(entry.node.Index)
            edges = edges[(edges.weight > 0) & (edges.source.map(nodes.kind) != "remainder")][:2]
            sizes, painter = edges[["weight", "direct"]].min(axis=1), Painter(self.circuit)
            sources = nodes.loc[edges.source[sizes >= CLEAR * sizes.max()]].itertuples()
            steps.append((entry, [(painter.name(x) if x.kind == "unit" else None, x) for x in sources]))
        return steps

    @property
    def largest(self) -> float:
        return float(self.circuit.nodes.effect.drop(OUTPUT).abs().max()) or 1.0


def circuit_html(circuit: Circuit, as_page: bool = False) -> str:
    view = CircuitView.of(circuit)
    return render("circuit_page.html", view=view, legend=view.legend, as_page=as_page)


def write_circuit(circuit: Circuit, path: PathLike) -> Path:
    """Write the drawing, the test and every node to one HTML file that needs no network. Returns the path.

    The file holds prototypes' texts and pictures, so share it only where you could share the data.

    Example:
        >>> path = write_circuit(trace([concepts], "the plot was never good"), "circuit.html")
    """
    write_atomically(path, circuit_html(circuit, as_page=True).encode())
    return Path(path)
