"""Gemma Scope: ``params.npz``, described only by its path, or ``params.safetensors`` and ``config.json``."""

import re
from pathlib import Path

from ..weights import Weights
from . import config
from .config import OTHER_ARCHITECTURE, TRANSCODER, Contents, Tensors

DESCRIPTIVE_FIELDS = "l0 model_name"
HOOKS = {
    "res": "hook_resid_post",
    "resid_post": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "mlp_out": "hook_mlp_out",
    "att": "attn.hook_z",
    "attn_out": "attn.hook_z",
}
# The first release names the kind in the repository, and the second in the folder above the autoencoder's.
FIRST_KIND = re.compile(r"gemma-scope-\d+b-(?:pt|it)-(res|mlp|att|transcoders)\b")
SECOND_KIND = re.compile(
    r"/(resid_post|mlp_out|attn_out|transcoder|crosscoder|clt)(?:_all)?/(?:layer|width)_[^/]*$"
)
LAYER = re.compile(r"/layer_(\d+)(?:/width_[^/]*/[^/]*|_width_[^/]*)$")
EMBEDDING = re.compile(r"/embedding/width_[^/]*/[^/]*$")


def _place_in_path(folder: str) -> str | None:
    kinds = FIRST_KIND.findall(folder) + SECOND_KIND.findall(folder)
    if kinds and kinds[-1] not in HOOKS:
        raise ValueError(TRANSCODER)
    layer = LAYER.search(folder)
    if layer is None:
        return None
    hooks = [HOOKS[kinds[-1]]] if kinds else dict.fromkeys(HOOKS.values())
    return " or ".join(f"blocks.{layer[1]}.{hook}" for hook in hooks)


def read(file: Path, tensors: Tensors) -> Contents:
    config_file = file.with_name("config.json")
    fields = config.read_fields(config_file) if file.suffix != ".npz" and config_file.exists() else {}
    folder = file.parent.resolve().as_posix()
    place = fields.pop("hf_hook_point_in", None)
    if (
        fields.pop("hf_hook_point_out", place) != place
        or fields.pop("type", "sae") != "sae"
        or fields.pop("affine_connection", False)
    ):
        raise ValueError(TRANSCODER)
    place_in_path = _place_in_path(folder)
    kind = fields.pop("architecture", "jump_relu")
    if kind != "jump_relu":
        raise ValueError(f"The architecture {kind!r} is not supported, only jump_relu. {OTHER_ARCHITECTURE}")

    W_enc = tensors.pop("w_enc" if "w_enc" in tensors else "W_enc")
    W_dec = tensors.pop("w_dec" if "w_dec" in tensors else "W_dec")
    b_enc, b_dec, threshold = map(tensors.pop, ("b_enc", "b_dec", "threshold"))
    weights = Weights(W_enc, W_dec, b_enc, b_dec, subtract_bias=False, threshold=threshold)
    config.take_sizes(fields, weights, "d_in", "width")
    if EMBEDDING.search(folder):
        # These were trained on the embeddings before Gemma multiplies them by the root of their width.
        weights, place = weights.scaled(weights.b_dec.numel() ** -0.5), "blocks.0.hook_resid_pre"
    return weights, place or place_in_path, config.unknown_fields(fields, DESCRIPTIVE_FIELDS)
