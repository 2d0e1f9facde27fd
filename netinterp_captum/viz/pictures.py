"""Examples as pictures, with a unit's scores laid over them."""

import base64
import io
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image, ImageDraw, ImageOps

from ..base.pictures import converted, open_picture
from ..data.columns import as_tensor, is_array
from ..modalities.images import Box
from ..modalities.patches import MAX_PREFIX, rows_and_columns
from ..units.excerpts import Prototype
from .labels import AGAINST, FOR

SIZE, CLOSE_UP = 192, 80
TINY = 64
CROP = 3 / 7
MIN_FOLDED = 49


@dataclass(frozen=True, eq=False)
class Picture:
    """``heat`` is a small RGBA image to stretch over ``image``. ``peak`` is a cell, in fractions of the sides."""

    image: Image.Image
    heat: Image.Image | None = None
    peak: Box | None = None
    sharp: bool = False  # Whether the cells of the heat map have hard edges.

    @property
    def tiny(self) -> bool:
        """Whether its pixels should show as squares."""
        return max(self.image.size) <= TINY

    @property
    def crop(self) -> Box:
        """The surroundings of the peak. A tiny picture is only recognised whole."""
        if self.peak is None or self.tiny:
            return 0, 0, 1, 1
        side = min(1, max(CROP, self.peak[2] - self.peak[0], self.peak[3] - self.peak[1]))
        x, y = (min(max((self.peak[i] + self.peak[i + 2] - side) / 2, 0), 1 - side) for i in (0, 1))
        return x, y, x + side, y + side


def _trace(values: np.ndarray) -> Image.Image:
    image = Image.new("L", (2 * SIZE, 2 * SIZE), 255)
    points = np.stack([np.linspace(0, 1, len(values)), 0.9 - 0.8 * values], 1) * image.size
    ImageDraw.Draw(image).line(points.ravel().tolist(), fill=0, width=4)
    return image


def _inked(image: Image.Image) -> Image.Image:
    """Small light strokes on black, as digits come, turn into grey ink on paper, on which a tint shows."""
    levels = np.asarray(image)
    is_stroke = (
        image.mode == "L"
        and max(image.size) <= TINY
        and (np.median(levels) < 96 or np.mean(levels == 0) > 0.25)
    )
    return image.point(lambda level: 255 - level * 7 // 10) if is_stroke else image


def _from_array(array: Any) -> Image.Image | None:
    values = np.nan_to_num(as_tensor(array).detach().cpu().double().numpy(), posinf=0, neginf=0).squeeze()
    if not 1 <= values.ndim <= 3 or values.size == 0:
        return None
    values = (values - values.min()) / (np.ptp(values) or 1)
    if values.ndim == 1:
        side = math.isqrt(values.size)
        if side**2 != values.size or values.size < MIN_FOLDED:
            return _trace(values)
        values = values.reshape(side, side)
    if values.ndim == 3:
        values = values if values.shape[2] <= 4 < values.shape[0] else values.transpose(1, 2, 0)
        values = values if values.shape[2] == 3 else values.mean(2)
    return _inked(Image.fromarray(np.rint(255 * values).astype(np.uint8)))


def picture_of(example: Any) -> Image.Image | None:
    """An image, an image file or an array, whole. None for anything else, and for a file that has moved."""
    if isinstance(example, Mapping | tuple):
        parts = example.values() if isinstance(example, Mapping) else example
        return next((image for part in parts if (image := picture_of(part)) is not None), None)
    if isinstance(example, str | os.PathLike):
        if os.path.splitext(example)[1].lower() not in Image.registered_extensions():
            return None
        try:
            example = open_picture(example)
        except OSError:
            return None
    if isinstance(example, Image.Image):
        return _inked(converted(example, "L" if example.mode == "L" else "RGB"))
    return _from_array(example) if is_array(example) else None


def fitted(image: Image.Image, view: Box | None = None) -> Image.Image:
    """The part that the model sees, no larger than it is shown."""
    image = image if view is None else image.crop(view)
    return (
        ImageOps.contain(image, (SIZE, SIZE), Image.Resampling.LANCZOS) if max(image.size) > SIZE else image
    )


def close_up(prototype: Prototype) -> Picture | None:
    """The surroundings of the prototype's box. Without a box, or if it is tiny, the whole picture."""
    image, box = picture_of(prototype.example), prototype.excerpt.box
    if image is None:
        return None
    if max(image.size) <= TINY:
        return Picture(image)
    if box is not None:
        side = min(*image.size, max(CROP * min(image.size), box[2] - box[0], box[3] - box[1]))
        x, y = (min(max((box[i] + box[i + 2] - side) / 2, 0), image.size[i] - side) for i in (0, 1))
        image = image.crop((x, y, x + side, y + side))
    return Picture(ImageOps.contain(image, (CLOSE_UP, CLOSE_UP), Image.Resampling.LANCZOS))


def tint(weights: np.ndarray) -> Image.Image:
    """Orange where weights are positive and blue where negative, as opaque as they are large."""
    colours = np.where(weights[..., None] < 0, to_rgb(AGAINST), to_rgb(FOR))
    return Image.fromarray(np.rint(255 * np.dstack([colours, 0.8 * abs(weights)])).astype(np.uint8))


def _spotlight(weights: np.ndarray) -> Image.Image:
    """A veil that lifts where weights are high, so that what the unit responds to keeps its own colours."""
    veil = np.broadcast_to((0.04, 0.05, 0.16), (*weights.shape, 3))
    return Image.fromarray(np.rint(255 * np.dstack([veil, 0.58 * (1 - weights) ** 2])).astype(np.uint8))


def _cells(weights: np.ndarray, size: tuple[int, int], in_patches: bool) -> np.ndarray | None:
    """Weights as rows and columns over an image. NaN marks the tokens that are no patches."""
    if weights.ndim != 1:
        return weights if weights.ndim == 2 else None
    patches = weights[np.isfinite(weights)]
    if in_patches or (len(weights) not in size and size[0] == size[1]):
        for width, height in ((1, 1), size):  # Most preprocessing crops to a square.
            for extra in range(1 if in_patches else MAX_PREFIX + 1):  # Plain tensors mark no class token.
                if grid := rows_and_columns(len(patches) - extra, height, width):
                    return patches[extra:].reshape(grid)
    if in_patches:
        return None
    return weights[:, None] if len(weights) == size[1] else weights[None]  # The steps of a signal.


@dataclass(frozen=True)
class Album:
    """Opens and shrinks each example once, however many units show it."""

    opened: dict[int, tuple[tuple[int, int], Image.Image]] = field(default_factory=dict)

    def picture(self, prototype: Prototype, weights: np.ndarray | None) -> Picture | None:
        """``weights`` are shaped like the layer's positions."""
        size, image = self.opened.get(prototype.index) or (None, picture_of(prototype.example))
        if image is None:
            return None
        box, position, is_new = prototype.excerpt.box, prototype.position, size is None
        size = size or image.size
        cells = None if weights is None else _cells(weights, size, box is not None)
        view = peak = None
        if weights is not None and cells is not None:
            rows, columns = cells.shape
            flat = int(np.ravel_multi_index(np.atleast_1d(position or 0), weights.shape))
            after = int(np.isfinite(weights).ravel()[::-1].argmax()) * (weights.size > cells.size)
            row, column = divmod(max(0, flat + after - weights.size + cells.size), columns)
            peak = column / columns, row / rows, (column + 1) / columns, (row + 1) / rows
            if box is not None:  # The peak's pixels tell which part of the original the model saw.
                across, down = box[2] - box[0], box[3] - box[1]
                left, top = box[0] - column * across, box[1] - row * down
                view = left, top, left + columns * across, top + rows * down
        if is_new:
            image = fitted(image, view)
            self.opened[prototype.index] = size, image
        if cells is None:
            return Picture(image)
        shade = tint if image.mode == "L" or max(image.size) <= TINY else _spotlight
        return Picture(image, shade(np.nan_to_num(cells) ** (2 if shade is tint else 1)), peak)


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=70, lossless=max(image.size) <= TINY, exact=True, method=2)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
