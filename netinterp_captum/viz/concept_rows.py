"""Figures that give each concept a row: its name, its share as a bar, where it is, and its prototypes.

They are laid out in inches, on one axes whose y runs down.
"""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from ..units.class_names import SHARED
from ..units.naming import SLASH
from .axes import LITERAL, draw_letter, draw_picture, draw_text
from .explanation_view import N_CROPS, ConceptRow
from .highlights import HighlightedText
from .pictures import Picture
from .style import AGAINST, FOR, GREY, shorten

MARGIN, HEADER = 0.12, 0.86
NAME_WIDTH, TEXT_WIDTH = 2.8, 5.4
SIDE, GAP, LINE = 0.76, 0.05, 0.175  # A small picture, the space between two, and a line of text.
CROP_SIZE = 160  # In pixels, which is about 200 for each inch.
NAME_SIZE = 8.5  # In points.
DARK_GREY = "#5c636e"


def text_width(text: str, size: float, weight: str = "normal") -> float:
    """In inches, with room for hinting, which widens small text on a screen."""
    font = FontProperties(size=size, weight=weight)
    return 1.05 * text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def write(ax: Axes, text: str, x: float, y: float, room: float, size: float = 8, **style: Any) -> Text:
    """One line. If it is wider than ``room``, it shrinks a little and is then cut."""
    text, weight = shorten(text, 200), style.get("weight", "normal")
    size *= max(0.82, min(1, 0.97 * room / (text_width(text, size, weight) or 1)))
    whole, length = text, len(text)
    while length > 1 and text_width(text, size, weight) > room:
        length = int(0.95 * length)
        text = shorten(whole, length)
    return ax.text(x, y, text, size=size, va="center_baseline", **style, **LITERAL)


def blank_sheet(width: float, height: float, title: str, subtitle: str) -> Axes:
    from matplotlib import pyplot

    ax = pyplot.figure(figsize=(width, height), layout="none").add_axes((0, 0, 1, 1))
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    write(ax, title, MARGIN, 0.2, width - 2 * MARGIN, 12.5, weight="bold")
    write(ax, subtitle, MARGIN, 0.44, width - 2 * MARGIN, 9, color=DARK_GREY)
    return ax


def figure_of(ax: Axes) -> Figure:
    assert isinstance(ax.figure, Figure)
    return ax.figure


def _name_lines(row: ConceptRow) -> list[str]:
    """A long name breaks before its last term."""
    if row.name.startswith(f"{SHARED}; "):
        return [f"{SHARED};", row.name.removeprefix(f"{SHARED}; ")]
    first, slash, last = row.name.rpartition(SLASH)
    is_long = text_width(row.name, 0.9 * NAME_SIZE, "bold") > NAME_WIDTH - 0.34
    return [first + slash, last] if is_long and first else [row.name]


def _n_label_lines(row: ConceptRow) -> int:
    return len(_name_lines(row)) + bool(row.detail) + 1


class RowLayout:
    """The sizes of a list of rows, and their drawing. The bars of ``scale_rows`` share one scale."""

    def __init__(self, rows: Sequence[ConceptRow], scale_rows: Sequence[ConceptRow] = ()) -> None:
        self.rows = rows
        drawables = [shown for row in rows for shown in (row.here, *row.prototypes)]
        self.has_text = any(isinstance(shown, HighlightedText) for shown in drawables)
        self.map_width = SIDE + 3 * GAP if any(isinstance(row.here, Picture) for row in rows) else 0
        self.width = (
            NAME_WIDTH + self.map_width + (TEXT_WIDTH if self.has_text else N_CROPS * (SIDE + GAP) - GAP)
        )
        self.height = sum(map(self._height, rows))
        shares = [0, *(row.share for row in scale_rows or rows)]
        self.lowest, self.highest = min(shares), max(shares)

    def _height(self, row: ConceptRow) -> float:
        if any(isinstance(shown, Picture) for shown in (row.here, *row.prototypes)):
            return SIDE + 2 * GAP
        n_lines = (row.here is not None) + (len(row.prototypes) or 1)
        return LINE * max(n_lines, _n_label_lines(row)) + 3 * GAP

    def _draw_bar(self, ax: Axes, share: float, amount: str, left: float, right: float, y: float) -> None:
        scale = (right - left - 0.5) / (self.highest - self.lowest or 1)
        zero = left - self.lowest * scale
        colour = AGAINST if share < 0 else FOR
        ax.add_patch(Rectangle((zero, y - 0.06), share * scale, 0.12, color=colour, lw=0))
        ax.plot([zero, zero], [y - 0.085, y + 0.085], color=DARK_GREY, lw=0.6)
        write(ax, amount, zero + max(0, share) * scale + 0.05, y, 0.55, 8.5)

    def _draw_examples(self, ax: Axes, row: ConceptRow, left: float, top: float) -> None:
        # A line of text is cut by its number of letters, and digits are wide.
        y, right = top + GAP / 2 + LINE / 2, left + self.width - NAME_WIDTH - 0.3 * self.has_text
        if isinstance(row.here, Picture):
            draw_picture(ax, row.here, left, top, SIDE)
            y = top + SIDE / 2
        elif isinstance(row.here, HighlightedText):
            write(ax, "here", left, y, 0.35, 7, color=DARK_GREY, weight="bold")
            draw_text(ax, row.here, left + 0.4, right, y, 8)
            y += LINE
        left += self.map_width
        for number, shown in enumerate(row.prototypes):
            if isinstance(shown, Picture):
                draw_picture(ax, shown, left + number * (SIDE + GAP), top, SIDE)
            elif isinstance(shown, HighlightedText):
                if number == 0 and row.letter:
                    write(ax, "like", left, y, 0.35, 7, color=DARK_GREY)
                draw_text(ax, shown, left + 0.4 * bool(row.letter), right, y + number * LINE, 8)
        if row.note:
            write(ax, row.note, left, y, right - left, color=DARK_GREY)

    def draw(
        self, ax: Axes, left: float, top: float, amounts: Sequence[str], headings: Sequence[str]
    ) -> None:
        """``headings`` stand over the names, the maps if there are any, and the prototypes."""
        edges = [0, NAME_WIDTH, NAME_WIDTH + self.map_width, self.width]
        for heading, start, end in zip(headings, edges, edges[1:], strict=False):
            if end > start:
                write(ax, heading, left + start, top - 0.1, end - start - GAP, color=DARK_GREY)
        for row, amount in zip(self.rows, amounts, strict=True):
            ax.plot([left, left + self.width], [top, top], color=GREY, lw=0.4)
            n_lines, height = _n_label_lines(row), self._height(row)
            y = top + height / 2 - LINE * (n_lines - 1) / 2
            start, end = left + 0.24 * any(row.letter for row in self.rows), left + NAME_WIDTH - 0.1
            if row.letter:
                draw_letter(ax, row.letter, row.colour, left + 0.09, y)
            for line in _name_lines(row):
                write(ax, line, start, y, end - start, NAME_SIZE, weight="normal" if row.is_rest else "bold")
                y += LINE
            if row.detail:
                write(ax, row.detail, start, y - 0.1 * LINE, end - start, 7, color=DARK_GREY)
                y += LINE
            self._draw_bar(ax, row.share, amount, start, end, y)
            self._draw_examples(ax, row, left + NAME_WIDTH, top + GAP)
            top += height
