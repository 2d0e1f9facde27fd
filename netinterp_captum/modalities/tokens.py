"""From strings, pairs, chats and token ids to a Hugging Face model's inputs."""

import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.nn import functional

from ..base.text import well_formed
from ..data.batch import Batch
from ..data.columns import is_array, with_arrays
from ..data.intake import Intake
from ..model.facts import ModelFacts
from . import text_models
from .base import Modality
from .chats import Rendered, is_message, rendered
from .records import texts_of

_tokenizing = threading.Lock()  # A fast tokenizer keeps its limit as state, which each call sets.

T = TypeVar("T")
Tokens = dict[str, list[int]]
# What a model takes only to compute its loss.
TARGETS = ("labels", "start_positions", "end_positions", "next_sentence_label", "sentence_order_label")


@dataclass(frozen=True, eq=False)
class Tokenized(Modality):
    """The part of ``Text`` that encodes."""

    tokenizer: Any = field(repr=False)
    _: KW_ONLY
    max_length: int | None = None
    split_into_words: bool = False
    _facts: ModelFacts = field(default=ModelFacts(), repr=False)
    _model_pad_id: int | None = field(default=None, repr=False)
    _last_position: int | None = field(default=None, repr=False)
    _generation_start: int = field(default=0, repr=False)
    _intake: Intake = field(default=Intake(), repr=False)

    remembered = ("max_length", "split_into_words")

    def __post_init__(self) -> None:
        if not all(hasattr(self.tokenizer, name) for name in ("all_special_ids", "decode", "__call__")):
            raise TypeError(
                f"Text needs a Hugging Face tokenizer, not a {type(self.tokenizer).__name__}. Load one "
                "with AutoTokenizer.from_pretrained, or subclass Modality for a tokenizer of your own."
            )

    def _padded(self, batch: Batch) -> Batch:
        names = self._facts.arguments or {name: name for name in batch.kwargs}
        fill = {"input_ids": self._pad_id, "decoder_input_ids": self._pad_id, "padding_mask": True}
        fills = {key: fill.get(name, 0) for name, key in names.items() if name != "lengths"}
        return batch.with_inputs(
            {
                key: functional.pad(x, (0, 3), value=fills[key])
                for key, x in batch.inputs.items()
                if key in fills
            }
        )

    def may_pad(self) -> bool:
        return self._facts.padding_side == "right"

    @property
    def _limit(self) -> int:
        own = self._facts.max_length or min(self.tokenizer.model_max_length, text_models.NO_LIMIT)
        return int(min(self.max_length, self._last_position or self.max_length) if self.max_length else own)

    @property
    def _pad_id(self) -> int:
        choices = (self._model_pad_id, self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return next(choice for choice in choices if isinstance(choice, int) and choice >= 0)

    @property
    def _has_targets(self) -> bool:
        return self._facts.decoder_start not in (None, "own")

    def _parts(self, example: Any) -> tuple[str, ...] | Tokens:
        """One or two strings, or the example's tokens."""
        if isinstance(example, list | tuple) and example and all(map(is_message, example)):
            example = {"messages": example}
        if isinstance(example, Mapping) and "messages" in example and "input_ids" not in example:
            return (rendered(self.tokenizer, example),)
        if is_message(example):
            raise TypeError(
                "An example is a whole chat, not one message. Pass a list of chats, as in [messages]."
            )
        if isinstance(example, Mapping):
            if "input_ids" in example:
                fields = (key for key in example if key.endswith(("_ids", "attention_mask")))
                tokens = {key: torch.as_tensor(example[key]).tolist() for key in fields}
                arguments = self._facts.arguments
                passed = tokens if arguments is None else arguments.keys() & tokens
                self._require_passed(example, [*passed, *TARGETS])
                if self._has_targets and "labels" in example and "decoder_input_ids" not in tokens:
                    target = [
                        each for each in torch.as_tensor(example["labels"]).reshape(-1).tolist() if each >= 0
                    ]
                    tokens["decoder_input_ids"] = self._shifted(target)
                return tokens
            texts = texts_of(example)
            if len(texts) == 2 and all(isinstance(text, str) for text in texts):
                return tuple(map(well_formed, texts))
            example = texts[0] if len(texts) == 1 else texts
        if isinstance(example, str):
            return (well_formed(example),)
        if isinstance(example, tuple | list) and all(isinstance(part, str) for part in example):
            if self.split_into_words:
                return (well_formed(" ".join(example)),)
            if len(example) in (1, 2):
                return tuple(map(well_formed, example))
        elif isinstance(example, tuple) and len(example) <= 3 and all(map(is_array, with_arrays(example))):
            return self._parts(
                dict(zip(("input_ids", "attention_mask", "token_type_ids"), example, strict=False))
            )
        elif is_array(example) or (isinstance(example, list) and all(isinstance(x, int) for x in example)):
            return self._parts({"input_ids": example})
        raise TypeError(
            f"Text takes a string or a pair of strings, not {example!r:.60}. Drop missing values; for lists of "
            "words, use Text(tokenizer, split_into_words=True)."
        )

    def _shifted(self, target: list[int]) -> list[int]:
        """The decoder's input for a target."""
        *rest, last = target or [self._generation_start]
        return [start if isinstance(start := self._facts.decoder_start, int) else last, *rest]

    def lists_are_examples(self) -> bool:
        return self.split_into_words

    def labels_are_inputs(self) -> bool:
        return self._has_targets and self._facts.task == "sequence_to_sequence"

    def _keeps_end(self, parts: tuple[str, ...]) -> bool:
        """What a model continues or answers stands at the end of a prompt or a chat."""
        return self._intake.is_causal or self._facts.task == "next_token" or isinstance(parts[0], Rendered)

    def _kept(self, ids: Sequence[int], values: Sequence[T]) -> list[T]:
        """The ``values`` at the last tokens that fit, and at a start token, on which models rely."""
        if len(ids) <= self._limit:
            return list(values)
        n_start = int(
            self._limit > 1 and ids[0] in (self.tokenizer.bos_token_id, self.tokenizer.cls_token_id)
        )
        return [*values[:n_start], *values[len(ids) - self._limit + n_start :]]

    def _tokenize(self, parts: tuple[str, ...], as_target: bool = False, whole: bool = False) -> Any:
        """The tokenizer's encoding. One that keeps its end is left whole, for :meth:`_kept` to cut."""
        text = (
            {"text_target": parts[0]} if as_target else dict(zip(("text", "text_pair"), parts, strict=False))
        )
        start = self.tokenizer.bos_token
        is_marked = isinstance(parts[0], Rendered) or (
            len(parts) == 1 and self._only_adds_a_start and parts[0].startswith(start)
        )
        whole = whole or self._keeps_end(parts)
        cut = {"verbose": False} if whole else {"truncation": True, "max_length": self._limit}
        with _tokenizing:
            return self.tokenizer(**text, **cut, add_special_tokens=not is_marked)

    @cached_property
    def _only_adds_a_start(self) -> bool:
        with _tokenizing:
            return bool(self.tokenizer("")["input_ids"] == [self.tokenizer.bos_token_id])

    def _tokens(self, example: Any) -> tuple[Tokens, bool]:
        """The example's model inputs, and whether it was cut."""
        parts, start, is_cut = self._parts(example), self._facts.decoder_start, False

        def tokenized(texts: tuple[str, ...], as_target: bool = False) -> Tokens:
            nonlocal is_cut
            found = dict(self._tokenize(texts, as_target))
            if len(found["input_ids"]) > self._limit:
                is_cut = True
                return {key: self._kept(found["input_ids"], values) for key, values in found.items()}
            if len(found["input_ids"]) == self._limit:
                is_cut |= len(self._tokenize(texts, as_target, whole=True)["input_ids"]) > self._limit
            return found

        if isinstance(parts, dict):
            tokens = parts
        else:
            tokens = tokenized(parts[:1] if self._has_targets else parts)
            if self._has_targets and len(parts) == 2:
                tokens["decoder_input_ids"] = self._shifted(tokenized(parts[1:], as_target=True)["input_ids"])
        # Ids that come without a mask may be padded already.
        padding = {self.tokenizer.pad_token_id} - {self.tokenizer.eos_token_id}
        tokens.setdefault("attention_mask", [int(token not in padding) for token in tokens["input_ids"]])
        if self._has_targets:
            tokens.setdefault(
                "decoder_input_ids", [start if isinstance(start, int) else self._generation_start]
            )
            tokens.setdefault("decoder_attention_mask", [1] * len(tokens["decoder_input_ids"]))
        return tokens, is_cut

    def encode(self, examples: Sequence[Any]) -> Any:
        rows, cut = zip(*map(self._tokens, examples), strict=True)
        if any(cut):
            warnings.warn(
                f"Some texts are longer than {self._limit} tokens, and were truncated. A chat or a causal "
                "model's prompt keeps its end. Split the texts to have all of them read.",
                stacklevel=2,
            )
        if any(row.keys() != rows[0].keys() for row in rows):
            fields = sorted({key for row in rows for key in row if not all(key in other for other in rows)})
            raise ValueError(
                f"Only some of the examples have the fields {fields}. Give them to all or to none."
            )
        inputs = {}
        for key in rows[0]:
            # Always on the right, so that a token's position does not depend on its batch.
            length, fill = max(1, *(len(row[key]) for row in rows)), self._pad_id if "input_ids" in key else 0
            inputs[key] = torch.tensor([row[key] + [fill] * (length - len(row[key])) for row in rows])
        if not self.may_pad() and len(set(map(self._size, rows))) > 1:
            warnings.warn(
                "The model takes no attention mask or does not honour it, so padding may change its results. Pass "
                "texts of one length, or one at a time.",
                stacklevel=2,
            )
        return text_models.named(self._intake.with_positions(inputs), self._facts.arguments)

    def _size(self, tokens: Tokens) -> int:
        """The source's length. Where nothing may be padded, it tells targets' lengths apart too."""
        target = 0 if self.may_pad() else len(tokens.get("decoder_input_ids", ()))
        return len(tokens["input_ids"]) + target * text_models.NO_LIMIT

    def lengths(self, examples: Iterable[Any]) -> list[int]:
        return [self._size(self._tokens(example)[0]) for example in examples]
