"""A prototype in the form that suits it: a passage, a picture or a row of fields.

Everything is read from the prototype itself, so a unit can be shown without its model or its modality.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..units.collection import ConceptUnit
from ..units.excerpts import Prototype
from ..units.naming import SLASH
from .labels import shorten
from .passages import Passage, Run, levels_of, passage, with_words
from .pictures import Album, Picture, close_up

MAX_FIELDS = 10


@dataclass(frozen=True)
class Record:
    """Fields as name, value and "high", "low" or "". Those that mark the unit come first."""

    fields: Sequence[tuple[str, str, str]]
    n_hidden: int

    def as_passage(self) -> Passage:
        runs: list[Run] = []
        for name, value, side in self.fields:
            field = f"{name}={value}".replace(" ", "\N{NO-BREAK SPACE}")
            runs += [(field, {"high": 4, "low": -4}.get(side, 0)), ("   ", 0)]
        return Passage(after=runs)


Specimen = Passage | Picture | Record


def _record(pairs: Sequence[tuple[str, str]], words: Sequence[str]) -> Record:
    sides = {name: side for side, _, name in (word.partition(" ") for word in words)}
    ranks = {name: rank for rank, name in enumerate(sides)}
    ordered = sorted(pairs, key=lambda pair: ranks.get(pair[0], len(ranks)))
    fields = [(name, value, sides.get(name, "")) for name, value in ordered[:MAX_FIELDS]]
    return Record(fields, len(pairs) - len(fields))


def _token_ids(ids: list[int], weights: np.ndarray, position: int) -> Passage:
    words = [str(token) for token in ids[: len(weights)]]
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    spans = [(int(end) - len(word), int(end)) for word, end in zip(words, ends, strict=True)]
    return passage(" ".join(words), zip(spans, levels_of(weights), strict=True), spans[position])


def _specimen(
    prototype: Prototype, weights: np.ndarray | None, words: Sequence[str], album: Album
) -> Specimen:
    example, excerpt = prototype.example, prototype.excerpt
    if excerpt.span is not None:
        if weights is None or not excerpt.token_spans:
            return passage(excerpt.text, [(excerpt.span, 6)], excerpt.span)
        # The power keeps ordinary words pale, so that the eye goes to the few that count.
        marks = zip(excerpt.token_spans, levels_of(weights.ravel() ** 1.5), strict=False)
        return passage(excerpt.text, marks, excerpt.span)
    if excerpt.kind == "record":
        return _record(excerpt.fields, words)
    if (
        excerpt.kind == "token ids"
        and example is not None
        and weights is not None
        and len(weights) <= len(example)
    ):
        return _token_ids(example.tolist(), weights**1.5, prototype.position)  # type: ignore[arg-type]
    weights = None if excerpt.kind == "bare picture" else weights
    if (
        excerpt.kind in ("picture", "bare picture")
        and (picture := album.picture(prototype, weights)) is not None
    ):
        return picture
    fallback = f"example {prototype.index}" if example is None else shorten(repr(example), 200)
    return with_words(excerpt.text or fallback, words)


def specimens(unit: ConceptUnit, prototypes: Sequence[Prototype], album: Album) -> list[Specimen]:
    """Highlights start at the unit's median position. They are full at a top example's peak, and paler below."""
    known = sum(unit.quantiles.values(), unit.prototypes)
    scores = np.concatenate([[], *(each.profile.ravel() for each in known if each.profile is not None)])
    floor = np.nanmedian(scores) if np.isfinite(scores).any() else 0
    least = min((each.score for each in unit.prototypes), default=floor)

    def weights(prototype: Prototype) -> np.ndarray | None:
        if prototype.profile is None:
            return None
        span = max(prototype.score, least) - floor
        return (1 - (floor + span - prototype.profile) / (span if span > 0 else 1)).clip(0, 1)

    return [_specimen(each, weights(each), unit.top_words, album) for each in prototypes]


def latent_specimen(prototype: Prototype, name: str) -> Specimen:
    """A latent's prototype has a peak but no profile. A page holds hundreds, so a picture is a small close-up."""
    is_picture = prototype.excerpt.kind in ("picture", "bare picture")
    picture = close_up(prototype) if is_picture else None
    return picture or _specimen(prototype, None, name.removeprefix("texts with ").split(SLASH), Album())
