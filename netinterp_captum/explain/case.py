"""One example as every explanation method sees it: its features, its target and its removal rule."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..base.failures import UnsuitableModel, is_model_failure
from ..data.batch import Batch
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..modalities import Features, Modality
from ..model.reader import Reader
from ..model.tap import Tap
from ..units.collection import ConceptUnits
from .games import Game, Meter
from .goals import Goal, Intact, one_each
from .gradients import layer_gradients
from .inputs import Continuous
from .padding import unpadded
from .tasks import class_name, settle


class Fitted(Protocol):
    """The part of a fit that explaining needs."""

    @property
    def reader(self) -> Reader: ...
    @property
    def modality(self) -> Modality: ...
    @property
    def units(self) -> ConceptUnits: ...


@dataclass(frozen=True, eq=False)
class Case:
    """``removal`` is the modality whose ``remove`` and ``blank`` apply; ``decision`` is the intact one."""

    example: Any
    batch: Batch
    features: Features
    goal: Goal
    output: float
    decision: Tensor
    fit: Fitted
    removal: Modality
    batch_size: int
    meter: Meter = field(default_factory=Meter)
    is_one_side: bool = False

    @property
    def tap(self) -> Tap:
        return self.fit.reader.tap

    @property
    def n_features(self) -> int:
        return len(self.features.names)

    @property
    def target_in_words(self) -> str:
        label = self.goal.label
        return class_name(self.tap.model, label) if isinstance(label, int) else str(label)

    def metered(self) -> "Case":
        return replace(self, meter=Meter())

    def seed(self, seed: int) -> int:
        """A seed of the example's own, so that its draws differ from the next one's, whatever the batch."""
        return zlib.crc32(self.batch.inputs[self.batch.main].detach().cpu().double().numpy().tobytes(), seed)

    def sides(self) -> list["Case"]:
        """A pair as two cases, each with one side's features and the other side left as it is.

        Two blank texts are alike, so to a model that compares them they are no neutral baseline.
        """
        if (count := self.features.border) is None:
            return [self]
        names, index = self.features.names, self.features.index
        first = Features(names[:count], index.where(index < count, -1))
        second = Features(names[count:], (index - count).clamp(min=-1))
        return [replace(self, features=each, is_one_side=True) for each in (first, second)]

    def variants(self, keep: Tensor) -> Batch:
        """Copies with only the features that ``keep``, ``(copies, features)``, marks."""
        copies = self.removal.remove(self.batch, self.features, keep)
        return replace(copies, origin=self.batch.origin.expand(len(keep)))

    def feature_game(self) -> Game:
        def run(keep: Tensor) -> tuple[Any, Batch]:
            variants = self.variants(keep)
            self.meter.forward += len(keep)
            return self.tap.model(variants), variants

        return Game(self.n_features, run, self.goal, self.decision, self.batch_size)

    def unit_game(self, dictionary: Dictionary) -> Game:
        """The players are the dictionary's units. A removed unit's part is taken from every row."""

        def run(keep: Tensor) -> tuple[Any, Batch]:
            def ablate(values: Tensor) -> Tensor:
                return dictionary.without(values, ~keep.view(len(keep), *[1] * (values.ndim - 2), -1))

            rows = self.batch.repeat(len(keep))
            self.meter.forward += len(keep)
            return self.tap.run(rows, ablate), rows

        return Game(len(dictionary), run, self.goal, self.decision, self.batch_size)

    def layer_gradients(self) -> tuple[Tensor, Tensor]:
        """The activations and the target's gradient at them, both ``(1, *positions, neurons)``."""
        self.meter.forward += 1
        self.meter.backward += 1
        return layer_gradients(self.tap, self.batch, self.goal.readout)

    def layer_and_target(self, rows: Batch) -> tuple[Tensor, Tensor]:
        """The activations, still joined to both the input and the target, and the target."""
        kept: list[Tensor] = []

        def keep(values: Tensor) -> Tensor:
            kept.append(values)
            return values

        target = self.goal.readout(self.tap.run(rows, keep), rows)
        return kept[0], target

    @cached_property
    def continuous(self) -> Continuous:
        return replace(Continuous.of(self.tap.model, self.batch), keys=(self.batch.main,))

    def blank(self) -> Batch:
        if self.is_one_side:
            return self.variants(torch.zeros(1, self.n_features, dtype=torch.bool))
        return self.batch.with_inputs({self.batch.main: self.removal.blank(self.batch)})

    def ends(self) -> tuple[Tensor, Tensor]:
        """The main input with every feature removed, and intact. Token ids stand as their embeddings."""
        start, end = (self.continuous.values(batch)[0] for batch in (self.blank(), self.batch))
        precise = torch.promote_types(end.dtype, torch.float32)
        return start.to(precise, copy=True), end.to(precise, copy=True)

    def at(self, points: Tensor, run: Callable[[Batch], Any]) -> Any:
        """``run`` on copies of the example whose main input is ``points``."""
        self.meter.forward += len(points)
        return self.continuous.call(run, self.batch.repeat(len(points)), (points,))

    def per_feature(self, cells: Tensor, reduce: str = "sum") -> np.ndarray:
        """``(features,)`` from values shaped like the continuous input, without its batch axis."""
        main = self.batch.inputs[self.batch.main]
        index = self.features.index.expand(main.shape[1:]).reshape(-1, 1).cpu()
        values = cells.detach().cpu().double().reshape(len(index), -1)
        if (spread := self.features.spread) is not None:
            parts = spread.multiply(values[:, 0].numpy()).tocsr()
            return np.ravel(parts.sum(1) if reduce == "sum" else parts.max(1).toarray())
        # The cells of no feature land in a last slot, which is dropped.
        slots = (index % (self.n_features + 1)).expand_as(values).flatten()
        totals = values.new_zeros(self.n_features + 1)
        return totals.scatter_reduce(0, slots, values.flatten(), reduce, include_self=False)[:-1].numpy()


def _intact_output(tap: Tap, batch: Batch, index: int) -> Any:
    try:
        return tap.model(batch)
    except (IndexError, RuntimeError) as error:
        if not is_model_failure(error):
            raise
        raise UnsuitableModel(
            f"The model fails on example {index}, of shape {tuple(batch.inputs[batch.main].shape[1:])}: {error}. Pass "
            "examples like the fitted ones, one a row, as in inputs[:1]."
        ) from error


def cases(fit: Fitted, feed: Feed, target: Any, threshold: float | None = None) -> Iterator[Case]:
    """Each example is encoded alone, so that nothing about it depends on the others."""
    tap, modality, examples = fit.reader.tap, fit.modality, feed.examples
    pairs = zip(examples.indices, one_each(target, len(examples)), strict=True)
    for index, own in tqdm(
        pairs, "Explaining", len(examples), unit=" examples", disable=not feed.show_progress
    ):
        example = examples[index]
        batch = feed.encode(np.array([index]), [example]).map(Tensor.detach)
        features, real = modality.features(example), None
        if type(modality) is Modality:  # Other modalities know their own features.
            features, real = unpadded(fit.reader, batch, features)
        with torch.inference_mode(False), torch.no_grad():  # Gradients pass through what the goal keeps.
            output = _intact_output(tap, batch, index)
            goal = settle(
                own,
                Intact(example, batch, output, modality, real, tap.model.facts.extra_positions),
                tap.model,
                threshold,
            )
            value, decision = float(goal.readout(output, batch)), goal.decide(output, batch)
        if not np.isfinite(value):
            raise ValueError(f"The target is {value} on example {index}. Remove or repair the example.")
        yield Case(example, batch, features, goal, value, decision, fit, modality, feed.batch_size)
