"""The model's output on an example as it was given, and where in that output its words and tokens are."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from ..modalities import Modality, Text
from ..model.frames import frame_mask
from ..model.model import Model
from ..model.outputs import output_tensor


def attention_mask(batch: Batch) -> Tensor | None:
    """The mask of the side on which the model predicts: the decoder's, if there is one."""
    return batch.inputs.get("decoder_attention_mask", batch.inputs.get("attention_mask"))


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """What a target is resolved against.

    Attributes:
        batch: The example, encoded alone.
        output: Whatever the model returned for it.
        unpadded: For a plain tensor with a mask, which of the output's positions are not padding.
    """

    model: Model
    modality: Modality
    example: Any
    batch: Batch
    output: Any
    unpadded: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        return output_tensor(self.output)

    @property
    def tokenizer(self) -> Any:
        return self.modality.tokenizer if isinstance(self.modality, Text) else None

    @property
    def generates(self) -> bool:
        facts = self.model.facts
        return self.model.generates if facts.task is None else facts.generates_tokens

    @property
    def predicts_tokens(self) -> bool:
        return self.logits.ndim == 3 and (self.generates or bool(self.masked_positions()))

    @property
    def token_ids(self) -> Tensor:
        """The tokens to which the output's positions belong."""
        if isinstance(self.model.facts.decoder_start, int) and "decoder_input_ids" not in self.batch.inputs:
            raise ValueError(
                "The example has no target tokens. Give it the field labels or decoder_input_ids."
            )
        return self.batch.inputs.get("decoder_input_ids", self.batch.inputs[self.batch.main])[0]

    def first_position(self) -> int:
        """The first token's position in the output. Virtual prompt tokens may stand before it."""
        n_positions, n_tokens = self.logits.shape[1], len(self.token_ids)
        if n_positions - n_tokens not in (0, self.model.facts.extra_positions):
            raise UnsuitableModel(
                f"The output has {n_positions} positions for {n_tokens} tokens, so it is not known which belongs to "
                'which. Pass a tuple (position, class) as the target, or facts={"extra_positions": ...}.'
            )
        return n_positions - n_tokens

    def word_starts(self) -> list[int]:
        """Each word's first position. Outside :class:`Text`, every position but padding is a word."""
        if self.tokenizer is None:
            positions = torch.arange(self.logits.shape[1])
            real = self.batch.inputs.get("decoder_attention_mask")
            if self.unpadded is not None and not self.model.is_encoder_decoder:
                real = frame_mask(self.model, self.unpadded[None], len(positions))
            if real is not None and real.shape[1:] == positions.shape:
                positions = positions[real[0].bool().cpu()]
            return positions.tolist()
        words, first = self.modality.features(self.example).index.tolist(), self.first_position()
        return [first + words.index(word) for word in sorted(set(words) - {-1})]

    def masked_positions(self) -> list[int]:
        """Where a masked language model is asked for a token. For any other model there are none."""
        if self.tokenizer is None or self.generates or self.logits.shape[2] < self.tokenizer.vocab_size:
            return []
        masks = [
            i for i, token in enumerate(self.token_ids.tolist()) if token == self.tokenizer.mask_token_id
        ]
        return [self.first_position() + i for i in masks]

    def token_position(self) -> int:
        """Where a language model predicts its one token: at the mask, or else at the end of the text."""
        masks = self.masked_positions()
        if len(masks) > 1:
            raise ValueError(
                f"The text has {len(masks)} masks. Choose one with a target (position, token id)."
            )
        if masks:
            return masks[0]
        if self.tokenizer is None:
            return self.word_starts()[-1]
        attended = attention_mask(self.batch)
        n_padded = 0 if attended is None else int(attended[0].flip(0).long().argmax())
        return self.first_position() + len(self.token_ids) - 1 - n_padded

    def token_name(self, token: int) -> str:
        return f"token {token if self.tokenizer is None else self.tokenizer.decode([token])!r}"
