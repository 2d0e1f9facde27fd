"""The state of a pass over the data, on disk, so that a long fit can resume.

Checkpoints hold what ``open_checkpoint`` and ``_fingerprint`` compute, so neither may choose other examples or rows.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..base.files import PathLike, write_atomically
from ..base.hashing import checksum
from ..base.processes import Processes
from ..base.roles import ORDINARY
from ..base.sampling import examples_of
from ..data.columns import Columns
from ..data.feed import Feed
from ..discovery.activations import Activations
from ..modalities import Modality
from ..model.reader import Reader, stream

FORMAT = {"format": "netinterp_captum checkpoint", "format_version": "1"}
N_HASHED, N_READ, N_ROWS, TOLERANCE = 64, 6, 4, 0.01

Arrays = dict[str, np.ndarray]


@dataclass(eq=False)
class Checkpoint:
    """It resumes only a fit whose ``identity`` is the same and whose ``fingerprint`` is close.

    A checkpoint of the first release has no fingerprint and no checksum.
    """

    path: Path
    every: float
    identity: str
    fingerprint: Arrays
    _done: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, np.int64)])
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def _metadata(self) -> dict[str, str]:
        return FORMAT | {"identity": str(checksum(self.identity))}

    def resume(self, summaries: Sequence[Activations]) -> np.ndarray:
        """Add the saved rows to the summaries, and return the examples that they came from."""
        if not self.path.exists():
            self.save(summaries)  # An unwritable path shows now, not after hours.
            return self._done[0]
        arrays = self._read()
        for layer, summary in enumerate(summaries):
            prefix = f"{layer}."
            state = {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
            summary.absorb(_migrated(state, arrays["done"]) if "tickets" in state else state)
        self._done = [arrays["done"]]
        return arrays["done"]

    def _read(self) -> Arrays:
        try:
            with safe_open(self.path, "np") as file:
                metadata = file.metadata() or {}
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError:
            metadata, arrays = {}, {}
        if metadata.pop("checksum", None) not in (None, str(checksum(sorted(arrays.items())))):
            raise ValueError(f"{self.path} is damaged: its content does not match its checksum. Delete it.")
        fingerprint = {name: array for name, array in arrays.items() if name.startswith("seen.")}
        if metadata != self._metadata or (fingerprint and not _agree(fingerprint, self.fingerprint)):
            raise ValueError(
                f"{self.path} is not a checkpoint of this fit: the model, the layers, the preprocessing, the settings "
                "or the data differ. Delete it, or name another file."
            )
        return arrays

    def note(self, examples: np.ndarray, summaries: Sequence[Activations]) -> None:
        """Note that these examples are now in the summaries, and save if it is time to."""
        self._done.append(examples)
        if time.monotonic() - self._saved_at >= self.every:
            self.save(summaries)

    def save(self, summaries: Sequence[Activations]) -> None:
        arrays = {"done": np.concatenate(self._done), **self.fingerprint}
        for layer, summary in enumerate(summaries):
            arrays |= {f"{layer}.{name}": array for name, array in summary.state().items()}
        metadata = self._metadata | {"checksum": str(checksum(sorted(arrays.items())))}
        write_atomically(self.path, save(arrays, metadata))
        self._saved_at = time.monotonic()


def open_checkpoint(
    path: PathLike,
    every: float,
    readers: Sequence[Reader],
    feed: Feed,
    modality: Modality,
    settings: Any,
    processes: Processes,
) -> Checkpoint:
    """This rank's checkpoint. The repr of ``settings`` identifies the model, the layers and the discovery."""
    indices = feed.examples.indices
    hashes = [
        sorted(map(repr, modality.fingerprint(feed.examples[index])))
        for index in indices[:: 1 + len(indices) // N_HASHED]
    ]
    identity = repr((settings, len(indices), int(indices.sum()), hashes))
    path = f"{path}.{processes.rank}" if processes.size > 1 else path
    return Checkpoint(Path(path), every, identity, _fingerprint(readers, feed))


def _fingerprint(readers: Sequence[Reader], feed: Feed) -> Arrays:
    """What the layers give on a few examples, the longest among them, and a checksum of data that is in memory.

    Activations that do not repeat, as under random augmentation, prove nothing and are left out.
    """
    indices, items = feed.examples.indices, feed.examples.items
    chosen = indices[:: 1 + len(indices) // N_READ].tolist()
    lengths = feed.modality.lengths(feed.examples)
    if lengths:
        chosen.append(int(indices[np.argmax(lengths)]))
    activations, repeated = _activations(readers, feed, chosen), _activations(readers, feed, chosen)
    data = checksum([items.columns if isinstance(items, Columns) else items, feed.extra])
    return {"seen.data": np.array([data])} | (activations if _agree(activations, repeated) else {})


def _activations(readers: Sequence[Reader], feed: Feed, indices: list[int]) -> Arrays:
    """For each example and layer: a few rows, the sum of all, and their number."""
    arrays = {}
    for index in indices:
        for layers, _ in stream(readers, feed.batches(np.array([index]), title=None)):
            for layer, rows in enumerate(layers):
                spaced = rows.values[:: 1 + len(rows.values) // N_ROWS]
                arrays[f"seen.{layer}.{index}"] = torch.cat([spaced, rows.values.sum(0, True)]).cpu().numpy()
                arrays[f"seen.{layer}.{index}.count"] = np.array([len(rows.values)])
    return arrays


def _agree(one: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> bool:
    def is_close(x: np.ndarray, y: np.ndarray) -> bool:
        if x.dtype.kind != "f" or x.shape != y.shape:
            return np.array_equal(x, y)
        return bool((np.linalg.norm(x - y, axis=1) <= TOLERANCE * np.linalg.norm(x, axis=1)).all())

    return one.keys() == other.keys() and all(is_close(one[name], other[name]) for name in one)


def _migrated(state: Arrays, done: np.ndarray) -> Arrays:
    """A checkpoint of release 0.1 knows its examples by their indices, which then stand for their contents."""
    state["example_keys"] = np.stack([done, done]).astype(np.uint64)
    for prefix in ("", "other_"):
        if prefix + "tickets" in state:
            state[prefix + "keys"] = keys = state.pop(prefix + "tickets")
            state[prefix + "contents"] = examples_of(keys)
            state.setdefault(prefix + "roles", np.full(len(keys), ORDINARY))
    return state
