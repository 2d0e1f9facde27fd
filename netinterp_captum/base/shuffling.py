"""A random order that is the same for any batching, resumption, number of processes or order of the data."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def shuffle_keys(examples: np.ndarray, positions: np.ndarray | int = 0) -> np.ndarray:
    """A fixed pseudo-random key for each (example, position). The lowest keys form a uniform sample."""
    key = (np.asarray(examples, np.uint64) << np.uint64(24)) + np.asarray(positions, np.uint64)
    for odd in MULTIPLIERS:
        key = (key + np.uint64(1)) * np.uint64(odd)
        key ^= key >> np.uint64(31)
    return key


def examples_of(keys: np.ndarray) -> np.ndarray:
    """The examples for which :func:`shuffle_keys` gave these keys."""
    for odd in reversed(MULTIPLIERS):
        keys = keys ^ (keys >> np.uint64(31)) ^ (keys >> np.uint64(62))
        keys = keys * np.uint64(pow(odd, -1, 2**64)) - np.uint64(1)
    return keys >> np.uint64(24)


def content_hashes(columns: Sequence[Iterable[np.ndarray]]) -> np.ndarray:
    """A 64-bit hash of each example. Every column has one contiguous array an example."""
    digests = []
    for arrays in zip(*columns, strict=True):
        digest = hashlib.sha1(usedforsecurity=False)
        for array in arrays:
            digest.update(array.data)
        digests.append(digest.digest()[:8])
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)
