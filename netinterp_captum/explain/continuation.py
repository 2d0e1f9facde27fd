"""``Continuation``, and the tokens that a language model reads and writes for one."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..modalities import Modality, Text
from ..modalities.text_examples import read_example
from ..model.model import Model
from ..model.outputs import output_tensor
from .forward_pass import ForwardPass
from .targets import Target, following_ids
from .tasks import Margin

LONGEST_NAME = 60


@dataclass(frozen=True)
class Continuation:
    """The tokens that a language model writes after a prompt, or that an encoder-decoder model writes for it.

    ``explain`` then accounts for each token. To any other function it is the log-probability of all of them.

    Args:
        text: The continuation, with any leading space. The default is the second text of a pair, or the answer
            that ends a chat. Without one, the model generates greedily.
        max_new_tokens: The most tokens that are generated.

    Example:
        >>> (why,) = language_concepts.explain(["the film is"], Continuation(" not bad"))
        >>> why.tokens, why.to_dataframe().index.tolist(), why.ledgers[1].target
        (['not', 'bad'], ['the', 'film', 'is'], "token 'bad'")
    """

    text: str | None = None
    _: KW_ONLY
    max_new_tokens: int = 20

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None):
            raise TypeError(
                f"Continuation takes one string, not {self.text!r:.60}. Pass a list with a Continuation for each "
                "prompt, or set the length with max_new_tokens=."
            )
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")


@dataclass(frozen=True, eq=False)
class ContinuedPrompt:
    """A prompt and the tokens that follow it. As a target, it is the log-probability of those tokens.

    Attributes:
        prompt: The example without its continuation.
        fields: The prompt's tokenised record. An encoder-decoder model's has the decoder's first ids too.
    """

    prompt: Any
    fields: dict[str, list[int]]
    tokens: list[int]

    def record(self, n_written: int = -1) -> dict[str, list[int]]:
        """What the model reads once it has written so many tokens. By default, that is all but the last."""
        written, record = self.tokens[:n_written], dict(self.fields)
        if "decoder_input_ids" in record:
            return record | {"decoder_input_ids": record["decoder_input_ids"] + written}
        for name, row in self.fields.items():
            step = int(name == "position_ids")
            record[name] = row + [row[-1] + step * (1 + n) for n in range(len(written))]
        return record | {"input_ids": self.fields["input_ids"] + written}

    def keeping(self, kept: Sequence[bool]) -> "ContinuedPrompt":
        """With only these of the prompt's tokens, which close up."""
        fields = {
            name: row if name == "decoder_input_ids" else list(compress(row, kept))
            for name, row in self.fields.items()
        }
        if "position_ids" in fields:
            fields["position_ids"] = self.fields["position_ids"][: sum(kept)]
        return replace(self, fields=fields)

    def logits(self, model: Model, output: Any) -> Tensor:
        """``(rows, tokens, vocabulary)``, from an output that ends where the model writes the last token."""
        return model.facts.logits(at_least_float32(output_tensor(output)[:, -len(self.tokens) :]))

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """``(rows, tokens)``."""
        return logits.log_softmax(-1)[:, range(len(self.tokens)), self.tokens]

    def resolve(self, forward_pass: ForwardPass) -> Target:
        model, end = forward_pass.model, forward_pass.logits.shape[1]

        def written(output: Any) -> Tensor:
            """Padding may follow the text, and the model may have been asked for the written positions alone."""
            return self.logits(model, output_tensor(output)[:, :end])

        def total(output: Any, batch: Batch) -> Tensor:
            return self.log_probabilities(written(output)).sum(1)

        def are_on_top(output: Any, batch: Batch) -> Tensor:
            best = written(output).argmax(-1)
            return best == best.new_tensor(self.tokens)

        if len(self.tokens) == 1:
            return Target(forward_pass.token_name(self.tokens[0]), total, are_on_top)
        text = forward_pass.tokenizer.decode(self.tokens)
        name = text if len(text) <= LONGEST_NAME else text[:LONGEST_NAME] + "…"
        return Target(f"the continuation {name!r}", total, are_on_top)


def _split(text: Text, example: Any) -> tuple[Any, str | None]:
    """The prompt, and the continuation that the example holds: a pair's second text, or a chat's last answer."""
    content = read_example(example, text.tokenizer, text.split_into_words)
    if isinstance(content, Mapping):
        return example, None
    if len(content) == 2:
        return content[0], content[1]
    record = example if isinstance(example, Mapping) else {"messages": example}
    messages = list(record.get("messages", ()))
    is_answered = (
        len(messages) > 1 and isinstance(messages[-1], Mapping) and messages[-1]["role"] == "assistant"
    )
    is_open = (record.get("chat_template_kwargs") or {}).get("continue_final_message")
    if is_answered and not is_open and isinstance(messages[-1].get("content"), str):
        return {**record, "messages": messages[:-1]}, messages[-1]["content"]
    return example, None


def _given(text: Text, start: ContinuedPrompt, continuation: str) -> ContinuedPrompt:
    tokenizer, fields = text.tokenizer, start.fields
    if "decoder_input_ids" in fields:
        tokens = tokenizer(text_target=continuation, add_special_tokens=False)["input_ids"]
        labels = tokenizer(text_target=continuation)["input_ids"]
        # What the tokenizer puts before a target, such as a language's code, is read and not explained.
        n_leading = labels.index(tokens[0]) if tokens else 0
        decoder = text.fields({"input_ids": fields["input_ids"], "labels": labels})[0]["decoder_input_ids"]
        fields = fields | {"decoder_input_ids": decoder[: 1 + n_leading]}
    else:
        tokens = following_ids(tokenizer, continuation)
    if not tokens:
        raise ValueError(f"The continuation {continuation!r} has no tokens. Pass a text, or Continuation().")
    if tokenizer.unk_token_id in tokens and tokenizer.unk_token not in continuation:
        raise ValueError(
            f"The vocabulary cannot write {continuation!r}: it becomes {tokenizer.decode(tokens)!r}."
        )
    return ContinuedPrompt(start.prompt, fields, tokens)


@torch.no_grad()
def _generated(model: Model, text: Text, start: ContinuedPrompt, limit: int, extra: Any) -> ContinuedPrompt:
    """A Hugging Face model writes as its own ``generate`` does. Any other takes its top token at each step."""
    core: Any = model.core
    is_called_directly = model.function is model.core
    if model.generates and is_called_directly and not extra:
        names = start.fields.keys() & model.parameter_names
        inputs = {name: torch.tensor([start.fields[name]]) for name in names}
        n_read = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": limit}
        quiet = {"pad_token_id": text.tokenizer.pad_token_id or 0, "return_dict_in_generate": False}
        output = Model(core.generate)(Batch.of(inputs | greedy | quiet))
        return replace(start, tokens=output[0, n_read:].tolist())
    tokens: list[int] = []
    while len(tokens) < limit and text.tokenizer.eos_token_id not in tokens:
        record = replace(start, tokens=tokens).record(len(tokens))
        tokens.append(int(output_tensor(model(Batch.of(text.encode([record]), extra)))[0, -1].argmax()))
    return replace(start, tokens=tokens)


def _require_room(model: Model, start: ContinuedPrompt, n_tokens: int) -> None:
    n_read, limit = (
        len(start.fields.get("decoder_input_ids", start.fields["input_ids"])),
        model.facts.max_length,
    )
    if limit and n_read + n_tokens - 1 > limit:
        raise ValueError(
            f"The model reads at most {limit} tokens, too few to write {n_tokens} after {n_read}. Shorten the "
            "prompt or the continuation, or lower max_new_tokens."
        )


def continued_prompt(
    model: Model, text: Modality, example: Any, target: Any, extra: tuple[Any, ...] = ()
) -> ContinuedPrompt | None:
    """The continuation that a target asks for, if it does.

    A string of several tokens is one. So is the default target of an example that holds a continuation.
    """
    if not (isinstance(text, Text) and model.facts.generates_tokens):
        if isinstance(target, Continuation):
            raise ValueError(
                "Continuation needs the Text modality and a model that writes tokens, but this is "
                f"{type(text).__name__} and the task is {model.facts.task!r}. Load the model with "
                "AutoModelForCausalLM or AutoModelForSeq2SeqLM, or pass another target."
            )
        return None
    if isinstance(target, str) and len(following_ids(text.tokenizer, target)) > 1:
        target = Continuation(target)
    if not isinstance(target, Continuation | Margin | None):
        return None
    prompt, held = _split(text, example)
    if not isinstance(target, Continuation):
        if not held:
            return None
        target = Continuation()
    if held is not None and target.text is not None:
        raise ValueError(
            f"The example holds the continuation {held!r:.40}, and the target is {target.text!r:.40}. Pass one."
        )

    text.encode([prompt])  # This warns of a prompt that is cut.
    fields = text.fields(prompt)[0]
    fields.pop("decoder_attention_mask", None)
    attended = fields["attention_mask"]
    if not any(attended):
        raise ValueError("The prompt has no tokens. Pass some text, or the tokenizer's start token.")
    if not all(attended):  # A continuation follows the text, and not its padding.
        for name in fields.keys() - {"decoder_input_ids"}:
            fields[name] = [value for value, is_read in zip(fields[name], attended, strict=True) if is_read]
        prompt = fields
    start, given = ContinuedPrompt(prompt, fields, []), target.text if held is None else held
    if given is None:
        _require_room(model, start, target.max_new_tokens)
        return _generated(model, text, start, target.max_new_tokens, extra)
    continued = _given(text, start, given)
    _require_room(model, continued, len(continued.tokens))
    return continued
