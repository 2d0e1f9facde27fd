"""Texts for Hugging Face models.

An example takes one path: ``read_example`` finds its texts, ``tokenize`` makes tokens of them, and
``Text.encode`` pads those and names them as the model's arguments. Words come from the same tokens.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ..base.failures import Attempt
from ..base.roles import FIRST, ORDINARY, PADDING
from ..data.batch import Batch
from ..model.facts import ModelFacts
from ..model.hook_point import HookPoint
from ..model.model import Model
from ..model.outputs import outputs_agree
from ..units.excerpts import Excerpt
from . import text_facts
from .base import SEPARATOR, Features, Modality
from .text_examples import Chat, Texts, read_example
from .tokens import TokenCache, Tokens, tokenize
from .words import Words

VIRTUAL = 2**40  # The role of positions that no token stands behind.
PLAIN_BLANKS = ("_", "...", ".")  # For a model to which every special token means something.
# What a model takes only to compute its loss.
LOSS_FIELDS = ("labels", "start_positions", "end_positions", "next_sentence_label", "sentence_order_label")


@dataclass(frozen=True, eq=False)
class Text(Modality):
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

    def for_fitted_data(self) -> "Text":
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
