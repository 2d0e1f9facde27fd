"""A picture that holds only the pixels that the model was given, and gives it the same inputs again."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..base.pictures import converted, open_picture
from ..data.batch import Batch
from ..data.columns import as_tensor, is_array
from ..modalities.images import Box, Images


def without_metadata(picture: Image.Image) -> Image.Image:
    """A copy of the pixels and the palette, without EXIF, comments or a colour profile."""
    copy = picture.copy()
    copy.info = {key: value for key, value in picture.info.items() if key == "transparency"}
    return copy


def is_raw_picture(value: Any) -> bool:
    """Arrays of floats are preprocessed already."""
    if is_array(value):
        return value.ndim > 1 and not as_tensor(value).is_floating_point()
    return isinstance(value, Image.Image | str | os.PathLike)


def visible_box(modality: Images, example: Any) -> Box:
    """The part of the example's picture that the model sees, in its pixels."""
    box = modality.outline(example, modality.features(example)).box
    assert box is not None
    return box


def _pixels(batch: Batch) -> Tensor:
    pixels: Tensor = batch.inputs[batch.main][0]
    return pixels.detach().cpu()


def _extremes(modality: Images, height: int, width: int) -> tuple[Tensor, ...]:
    """What each channel of a black and of a white picture becomes."""
    plain = (Image.new("L", (width, height), level).convert(modality.mode) for level in (0, 255))
    return tuple(
        _pixels(Batch.of(modality.encode([picture]))).double().flatten(1).median(1).values
        for picture in plain
    )


def _as_picture(modality: Images, pixels: Tensor, low: Tensor, high: Tensor) -> Image.Image | None:
    """Undo the normalisation, which takes black to ``low`` and white to ``high``."""
    (height, width), sample = pixels.shape[-2:], Image.new(modality.mode, (1, 1))
    n_bands, dtype = len(sample.getbands()), np.asarray(sample).dtype
    levels = (255 * (pixels.double().movedim(0, -1) - low) / (high - low))[..., :n_bands].numpy()
    if levels.shape != (height, width, n_bands) or not np.isfinite(levels).all() or dtype.kind == "b":
        return None
    if dtype.kind != "f":
        levels = np.rint(levels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Image.frombytes(modality.mode, (width, height), levels.astype(dtype).tobytes())


def _original(modality: Images, value: Any, pixels: Tensor) -> Any:
    """The picture with its full depth, or None if the preprocessing crops or shrinks it."""
    picture = open_picture(value) if isinstance(value, str | os.PathLike) else value
    if isinstance(picture, Image.Image):
        is_deep = picture.mode == "F" or picture.mode.startswith("I")
        picture = without_metadata(converted(picture, picture.mode if is_deep else modality.mode))
        width, height = picture.size
    else:
        has_channels_first = isinstance(picture, Tensor) or picture.shape[-1] > 4
        height, width = picture.shape[-2:] if has_channels_first else picture.shape[:2]
    if width * height > pixels.shape[-2:].numel():
        return None
    return picture if np.allclose(visible_box(modality, value), (0, 0, width, height), atol=0.5) else None


class Cropper:
    """Remembers the black border that the preprocessing crops off again, since all pictures need the same."""

    def __init__(self, modality: Images) -> None:
        self.modality = modality
        self._border = (0, 0)
        self._extremes = cache(partial(_extremes, modality))
        self._searches_left = 2  # No border helps where the preprocessing swaps channels, for example.

    def cropped(self, value: Any, is_same: Callable[[Any], bool]) -> Any:
        """The first form that gives the model the same inputs. If none does, the crop is the closest."""
        for form in self._forms(value, is_same):
            if form is not None and is_same(form):
                return form
        return without_metadata(self.modality.picture(value))

    def _forms(self, value: Any, is_same: Callable[[Any], bool]) -> Iterator[Any]:
        batch = Batch.of(self.modality.encode([value]))
        pixels = _pixels(batch)
        yield _original(self.modality, value, pixels)
        seen = _as_picture(self.modality, pixels, *self._extremes(*pixels.shape[-2:]))
        if seen is not None:
            mask = batch.kwargs.get("pixel_mask")
            if mask is not None:  # Without its padding, the picture gets the same mask again.
                yield seen.crop(Image.fromarray(mask[0].bool().cpu().numpy()).getbbox())
            yield _framed(seen, self._border)
            yield self._search_border(seen, is_same)
        yield pixels

    def _search_border(self, picture: Image.Image, is_same: Callable[[Any], bool]) -> Image.Image | None:
        if not self._searches_left:
            return None
        for total in range(min(picture.size) + 1):
            for border in {(total // 2, total - total // 2), (total - total // 2, total // 2)}:
                if is_same(_framed(picture, border)):
                    self._border = border
                    return _framed(picture, border)
        self._searches_left -= 1
        return None


def _framed(picture: Image.Image, border: tuple[int, int]) -> Image.Image:
    """``border`` has the black pixels before the picture and after it, on both axes."""
    before, after = border
    return picture.crop((-before, -before, picture.width + after, picture.height + after))
