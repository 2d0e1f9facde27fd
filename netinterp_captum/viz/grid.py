"""Many adjacency matrices side by side: steps of training, seeds, sample sizes."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm

from .canvas import LITERAL, MUTED
from .labels import Source, shorten, units_of
from .structure import plot_adjacency

MAX_PANELS = 120
MAX_COLUMNS = 12


def _rows(fits: Mapping[Any, Any]) -> list[tuple[str, list[tuple[Any, Source]]]]:
    """Each row's name and panels. A long row continues on the next line."""
    if not isinstance(fits, Mapping):
        raise TypeError(f"Pass a GraphHistory or a dict of fits by title, not a {type(fits).__name__}.")
    named = fits if all(isinstance(row, Mapping) for row in fits.values()) else {"": fits}
    rows = [
        (str(name), list(row.items())[start : start + MAX_COLUMNS])
        for name, row in named.items()
        for start in range(0, len(row), MAX_COLUMNS)
    ]
    count = sum(len(panels) for _, panels in rows)
    if not 1 <= count <= MAX_PANELS:
        raise ValueError(f"The grid takes 1 to {MAX_PANELS} fits, not {count}. Record or choose that many.")
    return rows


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

    rows = [(name, [(key, units_of(fit)) for key, fit in panels]) for name, panels in _rows(fits)]
    across = max(len(panels) for _, panels in rows)
    size = (1.35 * across + 0.9, 1.6 * len(rows) + 0.1)
    figure, axes = pyplot.subplots(len(rows), across, figsize=size, squeeze=False, layout="compressed")
    images = []
    for (name, panels), line in zip(rows, axes, strict=True):
        for ax, (key, units) in zip(line, panels, strict=False):
            images.append(plot_adjacency(units, ax=ax).images[0])
            images[-1].colorbar.remove()  # type: ignore[union-attr]
            assert units.graph is not None
            ax.set(xticks=[], yticks=[], aspect="equal")
            ax.set_title("", loc="left")
            ax.set_title(
                f"step {key:g}" if isinstance(key, Real) else shorten(str(key), 20), size=9, **LITERAL
            )
            facts = f"Q {units.graph.modularity:.2f}, density {units.graph.density:.2g}"
            ax.set_xlabel(facts, fontsize=7.5, color=MUTED, **LITERAL)
        line[0].set_ylabel(shorten(name, 22), fontsize=9, **LITERAL)
        for ax in line[len(panels) :]:
            ax.set_axis_off()
    norm = PowerNorm(0.8, 0, float(np.median([image.norm.vmax for image in images])))
    for image in images:
        image.set_norm(norm)
    bar = figure.colorbar(images[0], ax=axes, label="edge weight", extend="max", shrink=0.7, pad=0.01)
    bar.ax.tick_params(labelsize=8)
    return axes
