"""What a model takes, as far as reading and encoding examples depends on it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Intake:
    """The defaults stand for a model of which nothing is known.

    Attributes:
        dtype: What NumPy's and Python's floats become. None is PyTorch's default.
        keywords: The names of the model's parameters.
        positional: Those that a tuple's items can fill, in order.
        n_required: How many of those have no default.
        takes_more: Whether the model has ``*args``.
        is_causal: Whether it continues a prompt.
    """

    dtype: torch.dtype | None = None
    keywords: frozenset[str] = frozenset()
    positional: tuple[str, ...] = ()
    n_required: int = 0
    takes_more: bool = True
    is_causal: bool = False

    def beside(self, n_extra: int) -> "Intake":
        """What is left for an example's own inputs, when ``n_extra`` additional arguments follow them."""
        positional = self.positional[: max(0, len(self.positional) - n_extra)]
        return replace(self, positional=positional, n_required=self.n_required - n_extra)

    def with_positions(self, inputs: Any) -> Any:
        """Number the tokens of left-padded prompts as ``generate`` does, from 0 at the first real one."""
        if not (self.is_causal and "position_ids" in self.keywords and isinstance(inputs, Mapping)):
            return inputs
        mask = inputs.get("attention_mask")
        if mask is None or mask.ndim != 2 or "position_ids" in inputs or not (mask.long().diff() > 0).any():
            return inputs
        return {**inputs, "position_ids": (mask.long().cumsum(1) - 1).masked_fill(mask == 0, 0)}
