"""Plots of how a layer divides into units."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, PowerNorm, to_rgba
from matplotlib.patches import Rectangle

from ..units.naming import placeholder_name
from .canvas import LITERAL, MUTED, axes_for, extent, ink, key_below, notice, titled
from .labels import COLOURS, GREY, ClassNames, Legend, Source, shorten, units_of
from .unit_map import caption, lay_out

NO_UNITS = "This fit has no units."
MAX_PIXELS = 400
MAX_OUTLINES = 150  # More would only paint over the diagonal.
PALE = GREY + "59"


def plot_adjacency(source: Source, *, ax: Axes | None = None, class_names: ClassNames = None) -> Axes:
    """The neurons' edge weights, ordered by unit, with each unit's block outlined.

    Neurons in no unit come last. On a wide layer a pixel covers several neurons and shows their strongest edge.
    For families, the nodes are the autoencoder's latents.

    Args:
        source: A fitted ``LayerConceptGraph``, or its ``.units``.

    Example:
        >>> plot_adjacency(concepts).figure.savefig("adjacency.png")
    """
    units, legend = units_of(source), Legend.of(source, class_names)
    if units.graph is None:
        raise ValueError("These units have no graph. Find them with GraphCommunities or LayerConceptGraph.")
    ax, membership, nodes = axes_for(ax, 9, 6.6), units.membership, f"{units.member_kind}s"
    width, order = len(membership), np.where(membership < 0, len(units), membership).argsort(kind="stable")
    step = -(-width // MAX_PIXELS)
    pixel, edges = order.argsort() // step, units.graph.adjacency.tocoo()
    image = np.zeros((pixel.max() + 1,) * 2)
    np.maximum.at(image, (pixel[edges.row], pixel[edges.col]), edges.data)
    shades = LinearSegmentedColormap.from_list(
        "edges", [to_rgba(COLOURS[0], 0), to_rgba(COLOURS[0]), to_rgba(ink())]
    )
    norm = PowerNorm(0.8, 0, np.quantile(image[image > 0], 0.99) if edges.nnz else 1)
    side = len(image) * step
    drawn = ax.imshow(image, cmap=shades, norm=norm, aspect="auto", extent=(0, side, side, 0))
    bar = ax.figure.colorbar(drawn, cax=ax.inset_axes((1.02, 0.3, 0.02, 0.4)), label="edge weight")
    bar.ax.tick_params(labelsize=8)

    sizes = np.bincount(membership[membership >= 0], minlength=len(units.discovered))
    starts = sizes.cumsum() - sizes
    for start, size in list(zip(starts, sizes, strict=True))[:MAX_OUTLINES]:
        thickness = 1.4 if len(units) < 30 else 0.6
        ax.add_patch(Rectangle((start, start), size, size, fill=False, ec=COLOURS[5], lw=thickness))
    middles, gap = starts + sizes / 2, 11 * width / extent(ax)[1]
    named: list[int] = []
    for index, middle in enumerate(middles):
        if not named or middle - middles[named[-1]] >= gap:
            named.append(index)
    names = [legend.numbered(units[index], 24) for index in named]
    ax.set_yticks(middles[named], names, fontsize=8, **LITERAL)
    ax.set(xlim=(0, width), ylim=(width, 0), xlabel=f"{nodes}, ordered by unit")
    ax.tick_params(axis="x", labelsize=8)
    ax.grid(False)
    titled(ax, f"{units.graph.n_edges:,} edges among {width:,} {nodes} in {len(sizes):,} units")
    return ax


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
        return notice(ax, NO_UNITS)
    chart = lay_out(units, cell_aspect=1.35)
    inches = min(1.3, max(0.66, 9 / chart.columns))
    ax = axes_for(ax, max(5, chart.columns * inches), chart.rows * inches / 1.35 + 0.9)
    across, down = np.divide(extent(ax), (chart.columns, chart.rows))
    ties = [(chart.points[one], chart.points[other]) for one, other, _ in chart.ties]
    widths = [0.3 + 3 * share for *_, share in chart.ties]
    ax.add_collection(LineCollection(ties, linewidths=widths, color=GREY, alpha=0.5, zorder=1))
    key = legend.key(chart.units)
    diameters = chart.radii * min(0.42 * down, 0.42 * across, 34)
    colours = [legend.unit_colour(unit) if key else COLOURS[0] for unit in chart.units]
    ax.scatter(chart.points[:, 0], chart.points[:, 1], s=diameters**2, c=colours, linewidths=0, zorder=2)
    size = min(9, 0.24 * down)
    named = size >= 5.5 and across >= 4.5 * size
    size = size if named else min(9, 0.45 * down, across / 2.4)
    style: dict[str, Any] = {"textcoords": "offset points", "in_layout": False, **LITERAL}
    below: dict[str, Any] = {"ha": "center", "va": "top", "linespacing": 1.05, "fontsize": size}
    for unit, point, diameter in zip(chart.units, chart.points, diameters, strict=True) if size >= 4 else ():
        name, text = legend.unit_name(unit), str(unit.index)
        if named and name != placeholder_name(unit.index):
            ax.annotate(text, point, (diameter / 2 + 1, 1), color=MUTED, fontsize=0.8 * size, **style)
            text = "\n".join(caption(name, 2, int(across / (0.54 * size))))
        ax.annotate(text, point, (0, -diameter / 2 - 1), **below, **style)
    ax.set(xlim=(0, chart.columns), ylim=(chart.rows + 0.3, 0.15))
    ax.set_axis_off()
    key_below(ax, {shorten(name, 24): colour for name, colour in key.items()})
    part = f"The {len(chart.units)} largest of " if len(chart.units) < len(units) else ""
    titled(ax, f"{part}{len(units)} units and their strongest ties")
    return ax


def plot_labels(source: Source, *, ax: Axes | None = None, class_names: ClassNames = None) -> Axes:
    """The labels of each unit's top examples, as stacked bars, grouped by the leading label.

    Args:
        source: A ``LayerConceptGraph`` fitted with labels, or its ``.units``.

    Example:
        >>> ax = plot_labels(concepts, class_names=["negative", "positive"])
    """
    units, legend = units_of(source), Legend.of(source, class_names)
    if not units:
        return notice(ax, NO_UNITS)
    if not any(unit.label_counts for unit in units):
        raise ValueError("These units have no labels. Pass labels to fit: concepts.fit(data, labels).")
    ranks = {label: rank for rank, label in enumerate(legend.colours)}
    ordered = sorted(
        (unit for unit in units if unit.label_counts),
        key=lambda unit: (ranks.get(unit.label, len(ranks)), -unit.purity),
    )
    ax = axes_for(ax, 7.5, min(1.5 + 0.24 * len(ordered), 10))
    down = extent(ax)[1] / len(ordered)
    for row, unit in enumerate(ordered):
        counts, total = unit.label_counts, sum(unit.label_counts.values())
        # The leading label stands first, so that purity can be read off the axis.
        shown = [unit.label, *(label for label in ranks if label in counts and label != unit.label)]
        shares = [counts[label] / total for label in shown]
        shares.append(1 - sum(shares))
        bars = list(zip(np.cumsum(shares) - shares, shares, strict=True))
        colours = [*map(legend.colour, shown), PALE]
        height = 0.8 if down > 5 else 1.0
        ax.broken_barh(bars, (row - height / 2, height), facecolors=colours, antialiased=down > 5)
        if unit.label not in ranks and down > 9:
            text = shorten(legend.phrase(unit.label), 30)
            ax.text(0.01, row, text, va="center", fontsize=7, clip_on=True, **LITERAL)
    rows = range(0, len(ordered), int(9 // down) + 1)
    names = [legend.numbered(ordered[row], 28) for row in rows]
    ax.set_yticks(rows, names, fontsize=8, **LITERAL)
    ax.set_xticks(np.linspace(0, 1, 5), ["0", "25%", "50%", "75%", "100%"], fontsize=8, **LITERAL)
    ax.set(xlim=(0, 1), ylim=(len(ordered) - 0.5, -0.5))
    ax.spines[:].set_visible(False)
    ax.tick_params(color=MUTED)
    ax.grid(False)
    key = {shorten(legend.phrase(label), 24): colour for label, colour in legend.colours.items()}
    others = any(label not in ranks for unit in ordered for label in unit.label_counts)
    rest = {"another leading label": GREY} if any(unit.label not in ranks for unit in ordered) else {}
    rest = rest if key else {"the leading label": GREY}
    key_below(ax, key | rest | ({"other labels": PALE} if others else {}), "s", drop=14)
    sampled = f" (one in {rows.step} is named)" if rows.step > 1 else ""
    titled(ax, f"Labels of the top examples of {len(ordered)} units{sampled}")
    return ax
