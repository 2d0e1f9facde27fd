"""sparsify: ``sae.safetensors`` and ``cfg.json``, in a folder that is named after the module."""

import re
from pathlib import Path

from ..weights import Weights
from . import config
from .config import OTHER_ARCHITECTURE, TRANSCODER, Contents, Fields, Tensors

TRAINING_FIELDS = "expansion_factor multi_topk normalize_decoder"
# Users rename folders, so a name that the run does not list must look like that of a module.
MODULE_NAME = re.compile(r"(\w+\.)*((layers?|blocks?|h)\.\d+(\.\w+)*|embed_tokens|embed_in|wte)")


def _run_fields(folder: Path) -> Fields:
    """The trainer's settings, which it writes beside the modules' folders."""
    path = folder.with_name("config.json")
    fields = config.read_fields(path) if path.exists() else {}
    return fields if "sae" in fields or "hookpoints" in fields else {}


def read(file: Path, tensors: Tensors) -> Contents:
    fields = config.read_fields(file.with_name("cfg.json"))
    folder = file.parent.resolve()
    if re.fullmatch(r"seed\d+", folder.name):
        folder = folder.parent
    run = _run_fields(folder)
    # Early versions say only in the run's settings that it is a transcoder.
    if fields.pop("transcode", run.get("transcode")) or fields.pop("skip_connection", False):
        raise ValueError(TRANSCODER)
    kind = "signed" if fields.pop("signed", False) else fields.pop("activation", "topk")
    if kind not in ("topk", "groupmax"):
        raise ValueError(
            f"The architecture {kind!r} is not supported, only topk and groupmax. {OTHER_ARCHITECTURE}"
        )

    W_enc = tensors.pop("encoder.weight").t()
    W_dec, b_enc, b_dec = map(tensors.pop, ("W_dec", "encoder.bias", "b_dec"))
    weights = Weights(
        W_enc, W_dec, b_enc, b_dec, subtract_bias=True, k=fields.pop("k"), grouped=kind == "groupmax"
    )
    config.take_sizes(fields, weights, "d_in", "num_latents")
    is_module = folder.name in run.get("hookpoints", ()) or MODULE_NAME.fullmatch(folder.name)
    return weights, folder.name if is_module else None, config.unknown_fields(fields, TRAINING_FIELDS)
