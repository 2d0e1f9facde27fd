"""What a text model asks of its inputs: first from its signature and its configuration, then by trying it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..base.failures import Attempt, call_model
from ..data.batch import Batch, Key
from ..model.embedding import embedding_tables, replace_embeddings
from ..model.hook_point import HookPoint
from ..model.model import Model, parameters_of
from ..model.outputs import output_tensor, outputs_agree

HINTS = {"mask": "attention_mask", "type": "token_type_ids", "segment": "token_type_ids", "len": "lengths"}
FIELDS = ("attention_mask", "token_type_ids", "position_ids", "decoder_input_ids", "decoder_attention_mask")
NO_LIMIT = 1_000_000  # Tokenizers without a limit report an enormous one.

Arguments = Mapping[str, Key] | None  # As in ModelFacts.


def _guess_arguments(parameters: Mapping[str, inspect.Parameter]) -> dict[str, Key] | None:
    """The ids go first, and the other fields to the parameters whose names say so."""
    names = [name for name, x in parameters.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any and (not names or "input_ids" in names):
        return None
    arguments: dict[str, Key] = {"input_ids": "input_ids" if "input_ids" in names else 0}
    arguments |= {field: field for field in FIELDS if field in names or takes_any}
    for name in names[1:]:
        if name in arguments.values() or "head" in name or "decoder" in name:
            continue
        if "pad" not in name:
            for field in (field for hint, field in HINTS.items() if hint in name):
                arguments.setdefault(field, name)
        elif "mask" in name and "attention_mask" not in arguments:
            arguments.setdefault("padding_mask", name)
    return arguments


def as_arguments(fields: Mapping[str, Tensor], arguments: Arguments) -> Mapping[Any, Tensor]:
    """A tokenizer's fields as the model's arguments. In ``padding_mask`` true means padding."""
    if arguments is None:
        return fields
    attended = fields["attention_mask"]
    if "lengths" in arguments and (attended.long().diff() > 0).any():
        raise ValueError(
            "The model is told each text's length, so it would read the padding on the left and miss the text's end. "
            "Pad on the right, or pass the texts themselves."
        )
    fields = {**fields, "lengths": attended.sum(1), "padding_mask": attended == 0}
    return {key: fields[name] for name, key in arguments.items() if name in fields}


def _with_mask_polarity(model: Model, arguments: Arguments, ids: Tensor) -> Arguments:
    """A name such as ``mask`` does not say whether it marks the words or the padding, so both are tried."""
    opposite = {"attention_mask": "padding_mask", "padding_mask": "attention_mask"}
    if arguments is None or not set(opposite) & set(arguments) or "attention_mask" in arguments.values():
        return arguments

    def hides_padding(tried: Mapping[str, Key]) -> bool:
        def batch(tokens: Tensor) -> Batch:
            attended = (torch.arange(tokens.shape[1]) < ids.shape[1]).long()[None]
            fields = {"input_ids": tokens, "attention_mask": attended, "token_type_ids": 0 * tokens}
            return Batch.of(as_arguments(fields, tried)).repeat(2)

        alone = model.output_or_none(batch(ids))
        if alone is None or not alone.isfinite().all():
            return False
        return padding_changes_nothing(model, alone[:1], batch(ids.repeat(1, 2)))

    turned = {opposite.get(name, name): key for name, key in arguments.items()}
    return turned if not hides_padding(arguments) and hides_padding(turned) else arguments


def _embeddings(model: Model) -> dict[str, nn.Embedding]:
    modules = () if model.core is None else model.core.named_modules()
    return {name: module for name, module in modules if isinstance(module, nn.Embedding)}


def _max_length(model: Model) -> int | None:
    """A table of positions that has a padding row, as RoBERTa's does, counts from the row after it."""
    size = getattr(model.config, "max_position_embeddings", None)
    if not isinstance(size, int) or size < 1:
        return None
    for name, table in _embeddings(model).items():
        if "pos" in name and table.num_embeddings == size and table.padding_idx is not None:
            return size - table.padding_idx - 1
    return size


def last_position(model: Model) -> int | None:
    """The length past which a table of positions ends. Other models can read more than they were trained on."""
    size, tables = getattr(model.config, "max_position_embeddings", None), _embeddings(model).values()
    has_table = isinstance(size, int) and any(size <= table.num_embeddings <= size + 2 for table in tables)
    return _max_length(model) if has_table else None


def _decoder_start(model: Model, arguments: Arguments, sample: Tensor) -> int | str | None:
    core: Any = model.core
    if not (model.is_encoder_decoder and "decoder_input_ids" in parameters_of(core)):
        return None
    if arguments is not None and "decoder_input_ids" not in arguments:
        return None
    if not model.generates:
        with torch.no_grad(), Attempt():  # It fails if it needs the decoder's input.
            output = model(Batch.of({"input_ids": sample}))
            if isinstance(output, Mapping) and any("logits" in str(key) for key in output):
                return "own"
    if hasattr(core, "prepare_decoder_input_ids_from_labels"):
        with Attempt():
            inputs = call_model(core.prepare_decoder_input_ids_from_labels, torch.tensor([[5, 6], [5, 7]]))
            return "last" if inputs[:, 0].tolist() == [6, 7] else int(inputs[0, 0])
    return model.first_decoder_token


def _takes_mapping(model: Model, ids: Tensor, guessed: Arguments) -> bool:
    """Whether the model's one argument is all the tokenizer's fields, and not the ids."""
    if "takes_mapping" in model.overrides:
        return bool(model.overrides["takes_mapping"])
    if model.intake.n_required != 1 or guessed is None or guessed["input_ids"] != 0:
        return False
    fields = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": 0 * ids}
    if model.output_or_none(Batch.of(as_arguments(fields, guessed))) is not None:
        return False
    return model.with_facts(takes_mapping=True).output_or_none(Batch.of(fields)) is not None


def require_own_tokens(model: Model, tokenizer: Any) -> None:
    """A ``SentenceTransformer`` may put a prompt or a template around a text before its tokenizer sees it."""
    root: Any = model.root
    if not (model.facts.takes_mapping and hasattr(root, "prompts") and hasattr(root, "preprocess")):
        return
    text, prompt = "A b c", root.prompts.get(root.default_prompt_name)
    if root.preprocess([text], prompt=prompt)["input_ids"][0].tolist() != tokenizer(text)["input_ids"]:
        fix = "Set its default_prompt_name to None, and start your texts with the prompt."
        raise ValueError(
            f"The model starts each text with the prompt {prompt!r}, which would be left out here. {fix}"
            if prompt
            else "The model makes other tokens of a text than this tokenizer does. Use model.tokenizer and, if "
            "the model adds a template, pass the records that its preprocess gives to a function that calls it."
        )


def declared_facts(model: Model, tokenizer: Any) -> dict[str, Any]:
    sample = torch.tensor([tokenizer("a b c")["input_ids"]])
    guessed = _guess_arguments(parameters_of(model.function))
    takes_mapping = _takes_mapping(model, sample, guessed)
    guessed = None if takes_mapping else guessed
    arguments = model.overrides.get("arguments") or _with_mask_polarity(model, guessed, sample)
    is_told = arguments is None or bool({"attention_mask", "padding_mask", "lengths"} & set(arguments))
    limit = min(tokenizer.model_max_length, _max_length(model) or NO_LIMIT)
    limit = min(limit, getattr(model.root, "max_seq_length", None) or limit)  # A SentenceTransformer's.
    return {
        "arguments": arguments,
        "takes_mapping": takes_mapping,
        "padding_side": "right"
        if is_told and not model.quantised
        else None,  # Padding would move its scales.
        "max_length": int(limit) if limit < NO_LIMIT else None,
        "decoder_start": _decoder_start(model, arguments, sample),
    }


def require_batches(model: Model, batch: Batch) -> None:
    """Hugging Face's decoder classifiers find the last token by the padding id, and without one take no batch."""
    if getattr(model.config, "pad_token_id", 0) is None and model.output_or_none(batch.repeat(2)) is None:
        raise ValueError(
            "This classifier cannot find a text's last token without a padding token. Set "
            "model.config.pad_token_id = tokenizer.eos_token_id."
        )


def with_more_padding(batch: Batch, arguments: Arguments, pad_id: int) -> Batch:
    fills = {"input_ids": pad_id, "decoder_input_ids": pad_id, "padding_mask": True}
    padded = {
        key: nn.functional.pad(batch.inputs[key], (0, 3), value=fills.get(name, 0))
        for name, key in (arguments or {name: name for name in batch.kwargs}).items()
        if name != "lengths" and key in batch.inputs
    }
    return batch.with_inputs(padded)


def padding_changes_nothing(model: Model, alone: Tensor, padded: Batch) -> bool:
    """Whether the first row of ``padded`` gives the output that its text gives ``alone``."""
    output = model.output_or_none(padded)
    if output is None or output.ndim != alone.ndim:
        return False
    return outputs_agree(output[:1][tuple(map(slice, alone.shape))], alone, model.rounding)


@torch.no_grad()
def is_only_a_vector(model: Model, batch: Batch, blanked: Tensor) -> bool:
    """Whether the model reads the ``blanked`` ids for their vectors alone, and not as padding or an end."""
    by_id = model.output_or_none(batch.with_inputs({batch.main: blanked}))
    if by_id is None:
        return False
    with Attempt():
        vectors = torch.cat([table[blanked.to(table.device)] for table in embedding_tables(model, batch)], -1)
        with replace_embeddings(batch.inputs[batch.main], vectors, model.facts):
            return outputs_agree(output_tensor(model(batch)), by_id, model.rounding)
    return True  # It looks nothing up, so there is nothing to compare.


def count_extra_positions(hook_point: HookPoint, batch: Batch, tokens: Sequence[int]) -> int | None:
    """How far behind their ``tokens`` the layer's positions lie: where it changes most when one token does."""
    ids, intact, shifts = batch.inputs[batch.main], hook_point.read(batch)[0].float(), set()
    for token in tokens:
        other = ids.clone()
        other[0, token] = next((x for x in ids[0, tokens] if x != ids[0, token]), ids[0, token] - 1)
        change = hook_point.read(batch.with_inputs({batch.main: other}))[0].float() - intact
        shifts.add(int(change[0].norm(dim=-1).argmax()) - token)
    is_clear = len(shifts) == 1 and 0 <= min(shifts) <= intact.shape[1] - ids.shape[1]
    return min(shifts) if is_clear else None
