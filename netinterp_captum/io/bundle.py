"""Several fits in one safetensors file. Each tensor holds the bytes of one fit's own file, in any format."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ..base.files import PathLike, write_atomically
from ..fitting.fit import Fit
from .saving import save_fit

FORMAT = "netinterp_captum.layers"
VERSION = 1


@dataclass(frozen=True)
class _Member(os.PathLike[str]):
    """An unpacked fit, which messages call by its place in the user's file."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return self.name


def save_fits(path: PathLike, fits: Sequence[Fit], examples: bool) -> None:
    tensors = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, fit in enumerate(fits):
            save_fit(member := Path(folder, "fit"), fit, examples)
            tensors[f"fit {number}"] = torch.frombuffer(bytearray(member.read_bytes()), dtype=torch.uint8)
    write_atomically(path, save(tensors, {"format": FORMAT, "format_version": str(VERSION)}))


@contextmanager
def unpacked(path: PathLike) -> Iterator[list[PathLike]]:
    """A file for each fit, while the block lasts. The file of a single fit stands for itself."""
    with tempfile.TemporaryDirectory() as folder:
        members: list[PathLike] = []
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                is_bundle = metadata.get("format") == FORMAT
                if is_bundle and metadata.get("format_version") != str(VERSION):
                    raise ValueError(
                        f"{path} has format version {metadata.get('format_version')}, newer than version {VERSION}, "
                        "which this release reads. Upgrade netinterp_captum."
                    )
                for number in range(len(file.keys()) if is_bundle else 0):
                    member = Path(folder, str(number))
                    member.write_bytes(file.get_tensor(f"fit {number}").numpy().tobytes())
                    members.append(_Member(member, f"{path} (fit {number})"))
        except SafetensorError as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a saved fit ({error}). Copy it again, or fit and save anew."
            ) from error
        yield members or [path]
