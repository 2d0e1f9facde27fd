"""``plot_prototypes``: each unit's best examples, as highlighted words or as pictures with heat maps."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from matplotlib.axes import Axes

from ..units.concept_units import ConceptUnit
from .axes import (
    LITERAL,
    axes_for,
    draw_line,
    draw_pictures,
    draw_text,
    empty_plot,
    set_title,
    size_in_points,
)
from .examples import ImageCache, PrototypeRow, TableRow, pictures_in, unit_prototypes
from .highlights import HighlightedText, highlight
from .legend import ClassNames, Legend, Source, units_of
from .style import LETTER_WIDTH, MUTED, counted, number, shorten

N_UNITS, MAX_UNITS = 6, 60
LINE_HEIGHT = 15 / 72  # In inches.
ROW_HEIGHT = 1.3  # Of a row of pictures with its heading, in pictures.

Rows = list[tuple[ConceptUnit, PrototypeRow]]


def _draw_heading(ax: Axes, unit: ConceptUnit, legend: Legend, y: float, size: float) -> None:
    length = size_in_points(ax)[0] / (LETTER_WIDTH * size)
    name, facts = (
        legend.numbered(unit, length - 6, "{index}  {name}"),
        counted(len(unit.members), unit.member_kind),
    )
    if unit.purity >= 0.3:
        facts += f", {unit.purity:.0%} {shorten(legend.label_phrase(unit.label), 24)}"
    pieces = [(name, {"size": size, "weight": "bold"}), (f"   {facts}", {"size": 0.9 * size, "color": MUTED})]
    draw_line(ax, pieces if len(name + facts) < length else pieces[:1], 0, y)


def _plot_pictures(ax: Axes | None, rows: Rows, legend: Legend, crop: bool) -> Axes:
    width, height = max(len(row) for _, row in rows), ROW_HEIGHT * len(rows)
    ax = axes_for(ax, max(4, 1.15 * width), 1.15 * height + 0.4)
    side = min(size_in_points(ax)[0] / width, size_in_points(ax)[1] / height)
    for count, (unit, row) in enumerate(rows):
        top = count * ROW_HEIGHT + 0.28
        _draw_heading(ax, unit, legend, top - 0.1, min(9, 0.17 * side))
        draw_pictures(ax, [picture.close_up() if crop else picture for picture in pictures_in(row)], top)
    ax.set(xlim=(0, width), ylim=(height, 0))
    return ax


def _plot_texts(ax: Axes | None, rows: Rows, legend: Legend) -> Axes:
    n_lines = sum(len(row) + 1.6 for _, row in rows)
    ax = axes_for(ax, 10, n_lines * LINE_HEIGHT + 0.5)
    width, height = size_in_points(ax)
    size, y = min(9, 0.75 * height / n_lines, width / 40), 0.8
    margin: dict[str, Any] = {
        "size": 0.9 * size,
        "color": MUTED,
        "va": "center",
        "in_layout": False,
    } | LITERAL
    for unit, row in rows:
        _draw_heading(ax, unit, legend, y, size)
        for prototype, shown in row:
            y += 1
            text = shown.as_text() if isinstance(shown, TableRow) else shown
            if not isinstance(text, HighlightedText):
                text = highlight(f"example {prototype.index}")
            ax.text(0.01, y, number(prototype.score), **margin)
            draw_text(ax, text, 0.07, 0.88, y, size)
            if prototype.label is not None:
                label = shorten(legend.label_name(prototype.label), max(4, 0.21 * width / size))
                ax.text(1, y, label, ha="right", **margin)
        y += 1.6
    ax.set(xlim=(0, 1), ylim=(n_lines, 0))
    return ax


def plot_prototypes(
    source: Source | ConceptUnit,
    units: int | Iterable[int] | None = None,
    *,
    k: int = 6,
    crop: bool = False,
    ax: Axes | None = None,
    class_names: ClassNames = None,
) -> Axes:
    """The best examples of some units: texts with their words highlighted, or pictures with heat maps.

    Args:
        source: A fitted ``LayerConceptGraph``, its ``.units``, or one unit.
        units: The numbers of up to 60 units. The default is the six largest.
        k: How many prototypes to show for each unit.
        crop: Show only the part of each picture around the unit's peak.

    Example:
        >>> ax = plot_prototypes(concepts, [0, 2], k=8)
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    chosen: list[ConceptUnit]
    if isinstance(source, ConceptUnit):
        chosen, legend, title = [source], Legend.of([source], class_names), ""
    else:
        all_units, legend = units_of(source), Legend.of(source, class_names)
        indices = [units] if isinstance(units, int | Integral) else units
        chosen = (
            list(all_units[:N_UNITS]) if indices is None else [all_units[int(index)] for index in indices]
        )
        title = f"Prototypes of {len(chosen)} of {len(all_units)} units"
    if len(chosen) > MAX_UNITS:
        raise ValueError(f"The plot holds {MAX_UNITS} units, not {len(chosen)}. write_report shows them all.")
    cache: ImageCache = {}
    rows = [(unit, unit_prototypes(unit, unit.prototypes[:k], cache)) for unit in chosen]
    if not any(row for _, row in rows):
        return empty_plot(ax, "There are no prototypes to show.")
    if all(len(pictures_in(row)) == len(row) for _, row in rows):
        ax = _plot_pictures(ax, rows, legend, crop)
    else:
        ax = _plot_texts(ax, rows, legend)
    ax.set_axis_off()
    set_title(ax, title)
    return ax
