"""One example as every explanation method sees it: its features, its target and its removal rule."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base.failures import UnsuitableModel, is_model_failure
from ..base.hashing import checksum
from ..base.progress import tracked
from ..data.batch import Batch
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..modalities import Features, Modality, Text
from ..model.hook_point import HookPoint
from ..model.reader import Reader
from ..model.replay import Replay, Replayer
from ..units.concept_units import ConceptUnits
from .continuation import ContinuedPrompt, continued_prompt
from .forward_pass import ForwardPass
from .games import Game, Meter
from .gradients import layer_gradients
from .inputs import Continuous
from .last_position import for_the_last_position, with_last_logits
from .shares import Shares, estimate_shares
from .targets import Target, per_example
from .tasks import resolve_target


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
    """``removal`` is the modality whose ``remove`` and ``blank`` apply; ``decision`` is the intact one.

    Where the target is a continuation, the batch holds that too, and the features are those of the prompt.
    ``replay`` keeps the pass in which the target was resolved, if that was asked for.
    """

    example: Any
    batch: Batch
    features: Features
    target: Target
    output: float
    decision: Tensor
    fit: Fitted
    removal: Modality
    batch_size: int
    meter: Meter = field(default_factory=Meter)
    is_one_side: bool = False
    continued: ContinuedPrompt | None = None
    replay: Replay | None = None

    @property
    def hook_point(self) -> HookPoint:
        return self.fit.reader.hook_point

    @property
    def n_features(self) -> int:
        return len(self.features.names)

    @property
    def has_sink(self) -> bool:
        """Whether the model is a decoder of text.

        It parks spare attention on its first position, which then acts as a bias whichever token stands there. A
        gradient would credit all of that to the token, so its score is limited to what blanking it changes.
        """
        model = self.hook_point.model
        if not isinstance(self.fit.modality, Text) or model.is_encoder_decoder:
            return False
        modules = () if model.root is None else model.root.modules()
        return model.facts.task == "next_token" or any(getattr(x, "is_causal", None) is True for x in modules)

    def has_gradient(self, at_layer: bool = False) -> bool:
        """Whether the gradient at the features, or at the layer, accounts for changes in the output."""
        facts = self.hook_point.model.facts
        has_cells = not self.n_features or bool((self.features.index >= 0).any())
        return facts.layer_gradient if at_layer else facts.input_gradient and has_cells

    def as_read(self, n_written: int = -1) -> "Case":
        """With so many tokens of its continuation as a part of the example, which then has them as features too."""
        if self.continued is None:
            return self
        record, modality = self.continued.record(n_written), self.fit.modality
        batch = Batch.of(modality.encode([record]), self.batch.extra)
        return replace(self, example=record, batch=batch, features=modality.features(record), continued=None)

    def metered(self) -> "Case":
        return replace(self, meter=Meter())

    def seed(self, seed: int) -> int:
        """A seed that follows from the example, so that its draws differ from the next one's, whatever the batch."""
        return checksum(self.batch.inputs[self.batch.main].cpu().double(), seed)

    def sides(self) -> list["Case"]:
        """A pair as two cases, each with one side's features and the other side left as it is.

        Two blank texts are alike, so to a model that compares them they are no neutral baseline.
        """
        count = self.features.border
        if count is None:
            return [self]
        names, index = self.features.names, self.features.index
        first = Features(names[:count], index.where(index < count, -1))
        second = Features(names[count:], (index - count).clamp(min=-1))
        return [replace(self, features=side, is_one_side=True) for side in (first, second)]

    def variants(self, keep: Tensor) -> Batch:
        """Copies with only the features that ``keep``, ``(copies, features)``, marks."""
        copies = self.removal.remove(self.batch, self.features, keep)
        return replace(copies, origin=self.batch.origin.expand(len(keep)))

    def feature_game(self) -> Game:
        def run(keep: Tensor) -> tuple[Any, Batch]:
            variants = self.variants(keep)
            self.meter.forward += len(keep)
            return self.hook_point.model(variants), variants

        return Game(self.n_features, run, self.target, self.decision, self.batch_size)

    def unit_game(self, dictionary: Dictionary) -> Game:
        """The players are the dictionary's units. A removed unit's part is taken from every row."""

        def run(keep: Tensor) -> tuple[Any, Batch]:
            def ablate(values: Tensor) -> Tensor:
                return dictionary.without(values, ~keep.view(len(keep), *[1] * (values.ndim - 2), -1))

            rows = self.batch.repeat(len(keep))
            self.meter.forward += len(keep)
            return self.hook_point.run(rows, ablate), rows

        return Game(len(dictionary), run, self.target, self.decision, self.batch_size)

    def shares(self, dictionary: Dictionary, **options: Any) -> Shares:
        """:func:`estimate_shares` on a batch of this one example."""
        reader, value = self.fit.reader, self.target.value
        return estimate_shares(reader, dictionary, self.batch, value, max_rows=self.batch_size, **options)

    def layer_gradients(self, gradient: str = "plain") -> tuple[Tensor, Tensor]:
        """The activations and the target's gradient at them, both ``(1, *positions, neurons)``."""
        self.meter.forward += 1
        self.meter.backward += 1
        return layer_gradients(self.hook_point, self.batch, self.target.value, gradient)

    @cached_property
    def continuous(self) -> Continuous:
        return replace(Continuous.of(self.hook_point.model, self.batch), keys=(self.batch.main,))

    def blank(self) -> Batch:
        if self.is_one_side:
            return self.variants(torch.zeros(1, self.n_features, dtype=torch.bool))
        return self.batch.with_inputs({self.batch.main: self.removal.blank(self.batch)})

    def ends(self) -> tuple[Tensor, Tensor]:
        """The main input with every feature removed, and intact. Token ids stand as their embeddings."""
        start, end = (self.continuous.values(batch)[0] for batch in (self.blank(), self.batch))
        precise = torch.promote_types(end.dtype, torch.float32)
        return start.to(precise, copy=True), end.to(precise, copy=True)

    def per_feature(self, cells: Tensor, reduce: str = "sum") -> np.ndarray:
        """``(features,)`` from values shaped like the continuous input, without its batch axis."""
        main = self.batch.inputs[self.batch.main]
        index = self.features.index.expand(main.shape[1:]).reshape(-1, 1).cpu()
        values = cells.detach().cpu().double().reshape(len(index), -1)
        if self.features.spread is not None:
            parts = self.features.spread.multiply(values[:, 0].numpy()).tocsr()
            return np.ravel(parts.sum(1) if reduce == "sum" else parts.max(1).toarray())
        # The cells of no feature land in a last slot, which is dropped.
        slots = (index % (self.n_features + 1)).expand_as(values).flatten()
        totals = values.new_zeros(self.n_features + 1)
        return totals.scatter_reduce(0, slots, values.flatten(), reduce, include_self=False)[:-1].numpy()


def _without_padding(reader: Reader, batch: Batch, features: Features) -> tuple[Features, Tensor | None]:
    """The features of one plain tensor without its padding, and which output positions are real.

    The user's mask may also pick some real positions out of others, so those that it leaves out count as
    padding only if the input has one value at all of them.
    """
    main = batch.inputs[batch.main][0].cpu()
    mask = reader.given_mask(batch, tuple(main.shape))
    if mask is None:
        return features, None
    real = mask[0].bool().cpu()
    if main.shape[: real.ndim] == real.shape:
        cells = real.view(*real.shape, *[1] * (main.ndim - real.ndim)).expand_as(main)
    elif main.shape[1:] == real.shape:  # Channels come first.
        cells = real.expand_as(main)
    else:
        return features, None
    if reader.mask is not None and len(main[~cells].unique()) > 1:
        return features, None
    names = [features.names[cell] for cell in features.index[cells].tolist()]
    kept = Features(names, torch.where(cells, cells.flatten().cumsum(0).view_as(cells) - 1, -1))
    return kept, None if "decoder_input_ids" in batch.inputs else real


def _case(
    fit: Fitted, feed: Feed, index: int, target: Any, threshold: float | None, replayer: Replayer | None
) -> Case:
    model, example = fit.reader.hook_point.model, feed.examples[index]
    continued = continued_prompt(model, fit.modality, example, target, feed.extra_for(np.array([index])))
    prompt, whole = (example, example) if continued is None else (continued.prompt, continued.record())
    batch = feed.encode(np.array([index]), [whole]).map(Tensor.detach)
    features, unpadded = fit.modality.features(prompt), None
    if continued is not None:
        n_written = batch.inputs[batch.main].shape[1] - len(features.index)
        features = replace(features, index=functional.pad(features.index, (0, n_written), value=-1))
    if type(fit.modality) is Modality:  # Other modalities know their features.
        features, unpadded = _without_padding(fit.reader, batch, features)
    with torch.inference_mode(False), torch.no_grad():  # Gradients pass through what the target keeps.
        try:
            output, *_, replay = (model(batch), None) if replayer is None else replayer.start(batch)
        except (IndexError, RuntimeError) as error:
            if not is_model_failure(error):
                raise
            raise UnsuitableModel(
                f"The model fails on example {index}, of shape {tuple(batch.inputs[batch.main].shape[1:])}: {error}. "
                "Pass examples like the fitted ones, one in each row, as in inputs[:1]."
            ) from error
        forward_pass = ForwardPass(model, fit.modality, example, batch, output, unpadded)
        resolved = resolve_target(continued or target, forward_pass, threshold)
        value, decision = float(resolved.value(output, batch)), resolved.decision(output, batch)
        if continued is not None:
            batch = with_last_logits(batch, fit.reader.hook_point, len(continued.tokens))
            if batch is not forward_pass.batch:
                replay = replay and replay.with_output(
                    batch, forward_pass.logits[:, -len(continued.tokens) :]
                )
        elif narrowed := for_the_last_position(fit.reader.hook_point, forward_pass, resolved):
            batch, resolved = narrowed
            replay = replay and replay.with_output(batch, forward_pass.logits[:, -1:])
    if not np.isfinite(value):
        raise ValueError(f"The target is {value} on example {index}. Remove or repair the example.")
    batch_size = model.rows_at_once(batch, feed.batch_size)
    case = Case(example, batch, features, resolved, value, decision, fit, fit.modality, batch_size)
    return replace(case, is_one_side=continued is not None, continued=continued, replay=replay)


def cases(
    fit: Fitted, feed: Feed, target: Any, threshold: float | None = None, *, with_replays: bool = False
) -> Iterator[Case]:
    """Each example is encoded alone, so that nothing about it depends on the others."""
    replayer = Replayer(fit.reader.hook_point) if with_replays else None
    pairs = list(zip(feed.examples.indices, per_example(target, len(feed.examples)), strict=True))
    for index, its_target in tracked(pairs, "Explaining", feed.show_progress):
        yield _case(fit, feed, index, its_target, threshold, replayer)
