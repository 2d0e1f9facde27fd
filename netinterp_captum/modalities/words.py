"""Merging a tokenizer's pieces into words."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

Span = tuple[int, int]
INNER_APOSTROPHE = re.compile(r"(?<=[^\W\d_])['\u2019](?=[^\W\d_])")
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI ")


@dataclass(frozen=True)
class Words:
    """A text, its words' spans, and for each token its span and its word (-1 for a special token)."""

    text: str
    spans: Sequence[Span]
    token_spans: Sequence[Span]
    token_words: Sequence[int]

    @property
    def names(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _may_split(before: str, after: str) -> bool:
    """Whether a word may end between two letters, as it may anywhere in a script that writes no spaces."""
    is_mark = unicodedata.category(after)[0] == "M"
    return not is_mark and any(unicodedata.name(x, "").startswith(UNSPACED) for x in (before, after))


def merge_pieces(
    text: str, offsets: Sequence[Span | None], groups: Sequence[object], whole: bool = False
) -> Words:
    """Join adjoining tokens of one pre-tokenizer group, short of punctuation unless groups are ``whole`` words.

    ``offsets`` is None for special tokens. A token that is only white space joins the word after it. An
    apostrophe between letters joins both sides, as in "isn't". In a script without spaces, each token that
    ends a character ends a word.
    """
    spans: list[Span] = []
    token_spans: list[Span] = []
    token_words: list[int] = []
    previous: object = None
    edges = [edge for offset in offsets if offset for edge in offset] or [0]
    apostrophes = INNER_APOSTROPHE.finditer(text, max(0, min(edges) - 1), max(edges) + 2)
    contractions = {edge for match in apostrophes for edge in match.span()}
    for offset, group in zip(offsets, groups, strict=True):
        start, end = offset or (0, 0)
        start = end - len(text[start:end].lstrip())
        token_spans.append((start, end))
        if start == end:
            token_words.append(-1 if offset is None else len(spans))
            continue
        reach = spans[-1][1] if spans and (group == previous or start in contractions) else -1
        letters = text[max(0, start - 1) : start + 1]
        inside = all(map(_is_letter, letters)) and not _may_split(letters[0], letters[-1])
        inside = inside or whole or start in contractions
        if start < reach or (start == reach and inside):
            spans[-1] = (spans[-1][0], max(end, reach))
        else:
            spans.append((start, end))
        token_words.append(len(spans) - 1)
        previous = group
    return Words(text, spans, token_spans, [min(word, len(spans) - 1) for word in token_words])


def decoded_words(tokenizer: Any, ids: Sequence[int], special: set[int]) -> Words:
    """For ids that come with no offsets. Tokens that are parts of one character share its span."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    text, offsets = "", dict[int, Span]()
    context: list[int] = []  # Whether a piece starts with a space shows only after another piece.
    waiting: list[int] = []
    for place, token in enumerate(ids):
        if token in special:
            if text and not text[-1].isspace() and set(ids[place:]) - special:
                text += " "
            continue
        waiting.append(place)
        run = [ids[i] for i in waiting]
        piece = decode(context + run)[len(decode(context)) :]
        if (piece and not piece.endswith("\ufffd")) or len(waiting) == 4 or place == len(ids) - 1:
            offsets |= dict.fromkeys(waiting, (len(text), len(text) + len(piece)))
            text, context, waiting = text + piece, run, []
    offsets |= dict.fromkeys(waiting, (len(text), len(text)))
    return merge_pieces(text, [offsets.get(place) for place in range(len(ids))], [None] * len(ids))
