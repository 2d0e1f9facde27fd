"""Running examples through the model, batch by batch, into rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.hashing import content_hashes
from ..base.roles import ORDINARY, PADDING
from ..base.rows import Rows
from ..data.batch import Batch
from ..data.feed import Encoder
from .outputs import output_tensor
from .tap import Tap, read_all

CHECK_EVERY = 16


@dataclass(frozen=True, eq=False)
class Reader:
    """Decides which positions count, and whether each example is pooled to one row.

    With ``special``, every position but padding counts, as it does for codes. With ``predicts``, a recorded pass
    runs to the model's end, and notes the predicted classes.
    """

    tap: Tap
    encoder: Encoder
    mask: Callable[..., Any] | None = None
    pool: str | None = None
    special: bool = False
    predicts: bool = False

    @property
    def for_codes(self) -> "Reader":
        """The reader of every position but padding, unpooled."""
        return replace(self, pool=None, special=True)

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

    def not_padding(self, batch: Batch, values: Tensor, own: Tensor | None) -> Tensor:
        """Booleans ``(examples, *positions)`` on the device of ``values``: the positions that have codes."""
        return torch.from_numpy(self.roles(batch, values, own) != PADDING).to(values.device)

    def rows(self, indices: np.ndarray, batch: Batch, values: Tensor, own: Tensor | None) -> Rows:
        roles = self.roles(batch, values, own)
        rows = Rows.gather(
            indices, values, roles != PADDING if self.special else self._real(batch, values, own), roles
        )
        return rows if self.pool is None else rows.pooled(self.pool)

    def recorded(self, indices: np.ndarray, batch: Batch, values: Tensor, own: Tensor | None) -> Rows:
        """:meth:`rows` with their ``contents``, and their ``others``: the special, masked out or pooled positions."""
        roles = self.roles(batch, values, own)
        counted = self._real(batch, values, own) & (self.pool is None or roles.ndim == 1)
        others = Rows.gather(indices, values, (roles != PADDING) & ~counted, roles)
        contents = _contents(batch, roles != PADDING)
        return replace(self.rows(indices, batch, values, own), others=others, contents=contents)


def _contents(batch: Batch, live: np.ndarray) -> np.ndarray:
    """A hash of each example's inputs, without the padding that its batch gave it."""
    tensors = {
        key: value.detach().cpu().to_dense()
        for key, value in batch.inputs.items()
        if isinstance(value, Tensor) and value.shape[:1] == (len(batch),)
    }
    masks = {
        key: tensor.numpy() != 0 for key, tensor in tensors.items() if str(key).endswith("attention_mask")
    }
    columns = []
    for key, tensor in tensors.items():
        arrays = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        real = masks.get(
            "decoder_attention_mask" if str(key).startswith("decoder") else "attention_mask", live
        )
        if real.ndim == 2 and real.shape == arrays.shape[:2]:
            columns.append([array[kept] for array, kept in zip(arrays, real, strict=True)])
        else:
            columns.append(list(np.ascontiguousarray(arrays.reshape(len(arrays), -1))))
    return content_hashes(zip(*columns, strict=True))


def stream(
    readers: Sequence[Reader], batches: Iterable[tuple[np.ndarray, Batch, list[Any]]], recorded: bool = False
) -> Iterator[tuple[list[Rows], list[Any]]]:
    """For each batch, the rows of every layer from one call of the model, and the labels.

    With ``recorded`` they are :meth:`Reader.recorded`. NaN and infinity are refused. That check lags a few batches
    behind on a GPU, which would have to wait for it.
    """
    unchecked: list[tuple[Reader, np.ndarray, Tensor]] = []
    read = Reader.recorded if recorded else Reader.rows
    for indices, batch, labels in batches:
        outputs: list[Any] | None = [] if recorded and readers[0].predicts else None
        readings = read_all([reader.tap for reader in readers], batch, outputs)
        layers = [
            read(reader, indices, batch, *reading) for reader, reading in zip(readers, readings, strict=True)
        ]
        if outputs:
            predictions = output_tensor(outputs[0]).argmax(1).cpu().numpy()
            layers = [replace(rows, predictions=predictions) for rows in layers]
        for reader, layer in zip(readers, layers, strict=True):
            for rows in filter(None, (layer, layer.others)):
                unchecked.append(
                    (reader, rows.keys()[0], (rows.values.amax(1) - rows.values.amin(1)).isfinite())
                )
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
