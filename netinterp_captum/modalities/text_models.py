"""What a text model asks of its inputs, read from its signature and its configuration."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..capture.model import Model
from ..data.batch import Key

NO_LIMIT = 1_000_000  # Tokenizers without a limit report an enormous one.
HINTS = {"mask": "attention_mask", "type": "token_type_ids", "segment": "token_type_ids", "len": "lengths"}
HEADS = ("ForSequenceClassification", "ForQuestionAnswering")


@dataclass(frozen=True)
class InputRules:
    """``arguments`` gives the model's argument for each tokenizer field; None passes all under their own names.

    ``decoder_start`` is set for an encoder-decoder model, and ``mirrored`` if its decoder reads the source again.
    """

    arguments: Mapping[str, Key] | None = None
    positions: int = NO_LIMIT
    pad_id: int | None = None
    decoder_start: int | None = None
    mirrored: bool = False
    on_decoder: bool = False

    @classmethod
    def of(cls, model: Model) -> "InputRules":
        config: Any = getattr(model.root, "config", None)
        parameters = inspect.signature(getattr(model.function, "forward", model.function)).parameters
        has_head = type(model.root).__name__.endswith(HEADS)
        if type(model.root).__name__.endswith(HEADS[0]) and getattr(config, "pad_token_id", 0) is None:
            raise ValueError(
                "This classifier cannot find a text's last token without a padding token. Set "
                "model.config.pad_token_id = tokenizer.eos_token_id."
            )
        has_decoder = getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters
        return cls(
            _arguments(parameters),
            max(getattr(config, "max_position_embeddings", None) or 0, 0) or NO_LIMIT,
            getattr(config, "pad_token_id", None),
            (getattr(config, "decoder_start_token_id", None) or 0) if has_decoder else None,
            has_decoder and has_head,
        )

    @property
    def mask_key(self) -> Key | None:
        return "attention_mask" if self.arguments is None else self.arguments.get("attention_mask")

    @property
    def sees_padding(self) -> bool:
        """Whether the model is told which tokens are padding."""
        return self.mask_key is not None or "lengths" in (self.arguments or ())

    def named(self, fields: dict[str, Tensor]) -> Mapping[Any, Tensor]:
        if self.arguments is None:
            return fields
        fields = fields | {"lengths": fields["attention_mask"].sum(1)}
        return {key: fields[field] for field, key in self.arguments.items() if field in fields}


def _arguments(parameters: Mapping[str, inspect.Parameter]) -> dict[str, Key] | None:
    """The ids go first, and the other fields to the parameters whose names say so."""
    names = [
        name for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if takes_any and (not names or "input_ids" in names):
        return None
    arguments: dict[str, Key] = {"input_ids": "input_ids" if "input_ids" in names else 0}
    fields = ("attention_mask", "token_type_ids", "decoder_input_ids", "decoder_attention_mask")
    arguments |= {field: field for field in fields if field in names or takes_any}
    for name in names[1:]:
        # In "padding_mask" true means padding, the opposite of a tokenizer's mask.
        if name not in arguments.values() and not any(other in name for other in ("pad", "head", "decoder")):
            for field in (field for hint, field in HINTS.items() if hint in name):
                arguments.setdefault(field, name)
    return arguments
