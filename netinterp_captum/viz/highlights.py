"""Text with coloured words, in the one form that both plots and pages draw."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

N_LEVELS = 9
CONTEXT = 160  # The characters that are kept on each side of a peak.
JOINER = "\u200d"

Span = tuple[int, int]
Run = tuple[str, int]  # A piece of text, and the level of its colour from -N_LEVELS to N_LEVELS.


@dataclass(frozen=True)
class HighlightedText:
    """``peak`` is the word where a unit scores highest. Without one, all the runs are in ``after``."""

    before: Sequence[Run] = ()
    peak: Sequence[Run] = ()
    after: Sequence[Run] = ()
    right_to_left: bool = False


def levels_of(weights: np.ndarray) -> np.ndarray:
    """Weights in [-1, 1] as whole levels. NaN is level 0."""
    return np.rint(N_LEVELS * np.nan_to_num(weights).clip(-1, 1)).astype(int)


def _continues_glyph(text: str, at: int) -> bool:
    """Whether the character is part of one glyph with the one before: an accent, or a piece of an emoji."""
    if not 0 < at < len(text):
        return False
    is_skin_tone = "\U0001f3fb" <= text[at] <= "\U0001f3ff"
    return is_skin_tone or JOINER in text[at - 1 : at + 1] or unicodedata.category(text[at])[0] == "M"


def _window(text: str, span: Span, context: int) -> Span:
    """About ``context`` characters on each side of the span, cut between words where the text has spaces."""
    start = max(0, span[0] - context)
    end = min(len(text), max(span[1] + context, start + 2 * context))
    if start > 0:
        start = text.find(" ", start, min(span[0], start + 20)) + 1 or start
    last_space = text.rfind(" ", max(span[1], end - 20), end)
    return start, last_space if end < len(text) and last_space > 0 else end


def _runs(text: str, levels: np.ndarray, start: int, end: int) -> list[Run]:
    groups = itertools.groupby(range(start, end), key=levels.tolist().__getitem__)
    return [(re.sub(r"\s+", " ", "".join(text[at] for at in run)), level) for level, run in groups]


def highlight(
    text: str,
    marks: Iterable[tuple[Span, int]] = (),
    peak: Span | None = None,
    *,
    around: Span | None = None,
    context: int = CONTEXT,
) -> HighlightedText:
    """The text near ``peak`` or ``around``, with a level on each marked span. The stronger of two marks wins."""
    levels = np.zeros(len(text), int)
    for (start, end), level in sorted(marks, key=lambda mark: abs(mark[1])):
        levels[start:end] = level
    start, end = _window(text, peak or around or (0, 0), context)
    left, right = peak or (start, start)
    if not text.isascii():
        for at in range(start, end):
            if _continues_glyph(text, at):
                levels[at] = levels[at - 1]
        while peak and _continues_glyph(text, left):
            left -= 1
        while peak and _continues_glyph(text, right):
            right += 1
    before, after = _runs(text, levels, start, left), _runs(text, levels, right, end)
    if start > 0:
        before.insert(0, ("… ", 0))
    if end < len(text):
        after.append((" …", 0))
    directions = (way for way in map(unicodedata.bidirectional, text) if way in ("L", "R", "AL"))
    right_to_left = next(directions, "L") != "L"
    if peak is None:
        return HighlightedText(after=before + after, right_to_left=right_to_left)
    return HighlightedText(before, _runs(text, levels, left, right), after, right_to_left)


def occurrences(text: str, word: str) -> list[Span]:
    """Where a term of a vocabulary stands in a text, in any letter case."""
    pattern = r"(?<!\w)" + r"\W+".join(map(re.escape, word.split())) + r"(?!\w)"
    return [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]


def highlight_words(text: str, words: Sequence[str]) -> HighlightedText:
    """The stretch of a text that is richest in these words, with them marked."""
    spans = sorted(span for word in words for span in occurrences(text, word))
    starts = np.array([start for start, _ in spans])
    n_nearby = np.searchsorted(starts, starts + CONTEXT // 2) - np.arange(len(spans))
    around = spans[int(n_nearby.argmax())] if spans and len(text) > 1.5 * CONTEXT else None
    return highlight(text, [(span, N_LEVELS // 2) for span in spans], around=around, context=3 * CONTEXT // 4)


def highlight_list(items: Iterable[Run]) -> HighlightedText:
    """Separate items, such as the columns of a table, on one line."""
    runs = [run for item in items for run in (item, (" · ", 0))]
    return HighlightedText(after=runs[:-1])
