"""Opening pictures, turning them upright, and bringing them to 8 bits per channel without losing what they show."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps

from .files import PathLike

WITH_ALPHA = ("RGBA", "RGBa", "LA", "La", "PA")
MAX_MARGIN, LEAST_CROP = 0.17, 0.33  # As shares of a picture's shorter side.
PLACES = (
    ("upper left", "top", "upper right"),
    ("left", "centre", "right"),
    ("lower left", "bottom", "lower right"),
)


class DamagedPicture(OSError, ValueError):
    """A file that holds no whole picture."""


class UnsuitablePicture(ValueError):
    """A whole picture, of which the model would get only a part."""


def place_name(across: float, down: float) -> str:
    """A point of a picture in words. It is given in fractions of the sides."""
    column, row = np.clip([3 * across, 3 * down], 0, 2).astype(int)
    return str(PLACES[row][column])


def square_around(
    box: Sequence[float], bounds: Sequence[float], margin: float
) -> tuple[float, float, float, float]:
    """A square within ``bounds`` that shows the box, with a margin in which to recognise it."""
    (start, end), (low, high) = np.reshape(box, (2, 2)), np.reshape(bounds, (2, 2))
    shorter_side = (high - low).min()
    margin = min(margin, MAX_MARGIN * shorter_side)
    side = np.clip((end - start).max() + 2 * margin, LEAST_CROP * shorter_side, shorter_side)
    left, top = np.clip((start + end - side) / 2, low, high - side).tolist()
    return left, top, left + float(side), top + float(side)


@contextmanager
def picture_file(path: PathLike) -> Iterator[Image.Image]:
    """PIL reads lazily, so damage shows inside the block. The error names the file."""
    try:
        with Image.open(path) as file:
            yield file
    except (FileNotFoundError, UnsuitablePicture):
        raise
    except (OSError, SyntaxError, EOFError, ValueError, Image.DecompressionBombError) as error:
        raise DamagedPicture(
            f"{os.fspath(path)} cannot be read as an image ({error}). Remove or replace it."
        ) from error


def open_picture(path: PathLike) -> Image.Image:
    with picture_file(path) as file:
        return ImageOps.exif_transpose(file)


def require_readable(image: Image.Image) -> None:
    """Refuse an opened file of which PIL gives only the first frame, or only the empty upper bits."""
    name = getattr(image, "filename", None) or "A picture"
    n_frames = 1
    # A camera's second frame is a preview, and Photoshop's first holds all of its layers.
    if image.format not in ("MPO", "PSD") and image.tell() == 0:
        with suppress(ValueError, AttributeError):  # A closed file has only the frame that was loaded.
            n_frames = getattr(image, "n_frames", 1)
    if n_frames > 1:
        raise UnsuitablePicture(
            f"{name} holds {n_frames} frames, and the model takes one. Save the frame that you mean on its own or, "
            "in Python, pass Image.open(path).copy() for the first."
        )
    is_deep_colour = image.mode in ("RGB", "RGBA") and re.search(r";16[BLN]", str(getattr(image, "tile", "")))
    if is_deep_colour and 0 < np.asarray(image)[..., :3].max() < 16:
        raise UnsuitablePicture(
            f"{name} has 12-bit colours in a 16-bit file. PIL keeps only the upper 8 bits, which leaves it black. "
            "Scale it to 8 or 16 bits, or pass a preprocessed tensor."
        )


def _upright(image: Image.Image) -> Image.Image:
    """PIL removes the EXIF orientation when it applies it, but keeps it on a copy that was turned by hand."""
    exif = image.getexif()
    if exif.get(ExifTags.Base.Orientation, 1) == 1:
        return image
    camera = exif.get_ifd(ExifTags.IFD.Exif)
    turned_size = camera.get(ExifTags.Base.ExifImageHeight), camera.get(ExifTags.Base.ExifImageWidth)
    if image.format is None and image.size == turned_size and image.width != image.height:
        return image
    return ImageOps.exif_transpose(image)


def _is_deep(mode: str) -> bool:
    return mode == "F" or mode.startswith("I")


def _standard_white(levels: np.ndarray) -> float | None:
    """The level of white, if the levels run from 0 to 1, over 8 bits or over 16 bits."""
    if not np.isfinite(levels).all():
        raise ValueError("A picture holds NaN or infinite pixels. Replace those, as with numpy.nan_to_num.")
    low, high = levels.min(), levels.max()
    is_float = levels.dtype.kind == "f"
    if low < 0 or high >= 2**16:
        return None
    if is_float and high <= 1:
        return 1
    if is_float and (levels % 1).any():
        return None
    if high <= 255:
        return 255
    was_8_bits = not (levels % 257).any()
    return 2**16 - 1 if was_8_bits or high >= 2**14 else None


def _eight_bits(image: Image.Image) -> Image.Image:
    """PIL would clip everything above 255 to white, and round everything below 1 to black."""
    white, levels = _standard_white(np.asarray(image)), np.asarray(image, np.float64)
    low, high = (levels.min(), levels.max()) if white is None else (0, white)
    if low == high:  # A flat picture has no range of its own, and is taken for 12 or 16 bits.
        low, high = 0, 2**12 - 1 if high < 2**12 else 2**16 - 1
    return Image.fromarray(np.rint(255 * (levels - low) / (high - low)).clip(0, 255).astype(np.uint8))


def _on_background(image: Image.Image) -> Image.Image:
    """As a viewer shows it: on white or, if all that it holds is white, on black."""
    layered = image.convert("RGBA")
    pixels = np.asarray(layered)
    is_white = pixels[..., 3].any() and pixels[pixels[..., 3] > 0, :3].min() >= 240
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), layered)


def converted(image: Image.Image, mode: str) -> Image.Image:
    """Upright, and in this mode."""
    image = _upright(image)
    is_transparent = image.mode in WITH_ALPHA or "transparency" in image.info
    if _is_deep(image.mode):
        image = image if _is_deep(mode) else _eight_bits(image)
    elif is_transparent and mode not in (*WITH_ALPHA, "P"):
        image = _on_background(image)
    return image if image.mode == mode else image.convert(mode)


def for_model(picture: Image.Image | PathLike, mode: str) -> Image.Image:
    """A picture or its file, converted. Unlike one that is only shown, it must not lose frames or values."""
    if not isinstance(picture, Image.Image):
        with picture_file(picture) as file:
            require_readable(file)
            picture = ImageOps.exif_transpose(file)
    require_readable(picture)
    result = converted(picture, mode)
    if not _is_deep(picture.mode) or picture.mode == mode:
        return result
    if mode.startswith("I") and not np.array_equal(np.asarray(result), np.asarray(_upright(picture))):
        raise UnsuitablePicture(
            f"Mode {mode!r} cannot hold the values of a picture of mode {picture.mode!r}. Use "
            'Images(preprocess, mode="F").'
        )
    if not _is_deep(mode) and _standard_white(np.asarray(picture)) is None:
        warnings.warn(
            f"Some pictures of mode {picture.mode} have no standard range, so each is stretched to 8 bits from its "
            "darkest pixel to its brightest, and brightness cannot be compared between them. To keep their values, "
            'use Images(preprocess, mode="F").',
            stacklevel=2,
        )
    return result
