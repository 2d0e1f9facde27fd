"""Sparse autoencoders from their weights, and from the files of SAELens, sparsify and Gemma Scope. No pickle."""

import json
import zipfile
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..base.files import PathLike
from ..units.autoencoder import Autoencoder, Encoder

Tensors = dict[str, Tensor]
ARCHITECTURES = ("standard", "topk", "jumprelu", "gated")
# SAELens folds the last two into the weights when training ends, and does nothing about them on loading.
SAELENS_NORMS = {
    "none": None,
    "constant_norm_rescale": "length",
    "layer_norm": "layer_norm",
    "expected_average_only_in": None,
    "covariance_whitening": None,
}
OWN_ENCODER = "For another kind whose decoder is linear, pass its functions: Latents(encoder, decoder)."


def checked(name: str, values: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    """Finite float32 on the CPU, in memory of its own. A single number fills a vector."""
    tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    tensor = tensor.expand(shape) if shape and len(shape) == 1 and not tensor.ndim else tensor
    if tensor.shape != shape and (shape or tensor.ndim != 2 or not tensor.numel()):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, where {shape or 'a matrix'} is needed.")
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity. Use weights from before the training diverged.")
    return tensor.contiguous()


def assemble(
    W_enc: Any,
    W_dec: Any,
    b_enc: Any,
    b_dec: Any,
    *,
    subtract_bias: bool,
    k: int | None = None,
    threshold: Any = 0.0,
    gain: Any = 1.0,
    lift: Any = 0.0,
    grouped: bool = False,
    normalize: str | None = None,
) -> Autoencoder:
    """``W_enc`` is ``(neurons, latents)`` and ``W_dec`` ``(latents, neurons)``. :class:`Encoder` explains the rest."""
    decoder = checked("W_dec", W_dec)
    count, width = decoder.shape
    if k is not None and not (isinstance(k, Integral) and 1 <= k <= count and not (grouped and count % k)):
        raise ValueError(
            f"k must be a whole number from 1 to the {count} latents{', and divide them' * grouped}, not {k!r}."
        )
    bias = checked("b_dec", b_dec, (width,))
    encoder = Encoder(
        checked("W_enc", W_enc, (width, count)).T.contiguous(),
        checked("b_enc", b_enc, (count,)),
        bias * subtract_bias,
        checked("threshold", threshold, (count,)),
        checked("r_mag", gain, (count,)),
        checked("b_mag", lift, (count,)),
        k and int(k),
        grouped,
    )
    return Autoencoder(encoder, decoder, bias, normalize)


def _settings(file: Path) -> dict[str, Any]:
    if not (path := file.with_name("cfg.json")).exists():
        raise FileNotFoundError(
            f"{path} is missing. It says how the weights are used, so copy it beside them."
        )
    if not isinstance(settings := json.loads(path.read_bytes()), dict):
        raise ValueError("cfg.json holds no settings.")
    return settings


def _saelens(file: Path, tensors: Tensors) -> Autoencoder:
    settings = _settings(file)
    kind, k = settings.get("architecture", "standard"), settings.get("k")
    # Before version 6, top-k was an activation function of the standard architecture.
    function = settings.get("activation_fn_str", settings.get("activation_fn", "relu"))
    if kind in ("standard", "topk") and function == "topk":
        kind, k = "topk", (settings.get("activation_fn_kwargs") or {}).get("k", k)
    elif function != "relu" and kind in ARCHITECTURES:
        kind = f"{kind} with {function}"
    if kind not in ARCHITECTURES:
        advice = "Save it with save_inference_model." if "batchtopk" in str(kind) else OWN_ENCODER
        raise ValueError(
            f"The architecture {kind!r} is not supported, only {', '.join(ARCHITECTURES)}. {advice}"
        )
    norm = settings.get("normalize_activations")
    if (norm := norm if isinstance(norm, str) else "none") not in SAELENS_NORMS:
        raise ValueError(f"normalize_activations={norm!r} is not supported, only {', '.join(SAELENS_NORMS)}.")
    if "scaling_factor" in tensors and (tensors["scaling_factor"] == 1).all():
        del tensors["scaling_factor"]

    encoder, decoder = tensors.pop("W_enc"), tensors.pop("W_dec")
    bias = tensors.pop("b_gate" if kind == "gated" else "b_enc")
    rule: dict[str, Any] = {}
    if kind == "gated":
        gain = tensors.pop("r_mag").exp()
        rule = {"gain": gain, "lift": tensors.pop("b_mag") - gain * bias}
    elif kind == "jumprelu":
        is_log = "log_threshold" in tensors
        rule = {"threshold": tensors.pop("log_threshold").exp() if is_log else tensors.pop("threshold")}
    elif kind == "topk":
        rule = {"k": 0 if k is None else k}
        if settings.get("rescale_acts_by_decoder_norm"):
            lengths = decoder.norm(dim=1)
            encoder, bias = encoder * lengths, bias * lengths
            decoder = decoder / lengths.where(lengths > 0, 1.0)[:, None]
    subtract = bool(settings.get("apply_b_dec_to_input", True))
    return assemble(
        encoder,
        decoder,
        bias,
        tensors.pop("b_dec"),
        subtract_bias=subtract,
        normalize=SAELENS_NORMS[norm],
        **rule,
    )


def _sparsify(file: Path, tensors: Tensors) -> Autoencoder:
    settings = _settings(file)
    if settings.get("transcode") or settings.get("skip_connection"):
        raise ValueError(
            "It is a transcoder or has a skip connection, so its latents are not parts of the layer that it reads. "
            "Use an autoencoder that was trained without transcode and skip_connection."
        )
    kind = "signed" if settings.get("signed") else settings.get("activation", "topk")
    if kind not in ("topk", "groupmax"):
        raise ValueError(f"The architecture {kind!r} is not supported, only topk and groupmax. {OWN_ENCODER}")
    weights = tensors.pop("encoder.weight").t(), *map(tensors.pop, ("W_dec", "encoder.bias", "b_dec"))
    return assemble(*weights, subtract_bias=True, k=settings["k"], grouped=kind == "groupmax")


def _gemma_scope(_: Path, tensors: Tensors) -> Autoencoder:
    tensors.update({f"W{name[1:]}": tensors.pop(name) for name in ("w_enc", "w_dec") if name in tensors})
    weights = map(tensors.pop, ("W_enc", "W_dec", "b_enc", "b_dec"))
    return assemble(*weights, subtract_bias=False, threshold=tensors.pop("threshold"))


READERS: dict[str, Callable[[Path, Tensors], Autoencoder]] = {
    "sae_weights.safetensors": _saelens,
    "sae.safetensors": _sparsify,
    "params.npz": _gemma_scope,
    "params.safetensors": _gemma_scope,
}


def _weights_file(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {path}. Latents.load reads a local folder or file: fetch one from the Hugging Face Hub with "
            "huggingface_hub.snapshot_download first."
        )
    if path.is_file() and (path.name in READERS or path.suffix == ".npz"):
        return path
    folder = path.parent if path.name == "cfg.json" else path
    if found := [folder / name for name in READERS if (folder / name).exists()]:
        return found[0]
    inner = sorted(
        {str(each.parent.relative_to(path)) for name in READERS for each in path.glob(f"*/{name}")}
    )
    advice = (
        f"Choose one of its folders, such as {', '.join(inner[:3])}."
        if inner
        else "Pickled files (.pt, .pkl) are never opened: load one that you trust, and use Latents.from_weights."
    )
    raise ValueError(f"{path} is not, and does not hold, one of {', '.join(READERS)}. {advice}")


def _tensors(file: Path) -> Tensors:
    if file.suffix != ".npz":
        return {name: tensor.float() for name, tensor in load_file(file).items()}
    with zipfile.ZipFile(file) as archive:
        arrays = {
            name: np.lib.format.read_array(archive.open(name), allow_pickle=False)
            for name in archive.namelist()
        }
    return {
        name.removesuffix(".npy"): torch.from_numpy(x.astype(np.float32, copy=False))
        for name, x in arrays.items()
    }


def read_autoencoder(path: PathLike) -> Autoencoder:
    file = _weights_file(Path(path).expanduser())
    try:
        tensors = _tensors(file)
    except (SafetensorError, zipfile.BadZipFile, ValueError) as error:
        raise ValueError(
            f"{file} is damaged, or holds pickled objects, which are never opened ({error}). Download it again."
        ) from error
    try:
        autoencoder = READERS.get(file.name, _gemma_scope)(file, tensors)
    except KeyError as error:
        raise ValueError(
            f"{file} or its cfg.json lacks {error}, which its architecture needs. Download both again."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"Cannot use {file}. {error}") from error
    if tensors:
        raise ValueError(
            f"{file} also holds {', '.join(sorted(tensors))}, so its architecture is not a supported one. {OWN_ENCODER}"
        )
    return autoencoder
