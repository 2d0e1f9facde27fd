"""Running examples through the model, batch by batch, into rows."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.roles import ORDINARY, PADDING
from ..data.batch import Batch
from ..data.feed import Encoder
from .rows import Rows
from .tap import Tap, read_all

CHECK_EVERY = 16


@dataclass(frozen=True, eq=False)
class Reader:
    """Decides which positions count, and whether each example is pooled to one row.

    With ``special``, every position but padding counts, as it does for codes.
    """

    tap: Tap
    encoder: Encoder
    mask: Callable[..., Any] | None = None
    pool: str | None = None
    special: bool = False

    def given_mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None:
        """The positions that count, by the user's function or else by the modality."""
        if self.mask is not None:
            return torch.as_tensor(self.mask(*batch.args, **batch.kwargs))
        return self.encoder.mask(batch, grid) if grid else None

    def _real(self, batch: Batch, values: Tensor, own: Tensor | None) -> np.ndarray:
        """Which positions of ``values`` count, given the model's ``own`` mask if it has one."""
        shape = tuple(values.shape[:-1])
        mask = self.given_mask(batch, shape[1:])
        real = np.ones(shape, bool) if own is None else own.cpu().numpy()
        if mask is None:
            return real
        given = mask.cpu().numpy().astype(bool)
        if own is not None and given.ndim == 2:
            given = given[:, : shape[1]]  # Packing drops the steps that are padding in every example.
        if given.shape == shape:
            return real & given
        if self.mask is None and (real[0].size == 1 or given.all()):
            return real
        raise ValueError(
            f"Layer {self.tap.layer.label} has positions of shape {shape}, but the mask of real positions has "
            f"shape {given.shape}. Pass LayerConceptGraph(..., mask=function), which takes the model's inputs "
            f"and returns booleans of the first shape, or correct the axes with Site(layer, neuron_axis=...)."
        )

    def roles(self, batch: Batch, values: Tensor, own: Tensor | None) -> np.ndarray:
        """Each position's role. Unless the modality knows better, all that do not count are padding."""
        real = self._real(batch, values, own)
        known = self.encoder.roles(batch, real.shape[1:]) if real.ndim > 1 else None
        if known is None or known.shape != real.shape:
            return np.where(real, ORDINARY, PADDING)
        roles = known.cpu().numpy()
        return np.where(real & (roles == PADDING), ORDINARY, roles)

    def rows(self, indices: np.ndarray, batch: Batch, values: Tensor, own: Tensor | None) -> Rows:
        roles = self.roles(batch, values, own)
        rows = Rows.gather(
            indices, values, roles != PADDING if self.special else self._real(batch, values, own), roles
        )
        return rows if self.pool is None else rows.pooled(self.pool)

    def others(self, indices: np.ndarray, batch: Batch, values: Tensor, own: Tensor | None) -> Rows:
        """The positions that have codes but are not among :meth:`rows`: special, masked out, or pooled."""
        roles = self.roles(batch, values, own)
        counted = self._real(batch, values, own) & (self.pool is None or roles.ndim == 1)
        return Rows.gather(indices, values, (roles != PADDING) & ~counted, roles)


def stream(
    readers: Sequence[Reader], batches: Iterable[tuple[np.ndarray, Batch, list[Any]]], others: bool = False
) -> Iterator[tuple[list[Rows], list[Any]]]:
    """For each batch, the rows of every layer from one call of the model, and the labels.

    With ``others``, every layer's :meth:`Reader.others` follow in the same list. NaN and infinity are refused.
    That check lags a few batches behind on a GPU, which would have to wait for it.
    """
    unchecked: list[tuple[Reader, np.ndarray, Tensor]] = []
    for indices, batch, labels in batches:
        readings = list(zip(readers, read_all([reader.tap for reader in readers], batch), strict=True))
        layers = [reader.rows(indices, batch, *reading) for reader, reading in readings]
        layers += [reader.others(indices, batch, *reading) for reader, reading in readings if others]
        for reader, rows in zip(itertools.cycle(readers), layers):
            unchecked.append((reader, rows.keys()[0], (rows.values.amax(1) - rows.values.amin(1)).isfinite()))
        if len(unchecked) >= CHECK_EVERY or layers[0].values.is_cpu:
            _require_finite(unchecked)
        yield layers, labels
    _require_finite(unchecked)


def _require_finite(unchecked: list[tuple[Reader, np.ndarray, Tensor]]) -> None:
    checks, unchecked[:] = list(unchecked), []
    if not checks or torch.cat([finite.to(checks[0][2].device) for _, _, finite in checks]).all():
        return
    reader, owners, finite = next(check for check in checks if not check[2].all())
    raise ValueError(
        f"Example {owners[~finite.cpu().numpy()][0]} gives NaN or infinite activations at layer "
        f"{reader.tap.layer.label}. Remove or repair it; if the model runs in float16, try bfloat16 or float32."
    )
