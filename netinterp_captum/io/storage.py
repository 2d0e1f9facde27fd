"""The file format of a saved fit. docs/file-format.md describes it."""

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ..base.failures import is_resource_failure
from ..base.files import PathLike, write_atomically
from .migrations import migrate
from .packing import Packer, Unpackable
from .reading import from_records, needs_encoder
from .records import as_records
from .redaction import all_prototypes
from .stored import StoredFit

FORMAT = "netinterp_captum"
VERSION = 4


def _checksum(tensors: Mapping[str, torch.Tensor], version: str) -> str:
    """SHA-256 of the version, from 3 on, and of every tensor's name, type, shape and bytes, by their names."""
    digest = hashlib.sha256(b"" if version == "2" else version.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()


def write_fit(path: PathLike, fit: StoredFit) -> None:
    packer = Packer()
    examples: dict[int, Any] = {}  # Shared by all the units and latents that they are prototypes of.
    lost: set[str] = set()
    of_units = {prototype.index: prototype.example for prototype in all_prototypes(fit.units)}
    for index, example in {**fit.units.latent_examples.examples, **of_units}.items():
        try:
            examples[index] = packer.pack(example)
        except Unpackable as error:
            examples[index] = None
            lost.add(str(error))
    try:
        manifest = json.dumps({"fit": packer.pack(as_records(fit)), "examples": list(examples.items())})
    except Unpackable as error:
        raise TypeError(f"A setting of type {error} cannot be saved. Use strings or numbers.") from error
    tensors = packer.tensors | {"manifest": torch.frombuffer(bytearray(manifest, "ascii"), dtype=torch.uint8)}
    write_atomically(
        path,
        save(
            tensors,
            {"format": FORMAT, "format_version": str(VERSION), "checksum": _checksum(tensors, str(VERSION))},
        ),
    )
    if lost:
        warnings.warn(
            f"Examples of type {', '.join(sorted(lost))} cannot be saved without pickle. Their prototypes keep "
            "everything else, and .index finds them in your data.",
            stacklevel=4,
        )


def _require_version(path: PathLike, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") == f"{FORMAT}.layers":
        raise ValueError(f"{path} holds several fits. Read it with load_layers.")
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a fit written by LayerConceptGraph.save.")
    if metadata.get("format_version") not in [str(version) for version in range(1, VERSION + 1)]:
        raise ValueError(
            f"{path} has format version {metadata.get('format_version')}, newer than version {VERSION}, which "
            "this release reads. Upgrade netinterp_captum; if that is the latest, the file is damaged."
        )


def read_fit(path: PathLike, encoder: Callable[..., Any] | None = None) -> StoredFit:
    try:
        with safe_open(path, "pt") as file:
            _require_version(path, metadata := file.metadata() or {})
            # Copies: the file is memory-mapped, and may be overwritten later.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        has_none = metadata["format_version"] == "1" and "checksum" not in metadata
        if not has_none and metadata["checksum"] != _checksum(tensors, metadata["format_version"]):
            raise ValueError(
                f"{path} is damaged: its content does not match its checksum. Copy it again, or fit and save anew."
            )
        packer, manifest = Packer(tensors), json.loads(tensors["manifest"].numpy().tobytes())
        content, examples = packer.unpack(manifest["fit"]), dict(packer.unpack(manifest["examples"]))
        migrate(content, examples, int(metadata["format_version"]))
        if encoder is None and needs_encoder(content):
            raise ValueError(
                f"{path} was fitted with an encoder that is code, which no file can hold. Pass it as encoder=."
            )
        if encoder is not None and not needs_encoder(content):
            raise ValueError(f"{path} was not fitted with an encoder of your own. Leave encoder= out.")
        return from_records(content, examples, encoder)
    except (
        SafetensorError,
        LookupError,
        TypeError,
        RuntimeError,
        json.JSONDecodeError,
        UnicodeDecodeError,
    ) as error:
        if is_resource_failure(error):
            raise
        raise ValueError(
            f"{path} is truncated, damaged or not a saved fit ({error}). Copy it again, or fit and save anew."
        ) from error
