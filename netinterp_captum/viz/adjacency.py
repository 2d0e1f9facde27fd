"""The graph's adjacency matrix, for one fit or for many side by side."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm, to_rgba
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from ..units.concept_units import ConceptUnits
from .axes import LITERAL, axes_for, set_title, size_in_points
from .legend import ClassNames, Legend, Source, units_of
from .style import COLOURS, MUTED, shorten

MAX_PIXELS = 400
MAX_OUTLINES = 150  # More would only paint over the diagonal.
MAX_PANELS, MAX_COLUMNS = 120, 12


def _graph_of(units: ConceptUnits) -> Any:
    if units.graph is None:
        raise ValueError("These units have no graph. Find them with GraphCommunities or LayerConceptGraph.")
    return units.graph


def _draw_matrix(ax: Axes, units: ConceptUnits) -> tuple[AxesImage, np.ndarray]:
    """Returns the image, and the middle of each unit's block."""
    membership, edges = units.membership, _graph_of(units).adjacency.tocoo()
    order = np.where(membership < 0, len(units), membership).argsort(kind="stable")
    per_pixel = math.ceil(len(membership) / MAX_PIXELS)
    pixel = order.argsort() // per_pixel
    matrix = np.zeros((pixel.max() + 1, pixel.max() + 1))
    np.maximum.at(matrix, (pixel[edges.row], pixel[edges.col]), edges.data)
    shades = [to_rgba(COLOURS[0], 0), to_rgba(COLOURS[0]), to_rgba(mpl.rcParams["text.color"])]
    norm = PowerNorm(0.8, 0, np.quantile(matrix[matrix > 0], 0.99) if edges.nnz else 1)
    side = len(matrix) * per_pixel
    image = ax.imshow(
        matrix, LinearSegmentedColormap.from_list("edges", shades), norm, extent=(0, side, side, 0)
    )

    sizes = np.bincount(membership[membership >= 0], minlength=len(units.discovered))
    starts, thickness = sizes.cumsum() - sizes, 1.4 if len(units) < 30 else 0.6
    for start, size in zip(starts[:MAX_OUTLINES], sizes, strict=False):
        ax.add_patch(Rectangle((start, start), size, size, fill=False, ec=COLOURS[5], lw=thickness))
    ax.set(xlim=(0, len(membership)), ylim=(len(membership), 0))
    ax.grid(False)
    return image, starts + sizes / 2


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
    n_edges, n_nodes, nodes = _graph_of(units).n_edges, len(units.membership), f"{units.member_kind}s"
    ax = axes_for(ax, 9, 6.6)
    image, middles = _draw_matrix(ax, units)
    ax.set(aspect="auto", xlabel=f"{nodes}, ordered by unit")
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0.3, 0.02, 0.4)), label="edge weight")
    named: list[int] = []
    for index, middle in enumerate(middles):
        if not named or middle - middles[named[-1]] >= 11 * n_nodes / size_in_points(ax)[1]:
            named.append(index)
    ax.set_yticks(middles[named], [legend.numbered(units[index], 24) for index in named], **LITERAL)
    ax.tick_params(labelsize=8)
    bar.ax.tick_params(labelsize=8)
    set_title(ax, f"{n_edges:,} edges among {n_nodes:,} {nodes} in {len(middles):,} units")
    return ax


def plot_adjacency_grid(fits: Mapping[Any, Any]) -> np.ndarray:
    """A small :func:`plot_adjacency` for each fit, on one colour scale, with its modularity and density.

    Each panel orders the neurons by its own units.

    Args:
        fits: One row: a ``GraphHistory``, or ``{title: fit}``. Several rows: ``{name: row}``.

    Returns:
        The axes of a new figure, ``(rows, columns)``.

    Example:
        >>> fits = {"default": concepts, "paper": concepts.refit(GraphCommunities.paper())}
        >>> plot_adjacency_grid(fits)[0, 0].figure.savefig("grid.png")
    """
    from matplotlib import pyplot

    if not isinstance(fits, Mapping):
        raise TypeError(f"Pass a GraphHistory or a dict of fits by title, not a {type(fits).__name__}.")
    named_rows = fits if all(isinstance(row, Mapping) for row in fits.values()) else {"": fits}
    count = sum(map(len, named_rows.values()))
    if not 1 <= count <= MAX_PANELS:
        raise ValueError(f"The grid takes 1 to {MAX_PANELS} fits, not {count}. Record or choose that many.")
    rows = [  # A long row continues on the next line.
        (name, [(title, units_of(fit)) for title, fit in list(row.items())[start : start + MAX_COLUMNS]])
        for name, row in named_rows.items()
        for start in range(0, len(row), MAX_COLUMNS)
    ]
    n_columns = max(len(panels) for _, panels in rows)
    size = (1.35 * n_columns + 0.9, 1.6 * len(rows) + 0.1)
    figure, axes = pyplot.subplots(len(rows), n_columns, figsize=size, squeeze=False, layout="compressed")
    images = []
    for (name, panels), line in zip(rows, axes, strict=True):
        for ax, (title, units) in zip(line, panels, strict=False):
            images.append(_draw_matrix(ax, units)[0])
            graph = _graph_of(units)
            ax.set(xticks=[], yticks=[], aspect="equal")
            ax.set_title(
                f"step {title:g}" if isinstance(title, Real) else shorten(str(title), 20), size=9, **LITERAL
            )
            ax.set_xlabel(f"Q {graph.modularity:.2f}, density {graph.density:.2g}", size=7.5, color=MUTED)
        line[0].set_ylabel(shorten(str(name), 22), size=9, **LITERAL)
        for ax in line[len(panels) :]:
            ax.set_axis_off()
    norm = PowerNorm(0.8, 0, float(np.median([image.norm.vmax for image in images])))
    for image in images:
        image.set_norm(norm)
    bar = figure.colorbar(images[0], ax=axes, label="edge weight", extend="max", shrink=0.7, pad=0.01)
    bar.ax.tick_params(labelsize=8)
    return axes
