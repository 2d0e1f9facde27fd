"""A batch's inputs as continuous tensors that gradients can reach."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch, Key
from ..data.columns import as_tensor, is_array
from ..data.feed import Feed
from ..modalities import Modality
from ..model.embedding import embedding_tables, looked_up_as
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
        main, *others = (batch.inputs[key].detach() for key in self.keys)
        rows = [table[main.long().to(table.device)] for table in self.tables]
        return torch.cat(rows, -1) if rows else main, *others

    def call(self, run: Callable[[Batch], Any], batch: Batch, values: tuple[Tensor, ...]) -> Any:
        """``run(batch)``, with the model given ``values`` in place of the batch's own."""
        changes = dict(zip(self.keys, values, strict=True))
        if not self.tables:
            return run(batch.with_inputs(changes))
        vectors = changes.pop(batch.main)
        with looked_up_as(batch.inputs[batch.main], vectors, self.facts):
            return run(batch.with_inputs(changes))


def baseline_batch(batch: Batch, baselines: Any, blank: Tensor | None) -> Batch:
    """The batch at Captum-style ``baselines``. Without them the main input is ``blank`` and other floats 0."""
    if baselines is None:
        floats = (key for key, x in batch.inputs.items() if isinstance(x, Tensor) and x.is_floating_point())
        given: Mapping[Key, Any] = {key: 0 for key in floats if "mask" not in str(key)} | {batch.main: blank}
    elif isinstance(baselines, tuple):
        given = dict(zip(batch.inputs, baselines, strict=False))
    else:
        given = baselines if isinstance(baselines, Mapping) else {batch.main: baselines}
    changes = {}
    for key, baseline in given.items():
        value = batch.inputs[key]
        if not (isinstance(baseline, Number | Tensor) or is_array(baseline)):
            raise TypeError(
                f"A baseline is a number or a tensor (of token ids, for text), not {baseline!r:.60}."
            )
        baseline = as_tensor(baseline, torch.float64).to(value)
        try:
            changes[key] = torch.broadcast_to(baseline, value.shape)
        except RuntimeError as error:
            raise ValueError(
                f"A baseline of shape {tuple(baseline.shape)} does not fit an input of shape {tuple(value.shape)}."
            ) from error
    return batch.with_inputs(changes)


def default_blanks(modality: Modality, feed: Feed, batch: Batch) -> list[Tensor | None]:
    """The main input of ``feed.whole()`` with its features removed. Pairs give two, each with one side removed."""
    blank, main = modality.blank(batch), batch.inputs[batch.main]
    if type(modality) is Modality:
        return [blank]
    first, second = (torch.ones_like(main, dtype=torch.bool) for _ in range(2))
    for row, number in enumerate(feed.examples.indices):
        features = modality.features(feed.examples[number])
        if (border := features.border) is not None:
            cells: Any = (row, *map(slice, features.index.shape))
            first[cells], second[cells] = features.index < border, features.index >= border
    return [blank] if first.all() else [blank.where(side, main) for side in (first, second)]
