"""From texts to a Hugging Face model's inputs, and from those inputs to the layer's positions.

An example takes one path: ``read_example`` finds its texts, ``tokenize`` makes tokens of them, and ``encode`` pads
those and names them as the model's arguments.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ..base.roles import FIRST, ORDINARY, PADDING
from ..data.batch import Batch
from ..model.facts import ModelFacts
from . import text_facts
from .base import Modality
from .text_examples import Chat, Texts, read_example
from .tokens import TokenCache, Tokens, tokenize

VIRTUAL = 2**40  # The role of positions that no token stands behind.
PLAIN_BLANKS = ("_", "...", ".")  # For a model to which every special token means something.
# What a model takes only to compute its loss.
LOSS_FIELDS = ("labels", "start_positions", "end_positions", "next_sentence_label", "sentence_order_label")


@dataclass(frozen=True, eq=False)
class TextEncoding(Modality):
    """The part of :class:`Text` that deals in tokens, and knows nothing of words."""

    tokenizer: Any = field(repr=False)
    _: KW_ONLY
    max_length: int | None = None
    split_into_words: bool = False

    remembered = ("max_length", "split_into_words")
    # What bind() learns of the model.
    _facts = ModelFacts()
    _generation_start = 0
    _model_pad_id: ClassVar[int | None] = None
    _last_position: ClassVar[int | None] = None
    _cached_tokens: ClassVar[TokenCache[Tokens] | None] = None

    def __post_init__(self) -> None:
        if not all(hasattr(self.tokenizer, name) for name in ("all_special_ids", "decode", "__call__")):
            raise TypeError(
                f"Text needs a Hugging Face tokenizer, not a {type(self.tokenizer).__name__}. Load one "
                "with AutoTokenizer.from_pretrained, or subclass Modality for a tokenizer of your own."
            )

    # From an example to the model's inputs.

    @property
    def limit(self) -> int:
        if self.max_length:
            return int(min(self.max_length, self._last_position or self.max_length))
        return int(self._facts.max_length or min(self.tokenizer.model_max_length, text_facts.NO_LIMIT))

    @property
    def pad_id(self) -> int:
        choices = (self._model_pad_id, self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return next(choice for choice in choices if isinstance(choice, int) and choice >= 0)

    @property
    def _has_targets(self) -> bool:
        """Whether the model has a decoder whose input is made here."""
        return self._facts.decoder_start not in (None, "own")

    @property
    def _reads_first_text(self) -> bool:
        """Whether a pair's second text is a target, which does not join the first in the model's input."""
        return self._has_targets or self._facts.task == "embedding"

    def compared_texts(self, example: Any) -> Texts:
        """The two texts of a pair, if the model embeds each on its own. Otherwise there are none."""
        content = self._read(example) if self._reads_first_text and not self._has_targets else ()
        return content if isinstance(content, tuple) and len(content) == 2 else ()

    def _read(self, example: Any) -> Texts | Mapping[str, Any]:
        return read_example(example, self.tokenizer, self.split_into_words)

    def _tokenize(self, texts: Texts, as_target: bool = False) -> Tokens:
        cache, key = self._cached_tokens, (texts, type(texts[0]), as_target)
        tokens = None if cache is None else cache.get(key)
        if tokens is None:
            # What a model continues or answers stands at the end of a prompt or a chat.
            keep_end = (
                self._intake.is_causal or self._facts.task == "next_token" or isinstance(texts[0], Chat)
            )
            tokens = tokenize(self.tokenizer, texts, self.limit, keep_end, as_target)
            if cache is not None:
                cache.keep(key, tokens, len(tokens.ids))
        return tokens

    def for_fitted_data(self) -> "TextEncoding":
        """A fit asks for each text's length, and then for its inputs. Later calls must see a changed tokenizer."""
        return self._with(_cached_tokens=TokenCache())

    def _tokens(self, content: Texts | Mapping[str, Any]) -> tuple[Tokens, Tokens | None]:
        """What the model reads of an example's content, and what its decoder reads if it has one."""
        target = None
        if isinstance(content, Mapping):
            names = (name for name in content if name.endswith(("_ids", "attention_mask")))
            source = Tokens({name: torch.as_tensor(content[name]).tolist() for name in names})
            passed = source.fields.keys() & (self._facts.arguments or source.fields)
            self._require_passed(content, [*passed, *LOSS_FIELDS])
            if self._has_targets and "decoder_input_ids" in source.fields:
                return source, Tokens({"input_ids": source.fields["decoder_input_ids"]})
            if self._has_targets and "labels" in content:
                labels = torch.as_tensor(content["labels"])
                target = Tokens({"input_ids": labels[labels >= 0].tolist()})
        else:
            source = self._tokenize(content[:1] if self._reads_first_text else content)
            if self._has_targets and len(content) == 2:
                target = self._tokenize(content[1:], as_target=True)

        start = self._facts.decoder_start
        if not self._has_targets:
            return source, source.shifted(self._generation_start) if start == "own" else None
        target = target or Tokens({"input_ids": []}, source.text, None if source.pieces is None else [])
        if not isinstance(start, int):
            start = target.ids[-1] if target.ids else self._generation_start
        return source, target.shifted(start)

    def fields(self, example: Any) -> tuple[dict[str, list[int]], bool]:
        """The example's row of each of the model's inputs, and whether it was cut."""
        source, decoder = self._tokens(self._read(example))
        fields = dict(source.fields)
        if "attention_mask" not in fields:  # Ids that come without a mask may be padded already.
            padding = {self.tokenizer.pad_token_id} - {self.tokenizer.eos_token_id}
            fields["attention_mask"] = [int(token not in padding) for token in source.ids]
        if decoder is not None and self._has_targets:
            fields["decoder_input_ids"] = decoder.ids
            fields.setdefault("decoder_attention_mask", [1] * len(decoder.ids))
        return fields, source.is_cut or (decoder is not None and decoder.is_cut)

    def encode(self, examples: Sequence[Any]) -> Any:
        if any(map(self.compared_texts, examples)):
            raise ValueError(
                "An embedding model reads one text at a time, so this call has no result for a pair. Pass the texts "
                "separately. For their cosine, explain the pair, or pass one text with the other as its target."
            )
        rows, are_cut = zip(*map(self.fields, examples), strict=True)
        if any(are_cut):
            warnings.warn(
                f"Some texts are longer than {self.limit} tokens, and were truncated. A chat or a causal "
                "model's prompt keeps its end. Split the texts to have all of them read.",
                stacklevel=2,
            )
        uneven = sorted({name for row in rows for name in row.keys() ^ rows[0].keys()})
        if uneven:
            raise ValueError(
                f"Only some of the examples have the fields {uneven}. Give them to all or to none."
            )
        if not self.may_pad() and len(set(map(self._length, rows))) > 1:
            warnings.warn(
                "The model takes no attention mask or does not honour it, so padding may change its results. Pass "
                "texts of one length, or one at a time.",
                stacklevel=2,
            )
        inputs = {}
        for name in rows[0]:
            # Always on the right, so that a token's position does not depend on its batch.
            length = max(1, *(len(row[name]) for row in rows))
            fill = self.pad_id if "input_ids" in name else 0
            inputs[name] = torch.tensor([row[name] + [fill] * (length - len(row[name])) for row in rows])
        return text_facts.as_arguments(self._intake.with_positions(inputs), self._facts.arguments)

    def _length(self, fields: dict[str, list[int]]) -> int:
        """The source's length. Where nothing may be padded, it tells targets' lengths apart too."""
        target = 0 if self.may_pad() else len(fields.get("decoder_input_ids", ()))
        return len(fields["input_ids"]) + target * text_facts.NO_LIMIT

    def lengths(self, examples: Iterable[Any]) -> list[int]:
        return [self._length(self.fields(example)[0]) for example in examples]

    def may_pad(self) -> bool:
        return self._facts.padding_side == "right"

    def lists_are_examples(self) -> bool:
        return self.split_into_words

    def labels_are_inputs(self) -> bool:
        return self._has_targets and self._facts.task == "sequence_to_sequence"

    # From a batch to the layer's positions.

    @cached_property
    def _special_ids(self) -> set[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        marked = {*self.tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)}
        return marked - ({self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id})

    @property
    def _n_extra(self) -> int:
        """How many of the layer's positions stand before the first token."""
        return 0 if self._facts.in_decoder else self._facts.extra_positions or 0

    def _ids_and_mask(self, batch: Batch, decoder: bool = False) -> tuple[Tensor, Tensor]:
        """The source's ids or the decoder's, and which of them are not padding."""
        if decoder and self._has_targets:
            return batch.inputs["decoder_input_ids"], batch.inputs["decoder_attention_mask"].bool()
        ids, keys = batch.inputs[batch.main], self._facts.arguments or {}
        if keys.get("padding_mask") in batch.inputs:
            attended = ~batch.inputs[keys["padding_mask"]].bool()
        else:
            attended = batch.inputs.get(keys.get("attention_mask", "attention_mask"))
        if attended is None:
            is_only_an_end = self.pad_id == self.tokenizer.eos_token_id and not self.may_pad()
            attended = (ids != self.pad_id) | is_only_an_end
        if decoder:
            ids = functional.pad(ids[:, :-1], (1, 0), value=self._generation_start)
        return ids, attended.bool()

    def _is_word(self, ids: Tensor, attended: Tensor) -> Tensor:
        return attended & ~torch.isin(ids, ids.new_tensor(sorted(self._special_ids)))

    def _on_grid(self, values: Tensor, grid: tuple[int, ...], before: int, after: int) -> Tensor:
        """With the layer's extra positions in front, and any padding that the model adds behind."""
        spare = grid[0] - self._n_extra - values.shape[1] if len(grid) == 1 else -1
        if spare < 0 or self._facts.extra_positions is None:
            return values
        values = functional.pad(values, (self._n_extra, 0), value=before)
        return functional.pad(values, (0, spare), value=after)

    def mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor:
        ids, attended = self._ids_and_mask(batch, self._facts.in_decoder)
        is_word = self._is_word(ids, attended)
        if self._facts.in_decoder:
            if attended.shape[1] == 1:
                warnings.warn(
                    "The layer is in the decoder, which sees only its start token. Pass pairs of strings, (source, "
                    "target), to study it on the target's words.",
                    stacklevel=2,
                )
            is_word[:, 0] = attended.sum(1) == 1  # Without a target, the start token is all there is.
        return self._on_grid(is_word, grid, False, False)

    def roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor:
        ids, attended = self._ids_and_mask(batch, self._facts.in_decoder)
        roles = torch.where(self._is_word(ids, attended), ORDINARY, ids.long() + 1)
        roles = roles.masked_fill((attended.cumsum(1) == 1) & (roles == ORDINARY), FIRST)
        return self._on_grid(roles.masked_fill(~attended, PADDING), grid, VIRTUAL, PADDING)

    def _blank_tokens(self) -> list[int]:
        """Tokens that could stand for a removed word, best first."""
        special = (self.tokenizer.mask_token_id, self.tokenizer.unk_token_id, self.tokenizer.pad_token_id)
        plain = (self.tokenizer(text, add_special_tokens=False)["input_ids"] for text in PLAIN_BLANKS)
        tokens = [*(token for token in special if token is not None), *(ids[-1] for ids in plain if ids), 0]
        return list(dict.fromkeys(tokens))

    def _blanked(self, batch: Batch, token: int) -> Tensor:
        return batch.inputs[batch.main].masked_fill(self._is_word(*self._ids_and_mask(batch)), token)

    def blank(self, batch: Batch) -> Tensor:
        token = self._facts.blank_token
        return self._blanked(batch, self._blank_tokens()[0] if token is None else token)
