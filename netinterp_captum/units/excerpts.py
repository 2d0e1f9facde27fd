"""The examples that stand for a unit, and the place in each where it fires."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from ..base.errors import require_choice
from ..base.text import SEPARATOR, words_in


@dataclass(frozen=True)
class Excerpt:
    """How an example reads, and where in it a position lies.

    Attributes:
        text: The example as text, or a caption.
        word: The word at the position.
        span: That word's characters in ``text``.
        word_index: Which of the example's words it is.
        token_spans: The characters in ``text`` of every position; (0, 0) for special tokens.
        box: The position's cell in the example's picture: left, top, right, bottom, in pixels.
        kind: How to draw the example: as ``"text"``, as a ``"picture"``, as a ``"record"`` of ``fields``, or as
            a row of ``"token ids"``. If a modality leaves it out, it follows from the example's type. A
            ``"bare picture"`` gets no heat map, since the layer's positions do not follow it.
        fields: A record's names and values.
        area: For a latent's picture, a square around the cells at which it responds, in the form of ``box``.
    """

    text: str = ""
    word: str | None = None
    span: tuple[int, int] | None = None
    word_index: int | None = None
    token_spans: tuple[tuple[int, int], ...] = field(default=(), repr=False)
    box: tuple[float, float, float, float] | None = None
    _: KW_ONLY
    kind: str | None = field(default=None, repr=False, compare=False)
    fields: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)
    area: tuple[float, float, float, float] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, (None, "text", "picture", "bare picture", "record", "token ids"))

    @property
    def is_in_both_texts(self) -> bool:
        """Whether the example is a pair, and its other text has the word too."""
        texts = self.text.split(SEPARATOR)
        return len(texts) == 2 and all((self.word or "").lower() in words_in(text) for text in texts)

    def __str__(self) -> str:
        if self.span is None:
            return self.text if len(self.text) <= 100 else self.text[:99] + "…"
        start, end = self.span
        before = self.text[:start] if start <= 45 else "…" + self.text[start - 44 : start]
        after = self.text[end:] if len(self.text) - end <= 45 else self.text[end : end + 44] + "…"
        return f"{before}[{self.text[start:end]}]{after}"


@dataclass(frozen=True)
class Prototype:
    """An example on which a unit scores highly.

    Attributes:
        index: Where the example stands in the data; for a loader, in its data set.
        score: The unit's score at its best position.
        example: The example as it was given.
        position: That position: a token index, a (row, column) cell, or None on a layer without positions.
        label: The example's label, if it has one.
        excerpt: The example as text, with the position located in it.
        profile: The unit's score at every position; NaN at padding and special tokens.
    """

    index: int
    score: float
    example: Any = field(default=None, compare=False)
    position: int | tuple[int, ...] | None = None
    label: Hashable = None
    excerpt: Excerpt = Excerpt()
    profile: np.ndarray | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        parts = [f"index={self.index}", f"score={self.score:.3g}"]
        if self.position is not None:
            parts.append(f"position={self.position}")
        if self.label is not None:
            parts.append(f"label={self.label!r}")
        if self.excerpt.text:
            parts.append(repr(str(self.excerpt)))
        return f"Prototype({', '.join(parts)})"
