"""Removing a word by putting a masked language model's substitute in its place."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch
from ..modalities import Modality, Text
from ..modalities.words import Words
from ..model.model import Model
from ..model.outputs import output_tensor
from .case import Case

CONTEXT = 24  # Words on each side.
N_CANDIDATES = 200
ROWS = 16
MAX_SPARE_TOKENS = 128  # Models pad their vocabularies to round sizes.


@dataclass(frozen=True, eq=False)
class _Filled(Modality):
    ids: Tensor

    def blank(self, batch: Batch) -> Tensor:
        return self.ids


@dataclass(frozen=True, eq=False)
class Substitutes:
    """A removal rule for :class:`Text`: a removed word becomes the likeliest other word in its context.

    Each word's substitute is chosen once, with its neighbours intact, so all methods see the same one. A word
    of several tokens becomes as many words of one token, which keeps every position where it was.

    The context is up to 24 words on each side. If none of the 200 likeliest candidates is a single token for the
    explained model, the blank stays.

    Args:
        model: A Hugging Face masked language model.
        tokenizer: Its tokenizer, if it is not that of the explained model.

    Example:
        >>> result = compare(concepts, ["not bad at all"], removal=Substitutes(masked_language_model))
    """

    model: Any = field(repr=False)
    tokenizer: Any = field(default=None, repr=False)

    def applied(self, case: Case) -> Case:
        text = case.removal
        if not isinstance(text, Text):
            raise ValueError(f"Substitutes replace words, and need Text, not {type(text).__name__}.")
        tokenizer = text.tokenizer if self.tokenizer is None else self.tokenizer
        if (
            tokenizer.mask_token is None
            or abs(tokenizer.vocab_size - self.model.config.vocab_size) > MAX_SPARE_TOKENS
        ):
            raise ValueError(
                "The tokenizer is not the masked language model's: it has no mask token, or another "
                "vocabulary. Pass that model's own, as in Substitutes(model, tokenizer)."
            )
        words, ids = text.words(case.example), text.blank(case.batch).clone()
        slots = [torch.nonzero(case.features.index == word)[:, 0].tolist() for word in range(case.n_features)]
        substitutes: list[list[str]] = [[] for _ in slots]
        for turn in range(max(map(len, slots), default=0)):
            pending = [word for word, places in enumerate(slots) if turn < len(places)]
            prompts = [_prompt(words, word, substitutes[word], tokenizer.mask_token) for word in pending]
            for word, candidates in zip(pending, self._candidates(prompts, tokenizer), strict=True):
                start, end = words.spans[word]
                space = " " if turn or words.text[start - 1 : start].isspace() else ""
                taken = {words.text[start:end].lower(), *map(str.lower, substitutes[word])}
                for candidate in (tokenizer.decode([token]).strip() for token in candidates):
                    tokens = text.tokenizer(space + candidate, add_special_tokens=False)["input_ids"]
                    is_new = candidate and candidate.lower() not in taken
                    if is_new and len(tokens) == 1 and tokens[0] not in text.tokenizer.all_special_ids:
                        ids[0, slots[word][turn]] = tokens[0]
                        substitutes[word].append(candidate)
                        break
        return replace(case, removal=_Filled(ids))

    @torch.no_grad()
    def _candidates(self, prompts: list[str], tokenizer: Any) -> list[list[int]]:
        """For each prompt, the likeliest tokens at its mask."""
        best = []
        for start in range(0, len(prompts), ROWS):
            encoded = tokenizer(prompts[start : start + ROWS], padding=True, return_tensors="pt")
            ids = encoded["input_ids"]
            logits = output_tensor(
                Model(self.model)(Batch.of({"input_ids": ids, "attention_mask": encoded["attention_mask"]}))
            )
            if logits.shape[2:] != (self.model.config.vocab_size,):
                raise ValueError(
                    f"The substitutes' model returns shape {tuple(logits.shape)}, not one logit for each "
                    "token of its vocabulary. Load it with AutoModelForMaskedLM."
                )
            at_mask = logits[torch.arange(len(ids)), (ids == tokenizer.mask_token_id).int().argmax(1)]
            best += at_mask.topk(min(N_CANDIDATES, logits.shape[2])).indices.tolist()
        return best


def _prompt(words: Words, word: int, substitutes: list[str], mask: str) -> str:
    first, last = max(0, word - CONTEXT), min(len(words.spans) - 1, word + CONTEXT)
    start, end = words.spans[word]
    before, after = words.text[words.spans[first][0] : start], words.text[end : words.spans[last][1]]
    return before.replace(mask, "") + " ".join([*substitutes, mask]) + after


def with_removal(cases: Iterable[Case], removal: Substitutes | None) -> Iterable[Case]:
    if not isinstance(removal, Substitutes | None):
        raise TypeError(f"removal must be Substitutes(masked_language_model), not {removal!r:.60}.")
    return cases if removal is None else map(removal.applied, cases)
