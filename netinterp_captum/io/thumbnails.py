"""Format 3 holds the paths of picture files, and small copies that stand in for those that have moved."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from ..units.collection import ConceptUnits
from ..units.excerpts import Prototype
from .redaction import map_prototypes


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """``content`` has the bytes of a WebP file, and ``scale`` its size over the original's."""

    path: str
    content: np.ndarray
    scale: float


def with_stand_ins(units: ConceptUnits, saved: Mapping[int, Thumbnail]) -> ConceptUnits:
    pictures = {
        index: Image.open(io.BytesIO(thumbnail.content.tobytes()), formats=["WEBP"]).copy()
        for index, thumbnail in saved.items()
        if not os.path.isfile(thumbnail.path)
    }

    def with_stand_in(prototype: Prototype) -> Prototype:
        if prototype.index not in pictures:
            return prototype
        box, scale = prototype.excerpt.box, saved[prototype.index].scale
        excerpt = replace(prototype.excerpt, box=box and tuple(edge * scale for edge in box))  # type: ignore[arg-type]
        return replace(prototype, example=pictures[prototype.index], excerpt=excerpt)

    return map_prototypes(units, with_stand_in)
