"""One example of a comparison, with each method's scores laid over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from ..analysis.counterfactuals import Flip
from ..analysis.results import Comparison, ExampleComparison
from ..evaluation.faithfulness import DEGENERATE
from .labels import COLOURS, GREY
from .passages import Passage, Run, levels_of, occurrences, passage
from .pictures import Picture, fitted, picture_of, tint

MAX_WORDS = 120
N_FEATURES = 8
TITLES = {
    "gradient_x_input": "gradient \N{MULTIPLICATION SIGN} input",
    "integrated_gradients": "integrated gradients",
    "lime": "LIME",
}
DASHES = ((), (5, 2), (1.5, 1.5), (6, 2, 1.5, 2))


def results_of(comparison: Comparison | ExampleComparison) -> Sequence[ExampleComparison]:
    results = [comparison] if isinstance(comparison, ExampleComparison) else comparison
    if not isinstance(results, Sequence) or not all(isinstance(each, ExampleComparison) for each in results):
        raise TypeError("A comparison is what compare(concepts, inputs) returns, or one of its items.")
    return results


@dataclass(frozen=True)
class Pen:
    """How a method is drawn. Dashes tell the curves apart where colours do not."""

    method: str
    title: str
    colour: str
    dashes: tuple[float, ...]


def pens(methods: Sequence[str]) -> list[Pen]:
    colours = [colour for colour in COLOURS if colour != "#f0e442"]  # A yellow line is too faint on white.
    return [
        Pen(
            name,
            TITLES.get(name, name),
            GREY if name == "random" else colours[i % len(colours)],
            DASHES[i % 4],
        )
        for i, name in enumerate(methods)
    ]


def switching_text(point: float) -> str:
    return "never" if np.isnan(point) else "<1%" if point < 0.005 else f"{point:.0%}"


def mean_curves(results: Sequence[ExampleComparison], kind: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The fractions, and each method's mean curve. A mean over examples counts a low target as upheld."""
    if len(results) == 1:
        return results[0].fractions, dict(getattr(results[0], kind))
    fractions = np.linspace(0, 1, 21)

    def curve(result: ExampleComparison, method: str) -> np.ndarray:
        return result.direction * np.interp(fractions, result.fractions, getattr(result, kind)[method])

    methods = [name for name in results[0].methods if all(name in each.scores for each in results)]
    return fractions, {name: np.mean([curve(each, name) for each in results], 0) for name in methods}


def relative(scores: np.ndarray) -> np.ndarray:
    """Methods differ in their units, so each is scaled to its own largest score."""
    scores = np.nan_to_num(scores, posinf=0, neginf=0)
    return scores / (abs(scores).max(initial=0) or 1)


def _spans_in_order(text: str, words: Sequence[str]) -> list[list[tuple[int, int]]] | None:
    """Where the words stand, if they are the text's own from its start."""
    spans, at = [], 0
    for word in words:
        start = text.find(word, at)
        if start < 0 or any(character.isalnum() for character in text[at:start]):
            return None
        spans.append([(start, at := start + len(word))])
    return spans


@dataclass(frozen=True, eq=False)
class Backdrop:
    """What scores are drawn on: a picture, a text with each feature's spans, or only the features' names."""

    result: ExampleComparison | Flip
    image: Image.Image | None = None
    text: str = ""
    spans: Sequence[Sequence[tuple[int, int]]] | None = None

    @classmethod
    def of(cls, result: ExampleComparison | Flip) -> "Backdrop":
        excerpt, index = result.excerpt, result.feature_index.squeeze()
        if excerpt.kind == "text":
            spans = _spans_in_order(excerpt.text, result.features)
            return cls(
                result, None, excerpt.text, spans or [occurrences(excerpt.text, x) for x in result.features]
            )
        if excerpt.kind != "picture" or (image := picture_of(result.example)) is None:
            return cls(result)
        if index.ndim < 2:
            return cls(result, image if image.width * image.height == index.size else None)
        if excerpt.box is not None:
            return cls(result, fitted(image.crop(excerpt.box).resize(index.shape[::-1])))
        return cls(result, fitted(image, _centre(image, *index.shape) if index.ndim == 2 else None))

    @cached_property
    def faded(self) -> Image.Image:
        """Without colours of its own, which could be taken for scores."""
        assert self.image is not None
        return self.image.convert("L").point(lambda level: 70 + level * 185 // 255)

    @property
    def original(self) -> Picture | None:
        return None if self.image is None else Picture(self.image)

    @property
    def is_short_text(self) -> bool:
        return self.spans is not None and len(self.text.split()) <= MAX_WORDS

    def draw(self, scores: np.ndarray) -> Picture | Passage:
        """Long texts and other examples give their strongest features; :meth:`whole` has the full text."""
        if self.image is not None:
            return Picture(self.faded, tint(self._cells(scores)), sharp=True)
        return self.whole(scores) if self.is_short_text else self.strongest(scores)

    def without(self, removed: Sequence[int]) -> Picture | Passage:
        """The picture with these features greyed out, or the text with them marked."""
        marked = np.isin(np.arange(len(self.result.features)), removed).astype(float)
        if self.image is None:
            return self.strongest(marked) if self.spans is None else self.whole(marked)
        gone = Image.fromarray(self._cells(marked) > 0).resize(self.image.size, Image.Resampling.NEAREST)
        return Picture(
            Image.composite(Image.new("RGB", self.image.size, "grey"), self.image.convert("RGB"), gone)
        )

    def _cells(self, scores: np.ndarray) -> np.ndarray:
        assert self.image is not None
        cells = np.append(np.nan_to_num(scores), 0)[self.result.feature_index.squeeze()]
        if cells.ndim == 3:
            cells = cells.sum(2 if cells.shape[2] <= 4 < cells.shape[0] else 0)
        cells = cells.reshape(self.image.size[::-1]) if cells.ndim == 1 else cells
        return relative(cells)

    def whole(self, scores: np.ndarray) -> Passage:
        pairs = zip(self.spans or (), levels_of(relative(scores)), strict=True)
        marks = [(span, level) for spans, level in pairs for span in spans]
        return passage(self.text, marks, context=len(self.text))

    def strongest(self, scores: np.ndarray) -> Passage:
        weights, names = relative(scores), self.result.features
        order = np.argsort(-abs(weights), kind="stable")[:N_FEATURES]
        order = np.sort(order) if len(names) <= N_FEATURES else order
        runs: list[Run] = []
        for feature, level in zip(order, levels_of(weights[order]).tolist(), strict=True):
            runs += [(names[feature], level), (" · ", 0)]
        return Passage(after=runs[:-1])


def _centre(image: Image.Image, height: int, width: int) -> tuple[float, float, float, float]:
    """The largest centred box of these proportions, which is what most preprocessing keeps."""
    scale = min(image.width / width, image.height / height)
    left, top = (image.width - scale * width) / 2, (image.height - scale * height) / 2
    return left, top, image.width - left, image.height - top


def _mean_switching_points(results: Sequence[ExampleComparison]) -> list[tuple[Pen, float]]:
    points = Comparison(tuple(results)).summary().switching_point
    return sorted(((pen, points[pen.method]) for pen in pens(list(points.index))), key=lambda pair: pair[1])


def _outside(result: ExampleComparison) -> float:
    """The remainder's part in the absolute scores of the leading units and the remainder."""
    table = result.by_unit()
    inside, outside = table.iloc[:, :-1].sum(axis=1).abs().sum(), table.remainder.abs().sum()
    return float(outside / ((inside + outside) or 1))


def comparison_context(results: Sequence[ExampleComparison], limit: int) -> dict[str, Any]:
    """What comparisons.html needs, to show ``limit`` examples."""
    return {
        "comparisons": results,
        "backdrops": [Backdrop.of(result) for result in results[:limit]],
        "pens": pens,
        "degenerate": DEGENERATE,
        "outside": _outside,
        "mean_curves": mean_curves,
        "mean_switching_points": _mean_switching_points,
        "switching_text": switching_text,
    }
