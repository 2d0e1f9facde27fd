"""What each node of a circuit looks like: its name, place, effect and prototypes, in a box. Lengths are pixels."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from PIL import Image

from ..analysis.circuits.result import N_DRAWN, Circuit
from ..units.collection import ConceptUnit
from ..units.naming import placeholder_name
from .cards import Card, LatentCard
from .explanations import Backdrop
from .labels import AGAINST, FOR, GREY, Legend, shorten
from .pages import number
from .pictures import Album, Picture

PAD, LINE, THUMB = 7, 15, 40


@dataclass(frozen=True)
class Line:
    text: str
    size: float = 12
    is_bold: bool = False
    is_muted: bool = False


@dataclass(frozen=True, eq=False)
class Box:
    """``pictures`` stand in a row below the ``lines``. ``strength``, up to 1, is how deep its colour is."""

    label: str
    lines: Sequence[Line]
    width: float
    colour: str
    strength: float
    tip: str
    pictures: Sequence[Image.Image] = ()
    x: float = 0
    y: float = 0
    thumb: ClassVar[int] = THUMB

    @property
    def height(self) -> float:
        return 2 * PAD + LINE * len(self.lines) + (THUMB + 3) * bool(self.pictures)

    @property
    def opacity(self) -> float:
        return 0.06 + 0.36 * self.strength

    @property
    def centre(self) -> float:
        return self.x + self.width / 2

    @property
    def placed_lines(self) -> list[tuple[float, Line]]:
        """Each line with its baseline, from the box's top."""
        return [(PAD + LINE * (row + 0.75), line) for row, line in enumerate(self.lines)]

    @property
    def placed_pictures(self) -> list[tuple[float, float, Image.Image]]:
        """Each picture with its corner, from the box's."""
        left, top = (self.width - (THUMB + 2) * len(self.pictures) + 2) / 2, self.height - PAD - THUMB
        return [(left + (THUMB + 2) * place, top, each) for place, each in enumerate(self.pictures)]


def _length(text: str, size: float) -> float:
    """A guess that holds for any font, since the reader's is not known."""
    return size * sum(1 if unicodedata.east_asian_width(each) in "WF" else 0.58 for each in text)


def cut(text: str, width: float, size: float) -> str:
    count = min(len(text), int(width))
    while count > 2 and _length(shorten(text, count), size) > width:
        count -= 1
    return shorten(text, max(count, 2))


def _wrapped(name: str, width: float) -> list[Line]:
    """On up to two lines, broken between the words of the name."""
    words = name.split(" / ") if " / " in name else name.split()
    joint, count = " / " if " / " in name else " ", len(words)
    while count > 1 and _length(joint.join(words[:count]), 13) > width:
        count -= 1
    parts = [joint.join(words[:count]), joint.join(words[count:])]
    return [Line(cut(part, width, 12.5), is_bold=True) for part in parts if part]


def _crop(image: Image.Image, box: Sequence[float]) -> Image.Image:
    """``box`` is in fractions of the sides."""
    pixels: Any = tuple(share * side for share, side in zip(box, image.size * 2, strict=True))
    return image.convert("RGB").resize((2 * THUMB, 2 * THUMB), box=pixels)


@dataclass(frozen=True, eq=False)
class Painter:
    """What each node looks like. Each layer has an album, since prototypes are numbered within a fit."""

    circuit: Circuit
    albums: dict[int, Album] = field(default_factory=dict)

    @property
    def backdrop(self) -> Backdrop:
        shown: Any = SimpleNamespace(example=self.circuit.example, **vars(self.circuit.setting))
        return Backdrop.of(shown)

    def unit(self, node: Any) -> ConceptUnit:
        return self.circuit.setting.units[node.layer][int(node.unit)]

    @property
    def legend(self) -> Legend:
        return Legend(self.circuit.setting.class_names, {})

    def name(self, node: Any) -> str:
        return self.legend.unit_name(self.unit(node))

    def latent_name(self, node: Any) -> str:
        return self.legend.latent_name(node.latent_name)

    def latent(self, node: Any) -> LatentCard | None:
        """The node's leading latent, if it has prototypes."""
        latent = None if pd.isna(node.latent) else self.circuit.setting.latents[node.layer][node.latent]
        return LatentCard.of(latent) if latent and latent.prototypes else None

    def card(self, node: Any) -> Card:
        """The node's unit. Its prototypes give way to those of the leading latent."""
        count = 0 if self.latent(node) else N_DRAWN
        return Card.of(self.unit(node), self.legend, self.albums.setdefault(node.layer, Album()), count)

    def _region(self, image: Image.Image | None, feature: int) -> list[Image.Image]:
        index = self.circuit.setting.feature_index.squeeze()
        if image is None or index.ndim != 2:
            return []
        cells = np.argwhere(index == feature)
        return [
            _crop(image, [*(cells.min(0) / index.shape)[::-1], *((cells.max(0) + 1) / index.shape)[::-1]])
        ]

    def _prototypes(self, node: Any, width: float) -> tuple[list[Line], list[Image.Image]]:
        top = (self.latent(node) or self.card(node)).top[: int(width // (THUMB + 2))]
        some, shown = [item.prototype for item in top], [item.specimen for item in top]
        if pictures := [_crop(each.image, each.crop) for each in shown if isinstance(each, Picture)]:
            return [], pictures
        if not some or some[0].excerpt.span is None:
            return [], []
        text, (start, end) = some[0].excerpt.text, some[0].excerpt.span
        before, after = text[:start].split()[-1:], text[end:].split()[:3]
        before = before if _length(" ".join([*before, text[start:end]]), 10.5) < 0.7 * width else []
        return [
            Line(cut("…" + " ".join([*before, text[start:end], *after]) + "…", width, 10), 10.5, False, True)
        ], []

    def box(self, node: Any, width: float, largest: float, image: Image.Image | None = None) -> Box:
        """``node`` is a row of ``nodes.itertuples()``. Inputs take only the width that they need."""
        effect, inner, pictures = number(node.effect, "+"), width - 2 * PAD, []
        colour, tip = FOR if node.effect >= 0 else AGAINST, f"{self.circuit.describe(node.Index)}: {effect}"
        if node.kind == "input":
            pictures = self._region(image, node.position)
            name = (
                node.name.replace("row ", "").replace(" column", "")
                if pictures
                else cut(node.name, inner, 13)
            )
            lines = [Line(name, 11 if pictures else 13, not pictures), Line(effect, 11)]
            width = 2 * PAD + max(THUMB * bool(pictures), *(_length(each.text, each.size) for each in lines))
        elif node.kind == "unit":
            name, (example, pictures) = self.name(node), self._prototypes(node, inner)
            where = node.where.replace("row ", "").replace(" column", "") if pictures else f"“{node.where}”"
            place = f"at {cut(where, inner - 18, 11.5)}" if node.where else ""
            index = "" if name == placeholder_name(node.unit) else f"unit {node.unit}  "
            names = _wrapped(name, inner)
            if node.latent_name:  # The more specific name stands out, below its unit's.
                names = [Line(cut(name, inner, 11), 11), *_wrapped(self.latent_name(node), inner)]
            lines = [*names, *example, *[Line(place, 11.5)] * bool(place)]
            lines.append(Line(index.replace("  ", ": ") + effect, 11))
        elif node.kind == "remainder":
            colour, lines = GREY, [Line("remainder", 10.5, False, True), Line(effect, 11)]
        else:
            lines = [*_wrapped(node.name, inner), Line(effect, 12)]
        strength = min(1, abs(node.effect) / (largest or 1)) ** 0.5
        return Box(node.Index, lines, width, colour, strength, tip, pictures)
