"""``plot_labels``: the labels of each unit's top examples."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from .axes import LITERAL, axes_for, draw_colour_key, empty_plot, set_title, size_in_points
from .legend import ClassNames, Legend, Source, units_of
from .style import GREY, MUTED, shorten

PALE_GREY = GREY + "59"


def plot_labels(source: Source, *, ax: Axes | None = None, class_names: ClassNames = None) -> Axes:
    """The labels of each unit's top examples, as stacked bars, grouped by the leading label.

    Args:
        source: A ``LayerConceptGraph`` fitted with labels, or its ``.units``.

    Example:
        >>> ax = plot_labels(concepts, class_names=["negative", "positive"])
    """
    all_units, legend = units_of(source), Legend.of(source, class_names)
    if not all_units:
        return empty_plot(ax, "This fit has no units.")
    units = [unit for unit in all_units if unit.label_counts]
    if not units:
        raise ValueError("These units have no labels. Pass labels to fit: concepts.fit(data, labels).")
    ranks = {label: rank for rank, label in enumerate(legend.colours)}
    units.sort(key=lambda unit: (ranks.get(unit.label, len(ranks)), -unit.purity))
    ax = axes_for(ax, 7.5, min(1.5 + 0.24 * len(units), 10))
    row_points = size_in_points(ax)[1] / len(units)
    height = 0.8 if row_points > 5 else 1.0
    for row, unit in enumerate(units):
        # The leading label stands first, so that purity can be read off the axis.
        labels = [
            unit.label,
            *(label for label in ranks if label in unit.label_counts and label != unit.label),
        ]
        starts = np.cumsum([0, *(unit.label_counts[label] for label in labels)]) / sum(
            unit.label_counts.values()
        )
        bars = list(zip(starts, np.diff(starts, append=1), strict=True))
        colours = [*map(legend.label_colour, labels), PALE_GREY]
        ax.broken_barh(bars, (row - height / 2, height), facecolors=colours, antialiased=height < 1)
        if unit.label not in ranks and row_points > 9:
            ax.text(0.01, row, shorten(legend.label_phrase(unit.label), 30), va="center", size=7, **LITERAL)
    named = range(0, len(units), int(9 // row_points) + 1)
    ax.set_yticks(named, [legend.numbered(units[row], 28) for row in named], **LITERAL)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlim=(0, 1), ylim=(len(units) - 0.5, -0.5))
    ax.spines[:].set_visible(False)
    ax.tick_params(color=MUTED, labelsize=8)
    ax.grid(False)

    key = {shorten(legend.label_phrase(label), 24): colour for label, colour in legend.colours.items()}
    if any(unit.label not in ranks for unit in units):
        key["another leading label" if ranks else "the leading label"] = GREY
    if any(label not in ranks for unit in units for label in unit.label_counts):
        key["other labels"] = PALE_GREY
    draw_colour_key(ax, key, "s", drop=14)
    sampled = f" (one in {named.step} is named)" if named.step > 1 else ""
    set_title(ax, f"Labels of the top examples of {len(units)} units{sampled}")
    return ax
