"""Whether a language model still writes well while a layer is edited."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from ..data.batch import Batch
from ..explain.continuation import ContinuedPrompt
from ..explain.games import seeded
from ..fitting.fit import Fit
from ..modalities import Text
from ..model.hook_point import Edit, editing
from ..model.model import Model
from ..model.outputs import output_tensor

N_TEXTS, N_TOKENS = 16, 24
# Every setting is given, since a model's own repetition penalty would hide what is measured.
SAMPLING = {"do_sample": True, "top_k": 20, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}
SAMPLING |= {"no_repeat_ngram_size": 0, "num_beams": 1, "num_return_sequences": 1}
MAX_PERPLEXITY_RATIO, MAX_MORE_REPETITION = 2.5, 0.1


@dataclass(frozen=True)
class Fluency:
    """Some sampled texts' ``perplexity`` under the unedited model, their ``repetition``, and the first ``text``.

    The repetition is the share of tokens that already stood earlier in the same text. White space counts for
    neither measure, since small models often end a text with one empty line after another.
    """

    perplexity: float
    repetition: float
    text: str

    def is_near(self, unedited: "Fluency") -> bool:
        """Perplexity alone would pass a text that repeats one word, which a model finds very likely."""
        return (
            self.perplexity <= MAX_PERPLEXITY_RATIO * unedited.perplexity
            and self.repetition <= unedited.repetition + MAX_MORE_REPETITION
        )


def can_sample(fit: Fit) -> bool:
    model = fit.hook_point.model
    return isinstance(fit.modality, Text) and model.facts.generates_tokens and model.generates


def _sampled(model: Model, text: Text, prompts: list[Any]) -> list[ContinuedPrompt]:
    """The prompts with what the model writes after them, up to its end token."""
    core: Any = model.core
    n_tokens = min(N_TOKENS, text.limit // 2)
    room = text.limit - (0 if model.is_encoder_decoder else n_tokens)
    rows = []
    for fields, _ in map(text.fields, prompts):
        attended = zip(fields["input_ids"], fields["attention_mask"], strict=True)
        rows.append([token for token, is_read in attended if is_read][-room:])
    width, side = max(map(len, rows)), 1 if model.is_encoder_decoder else -1

    def padded(row: list[int], fill: int) -> list[int]:
        return (row[::side] + [fill] * (width - len(row)))[::side]

    inputs = {
        "input_ids": torch.tensor([padded(row, text.pad_id) for row in rows]),
        "attention_mask": torch.tensor([padded([1] * len(row), 0) for row in rows]),
    }
    options = {"max_new_tokens": n_tokens, "pad_token_id": text.pad_id, "return_dict_in_generate": False}
    with seeded(0):
        sequences = Model(core.generate)(Batch.of(inputs | SAMPLING | options)).tolist()
    ends = core.generation_config.eos_token_id
    ends, continued = ends if isinstance(ends, list) else [ends], []
    for prompt, row, sequence in zip(prompts, rows, sequences, strict=True):
        fields, tokens = {"input_ids": row}, sequence[width:]
        if model.is_encoder_decoder:
            fields["decoder_input_ids"], tokens = sequence[:1], sequence[1:]
        length = next((place + 1 for place, token in enumerate(tokens) if token in ends), len(tokens))
        continued.append(ContinuedPrompt(prompt, fields, tokens[:length]))
    return continued


@torch.no_grad()
def fluency(fit: Fit, prompts: list[Any], edit: Edit) -> Fluency:
    """Of texts that are sampled with the layer edited. The seed is always the same."""
    model, text = fit.hook_point.model, fit.modality
    assert isinstance(text, Text)
    with editing({fit.hook_point: edit}):
        texts = _sampled(model, text, list(islice(cycle(prompts), N_TEXTS)))
    losses, n_distinct = [], 0
    for written in texts:
        scores = output_tensor(model(Batch.of(text.encode([written.record()]))))[:, -len(written.tokens) :]
        pairs = zip(written.tokens, written.log_probabilities(scores)[0].tolist(), strict=True)
        counted = [pair for pair in pairs if not text.tokenizer.decode([pair[0]]).isspace()]
        losses += [-log_probability for _, log_probability in counted]
        n_distinct += len({token for token, _ in counted})
    first = text.tokenizer.decode(texts[0].tokens, skip_special_tokens=True)
    if not losses:
        return Fluency(np.nan, np.nan, first)
    return Fluency(float(np.exp(np.mean(losses))), 1 - n_distinct / len(losses), first)
