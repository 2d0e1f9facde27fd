"""From a prototype and its excerpt to something drawable: a highlighted text, a picture or a table's row.

Everything is read from the prototype itself, so a unit can be shown without its model or its modality.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..modalities.patches import MAX_PREFIX, rows_and_columns
from ..units.concept_units import ConceptUnit
from ..units.excerpts import Prototype
from ..units.naming import SLASH
from .highlights import HighlightedText, highlight, highlight_list, highlight_words, levels_of
from .pictures import TINY_SIZE, Picture, fit_within, image_of, spotlight, tint
from .style import shorten

PICTURE_KINDS = ("picture", "bare picture")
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
# By an example's index: its original size, and its shrunken image. Many units may show one example.
ImageCache = dict[int, tuple[tuple[int, int], Image.Image]]


def _table_row(fields: Sequence[tuple[str, str]], words: Sequence[str]) -> TableRow:
    sides = {name: side for side, _, name in (word.partition(" ") for word in words)}
    ranks = {name: rank for rank, name in enumerate(sides)}
    ordered = sorted(fields, key=lambda field: ranks.get(field[0], len(ranks)))
    return TableRow([(name, value, sides.get(name, "")) for name, value in ordered])


def _token_ids(ids: list[int], levels: np.ndarray, position: Any) -> HighlightedText:
    words = [str(token) for token in ids[: len(levels)]]
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    spans = [(int(end) - len(word), int(end)) for word, end in zip(words, ends, strict=True)]
    return highlight(" ".join(words), zip(spans, levels, strict=True), spans[position])


def _position_grid(weights: np.ndarray, size: tuple[int, int], are_patches: bool) -> np.ndarray | None:
    """The flat indices of the positions, laid out as they lie over the image. NaN marks tokens that are no patches."""
    positions = np.arange(weights.size).reshape(weights.shape)
    if weights.ndim != 1:
        return positions if weights.ndim == 2 else None
    patches = positions[np.isfinite(weights)]
    if are_patches or (len(weights) not in size and size[0] == size[1]):
        for width, height in ((1, 1), size):  # Most preprocessing crops to a square.
            for n_prefix in range(1 if are_patches else MAX_PREFIX + 1):  # Plain tensors mark no class token.
                shape = rows_and_columns(len(patches) - n_prefix, height, width)
                if shape:
                    return patches[n_prefix:].reshape(shape)
    if are_patches:
        return None
    return positions[:, None] if len(weights) == size[1] else positions[None]  # The steps of a signal.


def _picture(prototype: Prototype, weights: np.ndarray | None, cache: ImageCache) -> Picture | None:
    """The part of the picture that the model saw, under a heat map of the weights."""
    size, image = cache.get(prototype.index) or (None, image_of(prototype.example))
    if image is None:
        return None
    box, size, peak = prototype.excerpt.box, size or image.size, None
    grid = None if weights is None else _position_grid(weights, size, box is not None)
    if weights is not None and grid is not None:
        rows, columns = grid.shape
        position = np.ravel_multi_index(np.atleast_1d(prototype.position or 0), weights.shape)
        row, column = divmod(int(np.argmax(grid == position)), columns)
        peak = column / columns, row / rows, (column + 1) / columns, (row + 1) / rows
        if box is not None and prototype.index not in cache:  # The peak's pixels tell where the grid lies.
            across, down = box[2] - box[0], box[3] - box[1]
            left, top = box[0] - column * across, box[1] - row * down
            image = image.crop((left, top, left + columns * across, top + rows * down))
    _, image = cache.setdefault(prototype.index, (size, fit_within(image)))
    if weights is None or grid is None:
        return Picture(image)
    cells = np.nan_to_num(weights.ravel()[grid])
    is_tinted = image.mode == "L" or max(image.size) <= TINY_SIZE
    return Picture(image, tint(cells**2) if is_tinted else spotlight(cells), peak)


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
        return _token_ids(example.tolist(), levels, prototype.position)
    if excerpt.kind in PICTURE_KINDS:
        picture = _picture(
            prototype, weights if excerpt.kind == "picture" else None, {} if cache is None else cache
        )
        if picture is not None:
            return picture
    fallback = f"example {prototype.index}" if example is None else shorten(repr(example), 200)
    return highlight_words(excerpt.text or fallback, words)


def unit_prototypes(
    unit: ConceptUnit, prototypes: Sequence[Prototype], cache: ImageCache | None = None
) -> PrototypeRow:
    """Highlights start at the unit's median position. They are full at a top example's peak, and paler below."""
    known = sum(unit.quantiles.values(), unit.prototypes)
    scores = np.concatenate([[], *(other.profile.ravel() for other in known if other.profile is not None)])
    median = np.nanmedian(scores) if np.isfinite(scores).any() else 0
    least_top_score = min((top.score for top in unit.prototypes), default=median)

    def weights(prototype: Prototype) -> np.ndarray | None:
        if prototype.profile is None:
            return None
        full = max(prototype.score, least_top_score)
        return (1 - (full - prototype.profile) / (full - median if full > median else 1)).clip(0, 1)

    return [
        (prototype, drawable(prototype, weights(prototype), unit.top_words, cache))
        for prototype in prototypes
    ]


def latent_prototypes(prototypes: Sequence[Prototype], name: str) -> PrototypeRow:
    """A latent's prototype has a peak but no profile. A page holds hundreds, so a picture is a small close-up."""

    def close_up(prototype: Prototype) -> Drawable:
        excerpt = prototype.excerpt
        image = image_of(prototype.example) if excerpt.kind in PICTURE_KINDS else None
        if image is None:
            return drawable(prototype, words=name.removeprefix("texts with ").split(SLASH))
        peak = None if excerpt.box is None else tuple(np.divide(excerpt.box, (*image.size, *image.size)))
        return Picture(image, peak=peak).close_up()

    return [(prototype, close_up(prototype)) for prototype in prototypes]


def pictures_in(row: PrototypeRow) -> list[Picture]:
    return [shown for _, shown in row if isinstance(shown, Picture)]
