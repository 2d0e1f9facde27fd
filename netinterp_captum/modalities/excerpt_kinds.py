"""How to draw an example whose modality does not say, judged by its type."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from ..data.columns import as_tensor, is_array
from ..units.excerpts import Excerpt

MAX_VALUES = 10
FIELD = re.compile(r"(.+?)=(-?(?:\d[\d.e+-]*|nan|inf))(?:, |$)", re.DOTALL)


def can_be_pictured(example: Any) -> bool:
    if isinstance(example, Mapping | tuple):
        return any(map(can_be_pictured, example.values() if isinstance(example, Mapping) else example))
    if isinstance(example, str | os.PathLike):
        return os.path.splitext(example)[1].lower() in Image.registered_extensions()
    return isinstance(example, Image.Image) or is_array(example)


def with_kind(excerpt: Excerpt, example: Any, on_sequence: bool) -> Excerpt:
    """``on_sequence`` says that the layer has one axis of positions."""
    if excerpt.kind is not None:
        return excerpt
    fields = () if isinstance(example, str) or excerpt.span else tuple(FIELD.findall(excerpt.text))
    if fields and ", ".join(map("=".join, fields)) == excerpt.text:
        return replace(excerpt, kind="record", fields=fields)
    is_vector = is_array(example) and example.ndim == 1
    if excerpt.span or excerpt.token_spans or (excerpt.text and is_vector):
        return replace(excerpt, kind="text")
    if is_vector and on_sequence and not as_tensor(example).is_floating_point():
        return replace(excerpt, kind="token ids")
    if is_vector and len(example) <= MAX_VALUES:
        fields = tuple((f"x{i}", f"{value:.3g}") for i, value in enumerate(example.tolist()))
        return replace(excerpt, kind="record", fields=fields)
    return replace(excerpt, kind="picture" if can_be_pictured(example) else "text")
