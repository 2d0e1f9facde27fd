"""What reading and encoding examples must know of the model and of the modality."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .batch import Batch


@dataclass(frozen=True, kw_only=True)
class Intake:
    """What a model takes. The defaults stand for one of which nothing is known.

    Attributes:
        dtype: What NumPy's and Python's floats become. None is PyTorch's default.
        keywords: The names of the model's parameters.
        positional: Those that a tuple's items can fill, in order.
        n_required: How many of those have no default.
        takes_more: Whether the model has ``*args``.
        is_causal: Whether it continues a prompt.
        decoder_ids: For an encoder-decoder model, from a target's ids to those that its decoder reads.
    """

    dtype: torch.dtype | None = None
    keywords: frozenset[str] = frozenset()
    positional: tuple[str, ...] = ()
    n_required: int = 0
    takes_more: bool = True
    is_causal: bool = False
    decoder_ids: Callable[[Tensor], Tensor] | None = None

    def with_decoder_inputs(self, inputs: Any) -> Any:
        """Tokenised ``labels`` as the decoder's input, and their padding as its mask."""
        if self.decoder_ids is None or not (isinstance(inputs, Mapping) and "labels" in inputs):
            return inputs
        labels = inputs["labels"]
        made = {"decoder_input_ids": self.decoder_ids(labels), "decoder_attention_mask": (labels >= 0).long()}
        given = {key: value for key, value in inputs.items() if key != "labels"}
        return given | {key: given.get(key, value) for key, value in made.items() if key in self.keywords}

    def with_positions(self, inputs: Any) -> Any:
        """Number the tokens of left-padded prompts as ``generate`` does, from 0 at the first real one."""
        if not (self.is_causal and "position_ids" in self.keywords and isinstance(inputs, Mapping)):
            return inputs
        mask = inputs.get("attention_mask")
        if mask is None or mask.ndim != 2 or "position_ids" in inputs or not (mask.long().diff() > 0).any():
            return inputs
        return {**inputs, "position_ids": (mask.long().cumsum(1) - 1).masked_fill(mask == 0, 0)}


class BatchEncoder(Protocol):
    """The part of a modality that reading needs. ``Modality`` describes each method."""

    def encode(self, examples: Sequence[Any]) -> Any: ...
    def encode_padded(self, examples: Sequence[Any]) -> Any: ...
    def mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None: ...
    def roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None: ...
    def lengths(self, examples: Iterable[Any]) -> Sequence[int] | None: ...
    def may_pad(self) -> bool: ...
    def labels_are_inputs(self) -> bool: ...
    def direct_intake(self) -> Intake | None: ...
