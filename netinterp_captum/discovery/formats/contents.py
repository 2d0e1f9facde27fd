"""What a reader makes of an autoencoder's files.

A reader removes each tensor and each field that it applies. Whatever is left over makes the file be refused.
"""

import json
import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]
Fields = dict[str, Any]
OWN_ENCODER = "For another kind whose decoder is linear, pass its functions: Latents(encoder, decoder)."
TRANSCODER = (
    "It is a transcoder or a crosscoder, or has a skip connection, so its latents are not parts of the layer that "
    "it reads. Use an autoencoder that rebuilds its own input."
)


@dataclass(frozen=True)
class Weights:
    """``W_enc`` is ``(neurons, latents)``. With ``subtract_bias``, a row loses ``b_dec`` before it is encoded."""

    W_enc: Tensor
    W_dec: Tensor
    b_enc: Tensor
    b_dec: Tensor
    subtract_bias: bool

    def scaled(self, factor: Any) -> "Weights":
        """The weights for plain rows, if these were trained on ``factor * row``."""
        if not (isinstance(factor, Real) and 0 < float(factor) < math.inf):
            raise ValueError(f"The scaling factor must be a positive number, not {factor!r}.")
        scale = float(factor)
        return Weights(
            self.W_enc * scale, self.W_dec / scale, self.b_enc, self.b_dec / scale, self.subtract_bias
        )

    def whitened(self, mean: Tensor, matrix: Tensor, inverse: Tensor) -> "Weights":
        """The weights for plain rows, if these were trained on ``(row - mean) @ matrix``."""
        W_enc = matrix @ self.W_enc
        b_enc = self.b_enc if self.subtract_bias else self.b_enc - mean @ W_enc
        return Weights(W_enc, self.W_dec @ inverse, b_enc, self.b_dec @ inverse + mean, self.subtract_bias)


@dataclass(frozen=True)
class Contents:
    """``options`` are further arguments of ``assemble``, and ``unknown`` the fields that were not understood."""

    weights: Weights
    options: dict[str, Any]
    place: str | None
    unknown: list[str]


def read_fields(path: Path) -> Fields:
    """The fields of a JSON file, without those that are null."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing. It says how the weights are used, so copy it beside them."
        )
    try:
        fields = json.loads(path.read_bytes())
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} is damaged. Download it again.")
    return {name: value for name, value in fields.items() if value is not None}


def unknown_fields(fields: Fields, harmless: str) -> list[str]:
    """Those that match none of the ``harmless`` patterns, which are separated by spaces."""
    return [name for name in fields if not any(fnmatchcase(name, pattern) for pattern in harmless.split())]


def take_sizes(fields: Fields, weights: Weights, neurons: str, latents: str) -> None:
    """Check the two fields that state the numbers of neurons and latents."""
    for name, size in ((neurons, weights.b_dec.numel()), (latents, weights.b_enc.numel())):
        stated = fields.pop(name, None)
        if stated and stated != size:
            raise ValueError(
                f"Its configuration says {name}={stated}, but the weights have {size}, so the two files do not "
                "belong together. Download both again."
            )
