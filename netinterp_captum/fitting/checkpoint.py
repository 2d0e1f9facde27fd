"""The state of a pass over the data, on disk, so that a long fit can resume."""

import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from ..base.files import write_atomically
from ..base.roles import ORDINARY
from ..base.shuffling import examples_of
from ..data.columns import Columns
from ..data.feed import Feed
from ..discovery.activations import Activations
from ..model.reader import Reader, stream
from ..model.selection import children_of

FORMAT = {"format": "netinterp_captum checkpoint", "format_version": "1"}


N_READ, N_ROWS, TOLERANCE = 6, 4, 0.01


def _crc(value: Any, total: int = 0) -> int:
    """Of the texts and the dense arrays in a value."""
    if isinstance(value, str):
        return zlib.crc32(value.encode(errors="replace"), total)
    if isinstance(value, Tensor) and value.layout == torch.strided:
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, total)
    if isinstance(value, int | float):
        return _crc(repr(value), total)
    for child in value if isinstance(value, np.ndarray) and value.ndim else children_of(value).values():
        total = _crc(child, total)
    return total


def _readings(readers: Sequence[Reader], feed: Feed, indices: list[int]) -> dict[str, np.ndarray]:
    found = {}
    for index in indices:
        for layers, _ in stream(readers, feed.batches(np.array([index]), title=None)):
            for layer, rows in enumerate(layers):
                spaced = rows.values[:: 1 + len(rows.values) // N_ROWS]
                found[f"seen.{layer}.{index}"] = torch.cat([spaced, rows.values.sum(0, True)]).cpu().numpy()
                found[f"seen.{layer}.{index}.count"] = np.array([len(rows.values)])
    return found


def _agree(one: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> bool:
    def close(x: np.ndarray, y: np.ndarray) -> bool:
        if x.dtype.kind != "f" or x.shape != y.shape:
            return np.array_equal(x, y)
        return bool((np.linalg.norm(x - y, axis=1) <= TOLERANCE * np.linalg.norm(x, axis=1)).all())

    return one.keys() == other.keys() and all(close(x, other[name]) for name, x in one.items())


def evidence(readers: Sequence[Reader], feed: Feed) -> dict[str, np.ndarray]:
    """What the layers give on a few examples, the longest among them, and a checksum of data that is in memory.

    Readings that do not repeat, as under random augmentation, prove nothing and are left out.
    """
    indices, items = feed.examples.indices, feed.examples.items
    chosen = indices[:: 1 + len(indices) // N_READ].tolist()
    if lengths := feed.encoder.lengths(feed.examples):
        chosen.append(int(indices[np.argmax(lengths)]))
    readings = _readings(readers, feed, chosen)
    held = items.columns if isinstance(items, Columns) else items
    return {"seen.data": np.array([_crc([held, feed.extra])])} | (
        readings if _agree(readings, _readings(readers, feed, chosen)) else {}
    )


def _migrated(state: dict[str, np.ndarray], done: np.ndarray) -> dict[str, np.ndarray]:
    """A checkpoint of release 0.1 knows its examples by their indices, which then stand for their contents."""
    state["example_keys"] = np.stack([done, done]).astype(np.uint64)
    for name in ("", "other_"):
        if name + "tickets" in state:
            state[name + "keys"] = keys = state.pop(name + "tickets")
            state[name + "contents"] = examples_of(keys)
            state.setdefault(name + "roles", np.full(len(keys), ORDINARY))
    return state


@dataclass(eq=False)
class Checkpoint:
    """``identity`` describes the model, the layers and the data; ``seen`` is their :func:`evidence`.

    A checkpoint resumes only if both agree. One of the first release holds no evidence, and no checksum.
    """

    path: Path
    every: float
    identity: str
    seen: Mapping[str, np.ndarray]
    _done: list[np.ndarray] = field(default_factory=list)
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def _metadata(self) -> dict[str, str]:
        return FORMAT | {"identity": str(zlib.crc32(self.identity.encode()))}

    def resume(self, summaries: Sequence[Activations]) -> np.ndarray:
        """Add the saved rows to the summaries, and return the examples that they came from."""
        self._done = [np.empty(0, np.int64)]
        if not self.path.exists():
            self.save(summaries)  # An unwritable path shows now, not after hours.
            return self._done[0]
        try:
            with safe_open(self.path, "np") as file:
                metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError:
            metadata = None
        if (
            metadata
            and "checksum" in metadata
            and metadata.pop("checksum") != str(_crc(sorted(arrays.items())))
        ):
            raise ValueError(f"{self.path} is damaged: its content does not match its checksum. Delete it.")
        if metadata != self._metadata or not _agree(
            {name: x for name, x in arrays.items() if name.startswith("seen.")} or self.seen, self.seen
        ):
            raise ValueError(
                f"{self.path} is not a checkpoint of this fit: the model, the layers, the preprocessing, the settings "
                "or the data differ. Delete it, or name another file."
            )
        for layer, summary in enumerate(summaries):
            prefix = f"{layer}."
            state = {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
            summary.absorb(_migrated(state, arrays["done"]) if "tickets" in state else state)
        self._done = [arrays["done"]]
        return self._done[0]

    def note(self, examples: np.ndarray, summaries: Sequence[Activations]) -> None:
        """These examples are now in the summaries."""
        self._done.append(examples)
        if time.monotonic() - self._saved_at >= self.every:
            self.save(summaries)

    def save(self, summaries: Sequence[Activations]) -> None:
        arrays = {
            f"{i}.{name}": x for i, summary in enumerate(summaries) for name, x in summary.state().items()
        }
        arrays |= {"done": np.concatenate(self._done), **self.seen}
        write_atomically(
            self.path, save(arrays, self._metadata | {"checksum": str(_crc(sorted(arrays.items())))})
        )
        self._saved_at = time.monotonic()
