"""Gradients for token ids: replacing the vectors that the model looks up for them.

The lookup itself is intercepted, so this needs no knowledge of the model and no ``inputs_embeds``.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..data.batch import Batch
from .hooks import Reached
from .model import Model


class _Lookup(TorchFunctionMode):
    """Hands the table of the first lookup of ``ids`` to ``vectors``, and uses its result instead."""

    def __init__(self, ids: Tensor, vectors: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.ids, self.vectors, self.done = ids, vectors, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.embedding and not self.done:
            asked, table = args[:2]
            for time_first in (False, True)[: self.ids.ndim]:
                if torch.equal(asked, self.ids.transpose(0, int(time_first)).to(asked)):
                    self.done = True
                    return self.vectors(table).transpose(0, int(time_first)).to(table).contiguous().clone()
        return func(*args, **(kwargs or {}))


@contextmanager
def looked_up_as(ids: Tensor, vectors: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """While the model runs on ``ids``, give it ``vectors(table)``, of shape ``(*ids.shape, width)``."""
    with _Lookup(ids, vectors) as lookup:
        yield
    if not lookup.done:
        raise ValueError(
            "The input holds integers, which have no gradient, and the model does not look them up in an "
            "nn.Embedding as they are. Pass floating-point inputs, or use a method that needs no input gradient."
        )


def embedding_table(model: Model, batch: Batch) -> Tensor:
    """The table in which the model looks up the batch's main input."""
    tables: list[Tensor] = []

    def stop(table: Tensor) -> Tensor:
        tables.append(table)
        raise Reached

    with torch.no_grad(), suppress(Reached), looked_up_as(batch.inputs[batch.main], stop):
        model(batch)
    return tables[0].detach()
