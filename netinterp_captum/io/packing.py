"""Python values as JSON plus named tensors, with no pickle."""

import io
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class Unpackable(TypeError):
    """A value that has no form in the file."""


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
                levels = torch.frombuffer(bytearray(value.tobytes()), dtype=torch.uint8)
                return {"pixels": [value.mode, *value.size, self._store(levels)]}
            buffer = io.BytesIO()
            value.save(buffer, "PNG", compress_level=1)
            return {"png": self._store(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8))}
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
            "pixels": lambda parts: Image.frombytes(
                parts[0], (parts[1], parts[2]), self.tensors[parts[3]].numpy().tobytes()
            ),
            "png": lambda name: Image.open(
                io.BytesIO(self.tensors[name].numpy().data), formats=["PNG"]
            ).copy(),
        }
        return readers[kind](content)
