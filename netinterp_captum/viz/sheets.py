"""Sheets of prototypes: highlighted words, and pictures with heat maps."""

from collections.abc import Iterable, Sequence
from numbers import Integral

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from PIL import Image

from ..units.collection import ConceptUnit
from .canvas import MUTED, axes_for, draw_word, extent, notice, titled, width_of, words_of
from .labels import FOR, ClassNames, Legend, Source, shorten, units_of
from .pages import number
from .passages import Passage, Run
from .pictures import SIZE, Album, Picture
from .specimens import Record, Specimen, specimens

N_UNITS = 6
MAX_UNITS = 60
LINE = 15.0  # points
Rows = list[tuple[ConceptUnit, list[Specimen]]]


def composite(picture: Picture, crop: bool = False) -> Image.Image:
    """The picture under its heat map, as a square."""
    sampling = Image.Resampling.NEAREST if picture.tiny else Image.Resampling.BICUBIC
    image = picture.image.convert("RGBA").resize((SIZE, SIZE), sampling)
    if picture.heat is not None:
        blur = Image.Resampling.NEAREST if picture.sharp else Image.Resampling.BILINEAR
        # Band by band, since Pillow would weigh the colours by their opacity.
        bands = [band.resize(image.size, blur) for band in picture.heat.split()]
        image.alpha_composite(Image.merge("RGBA", bands))
    left, top, right, bottom = np.multiply(picture.crop, SIZE)
    return image.crop((left, top, right, bottom)) if crop else image


def _heading(unit: ConceptUnit, legend: Legend, length: int) -> tuple[str, str]:
    label = f", {unit.purity:.0%} {shorten(legend.phrase(unit.label), 24)}" if unit.purity >= 0.3 else ""
    return (
        legend.numbered(unit, length, "{index}  {name}"),
        f"{len(unit.members)} {unit.member_kind}s{label}",
    )


def _draw_heading(ax: Axes, unit: ConceptUnit, legend: Legend, y: float, size: float) -> None:
    name, facts = _heading(unit, legend, int(extent(ax)[0] / (0.6 * size)) - 4)
    draw_word(ax, (name, 0), (0, y), 0, fontsize=size, weight="bold")
    if (shift := width_of(name + "  ", size, "bold")) + width_of(facts, size) < extent(ax)[0]:
        draw_word(ax, (facts, 0), (0, y), shift + 4, fontsize=0.9 * size, color=MUTED)


def _picture_sheet(ax: Axes | None, rows: Rows, legend: Legend, crop: bool) -> Axes:
    k, pitch = max(len(row) for _, row in rows), 1.3
    ax = axes_for(ax, max(4, 1.15 * k), 1.15 * pitch * len(rows) + 0.4)
    cell = min(extent(ax)[0] / k, extent(ax)[1] / (pitch * len(rows)))
    for count, (unit, row) in enumerate(rows):
        y = count * pitch + 0.28
        _draw_heading(ax, unit, legend, y - 0.06, min(9, 0.17 * cell))
        for x, picture in enumerate(row):
            assert isinstance(picture, Picture)
            ax.imshow(composite(picture, crop), extent=(x, x + 0.96, y + 0.96, y))
            if picture.peak is not None and not crop:
                left, top, right, bottom = np.multiply(picture.peak, 0.96)
                ax.add_patch(Rectangle((x + left, y + top), right - left, bottom - top, fill=False, ec=FOR))
    ax.set(xlim=(0, k), ylim=(pitch * len(rows), 0))
    return ax


def _as_passage(specimen: Specimen, index: int) -> Passage:
    if isinstance(specimen, Record):
        return specimen.as_passage()
    return specimen if isinstance(specimen, Passage) else Passage(after=[(f"example {index}", 0)])


def _flow(
    ax: Axes, words: Iterable[Run], at: tuple[float, float], start: float, end: float, size: float
) -> None:
    """Words from ``start`` towards ``end``, leftwards if that is less, with an ellipsis where they run out of room."""
    sign = 1 if end > start else -1
    for word in words:
        room = sign * (end - start) - size
        fits = (width := width_of(word[0], size)) <= room
        if not fits:
            word = (word[0][: max(0, int(room / size))] * (len(word[0]) > 20) + "…", 0)
            width = width_of(word[0], size)
        draw_word(ax, word, at, start if sign > 0 else start - width, fontsize=size)
        if not fits:
            return
        start += sign * width


def _draw_passage(ax: Axes, line: Passage, y: float, room: float, size: float) -> None:
    """Peaks stand in one column, as in a concordance."""
    sign = -1 if line.right_to_left else 1
    at, half = (0.47, y), 0.4 * room
    before, after = words_of(line.before)[::-1], words_of([*line.peak, *line.after])
    if not line.peak:
        marked = next((i for i, (_, level) in enumerate(after) if level), 0)
        after = after if marked < 12 else [("… ", 0), *after[marked - 6 :]]
    start = -sign * half * (0.12 if line.peak else 1)
    _flow(ax, after, at, start, sign * half, size)
    _flow(ax, before, at, start, -sign * half, size)


def _text_sheet(ax: Axes | None, rows: Rows, legend: Legend) -> Axes:
    n_lines = sum(len(row) + 1.6 for _, row in rows)
    ax = axes_for(ax, 10, n_lines * LINE / 72 + 0.5)
    room, height = extent(ax)
    size, y = min(9, 0.75 * height / n_lines, room / 40), 1.0
    for unit, row in rows:
        _draw_heading(ax, unit, legend, y, size)
        for prototype, specimen in zip(unit.prototypes, row, strict=False):
            y += 1
            draw_word(ax, (number(prototype.score), 0), (0.01, y), 0, fontsize=0.9 * size, color=MUTED)
            _draw_passage(ax, _as_passage(specimen, prototype.index), y, room, size)
            if prototype.label is not None:
                label = shorten(legend.name(prototype.label), max(4, int(0.21 * room / size)))
                draw_word(ax, (label, 0), (1, y), 0, fontsize=0.9 * size, color=MUTED, ha="right")
        y += 1.6
    ax.set(xlim=(0, 1), ylim=(n_lines, 0))
    return ax


def _rows(units: Sequence[ConceptUnit], k: int) -> Rows:
    album = Album()
    return [(unit, specimens(unit, unit.prototypes[:k], album)) for unit in units]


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
        k: Prototypes a unit.
        crop: Show only the part of each picture around the unit's peak.

    Example:
        >>> ax = plot_prototypes(concepts, [0, 2], k=8)
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    chosen: Sequence[ConceptUnit]
    if isinstance(source, ConceptUnit):
        chosen, legend, title = [source], Legend.of([source], class_names), ""
    else:
        found, legend = units_of(source), Legend.of(source, class_names)
        numbers = [units] if isinstance(units, int | Integral) else units
        chosen = found[:N_UNITS] if numbers is None else [found[int(each)] for each in numbers]
        title = f"Prototypes of {len(chosen)} of {len(found)} units"
    if len(chosen) > MAX_UNITS:
        raise ValueError(f"A sheet holds {MAX_UNITS} units, not {len(chosen)}. write_report shows them all.")
    rows = _rows(chosen, k)
    shown = [specimen for _, row in rows for specimen in row]
    if not shown:
        return notice(ax, "There are no prototypes to show.")
    if all(isinstance(specimen, Picture) for specimen in shown):
        ax = _picture_sheet(ax, rows, legend, crop)
    else:
        ax = _text_sheet(ax, rows, legend)
    ax.set_axis_off()
    titled(ax, title)
    return ax
