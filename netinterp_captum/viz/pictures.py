"""Pictures with heat maps, in the one form that both plots and pages draw."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from contourpy import contour_generator
from matplotlib.colors import to_rgb
from PIL import Image, ImageDraw
from scipy import ndimage

from ..base.pictures import converted, open_picture, square_around
from ..data.columns import as_tensor, is_array
from ..modalities.images import Box
from .style import AGAINST, FOR

SIZE, CLOSE_UP_SIZE, TINY_SIZE = 192, 80, 64  # In pixels.
MARGIN = 1 / 7  # Around a peak in its crop, as a share of the picture's shorter side.
FINE_GRID, OUTLINE_LEVEL = 84, 0.5  # Outlines follow this share of the peak, on a grid of this side.
MIN_FOLDED = 49  # A vector of at least this many numbers may be a flattened square picture.


@dataclass(frozen=True, eq=False)
class Picture:
    """An image, and what is drawn over it.

    Attributes:
        heat_map: A small RGBA image to stretch over ``image``, such as :func:`tint` or :func:`spotlight` makes.
        peak: The box to outline, in fractions of the sides.
        has_sharp_cells: Whether the cells of the heat map have hard edges.
        outlines: Closed lines around concepts.
    """

    image: Image.Image
    heat_map: Image.Image | None = None
    peak: Box | None = None
    has_sharp_cells: bool = False
    outlines: Sequence["Outline"] = ()

    @property
    def is_tiny(self) -> bool:
        """Whether its pixels should show as squares."""
        return max(self.image.size) <= TINY_SIZE

    @property
    def aspect(self) -> float:
        """The width over the height at which it is drawn. A thin strip is stretched, so that it can be seen."""
        return min(max(self.image.width / self.image.height, 0.75), 2)

    @property
    def crop(self) -> Box | None:
        """A square around the peak, in fractions of the sides. A tiny picture is only recognised whole."""
        if self.peak is None or self.is_tiny:
            return None
        sides = [*self.image.size, *self.image.size]
        peak, margin = np.multiply(self.peak, sides).tolist(), MARGIN * min(sides)
        return tuple(np.divide(square_around(peak, (0, 0, *self.image.size), margin), sides).tolist())

    def close_up(self, size: int = CLOSE_UP_SIZE) -> "Picture":
        """A small picture of the surroundings of the peak, or of the whole if there is no crop."""
        if self.is_tiny:
            return self
        if self.crop is None:
            return Picture(fit_within(self.image, size))
        return Picture(cut_out(self.image, self.crop, size))


@dataclass(frozen=True, eq=False)
class Outline:
    """``points`` is ``(points, 2)``, and ``anchor`` is where the letter stands. Both are in fractions of the sides."""

    points: np.ndarray
    colour: str
    letter: str
    anchor: tuple[float, float]


def contour(weights: np.ndarray) -> np.ndarray:
    """A smooth line around the area that holds most of the positive ``(rows, columns)`` weights."""
    cells = Image.fromarray((weights.clip(min=0) / weights.max()).astype(np.float32))
    fine = np.asarray(cells.resize((FINE_GRID, FINE_GRID), Image.Resampling.BOX))
    fine = ndimage.gaussian_filter(fine, FINE_GRID * max(0.3 / max(weights.shape), 0.035), mode="nearest")
    level = OUTLINE_LEVEL * fine.max()
    areas, n_areas = ndimage.label(fine > level)
    heaviest = areas == 1 + ndimage.sum_labels(fine, areas, range(1, n_areas + 1)).argmax()
    surface = np.pad(np.where(ndimage.binary_dilation(heaviest), fine, 0), 1)
    lines = [np.asarray(line) for line in contour_generator(z=surface).lines(level)]
    return ((max(lines, key=len) - 0.5) / FINE_GRID).clip(0.01, 0.99)


def faded(image: Image.Image) -> Image.Image:
    """Pale grey, since under a heat map the picture's own colours could be taken for scores."""
    return image.convert("L").point(lambda level: 120 + level * 135 // 255)


def fit_within(image: Image.Image, size: int = SIZE) -> Image.Image:
    if max(image.size) <= size:
        return image
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def cropped(image: Image.Image, box: Iterable[float]) -> Image.Image:
    """A box in pixels, of which at least one is left. The model may have seen only a part of one."""
    left, top, right, bottom = map(round, box)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def cut_out(image: Image.Image, box: Box, size: int = CLOSE_UP_SIZE) -> Image.Image:
    """A box, given in fractions of the sides, as a small square."""
    left, top, right, bottom = np.clip(box, 0, 1) * (*image.size, *image.size)
    return image.resize((size, size), Image.Resampling.LANCZOS, (left, top, right, bottom))


def _rgba(colours: Any, opacities: np.ndarray) -> Image.Image:
    bands = np.dstack([np.broadcast_to(colours, (*opacities.shape, 3)), opacities])
    return Image.fromarray(np.rint(255 * bands).astype(np.uint8))


def tint(weights: np.ndarray) -> Image.Image:
    """A heat map of ``(rows, columns)`` weights in [-1, 1]: orange where positive, and blue where negative."""
    return _rgba(np.where(weights[..., None] < 0, to_rgb(AGAINST), to_rgb(FOR)), 0.8 * abs(weights))


def spotlight(weights: np.ndarray) -> Image.Image:
    """A heat map of weights in [0, 1] that dims the low ones, so that the high ones keep the picture's colours."""
    return _rgba((0.04, 0.05, 0.16), 0.58 * (1 - weights) ** 2)


def _line_chart(values: np.ndarray) -> Image.Image:
    image = Image.new("L", (2 * SIZE, 2 * SIZE), 255)
    points = np.stack([np.linspace(0, 1, len(values)), 0.9 - 0.8 * values], 1) * image.size
    ImageDraw.Draw(image).line(points.ravel().tolist(), fill=0, width=4)
    return image


def _dark_on_light(image: Image.Image) -> Image.Image:
    """Small light strokes on black, as digits come, turn into grey ink on paper, on which a tint shows."""
    if image.mode != "L" or max(image.size) > TINY_SIZE:
        return image
    levels = np.asarray(image)
    is_on_black = np.median(levels) < 96 or np.mean(levels == 0) > 0.25
    return image.point(lambda level: 255 - level * 7 // 10) if is_on_black else image


def channel_axis(shape: tuple[int, ...]) -> int:
    return 2 if shape[2] <= 4 < shape[0] else 0


def _array_image(array: Any) -> Image.Image | None:
    values = np.nan_to_num(as_tensor(array).detach().cpu().double().numpy(), posinf=0, neginf=0).squeeze()
    if not 1 <= values.ndim <= 3 or values.size == 0:
        return None
    values = (values - values.min()) / (np.ptp(values) or 1)
    if values.ndim == 1:
        side = math.isqrt(values.size)
        if side**2 != values.size or values.size < MIN_FOLDED:
            return _line_chart(values)
        values = values.reshape(side, side)
    if values.ndim == 3:
        values = np.moveaxis(values, channel_axis(values.shape), 2)
        values = values if values.shape[2] == 3 else values.mean(2)
    return _dark_on_light(Image.fromarray(np.rint(255 * values).astype(np.uint8)))


def image_of(example: Any) -> Image.Image | None:
    """An image, an image file or an array, whole. It is None for anything else, and for a file that has moved."""
    if isinstance(example, Mapping | tuple):
        parts = example.values() if isinstance(example, Mapping) else example
        return next(filter(None, map(image_of, parts)), None)
    if isinstance(example, str | os.PathLike):
        if os.path.splitext(example)[1].lower() not in Image.registered_extensions():
            return None
        try:
            example = open_picture(example)
        except OSError:
            return None
    if isinstance(example, Image.Image):
        return _dark_on_light(converted(example, "L" if example.mode == "L" else "RGB"))
    return _array_image(example) if is_array(example) else None
