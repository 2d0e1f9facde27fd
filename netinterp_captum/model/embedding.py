"""Gradients for token ids: replacing the vectors that the model looks up for them.

The lookup itself is intercepted, so this needs no knowledge of the model and no ``inputs_embeds``. Where ids go
through several tables, as with an adapter, a token's vector is its rows of all of them, side by side.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from .facts import ModelFacts
from .hooks import OperationHook, StopForward
from .model import Model


def _start_of_ids(ids: Tensor, asked: Tensor, may_be_shifted: bool) -> int | None:
    """Where the ids begin in rows that may have been padded again, or moved up to make a decoder's input."""
    if torch.equal(asked, ids):
        return 0
    if not (asked.ndim == ids.ndim == 2 and ids.shape[1] > 2):
        return None
    if asked.shape[1] > ids.shape[1]:
        return 0 if torch.equal(asked[:, : ids.shape[1]], ids) else None
    return 1 if may_be_shifted and torch.equal(asked[:, 1:], ids[:, :-1]) else None


@contextmanager
def _hook_lookups(
    ids: Tensor, vectors: Tensor | None, facts: ModelFacts, max_tables: int | None
) -> Iterator[list[Tensor]]:
    """Yields the tables in which ``ids`` are looked up. Without ``vectors``, the pass stops at the last table."""
    tables: list[Tensor] = []

    def hook(func: Any, args: Any, kwargs: Any, result: Any) -> Tensor | None:
        if func is not functional.embedding:
            return None
        asked, table = args[:2]
        may_be_shifted = bool(tables) and facts.decoder_start == "own"
        for batch_axis in range(min(2, asked.ndim)):
            start = _start_of_ids(ids.to(asked), asked.transpose(0, batch_axis), may_be_shifted)
            if start is not None:
                break
        else:
            return None
        addresses = [known.data_ptr() for known in tables]
        number = [*addresses, table.data_ptr()].index(table.data_ptr())
        if number == max_tables:
            return None
        if number == len(tables):
            tables.append(table)
        if vectors is None:
            if len(tables) == max_tables:
                raise StopForward
            return None
        first_column = sum(known.shape[1] for known in tables[:number])
        given = vectors[..., first_column : first_column + table.shape[1]].to(table)
        looked_up = result.transpose(0, batch_axis)
        if start or looked_up.shape != given.shape:
            parts = [looked_up[:, :start], given, looked_up[:, start + given.shape[1] :]]
            given = torch.cat(parts, 1)[:, : looked_up.shape[1]]
        return given.transpose(0, batch_axis).contiguous().clone()

    with OperationHook(hook):
        yield tables
    if not tables:
        raise UnsuitableModel(
            "The input holds integers, which have no gradient, and the model does not look them up in an "
            "nn.Embedding as they are. Pass floating-point inputs, or use a method that needs no input gradient."
        )


def replace_embeddings(ids: Tensor, vectors: Tensor, facts: ModelFacts) -> AbstractContextManager[Any]:
    """While the model runs on ``ids``, give it ``vectors``, of shape ``(*ids.shape, width)``."""
    return _hook_lookups(ids, vectors, facts, facts.n_tables)


@torch.no_grad()
def embedding_tables(model: Model, batch: Batch, search: bool = False) -> list[Tensor]:
    """The tables in which the model looks up the main input. Only a ``search`` runs on past the known number."""
    max_tables = None if search else model.facts.n_tables
    with (
        _hook_lookups(batch.inputs[batch.main], None, model.facts, max_tables) as tables,
        suppress(StopForward),
    ):
        model(batch)
    return [table.detach() for table in tables]
