"""Hashing the texts, numbers and arrays inside a nested value."""

import hashlib
import math
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

NUMBERS = {int, float}
BLOCK_ROWS, MAX_ROW_VALUES = 1024, 4096


def _leaves(value: Any) -> list[Any]:
    """What is inside mappings, lists, tuples and arrays of objects. A list of plain numbers is one leaf."""
    if isinstance(value, np.ndarray):
        is_nested = value.dtype.hasobject and value.ndim > 0
    elif isinstance(value, (list, tuple)):
        is_nested = not NUMBERS.issuperset(map(type, value))
    else:
        return _leaves(list(value.values())) if isinstance(value, Mapping) else [value]
    return [leaf for part in value for leaf in _leaves(part)] if is_nested else [value]


def _bytes(leaf: Any) -> Any:
    """Bytes, or a flat array that stands for its own."""
    if isinstance(leaf, np.ndarray):
        return np.asarray(leaf).ravel() if leaf.dtype.kind in "biufU" else b""
    if isinstance(leaf, Tensor):
        is_dense = leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_quantized)
        return leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() if is_dense else b""
    if isinstance(leaf, str):
        return leaf.encode(errors="replace")
    if isinstance(leaf, list | tuple):
        return "".join(map(repr, leaf)).encode()
    return repr(leaf).encode() if isinstance(leaf, int | float) else b""


def checksum(value: Any, total: int = 0) -> int:
    """The CRC-32 of a value's texts, Python numbers and dense arrays, continued from ``total``.

    Saved fits and checkpoints hold these numbers, so they must never change.
    """
    for leaf in _leaves(value):
        total = zlib.crc32(_bytes(leaf), total)
    return total


def content_hash(example: Any) -> int:
    """A 64-bit hash that tells examples apart. Unlike :func:`checksum`, it covers pictures and NumPy's scalars."""
    digest = hashlib.sha1(usedforsecurity=False)
    for leaf in _leaves(example):
        if isinstance(leaf, Image.Image):
            # A picture that comes straight from a file is not decoded here.
            digest.update(_bytes(leaf.size) if leaf.format else leaf.tobytes())
        else:
            digest.update(_bytes(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf))
    return int.from_bytes(digest.digest()[:8], "little")


def content_hashes(examples: Any) -> np.ndarray:
    """The :func:`content_hash` of each. The rows of a table are hashed without being taken apart."""
    is_table = type(examples) is np.ndarray and examples.dtype.kind in "biuf"
    is_table = is_table or (type(examples) is Tensor and examples.layout == torch.strided)
    if not (is_table and examples.ndim > 1 and 0 < math.prod(examples.shape[1:]) <= MAX_ROW_VALUES):
        return np.fromiter(map(content_hash, examples), np.uint64)
    digests = []
    for start in range(0, len(examples), BLOCK_ROWS):
        block = examples[start : start + BLOCK_ROWS]
        rows = np.frombuffer(_bytes(block), np.uint8).reshape(len(block), -1)
        digests += [hashlib.sha1(row.data, usedforsecurity=False).digest()[:8] for row in rows]
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


def size_in_bytes(example: Any) -> int:
    """About how much memory an example takes."""
    return sum(
        leaf.width * leaf.height * len(leaf.getbands())
        if isinstance(leaf, Image.Image)
        else getattr(leaf, "nbytes", None) or sys.getsizeof(leaf)
        for leaf in _leaves(example)
    )
