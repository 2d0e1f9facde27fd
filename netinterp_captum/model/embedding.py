"""Gradients for token ids: replacing the vectors that the model looks up for them.

The lookup itself is intercepted, so this needs no knowledge of the model and no ``inputs_embeds``. Where ids go
through several tables, as with an adapter, a token's vector is its rows of all of them, side by side.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..base.failures import UnsuitableModel, call_model
from ..data.batch import Batch
from .facts import ModelFacts
from .hooks import Reached
from .model import Model


class _Lookup(TorchFunctionMode):
    """Notes the tables in which ``ids`` are looked up. With ``vectors`` it replaces the results; else it stops."""

    def __init__(self, ids: Tensor, vectors: Tensor | None, limit: int | None, mirrored: bool) -> None:
        super().__init__()
        self.ids, self.vectors, self.limit, self.mirrored = ids, vectors, limit, mirrored
        self.tables: list[Tensor] = []

    def _columns(self, table: Tensor) -> slice | None:
        start = 0
        for known in self.tables:
            if known.data_ptr() == table.data_ptr():
                return slice(start, start + table.shape[1])
            start += known.shape[1]
        if len(self.tables) == self.limit:
            return None
        self.tables.append(table)
        if self.vectors is None and len(self.tables) == self.limit:
            raise Reached
        return slice(start, start + table.shape[1])

    def _start(self, asked: Tensor) -> int | None:
        """Where the ids begin in rows that were padded again, or moved up to make a decoder's input."""
        ids = self.ids.to(asked)
        if torch.equal(asked, ids):
            return 0
        if not (asked.ndim == ids.ndim == 2 and ids.shape[1] > 2):
            return None
        if asked.shape[1] > ids.shape[1]:
            return 0 if torch.equal(asked[:, : ids.shape[1]], ids) else None
        return 1 if self.tables and self.mirrored and torch.equal(asked[:, 1:], ids[:, :-1]) else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = call_model(func, *args, **(kwargs or {}))
        if func is not functional.embedding:
            return result
        asked, table = args[:2]
        for axis in range(min(2, asked.ndim)):  # Batch first, or time first.
            if (start := self._start(asked.transpose(0, axis))) is not None:
                if (columns := self._columns(table)) is None or self.vectors is None:
                    break
                vectors, own = self.vectors[..., columns].to(table), result.transpose(0, axis)
                if start or own.shape != vectors.shape:
                    vectors = torch.cat([own[:, :start], vectors, own[:, start + vectors.shape[1] :]], 1)[
                        :, : own.shape[1]
                    ]
                return vectors.transpose(0, axis).contiguous().clone()
        return result


@contextmanager
def looked_up_as(ids: Tensor, vectors: Tensor, facts: ModelFacts) -> Iterator[None]:
    """While the model runs on ``ids``, give it ``vectors``, of shape ``(*ids.shape, width)``."""
    with _Lookup(ids, vectors, facts.n_tables, facts.decoder_start == "own") as lookup:
        yield
    _require_a_table(lookup)


def _require_a_table(lookup: _Lookup) -> None:
    if not lookup.tables:
        raise UnsuitableModel(
            "The input holds integers, which have no gradient, and the model does not look them up in an "
            "nn.Embedding as they are. Pass floating-point inputs, or use a method that needs no input gradient."
        )


def embedding_tables(model: Model, batch: Batch, search: bool = False) -> list[Tensor]:
    """The tables in which the model looks up the main input. Only a ``search`` runs on past the known number."""
    lookup = _Lookup(
        batch.inputs[batch.main],
        None,
        None if search else model.facts.n_tables,
        model.facts.decoder_start == "own",
    )
    with torch.no_grad(), suppress(Reached), lookup:
        model(batch)
    _require_a_table(lookup)
    return [table.detach() for table in lookup.tables]
