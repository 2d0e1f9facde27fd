"""Every firing of an autoencoder's latents. A latent may fire twenty times in all, so no sample of rows would do."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, vstack
from torch import Tensor

from ..base.roles import ORDINARY
from ..base.sampling import LARGEST_KEY
from ..base.tensors import in_full_precision
from ..dictionary.autoencoder import Autoencoder, Encoder

MAX_FIRINGS = 2**26
MAX_ACTIVE = 1024
N_TRIED, BLOCK_ROWS = 8, 256


class _Chunk(NamedTuple):
    """Some rows' sampling keys, their roles, and their codes ``(rows, latents)``."""

    keys: np.ndarray
    roles: np.ndarray
    codes: csr_array

    def take(self, rows: np.ndarray) -> "_Chunk":
        return _Chunk(self.keys[rows], self.roles[rows], self.codes[rows])


def _require_rows_apart(autoencoder: Autoencoder, rows: Tensor) -> None:
    def totals(block: Tensor) -> Tensor:
        return autoencoder.encode(block).values.sum(1)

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
        self._chunks = [_Chunk(np.empty(0, np.uint64), np.empty(0, int), self._sparse([], [], []))]
        self._size = 0

    def _sparse(self, lengths: ArrayLike, latents: ArrayLike, values: ArrayLike) -> csr_array:
        starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
        entries = np.asarray(values, np.float32), np.asarray(latents, np.int32), starts
        return csr_array(entries, (len(starts) - 1, self.autoencoder.n_latents))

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
            fired = values > 0
            lengths = fired.sum(1)
            if not self.count and len(lengths) >= N_TRIED and np.median(lengths) > MAX_ACTIVE:
                raise ValueError(
                    f"About {np.median(lengths):,.0f} latents fire on each row, and the limit is {MAX_ACTIVE:,}. Check "
                    "that this is the layer that the autoencoder was trained on, at the same scale."
                )
            self.count += len(lengths)
            self._keep(
                _Chunk(keys[place], roles[place], self._sparse(lengths, latents[fired], values[fired]))
            )

    def _sampled(self, chunk: _Chunk) -> _Chunk:
        return chunk.take(np.flatnonzero(chunk.keys <= LARGEST_KEY >> np.uint64(self.halvings)))

    def _keep(self, chunk: _Chunk, min_halvings: int = 0) -> None:
        self._chunks.append(self._sampled(chunk))
        self._size += self._chunks[-1].codes.nnz
        while self._size > MAX_FIRINGS or self.halvings < min_halvings:
            self.halvings += 1
            for number, kept in enumerate(
                self._chunks
            ):  # In place, so that there is never a second copy of all.
                self._chunks[number] = self._sampled(kept)
            self._size = sum(kept.codes.nnz for kept in self._chunks)

    def _whole(self) -> _Chunk:
        """All the kept rows in the order of their keys, which does not depend on how they came."""
        if len(self._chunks) > 1:
            keys, roles, codes = zip(*self._chunks, strict=True)
            whole = _Chunk(np.concatenate(keys), np.concatenate(roles), csr_array(vstack(codes, "csr")))
            del codes, self._chunks[:]  # Sorting makes another copy.
            self._chunks.append(whole.take(whole.keys.argsort(kind="stable")))
        return self._chunks[0]

    def state(self) -> dict[str, np.ndarray]:
        keys, roles, codes = self._whole()
        return {
            "firing_counts": np.array([self.count, self.halvings]),
            "firing_keys": keys,
            "firing_roles": roles,
            "firing_lengths": np.diff(codes.indptr),
            "firing_latents": codes.indices,
            "firing_values": codes.data,
        }

    def absorb(self, state: Mapping[str, np.ndarray]) -> None:
        count, halvings = state["firing_counts"].tolist()
        self.count += count
        codes = self._sparse(state["firing_lengths"], state["firing_latents"], state["firing_values"])
        self._keep(_Chunk(state["firing_keys"], state["firing_roles"], codes), halvings)

    def matrix(self, without_roles: list[int]) -> csr_array:
        """A new ``(rows, latents)``."""
        _, roles, codes = self._whole()
        codes = codes[np.flatnonzero(~np.isin(roles, without_roles))]
        codes.sort_indices()
        return codes

    def lookup(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The indices and values ``(rows, slots)`` of the rows with these keys. None unless all were kept."""
        whole = self._whole()
        places = whole.keys.searchsorted(keys).clip(max=len(whole.keys) - 1)
        if not np.array_equal(whole.keys[places], keys):
            return None
        fired = whole.codes[places]
        lengths = np.diff(fired.indptr)
        is_filled = np.arange(lengths.max(initial=0)) < lengths[:, None]
        indices, values = np.zeros(is_filled.shape, np.int64), np.zeros(is_filled.shape, np.float32)
        indices[is_filled], values[is_filled] = fired.indices, fired.data
        return indices, values
