"""Texts for Hugging Face models."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.failures import Attempt
from ..base.roles import FIRST, ORDINARY, PADDING
from ..data.batch import Batch
from ..model.model import Model
from ..model.outputs import agree
from ..model.tap import Tap
from ..units.excerpts import Excerpt
from . import text_models
from .base import SEPARATOR, Features, Modality, intake_of
from .tokens import Tokenized
from .words import Words, decoded_words, merge_pieces

VIRTUAL = 2**40  # The role of positions that no token stands behind.
PLAIN_BLANKS = ("_", "...", ".")  # For a model to which every special token means something.
REMEMBERED_TOKENS = 200_000


@dataclass(frozen=True, eq=False)
class Text(Tokenized):
    """Strings, or pairs of strings, for a Hugging Face model and its tokenizer.

    The layer's rows are tokens, without padding and special tokens. Features and prototypes are whole words.
    For an encoder-decoder model a pair is a source and its target. Tokenised examples work too, as do
    chats: lists of ``{"role": ..., "content": ...}``, which go through the tokenizer's template.

    Args:
        tokenizer: It needs no padding token. With a slow one, texts are shown as it decodes them.
        max_length: Texts are cut to this many tokens, with a warning. The default is the model's limit. A chat or
            a causal model's prompt keeps its end.
        split_into_words: Each example is a list of words, as in tagging data.

    Example:
        >>> concepts = LayerConceptGraph(language_model, "transformer.h.1.mlp.act", modality=Text(tokenizer))
    """

    _: KW_ONLY
    _on_decoder: bool = field(default=False, repr=False)
    _seen: dict[Any, Words] = field(default_factory=dict, init=False, repr=False)

    def declared_facts(self, model: Model) -> dict[str, Any]:
        return text_models.declared_facts(model, self.tokenizer) | {"blank_token": self._blanks()[0]}

    def tried_facts(self, model: Model, example: Any, batch: Batch, output: Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {}
        text_models.require_batches(model, batch)
        if self.may_pad() and not text_models.padding_changes_nothing(
            model, output, self._padded(batch.repeat(2))
        ):
            found["padding_side"] = None
        if self.tokenizer.mask_token_id is None and "blank_token" not in model.overrides:
            ids, real = batch.inputs[batch.main], self._real_source(batch)
            plain = (
                x
                for x in self._blanks()
                if text_models.is_only_a_vector(model, batch, ids.masked_fill(real, x))
            )
            found["blank_token"] = next(plain, self._blanks()[0])
        if output.ndim == 3 and "decoder_input_ids" not in batch.inputs:
            found["extra_positions"] = max(0, output.shape[1] - batch.inputs[batch.main].shape[1])
        if example is not None:
            self._require_own_output(model, example)
            if model.facts.task == "score" and self.features(example).n_first:
                found["task"] = "similarity"
        return found

    def _require_own_output(self, model: Model, example: Any) -> None:
        """Only a decoder's input is made here and not by the tokenizer, so only that can be wrong."""
        parts = self._parts(example)
        if isinstance(parts, dict) or len(parts) < 2 or not (self._has_targets and model.generates):
            return
        own = {**self._tokenize(parts[:1]), "labels": self._tokenize(parts[1:], as_target=True)["input_ids"]}
        theirs = model.output_or_none(Batch.of({key: torch.tensor([ids]) for key, ids in own.items()}))
        ours = model.output_or_none(Batch.of(self.encode([example])))
        is_free = "decoder_start" in model.overrides or theirs is None or ours is None
        if not (is_free or agree(ours, theirs, model.rounding)):  # type: ignore[arg-type]
            raise ValueError(
                "The model gives other logits here than on its tokenizer's own encoding, so its decoder starts in "
                'another way. Pass facts={"decoder_start": token_id}, or examples with their own decoder_input_ids.'
            )

    def layer_facts(self, tap: Tap, batch: Batch) -> dict[str, Any]:
        def read(rows: Batch) -> Tensor:
            return tap.read(rows)[0]

        length, tokens = (
            batch.inputs[batch.main].shape[1],
            self._real_source(batch)[0].nonzero()[:, 0].tolist(),
        )
        if tap.ndim != 3 or not tokens or (found := read(batch).shape[1]) <= length:
            return {}
        if found == batch.inputs.get("decoder_input_ids", batch.inputs[batch.main]).shape[1]:
            return {}
        return {"extra_positions": text_models.positions_before(read, batch, [tokens[0], tokens[-1]])}

    def bind(self, model: Model) -> "Text":
        pad_id, start = getattr(model.config, "pad_token_id", None), text_models.first_decoder_token(model)
        return replace(
            self,
            _facts=model.facts,
            _intake=intake_of(model),
            _model_pad_id=pad_id,
            _generation_start=start,
            _last_position=text_models.last_position(model),
        )

    def align(self, grid_of: Callable[[Batch], tuple[int, ...]]) -> "Text":
        if self._facts.decoder_start is None:
            return self
        facts = replace(self._facts, decoder_start=self._generation_start)
        plain = replace(self, split_into_words=False, _facts=facts)
        short, long = (Batch.of(plain.encode([("a b c d", target)])) for target in ("a", "a b"))
        with Attempt():
            return replace(self, _on_decoder=grid_of(short) != grid_of(long))
        return self  # A head that reads the source's end needs equal lengths.

    @property
    def _shift(self) -> int:
        return 0 if self._on_decoder else self._facts.extra_positions or 0

    def count_words(self, example: Any) -> int | None:
        if self.split_into_words and isinstance(example, list | tuple):
            return len(example)  # Also where the text is cut.
        return None if isinstance(self._parts(example), dict) else super().count_words(example)

    @cached_property
    def _special_ids(self) -> set[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        marked = {*self.tokenizer.all_special_ids, *(token for token, each in added.items() if each.special)}
        return marked - ({self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id})

    def _real(self, ids: Tensor, attended: Tensor | None) -> Tensor:
        real = ~torch.isin(ids, torch.tensor(sorted(self._special_ids), dtype=ids.dtype, device=ids.device))
        return real if attended is None else real & attended.bool()

    def _source(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The ids, and which of them are not padding."""
        ids, keys = batch.inputs[batch.main], self._facts.arguments or {}
        if keys.get("padding_mask") in batch.inputs:
            return ids, ~batch.inputs[keys["padding_mask"]].bool()
        attended = batch.inputs.get(keys.get("attention_mask", "attention_mask"))
        if attended is None:
            attended = (ids != self._pad_id) | (
                self._pad_id == self.tokenizer.eos_token_id and not self.may_pad()
            )
        return ids, attended.bool()

    def _at_layer(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """As :meth:`_source`, on the side of the model where the layer is."""
        if self._on_decoder and self._has_targets:
            return batch.inputs["decoder_input_ids"], batch.inputs["decoder_attention_mask"].bool()
        ids, attended = self._source(batch)
        return functional.pad(
            ids[:, :-1], (1, 0), value=self._generation_start
        ) if self._on_decoder else ids, attended

    def _real_source(self, batch: Batch) -> Tensor:
        return self._real(*self._source(batch))

    def _on_grid(self, values: Tensor, grid: tuple[int, ...], before: int, after: int) -> Tensor:
        """With the layer's extra positions in front, and any padding that the model adds behind."""
        spare = grid[0] - self._shift - values.shape[1] if len(grid) == 1 else -1
        if spare < 0 or self._facts.extra_positions is None:
            return values
        return functional.pad(functional.pad(values, (self._shift, 0), value=before), (0, spare), value=after)

    def mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor:
        ids, attended = self._at_layer(batch)
        real = self._real(ids, attended)
        if self._on_decoder:
            if attended.shape[1] == 1:
                warnings.warn(
                    "The layer is in the decoder, which sees only its start token. Pass pairs of strings, (source, "
                    "target), to study it on the target's words.",
                    stacklevel=2,
                )
            real[:, 0] = (
                attended.sum(1) == 1
            )  # Without a target, the start token is all that the decoder has.
        return self._on_grid(real, grid, False, False)

    def roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor:
        ids, attended = self._at_layer(batch)
        roles = torch.where(self._real(ids, None), ORDINARY, ids.long() + 1)
        roles = roles.masked_fill((attended.cumsum(1) == 1) & (roles == ORDINARY), FIRST)
        return self._on_grid(roles.masked_fill(~attended, PADDING), grid, VIRTUAL, PADDING)

    def _blanks(self) -> list[int]:
        """Tokens that could stand for a removed word, best first."""
        special = (self.tokenizer.mask_token_id, self.tokenizer.unk_token_id, self.tokenizer.pad_token_id)
        plain = (self.tokenizer(each, add_special_tokens=False)["input_ids"] for each in PLAIN_BLANKS)
        return list(
            dict.fromkeys([*(x for x in special if x is not None), *(ids[-1] for ids in plain if ids), 0])
        )

    def blank(self, batch: Batch) -> Tensor:
        token = self._blanks()[0] if self._facts.blank_token is None else self._facts.blank_token
        return batch.inputs[batch.main].masked_fill(self._real_source(batch), token)

    def _ids(self, example: Any, decoder: bool) -> list[int]:
        tokens = self._tokens(example)[0]
        if decoder and not self._has_targets:
            return [self._generation_start, *tokens["input_ids"][:-1]]
        return tokens["decoder_input_ids" if decoder else "input_ids"]

    def words(self, example: Any, decoder: bool = False) -> Words:
        """The words of the example's source, or of its target."""
        parts = self._parts(example)
        if isinstance(parts, dict):
            ids = self._ids(example, decoder)
            if not decoder and "attention_mask" in parts:  # Any token may serve as padding.
                ids = [
                    token if attended else -1
                    for token, attended in zip(ids, parts["attention_mask"], strict=True)
                ]
            return decoded_words(self.tokenizer, ids, self._special_ids | {-1})
        key = parts, type(parts[0]), decoder
        if (words := self._seen.get(key)) is None:  # Many units ask about the same texts.
            if self.tokenizer.is_fast:
                words = self._split(parts, decoder)
            else:
                words = decoded_words(self.tokenizer, self._ids(example, decoder), self._special_ids)
            if len(self._seen) * len(words.token_spans) > REMEMBERED_TOKENS:
                self._seen.clear()
            self._seen[key] = words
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
        offsets, groups = self._kept(encoding.ids, offsets), self._kept(encoding.ids, groups)
        if decoder:
            offsets, groups = [None, *offsets[:-1]], [None, *groups[:-1]]
        return merge_pieces(text, offsets, groups, whole=self.split_into_words)

    def features(self, example: Any) -> Features:
        words = self.words(example)
        return Features(
            words.names, torch.tensor(words.token_words or [-1]), n_first=self._n_first(example, words)
        )

    def _n_first(self, example: Any, words: Words) -> int | None:
        parts = self._parts(example)
        if self._has_targets:
            return None
        if not isinstance(parts, dict) and (len(parts) == 1 or self.tokenizer.is_fast):
            return sum(start < len(parts[0]) for start, _ in words.spans) if len(parts) == 2 else None
        ids = self._ids(example, decoder=False)
        if self.tokenizer.sep_token_id not in ids:
            return None
        count = 1 + max(words.token_words[: ids.index(self.tokenizer.sep_token_id)], default=-1)
        return count if count < len(words.spans) else None

    def changed(self, example: Any, removed: Sequence[int], variant: Batch) -> Any:
        words, parts = self.words(example), self._parts(example)
        ids = list(zip(variant.inputs[variant.main][0].tolist(), words.token_words, strict=False))
        text, border = words.text, len(words.text) if isinstance(parts, dict) else len(parts[0])
        for word in sorted(removed, reverse=True):
            (start, end), size = words.spans[word], len(text)
            blank = self.tokenizer.decode([token for token, owner in ids if owner == word]).strip()
            text = text[:start] + blank + text[end:]
            border += (len(text) - size) * (start < border)
        if isinstance(parts, dict) or len(parts) == 1 or not self.tokenizer.is_fast:
            return text
        return text[:border], parts[1] if self._has_targets else text[border + len(SEPARATOR) :]

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        words = self.words(example, self._on_decoder)
        excerpt = Excerpt(
            words.text, token_spans=((0, 0),) * self._shift + tuple(words.token_spans), kind="text"
        )
        position = None if position is None or position < self._shift else position - self._shift
        if position is None or position >= len(words.token_words) or words.token_words[position] < 0:
            return excerpt
        word = words.token_words[position]
        start, end = words.spans[word]
        if self.split_into_words:  # The tags also count the words that were cut from the start.
            word += len(words.text[: words.spans[0][0] + 1].split()) - 1
        return replace(excerpt, word=words.text[start:end], span=(start, end), word_index=word)

    def place(self, example: Any, position: int, grid: tuple[int, ...]) -> str:
        ids, token = self._ids(example, self._on_decoder), position - self._shift
        if len(grid) != 1 or grid[0] < len(ids) or not 0 <= token < len(ids):
            return Modality().place(example, position, grid)
        return self.show(example, position, grid).word or self.tokenizer.convert_ids_to_tokens(ids[token])

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]]:
        return self._words_read

    def _words_read(self, example: Any) -> list[str]:
        """Words past the truncation never reached the model, so they name no unit."""
        _, is_cut = self._tokens(example)
        if not is_cut:
            return self._lowercase_words(example)
        return re.findall(r"\w+", " ".join(self.words(example).names).lower())

    def _lowercase_words(self, example: Any) -> list[str]:
        parts = self._parts(example)
        return re.findall(
            r"\w+", (self.words(example).text if isinstance(parts, dict) else " ".join(parts)).lower()
        )

    def fingerprint(self, example: Any) -> frozenset[Any]:
        return frozenset(self._lowercase_words(example)) or super().fingerprint(example)
