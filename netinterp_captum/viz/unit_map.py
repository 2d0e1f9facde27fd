"""The map of units. Each stands near its neighbours, in a cell of its own so that no name is covered."""

import math
import string
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy.optimize import quadratic_assignment
from scipy.spatial.distance import pdist, squareform

from ..units.concept_units import ConceptUnit, ConceptUnits
from ..units.naming import SLASH, placeholder_name
from .axes import LITERAL, axes_for, draw_colour_key, empty_plot, set_title, size_in_points
from .legend import ClassNames, Legend, Source, units_of
from .style import COLOURS, GREY, MUTED, shorten

MAX_UNITS, MAX_COLUMNS = 400, 18
N_EDGES = 2  # From each unit.
CELLS_PER_UNIT = 1.35
ASPECT = 1.6


@dataclass(frozen=True, eq=False)
class UnitMap:
    """The largest units. ``points`` are in cells, ``radii`` are up to 1, and ``edges`` have a pair's weight."""

    units: tuple[ConceptUnit, ...]
    points: np.ndarray
    radii: np.ndarray
    edges: dict[tuple[int, int], float]
    columns: float
    rows: float


def _closest(unit: ConceptUnit, units: tuple[ConceptUnit, ...]) -> list[int]:
    """Its neighbours by edge weight for each neuron, or else a large unit would be everyone's closest."""
    on_map = [other for other in unit.neighbors if other < len(units)]
    return sorted(on_map, key=lambda other: -unit.neighbors[other] / max(1, len(units[other].members)))


def lay_out_units(all_units: ConceptUnits, cell_aspect: float) -> UnitMap:
    """``cell_aspect`` is a cell's width over its height. Rows of cells are staggered like bricks."""
    units = all_units[:MAX_UNITS]
    n_cells = CELLS_PER_UNIT * len(units)
    columns = min(MAX_COLUMNS, math.ceil(math.sqrt(n_cells * ASPECT / cell_aspect)))
    cells = np.array([(x + y % 2 / 2, y) for y, x in np.ndindex(math.ceil(n_cells / columns), columns)])
    pull = np.zeros((len(cells), len(cells)))
    edges: dict[tuple[int, int], float] = {}
    for unit in units:
        for rank, other in enumerate(_closest(unit, units)):
            pull[[unit.index, other], [other, unit.index]] += 1 / (1 + rank) ** 1.5
            if rank < N_EDGES:
                pair = min(unit.index, other), max(unit.index, other)
                edges[pair] = max(unit.neighbors[other], edges.get(pair, 0))
    squared_distances = squareform(pdist(cells * (cell_aspect, 1), "sqeuclidean"))
    options = {"P0": "randomized", "rng": np.random.default_rng(0)}
    points = cells[quadratic_assignment(pull, squared_distances, options=options).col_ind[: len(units)]]
    points += 0.5 - points.min(0)
    sizes = np.array([len(unit.members) for unit in units])
    radii = np.sqrt(sizes / max(1, np.quantile(sizes, 0.95))).clip(0.3, 1)
    return UnitMap(units, points, radii, edges, *points.max(0) + 0.5)


def caption(name: str, n_lines: int, length: float) -> list[str]:
    """A unit's name in a few short lines: its leading words, or the user's own name wrapped."""
    if SLASH in name or n_lines == 1:
        lines = name.split(SLASH)[:n_lines]
    else:
        lines = textwrap.wrap(name, 12, max_lines=n_lines, placeholder="…")
    # A lone comma would pass for a speck.
    return [shorten(f"“{line}”" if line in set(string.punctuation) else line, length) for line in lines]


def plot_graph(source: Source, *, ax: Axes | None = None, class_names: ClassNames = None) -> Axes:
    """The map of units, each joined to its two closest neighbours in the graph.

    A disc's size follows the unit's neurons, and its colour the label of 70% or more of its top examples.
    Names give way to numbers where the axes are too small for them.

    Args:
        source: A fitted ``LayerConceptGraph``, or its ``.units``.

    Example:
        >>> plot_graph(concepts).figure.savefig("units.png")
    """
    units, legend = units_of(source), Legend.of(source, class_names)
    if not units:
        return empty_plot(ax, "This fit has no units.")
    layout = lay_out_units(units, cell_aspect=1.35)
    inches = min(1.3, max(0.66, 9 / layout.columns))
    ax = axes_for(ax, max(5, layout.columns * inches), layout.rows * inches / 1.35 + 0.9)
    across, down = np.divide(size_in_points(ax), (layout.columns, layout.rows))
    lines = [layout.points[list(pair)] for pair in layout.edges]
    widths = [0.3 + 3 * share for share in layout.edges.values()]
    ax.add_collection(LineCollection(lines, linewidths=widths, color=GREY, alpha=0.5, zorder=1))
    key = legend.colour_key(layout.units)
    diameters = layout.radii * min(0.42 * down, 0.42 * across, 34)
    colours = [legend.unit_colour(unit) if key else COLOURS[0] for unit in layout.units]
    ax.scatter(layout.points[:, 0], layout.points[:, 1], s=diameters**2, c=colours, linewidths=0, zorder=2)

    size = min(9, 0.24 * down)
    has_room_for_names = size >= 5.5 and across >= 4.5 * size
    if not has_room_for_names:
        size = min(9, 0.45 * down, across / 2.4)
    style: dict[str, Any] = {
        "textcoords": "offset points",
        "in_layout": False,
        "visible": size >= 4,
        **LITERAL,
    }
    for unit, point, diameter in zip(layout.units, layout.points, diameters, strict=True):
        name, text = legend.unit_name(unit), str(unit.index)
        if has_room_for_names and name != placeholder_name(unit.index):
            ax.annotate(text, point, (diameter / 2 + 1, 1), color=MUTED, size=0.8 * size, **style)
            text = "\n".join(caption(name, 2, across / (0.54 * size)))
        ax.annotate(
            text, point, (0, -diameter / 2 - 1), ha="center", va="top", linespacing=1.05, size=size, **style
        )
    ax.set(xlim=(0, layout.columns), ylim=(layout.rows + 0.3, 0.15))
    ax.set_axis_off()
    draw_colour_key(ax, {shorten(name, 24): colour for name, colour in key.items()})
    part = f"The {len(layout.units)} largest of " if len(layout.units) < len(units) else ""
    set_title(ax, f"{part}{len(units)} units and their strongest ties")
    return ax
