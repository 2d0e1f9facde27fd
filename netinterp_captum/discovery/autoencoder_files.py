"""Sparse autoencoders from their weights, and from the files of SAELens, sparsify and Gemma Scope. No pickle."""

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
from ..dictionary.autoencoder import Autoencoder, Encoder
from .formats import gemma_scope, saelens, sparsify
from .formats.contents import OWN_ENCODER, Contents, Tensors

READERS: dict[str, Callable[[Path, Tensors], Contents]] = {
    "sae_weights.safetensors": saelens.read,
    "sae.safetensors": sparsify.read,
    "params.npz": gemma_scope.read,
    "params.safetensors": gemma_scope.read,
}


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


def read_autoencoder(path: PathLike, strict: bool = True) -> tuple[Autoencoder, str | None]:
    """The autoencoder, and the place in the model that its files name."""
    file = _weights_file(Path(path).expanduser())
    try:
        tensors = _tensors(file)
    except (SafetensorError, zipfile.BadZipFile, ValueError) as error:
        raise ValueError(
            f"{file} is damaged, or holds pickled objects, which are never opened ({error}). Download it again."
        ) from error
    try:
        contents = READERS.get(file.name, gemma_scope.read)(file, tensors)
        autoencoder = assemble(**vars(contents.weights), **contents.options)
    except KeyError as error:
        raise ValueError(
            f"{file} or its configuration lacks {error}, which its architecture needs. Download both again."
        ) from None
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"Cannot use {file}. {error}") from error
    if tensors:
        raise ValueError(
            f"{file} also holds {', '.join(sorted(tensors))}, so its architecture is not a supported one. {OWN_ENCODER}"
        )
    if contents.unknown and strict:
        raise ValueError(
            f"The configuration of {file} has unknown fields, which may change how its weights are used: "
            f"{', '.join(contents.unknown)}. If they do not, pass strict=False. {OWN_ENCODER}"
        )
    return autoencoder, contents.place
