"""Running variants of one text on a causal model, without running again the tokens with which they all begin."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..base.failures import Attempt, call_model
from ..data.batch import Batch
from .model import Model, parameters_of
from .outputs import children_of, output_tensor, outputs_agree

CACHE_ARGUMENTS = ("cache", "past_key_values")  # transformers has had both names.
BY_TOKEN = ("input_ids", "token_type_ids", "position_ids")
N_TRIED = 3
CALL_IN_TOKENS = 32  # A call of the model costs about as much as this many more tokens in one.


def calls_by_start(starts: Mapping[int, int], max_rows: int) -> list[list[int]]:
    """Which variants share a call, given how many tokens each could skip. A call skips only as many as all can."""
    calls: list[list[int]] = []
    for variant in sorted(starts, key=starts.__getitem__, reverse=True):
        last = calls[-1] if calls else []
        if (
            0 < len(last) < max_rows
            and sum(starts[other] - starts[variant] for other in last) <= CALL_IN_TOKENS
        ):
            last.append(variant)
        else:
            calls.append([variant])
    return calls


@dataclass(frozen=True, eq=False)
class Prefix:
    """A Hugging Face model's cache of keys and values for one text, and the ``argument`` that takes it."""

    argument: str
    cache: Any
    length: int

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, batch: Batch) -> "Prefix | None":
        """For a batch of one text that has ``logits_to_keep``. None unless a trial gives the model's own output.

        The trial leaves out the text's last token, so a model that looks ahead fails it. So does one whose cache
        cannot be cut, as a recurrent state or a full sliding window cannot.
        """
        is_plain = model.function is model.core and not (batch.extra or model.quantised)
        others = batch.inputs.keys() - {*BY_TOKEN, "attention_mask"}
        if not is_plain or model.is_encoder_decoder or others != {"logits_to_keep"}:
            return None
        names = [name for name in CACHE_ARGUMENTS if name in parameters_of(model.function)]
        length = batch.inputs[batch.main].shape[1]
        if not names or length <= N_TRIED:
            return None
        with Attempt():
            output = model(batch.with_inputs({"use_cache": True, "logits_to_keep": N_TRIED}))
            cache = children_of(output).get(names[0])
            if not (hasattr(cache, "crop") and hasattr(cache, "batch_repeat_interleave")):
                return None
            prefix = cls(names[0], cache, length)
            shorter = batch.map(lambda ids: ids[:, :-1]).with_inputs({"logits_to_keep": N_TRIED - 1})
            again = output_tensor(model(prefix.skipped(shorter.repeat(2), length - N_TRIED)))
            if outputs_agree(again, output_tensor(output)[[0, 0], :-1], model.rounding):
                return prefix
        return None

    def skipped(self, batch: Batch, n_tokens: int) -> Batch:
        """A batch for one call, in which the cache stands for the first ``n_tokens``. They must be the text's own."""
        if n_tokens == 0:
            return batch
        cache = copy.deepcopy(self.cache)  # The call appends to it.
        call_model(cache.crop, n_tokens - self.length)
        call_model(cache.batch_repeat_interleave, len(batch))
        rest = {name: batch.inputs[name][:, n_tokens:] for name in BY_TOKEN if name in batch.inputs}
        return batch.with_inputs(dict([*rest.items(), (self.argument, cache), ("use_cache", True)]))
