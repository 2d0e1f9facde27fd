"""Cutting an example down to the part that the model was given.

No modality has to say what it reads. A field, the end of a text or the edge of an array goes if ``encode`` gives
the same inputs without it, so a user's own modality is covered too.
"""

import os
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..base.failures import is_resource_failure
from ..data.batch import Batch
from ..modalities import BagOfWords, Images, Modality, Tabular, Text
from .cropping import Cropper, is_raw_picture, without_metadata

SHORT_AXIS = 32
WHOLE_ARRAY_READERS = tuple(kind.encode for kind in (Modality, BagOfWords, Images, Tabular, Text))

# Whether the model's inputs stay the same with this value in place of one part of the example.
IsSame = Callable[[Any], bool]


class Untrimmable(Exception):
    """The example has no form that holds only what the model was given."""


def result_or_none(function: Callable[..., Any], *args: Any) -> Any:
    """Call a modality on a made-up example, which it may refuse in any way."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*args)
    except Exception as error:
        if is_resource_failure(error):
            raise
        return None


def _equal(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return repr(one) == repr(other)
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return torch.equal(one, other) or torch.allclose(one, other, rtol=1e-5, atol=1e-5, equal_nan=True)


def _smallest(limit: int, is_enough: Callable[[int], bool]) -> int:
    """The smallest number up to ``limit`` that is enough, by bisection. ``limit`` itself always is."""
    return bisect_left(range(limit), True, key=is_enough)


def _without_unread_ends(whole: Any, padding: Any, is_same: IsSame) -> Any:
    """A text or a list is truncated at an end where more can be added to no effect.

    In a pair, more words may change which text is the longer one. So fewer words are tried too.
    """
    start, end = 0, len(whole)
    words = whole.rsplit(maxsplit=1) if isinstance(whole, str) else ()
    if is_same(whole + padding) or (len(words) == 2 and is_same(words[0])):
        end = _smallest(end, lambda length: is_same(whole[:length]))
    if is_same(padding + whole[:end]):
        start = end - _smallest(end, lambda length: is_same(whole[end - length : end]))
    return whole if end - start == len(whole) else whole[start:end]


def _with_unread_cells_zeroed(array: np.ndarray, is_same: IsSame) -> np.ndarray:
    """The shape stays, since a crop depends on it. Long axes lose only their ends."""
    large = True if array.dtype == bool else 127 if array.dtype.kind in "iu" else 6e4

    def filled(axis: int, span: slice, value: Any) -> np.ndarray:
        copy = array.copy()
        np.moveaxis(copy, axis, 0)[span] = value
        return copy

    def is_unread(axis: int, span: slice) -> bool:
        return all(is_same(filled(axis, span, value)) for value in (large, 0))

    def unread_spans(axis: int, length: int) -> Iterator[slice]:
        if length <= SHORT_AXIS:
            yield from (slice(i, i + 1) for i in range(length) if is_unread(axis, slice(i, i + 1)))
            return
        if is_unread(axis, slice(-1, None)):
            yield slice(_smallest(length, lambda end: is_unread(axis, slice(end, None))), None)
        if is_unread(axis, slice(1)):
            yield slice(length - _smallest(length, lambda count: is_unread(axis, slice(length - count))))

    for axis, length in enumerate(array.shape):
        for span in unread_spans(axis, length):
            array = filled(axis, span, 0)
    return array


class Trimmer:
    """Trims the examples of one data set. It remembers which fields are read, so wide tables stay quick."""

    def __init__(self, modality: Modality) -> None:
        self.modality = modality
        self._read_fields: set[Any] = set()
        self._cropper = Cropper(modality) if isinstance(modality, Images) else None

    def trimmed(self, example: Any) -> Any:
        """The example itself if the model was given all of it, and None if it cannot be trimmed."""
        if isinstance(example, Tensor | np.ndarray) and type(self.modality) in (Modality, Tabular):
            return example
        inputs = self._inputs(example)
        if inputs is None:
            return None

        def is_same(candidate: Any) -> bool:
            other = self._inputs(candidate)
            if other is None or other.keys() != inputs.keys():
                return False
            return all(_equal(value, other[key]) for key, value in inputs.items())

        if not is_same(example):  # The modality reads at random, so nothing can be told to be unread.
            return None
        try:
            result = self._trim(example, is_same)
            if result is not example and not isinstance(self.modality, Images):
                result = self._trim(result, is_same)  # Where one text of a pair is cut depends on the other.
        except Untrimmable:
            return None
        return result

    def _inputs(self, example: Any) -> Mapping[Any, Any] | None:
        return result_or_none(lambda: Batch.of(self.modality.encode([example])).inputs)

    def _trim(self, value: Any, is_same: IsSame) -> Any:
        if isinstance(value, pd.Series) and is_same(value.to_dict()):
            value = value.to_dict()
        if isinstance(value, Mapping):
            return self._trim_record(value, is_same)
        if isinstance(value, tuple | list):
            return self._trim_sequence(value, is_same)
        if self._cropper is not None and is_raw_picture(value):
            picture = result_or_none(self._cropper.cropped, value, is_same)
            if picture is None:
                raise Untrimmable
            return picture
        if isinstance(value, str | os.PathLike):
            return self._trim_text(value, is_same)
        if isinstance(value, Image.Image):
            return self._trim_picture(value, is_same)
        if isinstance(value, Tensor | np.ndarray) and type(self.modality).encode not in WHOLE_ARRAY_READERS:
            return self._trim_array(value, is_same)
        return value

    def _trim_record(self, record: Mapping[Any, Any], is_same: IsSame) -> Mapping[Any, Any]:
        kept = {key: value for key, value in record.items() if key in self._read_fields}
        if len(kept) < len(record) and not is_same(kept):
            kept = dict(record)
            for key in record:
                if key in self._read_fields:
                    continue
                if is_same({name: value for name, value in kept.items() if name != key}):
                    del kept[key]
                else:
                    self._read_fields.add(key)
        for key in kept:
            if key != "role" and not str(key).endswith("mask"):  # These only describe the field beside them.
                kept[key] = self._trim(kept[key], lambda value, key=key: is_same(kept | {key: value}))  # type: ignore[misc]
        is_whole = len(kept) == len(record) and all(kept[key] is record[key] for key in kept)
        return record if is_whole else kept

    def _trim_sequence(self, whole: Any, is_same: IsSame) -> Any:
        kind = tuple if isinstance(whole, tuple) else list
        items = list(whole)
        if len(items) > 2:
            items = _without_unread_ends(items, items[-2:], lambda part: is_same(kind(part)))
        # Trying every word of a list of words would be slow, and only its ends can be unread.
        for place in range(len(items)):
            if len(items) > SHORT_AXIS and isinstance(items[place], str | int | float):
                continue

            def is_same_with(item: Any, place: int = place) -> bool:
                return is_same(kind([*items[:place], item, *items[place + 1 :]]))

            is_unread = items[place] is not None and is_same_with(None)
            items[place] = None if is_unread else self._trim(items[place], is_same_with)
        is_whole = len(items) == len(whole) and all(a is b for a, b in zip(items, whole, strict=True))
        return whole if is_whole else kind(items)

    def _trim_text(self, text: str | os.PathLike[str], is_same: IsSame) -> Any:
        reads_texts = isinstance(self.modality, Text | BagOfWords)
        if isinstance(text, os.PathLike) or (not reads_texts and os.path.isfile(text)):
            raise Untrimmable  # The model was given the file's content, and never its path.
        if isinstance(self.modality, BagOfWords):  # It truncates nothing, and only skips unknown words.
            return text
        return _without_unread_ends(text, " x ", is_same)

    def _trim_array(self, value: Tensor | np.ndarray, is_same: IsSame) -> Any:
        if isinstance(value, np.ndarray):
            return _with_unread_cells_zeroed(value, is_same) if value.dtype.kind in "biuf" else value
        array = value.detach().cpu()
        array = array.float() if value.dtype == torch.bfloat16 else array
        zeroed = _with_unread_cells_zeroed(
            array.numpy(), lambda cells: is_same(torch.tensor(cells).to(value))
        )
        return torch.tensor(zeroed).to(value)

    def _trim_picture(self, picture: Image.Image, is_same: IsSame) -> Image.Image:
        """For a user's own modality, which may or may not apply the EXIF orientation."""
        bare = next(filter(is_same, map(without_metadata, (picture, ImageOps.exif_transpose(picture)))), None)
        if bare is None:
            raise Untrimmable

        def with_levels(levels: np.ndarray) -> Image.Image:
            copy = bare.copy()
            copy.frombytes(Image.fromarray(levels).tobytes() if bare.mode == "1" else levels.tobytes())
            return copy

        return with_levels(_with_unread_cells_zeroed(np.asarray(bare), lambda x: is_same(with_levels(x))))
