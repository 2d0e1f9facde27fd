"""From a prototype and its excerpt to something drawable: a highlighted text, a picture or a table's row.

Everything is read from the prototype itself, so a unit can be shown without its model or its modality.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from ..modalities.images import Box
from ..modalities.patches import MAX_PREFIX, rows_and_columns
from ..units.concept_units import ConceptUnit
from ..units.excerpts import Excerpt, Prototype
from ..units.naming import SLASH
from .highlights import HighlightedText, highlight, highlight_list, highlight_words, levels_of
from .pictures import (
    CLOSE_UP_SIZE,
    TINY_SIZE,
    Picture,
    cropped,
    cut_out,
    fit_within,
    image_of,
    spotlight,
    tint,
)
from .style import shorten

PICTURE_KINDS = ("picture", "bare picture")
NEARLY_AS_HIGH = 0.6  # Of the peak's weight.
MAX_FIELDS = 20  # On one line.


@dataclass(frozen=True)
class TableRow:
    """Each field is a name, a value, and "high", "low" or "". Those that mark the unit come first."""

    fields: Sequence[tuple[str, str, str]]

    def as_text(self) -> HighlightedText:
        levels, fields = {"high": 4, "low": -4}, self.fields[:MAX_FIELDS]
        return highlight_list((f"{name}={value}", levels.get(side, 0)) for name, value, side in fields)


Drawable = HighlightedText | Picture | TableRow
PrototypeRow = list[tuple[Prototype, Drawable]]


class Thumbnail(NamedTuple):
    """A shrunken ``image`` of the part within ``bounds`` of a picture of this ``size``."""

    size: tuple[int, int]
    bounds: Sequence[float]
    image: Image.Image


ImageCache = dict[int, Thumbnail]  # By an example's index. Many units and latents may show one example.


class Window(Picture):
    """Only the ``peak`` of a picture. A page that holds the whole picture shows it without embedding another."""

    @property
    def crop(self) -> Box | None:
        return self.peak


def _table_row(fields: Sequence[tuple[str, str]], words: Sequence[str]) -> TableRow:
    sides = {name: side for side, _, name in (word.partition(" ") for word in words)}
    ranks = {name: rank for rank, name in enumerate(sides)}
    ordered = sorted(fields, key=lambda field: ranks.get(field[0], len(ranks)))
    return TableRow([(name, value, sides.get(name, "")) for name, value in ordered])


def ids_as_text(ids: Sequence[int]) -> Excerpt:
    words = list(map(str, ids))
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    spans = tuple((int(end) - len(word), int(end)) for word, end in zip(words, ends, strict=True))
    return Excerpt(" ".join(words), token_spans=spans, kind="text")


def stretched_grid(shape: tuple[int, ...], size: tuple[int, int]) -> np.ndarray | None:
    """The flat positions as they lie over a plain tensor, of which nothing says where they are."""
    positions = np.arange(math.prod(shape)).reshape(shape)
    if len(shape) != 1:
        return positions if len(shape) == 2 else None
    if shape[0] not in size and size[0] == size[1]:
        for n_prefix in range(MAX_PREFIX + 1):
            patches = rows_and_columns(shape[0] - n_prefix, 1, 1)
            if patches:
                return positions[n_prefix:].reshape(patches)
    return positions[:, None] if shape[0] == size[1] else positions[None]  # The steps of a signal.


def _grid_bounds(grid: np.ndarray, position: int, box: Box) -> np.ndarray:
    """The two corners of a whole grid, from the box of one of its cells."""
    cell = np.subtract(box[2:], box[:2])
    start = box[:2] - cell * np.argwhere(grid == position)[0, ::-1]
    return np.array([start, start + cell * grid.shape[::-1]])


def _patch_grid(patches: np.ndarray, position: int, box: Box, size: tuple[int, int]) -> np.ndarray | None:
    """The rows and columns of patches that lie best on the picture, given the box of one."""

    def misfit(grid: np.ndarray) -> float:
        start, end = _grid_bounds(grid, position, box) / size
        return float((abs(start + end - 1) / 2 + (-start).clip(min=0) + (end - 1).clip(min=0)).sum())

    if position not in patches:
        return None
    best = min(
        (patches.reshape(n, -1) for n in range(1, len(patches) + 1) if len(patches) % n == 0), key=misfit
    )
    return best if misfit(best) < 1 else None


def _area(cells: np.ndarray, peak: tuple[Any, ...]) -> Box:
    """The box around the cells that adjoin the peak and are nearly as high, in fractions of the sides."""
    is_high = cells > NEARLY_AS_HIGH * cells[peak]
    is_high[peak] = True
    areas = ndimage.label(is_high)[0]
    members = np.argwhere(areas == areas[peak])[:, ::-1]
    return tuple((np.array([members.min(0), members.max(0) + 1]) / cells.shape[::-1]).ravel().tolist())


def _picture(prototype: Prototype, weights: np.ndarray | None, cache: ImageCache) -> Picture | None:
    """The part of the picture that the model saw, under a heat map of the weights."""
    known = cache.get(prototype.index)
    image = image_of(prototype.example) if known is None else known.image
    if image is None:
        return None
    box, size, grid, position = prototype.excerpt.box, image.size if known is None else known.size, None, 0
    if weights is not None:
        position = int(np.ravel_multi_index(np.atleast_1d(prototype.position or 0), weights.shape))
        if box is not None and weights.ndim == 1:  # NaN marks the tokens that are no patches.
            grid = _patch_grid(np.flatnonzero(np.isfinite(weights)), position, box, size)
        else:
            grid = stretched_grid(weights.shape, size)
    if known is None:
        bounds = [0, 0, *size]
        if grid is not None and box is not None:
            bounds = _grid_bounds(grid, position, box).ravel().tolist()
        image = fit_within(cropped(image, bounds))
        cache[prototype.index] = Thumbnail(size, bounds, image)
    if weights is None or grid is None:
        return Picture(image)
    cells = np.nan_to_num(weights.ravel()[grid])
    area = _area(cells, np.unravel_index(np.argmax(grid == position), grid.shape))
    is_tinted = image.mode == "L" or max(image.size) <= TINY_SIZE
    return Picture(image, tint(cells**2) if is_tinted else spotlight(cells), area)


def drawable(
    prototype: Prototype,
    weights: np.ndarray | None = None,
    words: Sequence[str] = (),
    cache: ImageCache | None = None,
) -> Drawable:
    """The prototype in the form that its excerpt's kind asks for.

    Args:
        weights: How strongly to mark each of the layer's positions, from 0 to 1.
        words: What to mark in an example without positions: a unit's top words.
    """
    example, excerpt = prototype.example, prototype.excerpt
    # The power keeps ordinary words pale, so that the eye goes to the few that count.
    levels = None if weights is None else levels_of(weights.ravel() ** 1.5)
    if excerpt.span is not None:
        if levels is None or not excerpt.token_spans:
            return highlight(excerpt.text, [(excerpt.span, 6)], excerpt.span)
        return highlight(excerpt.text, zip(excerpt.token_spans, levels, strict=False), excerpt.span)
    if excerpt.kind == "record":
        return _table_row(excerpt.fields, words)
    if (
        excerpt.kind == "token ids"
        and example is not None
        and levels is not None
        and len(levels) <= len(example)
    ):
        ids = ids_as_text(example.tolist()[: len(levels)])
        peak = ids.token_spans[np.ravel(prototype.position or 0)[0]]
        return highlight(ids.text, zip(ids.token_spans, levels, strict=True), peak)
    if excerpt.kind in PICTURE_KINDS:
        picture = _picture(
            prototype, weights if excerpt.kind == "picture" else None, {} if cache is None else cache
        )
        if picture is not None:
            return picture
    fallback = f"example {prototype.index}" if example is None else shorten(repr(example), 200)
    return highlight_words(excerpt.text or fallback, words)


def _profiled(
    prototypes: Sequence[Prototype],
    top: Sequence[Prototype],
    known: Sequence[Prototype],
    words: Sequence[str],
    cache: ImageCache | None = None,
) -> PrototypeRow:
    """Highlights start at the ``known`` examples' median position. They are full at a ``top`` one's peak."""
    scores = np.concatenate([[], *(other.profile.ravel() for other in known if other.profile is not None)])
    median = np.nanmedian(scores) if np.isfinite(scores).any() else 0
    least_top_score = min((best.score for best in top), default=median)

    def weights(prototype: Prototype) -> np.ndarray | None:
        if prototype.profile is None:
            return None
        full = max(prototype.score, least_top_score)
        return (1 - (full - prototype.profile) / (full - median if full > median else 1)).clip(0, 1)

    return [(prototype, drawable(prototype, weights(prototype), words, cache)) for prototype in prototypes]


def unit_prototypes(
    unit: ConceptUnit, prototypes: Sequence[Prototype], cache: ImageCache | None = None
) -> PrototypeRow:
    return _profiled(prototypes, unit.prototypes, unit.all_prototypes, unit.top_words, cache)


def _window(thumbnail: Thumbnail, area: Box) -> Window:
    start, end = np.reshape(thumbnail.bounds, (2, 2))
    fractions = ((np.reshape(area, (2, 2)) - start) / (end - start)).clip(0, 1)
    return Window(thumbnail.image, peak=tuple(fractions.ravel().tolist()))


def latent_prototypes(
    prototypes: Sequence[Prototype], name: str, size: int = CLOSE_UP_SIZE, cache: ImageCache | None = None
) -> PrototypeRow:
    """A latent's prototype has a peak but no profile. A picture is cut to the area over which the latent responds.

    One that is in the ``cache`` becomes a :class:`Window`, which only a page can draw.
    """

    def close_up(prototype: Prototype) -> Drawable:
        excerpt, thumbnail = prototype.excerpt, (cache or {}).get(prototype.index)
        if thumbnail is not None and excerpt.area is not None and max(thumbnail.image.size) > TINY_SIZE:
            return _window(thumbnail, excerpt.area)
        image = image_of(prototype.example) if excerpt.kind in PICTURE_KINDS else None
        if image is None:
            return drawable(prototype, words=name.removeprefix("texts with ").split(SLASH))
        box = excerpt.area or excerpt.box
        whole = Picture(image, peak=box and tuple(np.divide(box, (*image.size, *image.size))))
        if excerpt.area is None or whole.peak is None or whole.is_tiny:
            return whole.close_up(size)
        return Picture(cut_out(image, whole.peak, size))

    return [(prototype, close_up(prototype)) for prototype in prototypes]


def close_ups(
    prototypes: Sequence[Prototype], words: Sequence[str], size: int = CLOSE_UP_SIZE
) -> list[Drawable]:
    """A unit's or a latent's prototypes, with pictures cropped. Those of which the fit holds nothing are left out."""
    held = [prototype for prototype in prototypes if prototype.example is not None or prototype.excerpt.text]
    if all(prototype.profile is None for prototype in held):
        return [shown for _, shown in latent_prototypes(held, SLASH.join(words), size)]
    row = _profiled(held, held, held, words)
    return [shown.close_up(size) if isinstance(shown, Picture) else shown for _, shown in row]


def pictures_in(row: PrototypeRow) -> list[Picture]:
    return [shown for _, shown in row if isinstance(shown, Picture)]
