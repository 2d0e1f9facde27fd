"""The pieces of the plots: axes, titles, legends, rows of pictures and lines of coloured words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.offsetbox import AnnotationBbox, HPacker, TextArea
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from .highlights import N_LEVELS, HighlightedText, Run
from .pictures import Picture
from .style import AGAINST, FOR, MUTED, text_length, truncate

# Otherwise dollar signs start mathematics, and with usetex a percent sign starts a comment.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
PICTURE_SIDE = 0.96  # The rest of a picture's unit square is the gap to the next.


def axes_for(ax: Axes | None, width: float, height: float) -> Axes:
    """The user's axes, or those of a new pyplot figure of this size in inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    # Plots size their text before the layout runs, so the axes start at about the size that they will have.
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    figure.subplotpars.update(left=0.01, right=0.99, bottom=0.4 / height, top=1 - 0.35 / height)
    return figure.add_subplot()


def size_in_points(ax: Axes) -> tuple[float, float]:
    scale = 72 / ax.figure.dpi
    return ax.bbox.width * scale, ax.bbox.height * scale


def set_title(ax: Axes, title: str) -> None:
    ax.set_title(title, loc="left", fontsize=11, **LITERAL)


def empty_plot(ax: Axes | None, reason: str) -> Axes:
    """Axes that say why there is nothing to draw."""
    ax = axes_for(ax, 6, 1.2)
    ax.set_axis_off()
    ax.text(0.5, 0.5, reason, ha="center", va="center", color=MUTED, transform=ax.transAxes, wrap=True)
    return ax


def draw_legend(ax: Axes, handles: Sequence[Line2D], names: Sequence[str], **placement: Any) -> None:
    for text in ax.legend(handles, names, frameon=False, fontsize=9, **placement).get_texts():
        text.set(**LITERAL)


def draw_colour_key(ax: Axes, colours: Mapping[str, str], marker: str = "o", drop: float = 0) -> None:
    """A legend of ``{name: colour}``, ``drop`` points under the axes, where it covers nothing."""
    if not colours:
        return
    handles = [Line2D([], [], ls="", marker=marker, ms=7, color=colour) for colour in colours.values()]
    n_columns = max(1, int(size_in_points(ax)[0] // (36 + 5.5 * max(map(len, colours)))))
    spacing = {"borderaxespad": 0.5 + drop / 9, "handletextpad": 0.1, "columnspacing": 1.2}
    draw_legend(
        ax, handles, list(colours), loc="upper center", bbox_to_anchor=(0.5, 0), ncols=n_columns, **spacing
    )


def draw_picture(ax: Axes, picture: Picture, left: float, top: float, side: float) -> tuple[float, float]:
    """A picture with all that lies over it, within a square. It returns its width and height. The y axis runs down."""
    width, height = side * min(1, picture.aspect), side / max(1, picture.aspect)
    extent = left, left + width, top + height, top
    smoothing = "nearest" if picture.is_tiny else "lanczos"
    ax.imshow(picture.image.convert("RGB"), extent=extent, interpolation=smoothing)
    if picture.heat_map is not None:
        ax.imshow(
            picture.heat_map,
            extent=extent,
            interpolation="nearest" if picture.has_sharp_cells else "bilinear",
        )
    if picture.peak is not None:
        x0, y0, x1, y1 = picture.peak
        corner = left + x0 * width, top + y0 * height
        ax.add_patch(Rectangle(corner, (x1 - x0) * width, (y1 - y0) * height, fill=False, ec=FOR))
    halo = [withStroke(linewidth=2.8, foreground="black", alpha=0.55)]
    for outline in reversed(picture.outlines):
        ax.plot(
            *((left, top) + outline.points * (width, height)).T,
            color=outline.colour,
            lw=1.6,
            path_effects=halo,
        )
        x, y = outline.anchor
        draw_letter(ax, outline.letter, outline.colour, left + x * width, top + y * height)
    return width, height


def draw_pictures(ax: Axes, pictures: Sequence[Picture], top: float = 0) -> None:
    """A row of pictures in unit squares from x = 0."""
    for left, picture in enumerate(pictures):
        draw_picture(ax, picture, left, top, PICTURE_SIDE)


def draw_letter(ax: Axes, letter: str, colour: str, x: float, y: float) -> None:
    """A concept's letter on its colour, which tells it from the others in print too."""
    disc = {"boxstyle": "circle,pad=0.2", "facecolor": colour, "edgecolor": "#222222", "linewidth": 0.5}
    ax.text(
        x,
        y,
        letter,
        size=7,
        weight="bold",
        color="black",
        ha="center",
        va="center_baseline",
        bbox=disc,
        zorder=5,
    )


def draw_line(
    ax: Axes, pieces: Sequence[tuple[str, dict[str, Any]]], x: float, y: float, align: float = 0
) -> None:
    """Pieces of text, each in its own style, side by side. They start at x, or with ``align=1`` they end there."""
    if not pieces:
        return
    areas: list[Any] = [TextArea(text, textprops=style | LITERAL) for text, style in pieces]
    line = HPacker(children=areas, align="baseline", pad=0, sep=0)
    ax.add_artist(
        AnnotationBbox(line, (x, y), box_alignment=(align, 0.5), pad=0, frameon=False, in_layout=False)
    )


def _first(runs: Sequence[Run], length: float) -> list[Run]:
    """The first ``length`` characters of the runs. Only a very long word is cut in the middle."""
    for count, (text, level) in enumerate(runs):
        if text_length(text) > length:
            kept = truncate(text, length)[:-1]
            return [*runs[:count], (re.sub(r"(?<!\S)\S{1,20}$", "", kept), level), ("…", 0)]
        length -= text_length(text)
    return list(runs)


def _last(runs: Sequence[Run], length: float) -> list[Run]:
    mirrored = _first([(text[::-1], level) for text, level in reversed(runs)], length)
    return [(text[::-1], level) for text, level in reversed(mirrored)]


def draw_text(ax: Axes, text: HighlightedText, left: float, right: float, y: float, size: float = 9) -> None:
    """Coloured words on one line, cut to the room between two x.

    The peaks of several lines stand in one column, as in a concordance.
    """
    length = (right - left) / ax.get_xlim()[1] * size_in_points(ax)[0] / (0.55 * size)
    if text.peak:
        indent = 0.44
        before, after = (
            _last(text.before, indent * length),
            _first([*text.peak, *text.after], (1 - indent) * length),
        )
    else:  # A long start is cut, so that the first coloured word shows.
        first_mark = next((index for index, (_, level) in enumerate(text.after) if level), 0)
        runs = [*_last(text.after[:first_mark], length / 2), *text.after[first_mark:]]
        indent, before, after = 0, [], _first(runs, length)
    if text.right_to_left:
        indent, before, after = 1 - indent, after[::-1], before[::-1]

    def style(level: int) -> dict[str, Any]:
        colour = to_rgba(FOR if level > 0 else AGAINST, 0.9 * abs(level) / N_LEVELS)
        box = {"boxstyle": "square,pad=0.08", "facecolor": colour, "linewidth": 0}
        return {"size": size, "bbox": box if level else None}

    for align, runs in ((1, before), (0, after)):
        draw_line(
            ax,
            [(words, style(level)) for words, level in runs if words],
            left + indent * (right - left),
            y,
            align,
        )
