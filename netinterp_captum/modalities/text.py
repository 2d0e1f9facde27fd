"""Texts for Hugging Face models."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..base.roles import FIRST, ORDINARY, PADDING
from ..capture.model import Model
from ..data.batch import Batch
from ..data.columns import is_array
from ..units.excerpts import Excerpt
from .base import SEPARATOR, Features, Modality, field_of
from .text_models import InputRules
from .words import Span, Words, merge_pieces

REMEMBERED_TOKENS = 200_000
Tokens = dict[str, list[int]]


@dataclass(frozen=True, eq=False)
class Text(Modality):
    """Strings, or pairs of strings, for a Hugging Face model and its tokenizer.

    The layer's rows are tokens, without padding and special tokens. Features and prototypes are whole words.
    For an encoder-decoder model a pair is a source and its target. Tokenised examples work too.

    Args:
        tokenizer: A fast tokenizer. It needs no padding token.
        max_length: Texts are cut to this many tokens, with a warning. The default is the model's limit.
        split_into_words: Each example is a list of words, as in tagging data.

    Example:
        >>> concepts = LayerConceptGraph(language_model, "transformer.h.1.mlp.act", modality=Text(tokenizer))
    """

    tokenizer: Any = field(repr=False)
    _: KW_ONLY
    max_length: int | None = None
    split_into_words: bool = False
    _rules: InputRules = field(default=InputRules(), repr=False)
    _seen: dict[Any, Words] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not getattr(self.tokenizer, "is_fast", False):
            raise TypeError(
                f"Text needs a fast Hugging Face tokenizer, not a {type(self.tokenizer).__name__}. Load one "
                "with AutoTokenizer.from_pretrained, or subclass Modality for a tokenizer of your own."
            )

    def bind(self, model: Model) -> "Text":
        return replace(self, _rules=InputRules.of(model))

    def align(self, grid_of: Callable[[Batch], tuple[int, ...]]) -> "Text":
        if self._rules.decoder_start is None:
            return self
        plain = replace(self, split_into_words=False, _rules=replace(self._rules, mirrored=False))
        batch = Batch.of(plain.encode([("a b c d", "a")]))
        try:
            on_decoder = grid_of(batch) == batch.inputs["decoder_input_ids"].shape[1:]
        except (
            IndexError,
            RuntimeError,
        ):  # A mirrored model's head, which has no positions, needs equal lengths.
            on_decoder = False
        return replace(self, _rules=replace(self._rules, on_decoder=on_decoder))

    def may_pad(self) -> bool:
        return self._rules.sees_padding

    @property
    def _limit(self) -> int:
        return int(self.max_length or min(self.tokenizer.model_max_length, self._rules.positions))

    @property
    def _pad_id(self) -> int:
        choices = (self._rules.pad_id, self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return next(choice for choice in choices if choice is not None)

    @property
    def _has_targets(self) -> bool:
        return self._rules.decoder_start is not None and not self._rules.mirrored

    def _parts(self, example: Any) -> tuple[str, ...] | Tokens:
        """One or two strings, or the example's tokens."""
        if isinstance(example, Mapping):
            if "input_ids" in example:
                fields = (key for key in example if key.endswith(("_ids", "attention_mask")))
                return {key: torch.as_tensor(example[key]).tolist() for key in fields}
            example = field_of(example, ("text", "sentence"), lambda value: isinstance(value, str), "text")
        if isinstance(example, str):
            return (example,)
        if isinstance(example, tuple | list) and all(isinstance(part, str) for part in example):
            if self.split_into_words:
                return (" ".join(example),)
            if len(example) in (1, 2):
                return tuple(example)
        elif isinstance(example, tuple) and all(map(is_array, example)):
            return self._parts(
                dict(zip(("input_ids", "attention_mask", "token_type_ids"), example, strict=False))
            )
        elif is_array(example) or (isinstance(example, list) and all(isinstance(x, int) for x in example)):
            return self._parts({"input_ids": example})
        raise TypeError(
            f"Text takes a string or a pair of strings, not {example!r:.60}. Drop missing values; for lists of "
            "words, use Text(tokenizer, split_into_words=True)."
        )

    def _tokenize(self, parts: tuple[str, ...], as_target: bool = False) -> Any:
        text = (
            {"text_target": parts[0]} if as_target else dict(zip(("text", "text_pair"), parts, strict=False))
        )
        return self.tokenizer(**text, truncation=True, max_length=self._limit)

    def _tokens(self, example: Any) -> tuple[Tokens, bool]:
        """The example's model inputs, and whether it was cut."""
        parts, start = self._parts(example), self._rules.decoder_start
        encodings = []
        if isinstance(parts, dict):
            tokens = parts
        else:
            encodings.append(self._tokenize(parts[:1] if self._has_targets else parts))
            tokens = dict(encodings[0])
            if start is not None and self._has_targets and len(parts) == 2:
                encodings.append(self._tokenize(parts[1:], as_target=True))
                tokens["decoder_input_ids"] = [start, *encodings[1]["input_ids"][:-1]]
        # Ids that come without a mask may be padded already.
        padding = {self.tokenizer.pad_token_id} - {self.tokenizer.eos_token_id}
        tokens.setdefault("attention_mask", [int(token not in padding) for token in tokens["input_ids"]])
        if start is not None:
            tokens.setdefault(
                "decoder_input_ids", [start, *(tokens["input_ids"][:-1] if self._rules.mirrored else ())]
            )
            tokens.setdefault("decoder_attention_mask", [1] * len(tokens["decoder_input_ids"]))
        return tokens, any(encoding.encodings[0].overflowing for encoding in encodings)

    def encode(self, examples: Sequence[Any]) -> Any:
        rows, cut = zip(*map(self._tokens, examples), strict=True)
        if any(cut):
            warnings.warn(
                f"Some texts are longer than {self._limit} tokens, and were truncated. Split them into shorter "
                "texts to keep their ends.",
                stacklevel=2,
            )
        inputs = {}
        for key in rows[0]:
            # Always on the right, so that a token's position does not depend on its batch.
            length, fill = max(1, *(len(row[key]) for row in rows)), self._pad_id if "input_ids" in key else 0
            inputs[key] = torch.tensor([row[key] + [fill] * (length - len(row[key])) for row in rows])
        if not self._rules.sees_padding and not inputs["attention_mask"].all():
            warnings.warn(
                "The model takes no attention mask, so padding may change its results. Give it a parameter called "
                "attention_mask, or pass one text at a time.",
                stacklevel=2,
            )
        return self._rules.named(inputs)

    def lengths(self, examples: Iterable[Any]) -> list[int]:
        return [len(self._tokens(example)[0]["input_ids"]) for example in examples]

    @property
    def _special_ids(self) -> set[int]:
        return set(self.tokenizer.all_special_ids) - (
            {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}
        )

    def _real(self, ids: Tensor, attended: Tensor | None) -> Tensor:
        real = ~torch.isin(ids, torch.tensor(sorted(self._special_ids), dtype=ids.dtype, device=ids.device))
        return real if attended is None else real & attended.bool()

    def _real_source(self, batch: Batch) -> Tensor:
        return self._real(
            batch.inputs[batch.main], batch.inputs.get(self._rules.mask_key or "attention_mask")
        )

    def mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor:
        if not self._rules.on_decoder:
            return self._real_source(batch)
        attended = batch.inputs["decoder_attention_mask"]
        real = self._real(batch.inputs["decoder_input_ids"], attended)
        if attended.shape[1] == 1:
            warnings.warn(
                "The layer is in the decoder, which sees only its start token. Pass pairs of strings, (source, "
                "target), to study it on the target's words.",
                stacklevel=2,
            )
        real[:, 0] = attended.sum(1) == 1  # Without a target, the start token is all that the decoder has.
        return real

    def roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor:
        if self._rules.on_decoder:
            ids, attended = batch.inputs["decoder_input_ids"], batch.inputs["decoder_attention_mask"]
        else:
            ids, attended = (
                batch.inputs[batch.main],
                batch.inputs.get(self._rules.mask_key or "attention_mask"),
            )
        roles = torch.where(self._real(ids, None), ORDINARY, ids + 1)
        roles[:, 0] = roles[:, 0].masked_fill(roles[:, 0] == ORDINARY, FIRST)
        if attended is None:
            return roles.masked_fill(ids == self._pad_id, PADDING)
        return roles.masked_fill(attended == 0, PADDING)

    def blank(self, batch: Batch) -> Tensor:
        choices = (self.tokenizer.mask_token_id, self.tokenizer.unk_token_id, self.tokenizer.pad_token_id, 0)
        blank_id = next(choice for choice in choices if choice is not None)
        return batch.inputs[batch.main].masked_fill(self._real_source(batch), blank_id)

    def words(self, example: Any, decoder: bool = False) -> Words:
        """The words of the example's source, or of its target."""
        parts = self._parts(example)
        if isinstance(parts, dict):
            return self._decoded(self._tokens(example)[0]["decoder_input_ids" if decoder else "input_ids"])
        if (words := self._seen.get((parts, decoder))) is None:  # Many units ask about the same texts.
            words = self._split(parts, decoder)
            if len(self._seen) * len(words.token_spans) > REMEMBERED_TOKENS:
                self._seen.clear()
            self._seen[parts, decoder] = words
        return words

    def _split(self, parts: tuple[str, ...], decoder: bool) -> Words:
        special = self._special_ids
        if self._has_targets:
            if decoder and len(parts) == 1:
                return Words(parts[0], [], [(0, 0)], [-1])
            parts = parts[1:] if decoder else parts[:1]
        encoding = self._tokenize(parts, as_target=decoder and self._has_targets).encodings[0]
        text, shift = SEPARATOR.join(parts), (0, len(parts[0]) + len(SEPARATOR))
        offsets = [
            None if side is None or token in special else (start + shift[side], end + shift[side])
            for token, side, (start, end) in zip(
                encoding.ids, encoding.sequence_ids, encoding.offsets, strict=True
            )
        ]
        groups: list[object] = [None] * len(offsets) if self.split_into_words else list(encoding.word_ids)
        if decoder:
            offsets, groups = [None, *offsets[:-1]], [None, *groups[:-1]]
        return merge_pieces(text, offsets, groups, whole=self.split_into_words)

    def _decoded(self, ids: list[int]) -> Words:
        text, special = "", self._special_ids
        offsets: list[Span | None] = []
        context: list[int] = []  # Whether a piece starts with a space shows only after another piece.
        for token in ids:
            if token in special:
                offsets.append(None)
                continue
            before, after = (
                self.tokenizer.decode(run, clean_up_tokenization_spaces=False)
                for run in (context, [*context, token])
            )
            offsets.append((len(text), len(text := text + after[len(before) :])))
            context = [token]
        return merge_pieces(text, offsets, [None] * len(ids))

    def features(self, example: Any) -> Features:
        words = self.words(example)
        return Features(
            words.names, torch.tensor(words.token_words or [-1]), n_first=self._n_first(example, words)
        )

    def _n_first(self, example: Any, words: Words) -> int | None:
        parts = self._parts(example)
        if self._has_targets:
            return None
        if not isinstance(parts, dict):
            return sum(start < len(parts[0]) for start, _ in words.spans) if len(parts) == 2 else None
        if self.tokenizer.sep_token_id not in parts["input_ids"]:
            return None
        return 1 + max(words.token_words[: parts["input_ids"].index(self.tokenizer.sep_token_id)], default=-1)

    def changed(self, example: Any, removed: Sequence[int], variant: Batch) -> Any:
        words, parts = self.words(example), self._parts(example)
        ids = list(zip(variant.inputs[variant.main][0].tolist(), words.token_words, strict=False))
        text, border = words.text, len(words.text) if isinstance(parts, dict) else len(parts[0])
        for word in sorted(removed, reverse=True):
            (start, end), size = words.spans[word], len(text)
            blank = self.tokenizer.decode([token for token, owner in ids if owner == word]).strip()
            text = text[:start] + blank + text[end:]
            border += (len(text) - size) * (start < border)
        if isinstance(parts, dict) or len(parts) == 1:
            return text
        return text[:border], parts[1] if self._has_targets else text[border + len(SEPARATOR) :]

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        words = self.words(example, self._rules.on_decoder)
        excerpt = Excerpt(words.text, token_spans=tuple(words.token_spans), kind="text")
        if position is None or position >= len(words.token_words) or words.token_words[position] < 0:
            return excerpt
        word = words.token_words[position]
        start, end = words.spans[word]
        return replace(excerpt, word=words.text[start:end], span=(start, end), word_index=word)

    def place(self, example: Any, position: int, grid: tuple[int, ...]) -> str:
        ids = self._tokens(example)[0]["decoder_input_ids" if self._rules.on_decoder else "input_ids"]
        if grid != (len(ids),):
            return Modality().place(example, position, grid)
        return self.show(example, position, grid).word or self.tokenizer.convert_ids_to_tokens(ids[position])

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]]:
        return self._lowercase_words

    def _lowercase_words(self, example: Any) -> list[str]:
        parts = self._parts(example)
        return re.findall(
            r"\w+", (self.words(example).text if isinstance(parts, dict) else " ".join(parts)).lower()
        )

    def fingerprint(self, example: Any) -> frozenset[Any]:
        return frozenset(self._lowercase_words(example)) or super().fingerprint(example)
