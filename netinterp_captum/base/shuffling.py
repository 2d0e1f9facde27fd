"""A random order that is the same for any batching, resumption or number of processes."""

import numpy as np


def shuffle_keys(examples: np.ndarray, positions: np.ndarray | int = 0) -> np.ndarray:
    """A fixed pseudo-random key for each (example, position). The lowest keys form a uniform sample."""
    key = (np.asarray(examples, np.uint64) << np.uint64(24)) + np.asarray(positions, np.uint64)
    for odd in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        key = (key + np.uint64(1)) * np.uint64(odd)
        key ^= key >> np.uint64(31)
    return key
