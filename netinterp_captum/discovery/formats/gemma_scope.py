"""Gemma Scope: ``params.npz``, described only by its path, or ``params.safetensors`` and ``config.json``."""

import re
from pathlib import Path

from .contents import (
    OWN_ENCODER,
    TRANSCODER,
    Contents,
    Tensors,
    Weights,
    read_fields,
    take_sizes,
    unknown_fields,
)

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
    config = file.with_name("config.json")
    fields = read_fields(config) if file.suffix != ".npz" and config.exists() else {}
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
        raise ValueError(f"The architecture {kind!r} is not supported, only jump_relu. {OWN_ENCODER}")

    W_enc = tensors.pop("w_enc" if "w_enc" in tensors else "W_enc")
    W_dec = tensors.pop("w_dec" if "w_dec" in tensors else "W_dec")
    weights = Weights(W_enc, W_dec, tensors.pop("b_enc"), tensors.pop("b_dec"), False)
    take_sizes(fields, weights, "d_in", "width")
    if EMBEDDING.search(folder):
        # These were trained on the embeddings before Gemma multiplies them by the root of their width.
        weights, place = weights.scaled(weights.b_dec.numel() ** -0.5), "blocks.0.hook_resid_pre"
    options = {"threshold": tensors.pop("threshold")}
    return Contents(weights, options, place or place_in_path, unknown_fields(fields, DESCRIPTIVE_FIELDS))
