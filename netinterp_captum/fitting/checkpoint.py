"""The state of a pass over the data, on disk, so that a long fit can resume."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..base.files import write_atomically
from ..discovery.activations import Activations

FORMAT = {"format": "netinterp_captum checkpoint", "format_version": "1"}


@dataclass(eq=False)
class Checkpoint:
    """``identity`` describes the model, the layers and the data; a checkpoint resumes only the same fit."""

    path: Path
    every: float
    identity: str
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
        if metadata != self._metadata:
            raise ValueError(
                f"{self.path} is not a checkpoint of this fit: the model, the layers, the settings or the data "
                "differ. Delete it, or name another file."
            )
        for layer, summary in enumerate(summaries):
            prefix = f"{layer}."
            summary.absorb(
                {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
            )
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
        write_atomically(self.path, save(arrays | {"done": np.concatenate(self._done)}, self._metadata))
        self._saved_at = time.monotonic()
