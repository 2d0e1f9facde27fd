"""The colours, numbers and short texts that all plots and pages share."""

import bisect
import itertools
import math
import unicodedata
from typing import Any

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness, then three of Tol's.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442"),
    *("#882255", "#6655bb", "#999933"),
)
FOR, AGAINST = "#f59a23", "#3d96dc"
# Light enough for a black letter, and unlike the two colours above, which stand for a sign.
CONCEPT_COLOURS = (
    *("#2fd69b", "#ff6fc0", "#f5ea45", "#b79cff", "#ffffff"),
    *("#6ff0f0", "#ff8f80", "#b5e04a", "#d9b38c", "#c0c8d8"),
)
GREY, MUTED = "#a9afb8", "#7a818c"
LETTER_WIDTH = (
    0.58  # Of the font's size. It is a guess that holds for most fonts, since the reader's is unknown.
)


def text_length(text: str) -> int:
    """The number of characters, where the wide ones of East Asian scripts count twice."""
    return len(text) + sum(unicodedata.east_asian_width(character) in ("W", "F") for character in text)


def truncate(text: str, length: float) -> str:
    """The text, or as much of it as fits into ``length`` characters with an ellipsis."""
    ends = list(itertools.accumulate(map(text_length, text[: int(length) + 1])))
    if not ends or ends[-1] <= length:
        return text
    return text[: bisect.bisect_right(ends, length - 1)].rstrip() + "…"


def shorten(text: str, length: float) -> str:
    """The text on one line of at most ``length`` characters."""
    return truncate(" ".join(text.split()), length)


def number(value: Any, sign: str = "") -> str:
    """Three significant digits, and a dash for what is missing."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "\N{EN DASH}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    is_whole = isinstance(value, int) or 1000 <= abs(value) < 1e7
    text = f"{value:{sign},.0f}" if is_whole else f"{value:{sign}#.3g}"
    return text.rstrip(".").replace("-", "\N{MINUS SIGN}")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
