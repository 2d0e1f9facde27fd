"""From texts to tokens, cut to the model's limit, with each token's place in the text."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ..base.text import SEPARATOR
from .text_examples import Chat, Texts
from .words import Span, Words, decoded_words, merge_pieces

_tokenizing = threading.Lock()  # A fast tokenizer keeps its limit as state, which each call sets.
SPARE_TOKENS = 64  # Tokens so far from where a text was cut are those that the whole text gives.
CHARACTERS_PER_TOKEN = 6
MAX_CACHED_TOKENS = 200_000
WORD_END = re.compile(r"(?<=\S)\s")

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Tokens:
    """What the encoder or the decoder reads of one example.

    Attributes:
        fields: The tokenizer's fields, such as ``input_ids``.
        text: The text, or the two of a pair joined.
        pieces: For each token its span in ``text``, which is None if the tokenizer added it, and the
            pre-tokenizer's word. Slow tokenizers and tokenised examples give none.
        is_cut: Whether the text had more tokens.
    """

    fields: dict[str, list[int]]
    text: str = ""
    pieces: list[tuple[Span | None, object]] | None = None
    is_cut: bool = False

    @property
    def ids(self) -> list[int]:
        return self.fields["input_ids"]

    def shifted(self, start: int) -> "Tokens":
        """What a decoder reads while it writes these tokens."""
        pieces = None if self.pieces is None else [(None, None), *self.pieces[:-1]]
        return Tokens({"input_ids": [start, *self.ids[:-1]]}, self.text, pieces, self.is_cut)

    def words(self, tokenizer: Any, special: set[int], split_into_words: bool) -> Words:
        if self.pieces is None:  # Any token may serve as padding.
            attended = self.fields.get("attention_mask", [1] * len(self.ids))
            ids = [token if is_read else -1 for token, is_read in zip(self.ids, attended, strict=True)]
            return decoded_words(tokenizer, ids, special | {-1})
        spans = [
            None if token in special else span for token, (span, _) in zip(self.ids, self.pieces, strict=True)
        ]
        groups = [None if split_into_words else group for _, group in self.pieces]
        return merge_pieces(self.text, spans, groups, whole=split_into_words)


class TokenCache(dict[Any, T]):
    """What is known about some texts. It is emptied once they have too many tokens in all."""

    n_tokens = 0

    def keep(self, key: Any, value: T, n_tokens: int) -> None:
        if self.n_tokens > MAX_CACHED_TOKENS:
            self.clear()
            self.n_tokens = 0
        self[key], self.n_tokens = value, self.n_tokens + n_tokens


def _window(text: str, n_tokens: int, at_end: bool, count: Callable[[str], int]) -> Span:
    """A stretch at the text's start or end that has at least so many tokens, or else the whole text."""
    length = CHARACTERS_PER_TOKEN * n_tokens
    while 3 * length < len(text):  # A window is tokenised twice, so a larger one would save nothing.
        border = WORD_END.search(text, len(text) - length if at_end else length)
        if border is None:
            break
        start, end = (border.start(), len(text)) if at_end else (0, border.start())
        if count(text[start:end]) >= n_tokens:
            return start, end
        length = 2 * max(length, end - start)
    return 0, len(text)


def tokenize(tokenizer: Any, texts: Texts, limit: int, keep_end: bool, as_target: bool = False) -> Tokens:
    """At most ``limit`` tokens: the first ones, or with ``keep_end`` the last ones."""
    named = dict(zip(("text_target" if as_target else "text", "text_pair"), texts, strict=False))
    key = next(iter(named))

    def count(part: str) -> int:
        return len(tokenizer(**{key: part}, add_special_tokens=False, verbose=False)["input_ids"])

    with _tokenizing:
        has_start = len(texts) == 1 and tokenizer.bos_token and texts[0].startswith(tokenizer.bos_token)
        is_marked = isinstance(texts[0], Chat) or (
            has_start and tokenizer("")["input_ids"] == [tokenizer.bos_token_id]
        )
        first, last = 0, len(texts[0])
        at_end = keep_end or getattr(tokenizer, "truncation_side", "right") == "left"
        # Where a pair is cut depends on both lengths, and a marked text's start token stands at its start.
        if len(texts) == 1 and not (at_end and (is_marked or has_start)):
            first, last = _window(texts[0], limit + SPARE_TOKENS, at_end, count)
        named[key] = texts[0][first:last]
        encode = partial(tokenizer, **named, add_special_tokens=not is_marked, verbose=False)
        encoded = encode() if keep_end else encode(truncation=True, max_length=limit)
        ids = encoded["input_ids"]
        is_cut = len(ids) > limit or last - first < len(texts[0])
        is_cut = is_cut or (len(ids) == limit and len(encode()["input_ids"]) > limit)

    def kept(values: list[Any]) -> list[Any]:
        """The values at the last tokens that fit, and at a start token, on which models rely."""
        if len(ids) <= limit:
            return values
        n_start = int(limit > 1 and ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id))
        return values[:n_start] + values[len(ids) - limit + n_start :]

    pieces = None
    if tokenizer.is_fast:
        encoding, shifts = encoded.encodings[0], (first, len(texts[0]) + len(SEPARATOR))
        columns = map(kept, (encoding.sequence_ids, encoding.offsets, encoding.word_ids))
        pieces = [
            (None if side is None else (start + shifts[side], end + shifts[side]), word)
            for side, (start, end), word in zip(*columns, strict=True)
        ]
    return Tokens(
        {name: kept(values) for name, values in encoded.items()}, SEPARATOR.join(texts), pieces, is_cut
    )
