"""Plain records to and from a safetensors file: JSON, named tensors and a checksum, with no pickle."""

import hashlib
import io
import json
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..base.failures import is_resource_failure
from ..base.files import PathLike
from .migrations import Record, migrate

FORMAT, VERSION = "netinterp_captum", 4
BUNDLE_FORMAT, BUNDLE_VERSION = "netinterp_captum.layers", 1
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True, eq=False, repr=False)
class SavedFit:
    """A fit as plain values, in the newest format. ``name`` is what messages call its file."""

    name: str
    record: Record
    examples: Mapping[int, Any]


class Unpackable(TypeError):
    """A value that has no form in the file."""


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


@dataclass(eq=False)
class Packer:
    """JSON scalars and lists stand for themselves. Everything else is ``{kind: content}``."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def _store(self, tensor: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return name

    def pack(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [self.pack(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [self.pack(item) for item in value]}
        if isinstance(value, Mapping):
            return {"mapping": [[self.pack(key), self.pack(item)] for key, item in value.items()]}
        if isinstance(value, Tensor):
            return {"tensor": self._store(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self._store(torch.from_numpy(value.astype(value.dtype.newbyteorder("="))))}
        if isinstance(value, date):
            return {"time" if isinstance(value, datetime) else "date": value.isoformat()}
        if isinstance(value, os.PathLike):
            return {"path": os.fspath(value)}
        if isinstance(value, Image.Image):
            if value.mode not in PNG_MODES:
                return {"pixels": [value.mode, *value.size, self._store(_as_tensor(value.tobytes()))]}
            buffer = io.BytesIO()
            value.save(buffer, "PNG", compress_level=1)
            return {"png": self._store(_as_tensor(buffer.getvalue()))}
        raise Unpackable(type(value).__name__)

    def unpack(self, packed: Any) -> Any:
        if isinstance(packed, list):
            return [self.unpack(item) for item in packed]
        if not isinstance(packed, dict):
            return packed
        ((kind, content),) = packed.items()
        readers: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "tuple": lambda items: tuple(self.unpack(items)),
            "mapping": lambda pairs: dict(self.unpack(pairs)),
            "tensor": self.tensors.__getitem__,
            "array": lambda name: self.tensors[name].numpy(),
            "path": Path,
            "date": date.fromisoformat,
            "time": pd.Timestamp,
            "pixels": lambda parts: Image.frombytes(parts[0], (parts[1], parts[2]), self.content(parts[3])),
            "png": lambda name: Image.open(io.BytesIO(self.content(name)), formats=["PNG"]).copy(),
        }
        return readers[kind](content)

    def content(self, name: str) -> bytes:
        return self.tensors[name].numpy().tobytes()


def can_pack(value: Any) -> bool:
    try:
        Packer().pack(value)
    except Unpackable:
        return False
    return True


def _sha256(tensors: Mapping[str, Tensor], version: str) -> str:
    """The checksum of the version, from 3 on, and of every tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(b"" if version == "2" else version.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()


def fit_file(record: Record, examples: Mapping[int, Any]) -> bytes:
    """The content of one fit's file."""
    packer, packed_examples, lost_types = Packer(), [], set()
    for index, example in examples.items():
        try:
            packed_examples.append([index, packer.pack(example)])
        except Unpackable as error:
            packed_examples.append([index, None])
            lost_types.add(str(error))
    if lost_types:
        warnings.warn(
            f"Examples of type {', '.join(sorted(lost_types))} cannot be saved without pickle. Their prototypes "
            "keep everything else, and .index finds them in your data.",
            stacklevel=5,
        )
    try:
        manifest = json.dumps({"fit": packer.pack(record), "examples": packed_examples})
    except Unpackable as error:
        raise TypeError(f"A setting of type {error} cannot be saved. Use strings or numbers.") from error
    tensors, version = packer.tensors | {"manifest": _as_tensor(manifest.encode())}, str(VERSION)
    return save(tensors, {"format": FORMAT, "format_version": version, "checksum": _sha256(tensors, version)})


def bundle_file(fit_files: Sequence[bytes]) -> bytes:
    """The content of a file of several fits. Each tensor holds one fit's own file."""
    tensors = {f"fit {number}": _as_tensor(content) for number, content in enumerate(fit_files)}
    return save(tensors, {"format": BUNDLE_FORMAT, "format_version": str(BUNDLE_VERSION)})


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """Blame the file for the errors of a block that only takes it apart."""
    try:
        yield
    except (
        SafetensorError,
        LookupError,
        TypeError,
        RuntimeError,
        json.JSONDecodeError,
        UnicodeError,
    ) as error:
        if is_resource_failure(error):
            raise
        raise ValueError(
            f"{name} is truncated, damaged or not a saved fit ({error}). Copy it again, or fit and save anew."
        ) from error


def _open(path: PathLike, name: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors, if this release reads such a file."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        newest = {FORMAT: VERSION, BUNDLE_FORMAT: BUNDLE_VERSION}.get(metadata.get("format", ""))
        if newest is None:
            raise ValueError(
                f"{name} is a safetensors file, but not a fit written by LayerConceptGraph.save."
            )
        if metadata["format_version"] not in map(str, range(1, newest + 1)):
            raise ValueError(
                f"{name} has format version {metadata['format_version']}, newer than version {newest}, which "
                "this release reads. Upgrade netinterp_captum; if that is the latest, the file is damaged."
            )
        # They are copied, since the file is memory-mapped and may be overwritten later.
        return metadata, {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118


def _saved_fit(name: str, metadata: Mapping[str, str], tensors: dict[str, Tensor]) -> SavedFit:
    version = metadata["format_version"]
    has_checksum = version != "1" or "checksum" in metadata
    if has_checksum and metadata["checksum"] != _sha256(tensors, version):
        raise ValueError(
            f"{name} is damaged: its content does not match its checksum. Copy it again, or fit and save anew."
        )
    packer = Packer(tensors)
    manifest = json.loads(packer.content("manifest"))
    record, examples = packer.unpack(manifest["fit"]), dict(packer.unpack(manifest["examples"]))
    migrate(record, examples, int(version))
    return SavedFit(name, record, examples)


def read_fits(path: PathLike) -> list[SavedFit]:
    """The fits in a file of one or of several."""
    with reporting_damage(str(path)):
        metadata, tensors = _open(path, str(path))
        if metadata["format"] == FORMAT:
            return [_saved_fit(str(path), metadata, tensors)]
        fits = []
        with tempfile.TemporaryDirectory() as folder:  # safetensors reads metadata only from a file.
            for number in range(len(tensors)):
                member, name = Path(folder, str(number)), f"{path} (fit {number})"
                tensors.pop(f"fit {number}").numpy().tofile(member)
                fits.append(_saved_fit(name, *_open(member, name)))
        return fits


def read_fit(path: PathLike) -> SavedFit:
    fits = read_fits(path)
    if len(fits) != 1:
        raise ValueError(f"{path} holds several fits. Read it with load_layers.")
    return fits[0]
