"""Opening pictures, and bringing them to 8 bits a channel without losing what they show."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from .files import PathLike

WITH_ALPHA = ("RGBA", "RGBa", "LA", "La", "PA")


class DamagedPicture(OSError, ValueError):
    """A file that holds no whole picture."""


@contextmanager
def picture_file(path: PathLike) -> Iterator[Image.Image]:
    """PIL reads lazily, so damage shows inside the block. The error names the file."""
    try:
        with Image.open(path) as file:
            yield file
    except FileNotFoundError:
        raise
    except (OSError, SyntaxError, EOFError, ValueError, Image.DecompressionBombError) as error:
        raise DamagedPicture(
            f"{os.fspath(path)} cannot be read as an image ({error}). Remove or replace it."
        ) from error


def open_picture(path: PathLike) -> Image.Image:
    with picture_file(path) as file:
        if (
            getattr(file, "is_animated", False) and file.format != "MPO"
        ):  # A camera's second frame is a preview.
            warnings.warn(
                "Some picture files hold several frames, and only the first is read. Save each frame on its own.",
                stacklevel=2,
            )
        return ImageOps.exif_transpose(file)


def _eight_bits(image: Image.Image) -> Image.Image:
    """PIL would clip everything above 255 to white, and round everything below 1 to black."""
    levels = np.asarray(image, np.float64)
    if not np.isfinite(levels).all():
        raise ValueError("A picture holds NaN or infinite pixels. Replace those, as with numpy.nan_to_num.")
    low, high, is_16 = levels.min(), levels.max(), image.mode.startswith("I;16")
    if low >= 0 and (is_16 or image.mode == "I") and (255 < high < 2**16 or low == high < 2**16):
        scaled, is_sure = levels // 256 if is_16 or high > 255 else levels, high >= 2**12 or low == high
    elif low >= 0 and high <= 255:
        is_share = image.mode == "F" and high <= 1
        scaled, is_sure = np.rint(255 * levels) if is_share else levels, is_share
    else:
        scaled, is_sure = 255 * (levels - low) / ((high - low) or 1), False
    if not is_sure:
        warnings.warn(
            f"Some pictures of mode {image.mode} do not fill a standard range, so each was brought to 8 bits by its "
            f"own. Scale them yourself, or keep their values with Images(preprocess, mode={image.mode!r}).",
            stacklevel=3,
        )
    return Image.fromarray(scaled.astype(np.uint8))


def _on_a_ground(image: Image.Image) -> Image.Image:
    """As a viewer shows it: on white or, if all that it holds is white, on black."""
    layered = image.convert("RGBA")
    pixels = np.asarray(layered)
    is_white = pixels[..., 3].any() and pixels[pixels[..., 3] > 0, :3].min() >= 240
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), layered)


def converted(image: Image.Image, mode: str) -> Image.Image:
    is_deep = image.mode == "F" or image.mode.startswith("I")
    if is_deep and not (mode == "F" or mode.startswith("I")):
        image = _eight_bits(image)
    elif (
        not is_deep
        and mode not in (*WITH_ALPHA, "P")
        and (image.mode in WITH_ALPHA or "transparency" in image.info)
    ):
        image = _on_a_ground(image)
    return image if image.mode == mode else image.convert(mode)
