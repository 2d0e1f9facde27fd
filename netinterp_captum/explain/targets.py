"""The one number, for each example, that an explanation is about."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from ..model.outputs import output_tensor

# From the model's output and the batch that gave it, to one value a row.
Readout = Callable[[Any, Batch], Tensor]


def as_readout(target: Any, n_examples: int) -> Readout:
    """From any of Captum's forms (None, an int, a tuple, a tensor, a list of ints or tuples), or a function."""
    if callable(target):
        return lambda output, batch: _one_each(target(output, batch), batch, target)
    if target is None:
        index = torch.empty(n_examples, 0, dtype=torch.long)
    else:
        try:
            index = torch.as_tensor(target.tolist() if hasattr(target, "tolist") else target)
        except (TypeError, ValueError) as error:
            raise TypeError(f"target must be an output's index, such as 1, not {target!r}.") from error
        if isinstance(target, tuple) or index.numel() == 1:
            index = index.reshape(1, -1).expand(n_examples, -1)
        if len(index) != n_examples or index.is_floating_point():
            raise ValueError(f"target must be one integer, or one for each of the {n_examples} examples.")
        index = index.reshape(n_examples, -1).long()

    def readout(output: Any, batch: Batch) -> Tensor:
        values = output_tensor(output)
        sizes = torch.tensor(values.shape[1 : 1 + index.shape[1]], dtype=torch.long)
        if values.shape[:1] != (len(batch),):
            return _one_each(values, batch, target)
        if len(sizes) < index.shape[1] or ((index >= sizes) | (index < -sizes)).any():
            raise ValueError(
                f"target={target!r} is outside the output, of shape {tuple(values.shape[1:])} an example."
            )
        cells = index[batch.origin]
        real = batch.inputs.get("decoder_attention_mask", batch.inputs.get("attention_mask"))
        if real is not None and values.ndim > 2 and real.shape == values.shape[:2] and cells.shape[1]:
            # A negative position counts from the text's end, not from the padding's.
            trailing = real.flip(1).long().argmax(1).cpu()
            cells[:, 0] -= trailing * (cells[:, 0] < 0)
        return _one_each(values[(torch.arange(len(batch)), *cells.T)], batch, target)

    return readout


def _one_each(values: Tensor, batch: Batch, target: Any) -> Tensor:
    if values.numel() != len(batch):
        raise UnsuitableModel(
            f"target={target!r} leaves values of shape {tuple(values.shape)} for {len(batch)} examples, where one "
            "an example is needed. For a classifier pass a class index; for a sequence of outputs, a Tag, a "
            "Token or a tuple (position, class)."
        )
    return values.reshape(len(batch))
