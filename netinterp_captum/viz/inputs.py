"""An explained example, with a score for each of its features drawn on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..units.excerpts import Excerpt
from .highlights import HighlightedText, Span, highlight, highlight_list, levels_of, occurrences
from .pictures import Picture, channel_axis, cropped, faded, fit_within, image_of, tint

MAX_WORDS = 120  # A longer text gives only its strongest features.
N_STRONGEST = 8


def relative(scores: np.ndarray) -> np.ndarray:
    """Methods differ in their units, so each is scaled to its own largest score."""
    scores = np.nan_to_num(scores, posinf=0, neginf=0)
    return scores / (abs(scores).max(initial=0) or 1)


@dataclass(frozen=True, eq=False)
class InputView:
    """``feature_index`` has the feature of each cell of the model's input, and ``features`` has their names."""

    example: Any
    excerpt: Excerpt
    features: Sequence[str]
    feature_index: np.ndarray

    @classmethod
    def of(cls, result: Any) -> "InputView":
        """From any result that has these four attributes, such as a comparison's item or a flip."""
        return cls(result.example, result.excerpt, result.features, result.feature_index)

    @cached_property
    def picture(self) -> Picture | None:
        """The part of the picture that the model saw. It is None unless the features lie on a picture."""
        image = image_of(self.example) if self.excerpt.kind == "picture" else None
        if image is None:
            return None
        shape: Any = self.feature_index.squeeze().shape
        if len(shape) < 2:
            return Picture(image) if image.width * image.height == self.feature_index.size else None
        if self.excerpt.box is not None:
            image = cropped(image, self.excerpt.box).resize(shape[::-1])
        elif len(shape) == 2:  # Most preprocessing keeps the centre.
            image = ImageOps.fit(image, shape[::-1])
        return Picture(fit_within(image))

    @property
    def text(self) -> str:
        return self.excerpt.text if self.excerpt.kind == "text" else ""

    @property
    def is_short_text(self) -> bool:
        return 0 < len(self.text.split()) <= MAX_WORDS

    @cached_property
    def _spans(self) -> list[list[Span]]:
        """Where each feature stands. They are the text's words in order, or else the terms of a vocabulary."""
        spans, end = [], 0
        for word in self.features:
            start = self.text.find(word, end)
            if start < 0 or any(character.isalnum() for character in self.text[end:start]):
                return [occurrences(self.text, term) for term in self.features]
            end = start + len(word)
            spans.append([(start, end)])
        return spans

    def _pixel_weights(self, scores: np.ndarray, image: Image.Image) -> np.ndarray:
        cells = np.append(np.nan_to_num(scores), 0)[self.feature_index.squeeze()]
        if cells.ndim == 3:
            cells = cells.sum(channel_axis(cells.shape))
        return relative(cells.reshape(image.size[::-1]) if cells.ndim == 1 else cells)

    def whole_text(self, scores: np.ndarray) -> HighlightedText:
        features = zip(self._spans, levels_of(relative(scores)), strict=True)
        marks = [(span, level) for spans, level in features for span in spans]
        return highlight(self.text, marks, context=len(self.text))

    def strongest_features(self, scores: np.ndarray) -> HighlightedText:
        weights = relative(scores)
        order = np.argsort(-abs(weights), kind="stable")[:N_STRONGEST]
        if len(weights) <= N_STRONGEST:
            order.sort()
        else:  # As in every print, those that raise the target come first.
            order = order[np.argsort(-weights[order], kind="stable")]
        return highlight_list((self.features[feature], int(levels_of(weights[feature]))) for feature in order)

    def with_scores(self, scores: np.ndarray) -> Picture | HighlightedText:
        """A heat map over the picture, or coloured words. Other examples give their strongest features."""
        if self.picture is None:
            return self.whole_text(scores) if self.is_short_text else self.strongest_features(scores)
        image = faded(self.picture.image)
        return Picture(image, tint(self._pixel_weights(scores, image)), has_sharp_cells=True)

    def without(self, removed: Sequence[int]) -> Picture | HighlightedText:
        """The picture with these features greyed out, or the text with them marked."""
        marks = np.isin(np.arange(len(self.features)), removed).astype(float)
        if self.picture is None:
            return self.whole_text(marks) if self.text else self.strongest_features(marks)
        image = self.picture.image.convert("RGB")
        mask = Image.fromarray(self._pixel_weights(marks, image) > 0).resize(
            image.size, Image.Resampling.NEAREST
        )
        return Picture(Image.composite(Image.new("RGB", image.size, "grey"), image, mask))
