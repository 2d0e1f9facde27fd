"""What the readers share: the fields of a configuration file, and the reasons for refusing one."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor

from ..weights import Weights

Tensors = dict[str, Tensor]
Fields = dict[str, Any]
Contents = tuple[Weights, str | None, list[str]]  # With the place in the model, and the unknown fields.
OTHER_ARCHITECTURE = (
    "For another kind whose decoder is linear, pass its functions: Latents(encoder, decoder)."
)
TRANSCODER = (
    "It is a transcoder or a crosscoder, or has a skip connection, so its latents are not parts of the layer that "
    "it reads. Use an autoencoder that rebuilds its own input."
)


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
