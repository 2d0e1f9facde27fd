"""Finding an autoencoder's weights file, and handing it to the reader of its library."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ....base.files import PathLike
from ....dictionary.autoencoder import Autoencoder
from . import gemma_scope, saelens, sparsify
from .config import OTHER_ARCHITECTURE, Contents, Tensors

READERS: dict[str, Callable[[Path, Tensors], Contents]] = {
    "sae_weights.safetensors": saelens.read,
    "sae.safetensors": sparsify.read,
    "params.npz": gemma_scope.read,
    "params.safetensors": gemma_scope.read,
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
    for name in READERS:
        if (folder / name).exists():
            return folder / name
    inner = sorted({file.parent.name for name in READERS for file in path.glob(f"*/{name}")})
    advice = (
        f"Choose one of its folders, such as {', '.join(inner[:3])}."
        if inner
        else "Pickled files (.pt, .pkl) are never opened: load one that you trust, and use Latents.from_weights."
    )
    raise ValueError(f"{path} is not, and does not hold, one of {', '.join(READERS)}. {advice}")


def _tensors(file: Path) -> Tensors:
    if file.suffix != ".npz":
        return {name: tensor.float() for name, tensor in load_file(file).items()}
    tensors = {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            array = np.lib.format.read_array(archive.open(name), allow_pickle=False)
            tensors[name.removesuffix(".npy")] = torch.from_numpy(array.astype(np.float32, copy=False))
    return tensors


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
        weights, place, unknown = READERS.get(file.name, gemma_scope.read)(file, tensors)
        autoencoder = weights.autoencoder()
    except KeyError as error:
        raise ValueError(
            f"{file} or its configuration lacks {error}, which its architecture needs. Download both again."
        ) from None
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"Cannot use {file}. {error}") from error
    if tensors:
        raise ValueError(
            f"{file} also holds {', '.join(sorted(tensors))}, so its architecture is not a supported one. "
            + OTHER_ARCHITECTURE
        )
    if unknown and strict:
        raise ValueError(
            f"The configuration of {file} has unknown fields, which may change how its weights are used: "
            f"{', '.join(unknown)}. If they do not, pass strict=False. {OTHER_ARCHITECTURE}"
        )
    return autoencoder, place
