"""Every firing of an autoencoder's latents. A latent may fire twenty times in all, so no sample of rows would do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ..base.roles import ORDINARY
from ..base.tensors import in_full_precision, on_device_of
from ..dictionary.autoencoder import Autoencoder, Encoder

MAX_FIRINGS = 2**26
MAX_ACTIVE = 1024
N_TRIED, BLOCK_ROWS = 8, 256


@dataclass(frozen=True, eq=False)
class _Chunk:
    """``keys``, ``roles`` and ``lengths`` have an entry a row; ``latents`` and ``values`` one a firing."""

    keys: np.ndarray
    roles: np.ndarray
    lengths: np.ndarray
    latents: np.ndarray
    values: np.ndarray

    def where(self, rows: np.ndarray) -> "_Chunk":
        firings = rows.repeat(self.lengths)
        return _Chunk(
            self.keys[rows], self.roles[rows], self.lengths[rows], self.latents[firings], self.values[firings]
        )


def _require_rows_apart(autoencoder: Autoencoder, rows: Tensor) -> None:
    def totals(some: Tensor) -> Tensor:
        return autoencoder.encode(some).values.sum(1)

    together = totals(rows[:BLOCK_ROWS])[:N_TRIED]
    alone = torch.cat([totals(row) for row in rows[:N_TRIED].split(1)])
    # One row may differ through rounding, where a latent sits at its threshold.
    if (~torch.isclose(together, alone, rtol=0.02)).sum() > 2:
        raise ValueError(
            "The encoder gives a row other latents alone than in a batch, as batch top-k and dropout do in training. "
            "Call .eval() on it, or use its thresholds."
        )


class Firings:
    """Past ``MAX_FIRINGS``, it keeps the rows in the lower half of the keys, then in the lowest quarter, and so on."""

    def __init__(self, autoencoder: Autoencoder) -> None:
        self.autoencoder = autoencoder
        self.count = 0  # Of all the rows, kept or not.
        self.halvings = 0
        self._chunks = [_Chunk(*(np.empty(0, kind) for kind in (np.uint64, int, int, np.int32, np.float32)))]
        self._size = 0

    @torch.no_grad()
    def add(self, rows: Tensor, keys: np.ndarray, roles: np.ndarray | None) -> None:
        if not len(rows):
            return
        if not self.count and not isinstance(self.autoencoder.encoder, Encoder):
            _require_rows_apart(self.autoencoder, rows)
        roles = np.full(len(rows), ORDINARY) if roles is None else roles
        for start in range(0, len(rows), BLOCK_ROWS):
            place = slice(start, start + BLOCK_ROWS)
            with in_full_precision(rows):
                codes = self.autoencoder.encode(rows[place])
            latents, values = codes.indices.cpu().numpy(), codes.values.cpu().numpy()
            lengths, latents, values = (values > 0).sum(1), latents[values > 0], values[values > 0]
            if not self.count and len(lengths) >= N_TRIED and np.median(lengths) > MAX_ACTIVE:
                raise ValueError(
                    f"About {np.median(lengths):,.0f} latents fire on each row, and the limit is {MAX_ACTIVE:,}. Check "
                    "that this is the layer that the autoencoder was trained on, at the same scale."
                )
            self.count += len(lengths)
            self._keep(_Chunk(keys[place], roles[place], lengths, latents.astype(np.int32), values))

    def _within_bar(self, chunk: _Chunk) -> _Chunk:
        return chunk.where(chunk.keys <= np.uint64(2 ** (64 - self.halvings) - 1))

    def _halve(self) -> None:
        self.halvings += 1
        for index, chunk in enumerate(self._chunks):
            self._chunks[index] = self._within_bar(chunk)
        self._size = sum(len(chunk.values) for chunk in self._chunks)

    def _keep(self, chunk: _Chunk) -> None:
        self._chunks.append(self._within_bar(chunk))
        self._size += len(self._chunks[-1].values)
        while self._size > MAX_FIRINGS:
            self._halve()

    def _whole(self) -> _Chunk:
        if len(self._chunks) > 1:
            columns = zip(*(vars(chunk).values() for chunk in self._chunks), strict=True)
            self._chunks = [_Chunk(*map(np.concatenate, columns))]
        return self._chunks[0]

    def state(self) -> dict[str, np.ndarray]:
        counts = {"firing_counts": np.array([self.count, self.halvings])}
        return counts | {f"firing_{name}": column for name, column in vars(self._whole()).items()}

    def absorb(self, state: Mapping[str, np.ndarray]) -> None:
        count, halvings = state["firing_counts"].tolist()
        self.count += count
        while self.halvings < halvings:
            self._halve()
        self._keep(_Chunk(*(state[f"firing_{name}"] for name in _Chunk.__dataclass_fields__)))

    def _matrix(self) -> tuple[_Chunk, csr_array]:
        whole = self._whole()
        starts = np.append(0, whole.lengths.cumsum()).astype(np.int32)
        return whole, csr_array(
            (whole.values, whole.latents, starts), (len(whole.keys), self.autoencoder.n_latents)
        )

    def matrix(self, without_roles: list[int]) -> csr_array:
        """A new ``(rows, latents)``, in the order of the keys, so that it does not depend on how the rows came."""
        whole, rows = self._matrix()
        order = whole.keys.argsort(kind="stable")
        rows = rows[order[~np.isin(whole.roles[order], without_roles)]]
        rows.sort_indices()
        return rows

    def lookup(self) -> Callable[[Tensor, np.ndarray], tuple[Tensor, Tensor] | None]:
        """A function from rows and their keys to the encoder's indices and values, or to None unless all are held."""
        whole, matrix = self._matrix()
        order = whole.keys.argsort()
        held = whole.keys[order]

        def find(rows: Tensor, keys: np.ndarray) -> tuple[Tensor, Tensor] | None:
            places = held.searchsorted(keys).clip(max=len(held) - 1)
            if not np.array_equal(held[places], keys):
                return None
            fired = matrix[order[places]]
            lengths = np.diff(fired.indptr)
            is_filled = np.arange(lengths.max(initial=0)) < lengths[:, None]
            indices, values = np.zeros(is_filled.shape, np.int64), np.zeros(is_filled.shape, np.float32)
            indices[is_filled], values[is_filled] = fired.indices, fired.data
            return on_device_of(rows, indices), on_device_of(rows, values)

        return find
