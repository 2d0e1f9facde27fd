"""sparsify: ``sae.safetensors`` and ``cfg.json``, in a folder that is named after the module."""

import re
from pathlib import Path

from .contents import (
    OWN_ENCODER,
    TRANSCODER,
    Contents,
    Fields,
    Tensors,
    Weights,
    read_fields,
    take_sizes,
    unknown_fields,
)

TRAINING_FIELDS = "expansion_factor multi_topk normalize_decoder"
# Users rename folders, so a name that the run does not list must look like that of a module.
MODULE_NAME = re.compile(r"(\w+\.)*((layers?|blocks?|h)\.\d+(\.\w+)*|embed_tokens|embed_in|wte)")


def _run_fields(folder: Path) -> Fields:
    """The trainer's settings, which it writes beside the modules' folders."""
    path = folder.with_name("config.json")
    fields = read_fields(path) if path.exists() else {}
    return fields if "sae" in fields or "hookpoints" in fields else {}


def read(file: Path, tensors: Tensors) -> Contents:
    fields = read_fields(file.with_name("cfg.json"))
    folder = file.parent.resolve()
    if re.fullmatch(r"seed\d+", folder.name):
        folder = folder.parent
    run = _run_fields(folder)
    # Early versions say only in the run's settings that it is a transcoder.
    if fields.pop("transcode", run.get("transcode")) or fields.pop("skip_connection", False):
        raise ValueError(TRANSCODER)
    kind = "signed" if fields.pop("signed", False) else fields.pop("activation", "topk")
    if kind not in ("topk", "groupmax"):
        raise ValueError(f"The architecture {kind!r} is not supported, only topk and groupmax. {OWN_ENCODER}")

    W_enc = tensors.pop("encoder.weight").t()
    weights = Weights(W_enc, tensors.pop("W_dec"), tensors.pop("encoder.bias"), tensors.pop("b_dec"), True)
    take_sizes(fields, weights, "d_in", "num_latents")
    options = {"k": fields.pop("k"), "grouped": kind == "groupmax"}
    is_module = folder.name in run.get("hookpoints", ()) or MODULE_NAME.fullmatch(folder.name)
    return Contents(
        weights, options, folder.name if is_module else None, unknown_fields(fields, TRAINING_FIELDS)
    )
