"""Small copies of the prototypes' picture files, which stand in for them once they have moved."""

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from ..base.pictures import converted, open_picture
from ..modalities import Images, Modality
from ..units.collection import ConceptUnits
from ..units.excerpts import Prototype

SIDE, LOSSLESS_UP_TO = 224, 64


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """``content`` has the bytes of a WebP file, and ``scale`` its size over the original's."""

    path: str
    content: np.ndarray
    scale: float


def thumbnails(units: ConceptUnits, modality: Modality) -> dict[int, Thumbnail]:
    if not isinstance(modality, Images):
        return {}
    shown = {
        each.index: each.example for unit in units for each in sum(unit.quantiles.values(), unit.prototypes)
    }
    found = {}
    for index, example in shown.items():
        with suppress(OSError):  # It has moved already.
            if (path := modality.file_of(example)) is not None:
                whole, buffer = converted(open_picture(path), "RGB"), io.BytesIO()
                small = ImageOps.cover(whole, (SIDE, SIDE)) if min(whole.size) > SIDE else whole
                small.save(buffer, "WEBP", quality=75, lossless=max(small.size) <= LOSSLESS_UP_TO, method=1)
                found[index] = Thumbnail(
                    path, np.frombuffer(buffer.getvalue(), np.uint8), small.width / whole.width
                )
    return found


def with_stand_ins(units: ConceptUnits, saved: Mapping[int, Thumbnail]) -> tuple[ConceptUnits, bool]:
    """Also whether any file has moved."""
    pictures = {
        index: Image.open(io.BytesIO(each.content.tobytes()), formats=["WEBP"]).copy()
        for index, each in saved.items()
        if not os.path.isfile(each.path)
    }

    def shown(prototypes: tuple[Prototype, ...]) -> tuple[Prototype, ...]:
        def small(each: Prototype) -> Prototype:
            box = each.excerpt.box and tuple(edge * saved[each.index].scale for edge in each.excerpt.box)
            return replace(each, example=pictures[each.index], excerpt=replace(each.excerpt, box=box))  # type: ignore[arg-type]

        return tuple(small(each) if each.index in pictures else each for each in prototypes)

    changed = (
        replace(
            unit,
            prototypes=shown(unit.prototypes),
            quantiles={q: shown(x) for q, x in unit.quantiles.items()},
        )
        for unit in units
    )
    return replace(units, units=tuple(changed)), bool(pictures)
