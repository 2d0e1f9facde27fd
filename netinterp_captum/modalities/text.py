"""Texts for Hugging Face models. Their words come from the same tokens that the model reads."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..base.failures import Attempt
from ..base.text import SEPARATOR
from ..data.batch import Batch
from ..model.hook_point import HookPoint
from ..model.model import Model
from ..model.outputs import outputs_agree
from ..units.excerpts import Excerpt
from . import text_facts
from .base import Features, Modality
from .text_encoding import TextEncoding
from .tokens import TokenCache, Tokens
from .words import Words


@dataclass(frozen=True, eq=False)
class Text(TextEncoding):
    """Strings, or pairs of strings, for a Hugging Face model and its tokenizer.

    The layer's rows are tokens, without padding and special tokens. Features and prototypes are whole words.
    For an encoder-decoder model a pair is a source and its target, and for an embedding model it is two texts to
    compare. Tokenised examples work too, as do
    chats: lists of ``{"role": ..., "content": ...}``, which go through the tokenizer's template.

    A record is read from its column ``text`` or ``sentence``, or else from its only string. A pair is read from
    ``text`` and ``text_pair``, or from the usual names of two texts, such as ``premise`` and ``hypothesis``. A chat's
    record has ``messages``, and may have ``tools``, ``documents`` and ``chat_template_kwargs``. Columns that only
    describe the example, such as ``id`` or ``author``, are left out. A further text, a picture in a chat, and a
    message that the template would drop are refused.

    A model of your own gets the ids as its first argument. It gets the mask, token types or lengths in parameters
    whose names contain ``mask``, ``type`` or ``len``. Left-padded prompts get the positions that ``generate`` gives
    them. In scripts without spaces, each token that ends a character is a word.

    Args:
        tokenizer: It needs no padding token. With a slow one, texts are shown as it decodes them.
        max_length: Texts are cut to this many tokens, with a warning. The default is the model's limit. A chat or
            a causal model's prompt keeps its end.
        split_into_words: Each example is a list of words, as in tagging data.

    Example:
        >>> concepts = LayerConceptGraph(language_model, "transformer.h.1.mlp.act", modality=Text(tokenizer))
    """

    # From an example to its words.

    @cached_property
    def _cached_words(self) -> TokenCache[tuple[Tokens, Words]]:
        return TokenCache()

    def _tokens_and_words(self, example: Any, decoder: bool = False) -> tuple[Tokens, Words]:
        """Many units ask about the same texts, so these are cached."""
        content = self._read(example)
        key = None if isinstance(content, Mapping) else (content, type(content[0]), decoder)
        cached = self._cached_words.get(key)
        if cached is not None:
            return cached
        source, decoder_tokens = self._tokens(content)
        tokens = decoder_tokens if decoder and decoder_tokens is not None else source
        words = tokens.words(self.tokenizer, self._special_ids, self.split_into_words)
        if key is not None:
            self._cached_words.keep(key, (tokens, words), len(tokens.ids))
        return tokens, words

    def words(self, example: Any, decoder: bool = False) -> Words:
        """The words of the example's source, or of its target."""
        return self._tokens_and_words(example, decoder)[1]

    def count_words(self, example: Any) -> int | None:
        if self.split_into_words and isinstance(example, list | tuple):
            return len(example)  # Also where the text is cut.
        return None if isinstance(self._read(example), Mapping) else super().count_words(example)

    def features(self, example: Any) -> Features:
        words = self.words(example)
        return Features(words.names, torch.tensor(words.token_words or [-1]), n_first=self._n_first(example))

    def _n_first(self, example: Any) -> int | None:
        """How many words the first text of a pair has."""
        content, (tokens, words) = self._read(example), self._tokens_and_words(example)
        if self._has_targets or (
            isinstance(content, tuple) and (len(content) == 1 or self._reads_first_text)
        ):
            return None
        if isinstance(content, tuple) and tokens.pieces is not None:
            return sum(start < len(content[0]) for start, _ in words.spans)
        if self.tokenizer.sep_token_id not in tokens.ids:
            return None
        count = 1 + max(words.token_words[: tokens.ids.index(self.tokenizer.sep_token_id)], default=-1)
        return count if count < len(words.spans) else None

    def changed(self, example: Any, removed: Sequence[int], variant: Batch) -> Any:
        content, words = self._read(example), self.words(example)
        owners = list(zip(variant.inputs[variant.main][0].tolist(), words.token_words, strict=False))

        def rewritten(first: int, last: int) -> str:
            text = words.text[first:last]
            for word in sorted(removed, reverse=True):
                start, end = words.spans[word]
                if first <= start < last:
                    blank = self.tokenizer.decode([token for token, owner in owners if owner == word]).strip()
                    text = text[: start - first] + blank + text[end - first :]
            return text

        if isinstance(content, Mapping) or len(content) == 1 or not self.tokenizer.is_fast:
            return rewritten(0, len(words.text))
        border = len(content[0])
        if self._reads_first_text:
            return rewritten(0, border), content[1]
        return rewritten(0, border), rewritten(border + len(SEPARATOR), len(words.text))

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        words = self.words(example, self._facts.in_decoder)
        token_spans = ((0, 0),) * self._n_extra + tuple(words.token_spans)
        excerpt = Excerpt(words.text, token_spans=token_spans, kind="text")
        token = -1 if position is None else position - self._n_extra
        if not 0 <= token < len(words.token_words) or words.token_words[token] < 0:
            return excerpt
        word = words.token_words[token]
        start, end = words.spans[word]
        if self.split_into_words:  # The tags also count the words that were cut from the start.
            word += len(words.text[: words.spans[0][0] + 1].split()) - 1
        return replace(excerpt, word=words.text[start:end], span=(start, end), word_index=word)

    def place(self, example: Any, position: int, grid: tuple[int, ...]) -> str:
        ids, token = self._tokens_and_words(example, self._facts.in_decoder)[0].ids, position - self._n_extra
        if len(grid) != 1 or grid[0] < len(ids) or not 0 <= token < len(ids):
            return Modality().place(example, position, grid)
        return self.show(example, position, grid).word or self.tokenizer.convert_ids_to_tokens(ids[token])

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]]:
        return self._lowercase_words

    def _lowercase_words(self, example: Any) -> list[str]:
        """Words past the truncation never reached the model, so they neither name a unit nor tell examples apart."""
        content = self._read(example)
        if self._tokens_and_words(example)[0].is_cut or (self._has_targets and self.fields(example)[1]):
            text = " ".join(self.words(example).names)
        else:
            text = self.words(example).text if isinstance(content, Mapping) else " ".join(content)
        return re.findall(r"\w+", text.lower())

    def fingerprint(self, example: Any) -> frozenset[Any]:
        return frozenset(self._lowercase_words(example)) or super().fingerprint(example)

    # Learning about the model.

    def bind(self, model: Model) -> "Text":
        return self._with_intake(
            model,
            _facts=model.facts,
            _generation_start=model.first_decoder_token,
            _model_pad_id=getattr(model.config, "pad_token_id", None),
            _last_position=text_facts.last_position(model),
        )

    def declared_facts(self, model: Model) -> dict[str, Any]:
        return text_facts.declared_facts(model, self.tokenizer) | {"blank_token": self._blank_tokens()[0]}

    def tried_facts(self, model: Model, example: Any, batch: Batch, output: Tensor) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        text_facts.require_batches(model, batch)
        if self.may_pad():
            padded = text_facts.with_more_padding(batch.repeat(2), self._facts.arguments, self.pad_id)
            if not text_facts.padding_changes_nothing(model, output, padded):
                facts["padding_side"] = None
        if self.tokenizer.mask_token_id is None and "blank_token" not in model.overrides:
            for token in self._blank_tokens():
                if text_facts.is_only_a_vector(model, batch, self._blanked(batch, token)):
                    facts["blank_token"] = token
                    break
        if output.ndim == 3 and "decoder_input_ids" not in batch.inputs:
            facts["extra_positions"] = max(0, output.shape[1] - batch.inputs[batch.main].shape[1])
        if example is not None:
            if isinstance(self._read(example), tuple):
                text_facts.require_own_tokens(model, self.tokenizer)
            if self._has_targets and model.generates and "decoder_start" not in model.overrides:
                self._require_right_decoder_start(model, example)
            if model.facts.task == "score" and self._n_first(example):
                facts["task"] = "similarity"
        return facts

    def _require_right_decoder_start(self, model: Model, example: Any) -> None:
        """The decoder's input is the only one that is made here and not by the tokenizer."""
        content = self._read(example)
        if isinstance(content, Mapping) or len(content) < 2:
            return
        fields = self._tokenize(content[:1]).fields | {
            "labels": self._tokenize(content[1:], as_target=True).ids
        }
        theirs = model.output_or_none(Batch.of({name: torch.tensor([row]) for name, row in fields.items()}))
        ours = model.output_or_none(Batch.of(self.encode([example])))
        if theirs is not None and ours is not None and not outputs_agree(ours, theirs, model.rounding):
            raise ValueError(
                "The model gives other logits here than on its tokenizer's own encoding, so its decoder starts in "
                'another way. Pass facts={"decoder_start": token_id}, or examples with their own decoder_input_ids.'
            )

    def layer_facts(self, hook_point: HookPoint, batch: Batch | None) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if self._facts.decoder_start is not None:
            with_targets = replace(self._facts, decoder_start=self._generation_start)
            plain = self._with(split_into_words=False, _facts=with_targets)
            short, long = (Batch.of(plain.encode([("a b c d", target)])) for target in ("a", "a b"))
            with Attempt():  # A head that reads the source's end needs equal lengths.
                facts["in_decoder"] = hook_point.read(short)[0].shape != hook_point.read(long)[0].shape
        if batch is None or hook_point.ndim != 3:
            return facts
        ids, n_positions = batch.inputs[batch.main], hook_point.read(batch)[0].shape[1]
        tokens = self._is_word(*self._ids_and_mask(batch))[0].nonzero()[:, 0].tolist()
        if tokens and ids.shape[1] < n_positions != batch.inputs.get("decoder_input_ids", ids).shape[1]:
            facts["extra_positions"] = text_facts.count_extra_positions(
                hook_point, batch, [tokens[0], tokens[-1]]
            )
        return facts
