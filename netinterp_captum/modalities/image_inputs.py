"""The model's inputs in what a record of a picture holds, and in what an image processor returns."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.batch import Key
from ..data.columns import as_tensor, is_array
from ..data.intake import Intake

PIXELS = "pixel_values"
FOR_POSTPROCESSING = ("original_sizes", "reshaped_input_sizes")  # A processor returns these for its own use.
FOR_LOOSE_PATCHES = ("spatial_shapes", "image_grid_thw")


def picture_in(example: Any) -> Any:
    """The part of an example that is its picture. A record's original wins over its preprocessed pixels."""
    if not isinstance(example, Mapping):  # A TensorDataset gives tuples of one.
        return example[0] if isinstance(example, tuple) and len(example) == 1 else example
    for names in (("image", "img"), (PIXELS,)):
        for key in example:
            if str(key).lower() in names:
                return example[key]
    pictures = [value for value in example.values() if isinstance(value, Image.Image | str | os.PathLike)]
    if len(pictures) != 1:
        raise ValueError(
            f"It is not clear which of the columns {list(example)} holds the image. Pass that column alone, or "
            "name it 'image'."
        )
    return pictures[0]


def as_picture(value: Any, dtype: torch.dtype | None = None) -> Image.Image | str | os.PathLike[str] | Tensor:
    """Arrays of raw levels become pictures. A tensor comes back only if it is preprocessed already."""
    if isinstance(value, Image.Image | str | os.PathLike):
        return value
    is_float = is_array(value) and as_tensor(value).is_floating_point()
    if is_float and value.ndim == 3:
        return as_tensor(value, dtype)
    if is_array(value) and value.ndim in (2, 3) and not is_float:
        levels = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
        if levels.ndim == 3 and (isinstance(value, Tensor) or levels.shape[0] <= 4 < levels.shape[2]):
            levels = levels.transpose(1, 2, 0)
        levels = levels[..., 0] if levels.shape[2:] == (1,) else levels
        if levels.dtype in (np.uint8, bool):
            return Image.fromarray(levels)
        if levels.ndim == 2:
            return Image.fromarray(levels.astype(np.int32))
    raise TypeError(
        "Images takes PIL images, paths, integer arrays in grey or 8-bit colour, and preprocessed float tensors "
        f"(channels, height, width), not {value!r:.60}."
    )


def split_pixels(result: Any, dtype: torch.dtype | None = None) -> tuple[Tensor, dict[str, Any]]:
    """The pixels ``(channels, height, width)`` and the other inputs in what ``preprocess`` made of one picture."""
    if not isinstance(result, Mapping):
        result = {PIXELS: result}
    if PIXELS not in result:
        raise ValueError(
            f"preprocess returns {list(result)}, without {PIXELS!r}. Such a model needs a Modality of your own."
        )
    inputs = {
        name: as_tensor(value, dtype)
        for name, value in result.items()
        if value is not None and name not in FOR_POSTPROCESSING
    }
    pixels = inputs.pop(PIXELS)
    if pixels.ndim < 2 or pixels.shape[:-3].numel() > 1 or inputs.keys() & FOR_LOOSE_PATCHES:
        raise ValueError(
            f"preprocess makes an array of shape {tuple(pixels.shape)}, which is not one picture (channels, height, "
            "width). Several crops or loose patches need a Modality of your own."
        )
    if pixels.ndim > 3:  # A Hugging Face processor returns a batch of one.
        inputs = {name: value[0] if value.shape[:1] == (1,) else value for name, value in inputs.items()}
    return pixels.reshape(-1, *pixels.shape[-2:]), inputs


def other_inputs(record: Mapping[Any, Any], pixels: Tensor, intake: Intake) -> dict[str, Any]:
    """A record's other inputs: those that the model names, and further pictures or masks. Ids and notes are none."""
    picture, fields = picture_in(record), {}
    parameters = (intake.keywords | {"pixel_mask"}) - set(intake.positional[:1])
    for name, value in record.items():
        if value is picture or value is None:
            continue
        if name == PIXELS:
            given = split_pixels(value)[0].to(pixels)
            if given.shape != pixels.shape or not torch.allclose(given, pixels, atol=1e-2):
                raise ValueError(
                    f"A record's {PIXELS!r} are not what preprocess makes of its picture. Keep only the column that "
                    "the model should get."
                )
        elif isinstance(value, Image.Image):
            raise ValueError(
                f"A record holds a second picture, {name!r}, and Images gives the model one. Remove that column, or "
                "make it a tensor under the name of the model's argument."
            )
        elif name in parameters or (is_array(value) and value.ndim > 1):
            fields[name] = as_tensor(value, intake.dtype)
    return fields


def as_arguments(pixels: Tensor, others: Mapping[str, Any], intake: Intake) -> Tensor | dict[Key, Any]:
    """One example as the model's arguments. A model that names no parameters is given all, by their names."""
    if intake.positional and "pixel_mask" not in intake.keywords:  # A mask that hides nothing is no input.
        others = {name: value for name, value in others.items() if name != "pixel_mask" or not value.all()}
    unknown = [name for name in others if name not in intake.keywords]
    if intake.positional and unknown:
        raise ValueError(
            f"The pictures come with {unknown}, which the model does not take. Give it arguments of those names, or "
            "remove them from the records or from what preprocess returns."
        )
    if not others:
        return pixels
    has_other_name = intake.positional and PIXELS not in intake.positional
    is_positional = has_other_name and (intake.n_required or PIXELS not in intake.keywords)
    arguments: dict[Key, Any] = {0 if is_positional else PIXELS: pixels}
    return arguments | dict(others.items())
