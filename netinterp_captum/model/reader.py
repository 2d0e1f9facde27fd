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
from ..data.intake import BatchEncoder
from .frames import frame_mask
from .hook_point import HookPoint, read_all
from .model import Model
from .outputs import output_tensor

CHECK_EVERY = 16


LabelledBatch = tuple[np.ndarray, Batch, list[Any]]  # As a feed gives it: indices, inputs and labels.


@dataclass(frozen=True, eq=False)
class Reader:
    """Decides which positions count, and whether each example is pooled to one row.

    With ``special``, every position but padding counts, as it does for codes. With ``predicts``, a recorded pass
    runs to the model's end, and notes the predicted classes.
    """

    hook_point: HookPoint
    modality: BatchEncoder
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
        return self.modality.mask(batch, grid) if grid else None

    def _counted(self, batch: Batch, values: Tensor, model_mask: Tensor | None) -> np.ndarray:
        """Which positions of ``values`` count. ``model_mask`` is that of a packed or nested tensor."""
        shape = tuple(values.shape[:-1])
        mask = self.given_mask(batch, shape[1:])
        if self.mask is None and self.hook_point.model.facts.in_decoder and self.modality.direct_intake():
            mask = batch.inputs.get("decoder_attention_mask")
        real = np.ones(shape, bool) if model_mask is None else model_mask.cpu().numpy()
        if mask is None:
            return real
        if self.mask is None and len(shape) == 2 and batch.inputs[batch.main].is_floating_point():
            mask = frame_mask(self.hook_point.model, mask, shape[1])
        given = mask.cpu().numpy().astype(bool)
        if model_mask is not None and given.ndim == 2:
            given = given[:, : shape[1]]  # Packing drops the steps that are padding in every example.
        if given.shape == shape:
            return real & given
        if self.mask is None and (real[0].size == 1 or given.all()):
            return real
        raise ValueError(
            f"Layer {self.hook_point.layer.label} has positions of shape {shape}, but the mask of real positions has "
            f"shape {given.shape}. Pass LayerConceptGraph(..., mask=function), which takes the model's inputs "
            f"and returns booleans of the first shape, or correct the axes with Site(layer, neuron_axis=...)."
        )

    def _roles(self, batch: Batch, counted: np.ndarray) -> np.ndarray:
        """Each position's role. Unless the modality knows better, all that do not count are padding."""
        known = self.modality.roles(batch, counted.shape[1:]) if counted.ndim > 1 else None
        if known is None or known.shape != counted.shape:
            return np.where(counted, ORDINARY, PADDING)
        roles = known.cpu().numpy()
        return np.where(counted & (roles == PADDING), ORDINARY, roles)

    def not_padding(self, batch: Batch, values: Tensor, model_mask: Tensor | None) -> Tensor:
        """Booleans ``(examples, *positions)`` on the device of ``values``: the positions that have codes."""
        roles = self._roles(batch, self._counted(batch, values, model_mask))
        return torch.from_numpy(roles != PADDING).to(values.device)

    def rows(
        self,
        indices: np.ndarray,
        batch: Batch,
        values: Tensor,
        model_mask: Tensor | None,
        recorded: bool = False,
    ) -> Rows:
        """``recorded`` rows also have their ``contents``, and as ``others`` the special, masked or pooled positions."""
        counted = self._counted(batch, values, model_mask)
        roles = self._roles(batch, counted)
        live = roles != PADDING
        rows = Rows.gather(indices, values, live if self.special else counted, roles)
        if self.pool is not None:
            rows = rows.pooled(self.pool)
        if not recorded:
            return rows
        is_other = live if self.pool is not None and roles.ndim > 1 else live & ~counted
        return replace(
            rows, others=Rows.gather(indices, values, is_other, roles), contents=_contents(batch, live)
        )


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
    columns: list[Any] = []
    for key, tensor in tensors.items():
        arrays = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        real = masks.get(
            "decoder_attention_mask" if str(key).startswith("decoder") else "attention_mask", live
        )
        if real.ndim == 2 and real.shape == arrays.shape[:2]:
            columns.append([array[kept] for array, kept in zip(arrays, real, strict=True)])
        else:
            columns.append(np.ascontiguousarray(arrays.reshape(len(arrays), -1)))
    return content_hashes(columns[0] if len(columns) == 1 else zip(*columns, strict=True))


def _in_pieces(batches: Iterable[LabelledBatch], model: Model) -> Iterator[LabelledBatch]:
    for indices, batch, labels in batches:
        size = model.rows_at_once(batch, len(batch))
        if size >= len(batch):
            yield indices, batch, labels
            continue
        for start, piece in zip(range(0, len(batch), size), batch.split(size), strict=True):
            yield indices[start : start + size], piece, labels[start : start + size]


def stream(
    readers: Sequence[Reader], batches: Iterable[LabelledBatch], recorded: bool = False
) -> Iterator[tuple[list[Rows], list[Any]]]:
    """For each batch, the rows of every layer from one call of the model, and the labels.

    NaN and infinity are refused. That check lags a few batches behind on a GPU, which would have to wait for it.
    """
    unchecked: list[tuple[Reader, np.ndarray, Tensor]] = []
    for indices, batch, labels in _in_pieces(batches, readers[0].hook_point.model):
        outputs: list[Any] | None = [] if recorded and readers[0].predicts else None
        readings = read_all([reader.hook_point for reader in readers], batch, outputs)
        predictions = output_tensor(outputs[0]).argmax(1).cpu().numpy() if outputs else None
        layers = []
        for reader, (values, model_mask) in zip(readers, readings, strict=True):
            rows = reader.rows(indices, batch, values, model_mask, recorded)
            layers.append(replace(rows, predictions=predictions))
            for part in filter(None, (rows, rows.others)):
                unchecked.append(
                    (reader, part.keys()[0], (part.values.amax(1) - part.values.amin(1)).isfinite())
                )
        if len(unchecked) >= CHECK_EVERY or layers[0].values.is_cpu:
            _require_finite(unchecked)
            unchecked.clear()
        yield layers, labels
    _require_finite(unchecked)


def _require_finite(checks: list[tuple[Reader, np.ndarray, Tensor]]) -> None:
    for reader, examples, is_finite in checks:
        if not is_finite.all():
            raise ValueError(
                f"Example {examples[~is_finite.cpu().numpy()][0]} gives NaN or infinite activations at layer "
                f"{reader.hook_point.layer.label}. Remove or repair it; if the model runs in "
                "float16, try bfloat16 or float32."
            )
