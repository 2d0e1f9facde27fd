"""A batch's inputs as continuous tensors that gradients can reach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch, Key
from ..model.embedding import embedding_tables, replace_embeddings
from ..model.facts import ModelFacts
from ..model.model import Model


@dataclass(frozen=True, eq=False)
class Continuous:
    """The main input and the other floating-point ones. Token ids stand for their embeddings."""

    keys: tuple[Key, ...]
    tables: tuple[Tensor, ...]
    facts: ModelFacts

    @classmethod
    def of(cls, model: Model, batch: Batch) -> "Continuous":
        others = (
            key
            for key, value in batch.inputs.items()
            if key != batch.main
            and isinstance(value, Tensor)
            and value.is_floating_point()
            and "mask" not in str(key)
        )
        are_ids = not batch.inputs[batch.main].is_floating_point()
        return cls(
            (batch.main, *others), tuple(embedding_tables(model, batch)) if are_ids else (), model.facts
        )

    def values(self, batch: Batch) -> tuple[Tensor, ...]:
        main, *others = (batch.inputs[key].detach().to_dense() for key in self.keys)
        rows = [table[main.long().to(table.device)] for table in self.tables]
        return torch.cat(rows, -1) if rows else main, *others

    def call(self, run: Callable[[Batch], Any], batch: Batch, values: tuple[Tensor, ...]) -> Any:
        """``run(batch)``, with the model given ``values`` in place of the batch's."""
        changes = dict(zip(self.keys, values, strict=True))
        if not self.tables:
            return run(batch.with_inputs(changes))
        vectors = changes.pop(batch.main)
        with replace_embeddings(batch.inputs[batch.main], vectors, self.facts):
            return run(batch.with_inputs(changes))
