"""The modality protocol, whose defaults serve plain tensors."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..base.text import SEPARATOR
from ..data.batch import Batch
from ..data.columns import collate, is_array
from ..data.intake import Intake
from ..model.hook_point import HookPoint
from ..model.model import Model
from ..units.excerpts import Excerpt
from .excerpt_kinds import can_be_pictured

B = TypeVar("B", bound="_ModelBinding")


@dataclass(frozen=True, eq=False)
class Features:
    """The parts of one example that an explanation ranks: words, regions, columns.

    Attributes:
        names: One name for each feature.
        index: For each cell of the example's main input (without the batch axis, and broadcast against it),
            the feature that it belongs to; -1 for cells that are never removed, such as special tokens.
        n_first: For a pair, how many features its first part has. Baselines then blank one part at a time.
        spread: Where features share cells, a sparse ``(features, cells)`` array of each one's part in each cell.
    """

    names: Sequence[str]
    index: Tensor
    n_first: int | None = field(default=None, kw_only=True)
    spread: Any = field(default=None, kw_only=True)

    @property
    def border(self) -> int | None:
        """Where the features of a pair's second part begin. None unless both parts have some."""
        return self.n_first if self.n_first and self.n_first < len(self.names) else None


class _ModelBinding:
    """How the package adapts a modality to a model. A user's own modality needs none of this.

    What is learned about the model lives in private attributes of a copy, never in the constructor's arguments.
    """

    remembered: ClassVar[tuple[str, ...]] = ()  # The attributes that a saved fit puts back.
    _intake = Intake()

    def _with(self: B, **attributes: Any) -> B:
        """A copy with these attributes and no cached ones. Subclasses need not be dataclasses, and may be frozen."""
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(other)[name]
        for name, value in attributes.items():
            object.__setattr__(other, name, value)
        return other

    def _with_intake(self: B, model: Model, **attributes: Any) -> B:
        intake = model.intake
        return self._with(_intake=replace(intake, dtype=intake.dtype or self._intake.dtype), **attributes)

    def for_fitted_data(self: B) -> B:
        """This modality for the examples of one fit, whose encodings it may remember."""
        return self

    def in_float64(self: B) -> B:
        """This modality for a function that takes float64, which a function's signature cannot show."""
        return self._with(_intake=replace(self._intake, dtype=torch.float64))

    def declared_facts(self, model: Model) -> dict[str, Any]:
        """Fields of ``concepts.facts`` that the model's signature and configuration give."""
        return {}

    def tried_facts(self, model: Model, example: Any, batch: Batch, output: Tensor) -> dict[str, Any]:
        """Those that show when the model runs on variants of one example, whose own ``output`` is given."""
        return {}

    def layer_facts(self, hook_point: HookPoint, batch: Batch | None) -> dict[str, Any]:
        """Those that show at the layer. ``batch`` is one example, if there is any."""
        return {}

    def lists_are_examples(self) -> bool:
        """Whether a list of strings is one example, and not a batch or a text with its label."""
        return False

    def labels_are_inputs(self) -> bool:
        """Whether tokenised ``labels`` belong to the example, as a translation's do."""
        return type(self) is Modality and self._intake.decoder_ids is not None

    def may_pad(self) -> bool:
        """Whether padding leaves the model's results alone. If not, only equal lengths share a batch."""
        return True

    def saved_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.remembered}

    def restored(self: B, saved: Mapping[str, Any]) -> B:
        """This modality with a fit's settings, except for those that the user has changed from their defaults."""
        changes = {
            name: saved[name]
            for name in self.remembered
            if name in saved
            and repr(getattr(self, name)) == repr(getattr(type(self), name)) != repr(saved[name])
        }
        return self._with(**changes) if changes else self


class Modality(_ModelBinding):
    """Says what kind of thing an example is. Subclass it, and override what differs from plain tensors.

    - To fit, write :meth:`encode`, and :meth:`mask` if it pads.
    - For readable prototypes and names, write :meth:`show`.
    - For explanations by the parts of an example, write :meth:`features`, and :meth:`blank` if removing a part
      is not setting it to 0.

    The other methods refine these. A ``grid`` is the shape of the layer's positions for one example.

    Example:
        >>> class Digits(Modality):
        ...     def encode(self, examples):
        ...         return torch.tensor([[float(digit) for digit in number] for number in examples])
        >>> Digits().encode(["2024", "1999"]).shape
        torch.Size([2, 4])
    """

    def encode(self, examples: Sequence[Any]) -> Any:
        """The model's inputs, one row for each example: a tensor, a tuple of arguments or a mapping of keywords."""
        inputs = collate(examples, self._intake.dtype)
        if isinstance(inputs, Mapping):
            self._require_passed(examples[0], inputs)
        return self._intake.with_positions(self._intake.with_decoder_inputs(inputs))

    def encode_padded(self, examples: Sequence[Any]) -> Any:
        """As :meth:`encode`, where examples that it cannot stack must make one batch."""
        return self.encode(examples)

    def _require_passed(self, record: Mapping[Any, Any], passed: Iterable[Any]) -> None:
        """Refuse to leave out a field for which the model has a parameter."""
        lost = sorted(self._intake.keywords.intersection(record).difference(passed))
        if lost:
            raise ValueError(
                f"The model takes the fields {lost}, which {type(self).__name__} cannot pass to it. Remove them, "
                "or pass every input as a tensor, without a modality."
            )

    def mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None:
        """Which of the layer's positions are real: booleans ``(examples, *grid)``, or None for all.

        ``batch.args`` and ``batch.kwargs`` hold what :meth:`encode` returned.
        """
        return batch.kwargs.get("attention_mask")

    def roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None:
        """Integers ``(examples, *grid)``: -1 for padding, 0 for ordinary positions, and a positive number of its
        own for each kind of special token. With None, all that :meth:`mask` leaves out is padding.
        """
        return None

    def features(self, example: Any) -> Features:
        """The example's features. By default, each cell of the main input."""
        batch = Batch.of(self.encode([example]))
        cells = batch.inputs[batch.main][0]
        index = torch.arange(cells.numel())
        return Features(list(map(str, index.tolist())), index.view_as(cells))

    def blank(self, batch: Batch) -> Tensor:
        """The batch's main input with every feature removed. It is also the default baseline."""
        return torch.zeros_like(batch.inputs[batch.main])

    def remove(self, batch: Batch, features: Features, keep: Tensor) -> Batch:
        """Variants of a batch of one example. ``keep`` is boolean ``(variants, features)``."""
        main = batch.inputs[batch.main]
        kept = torch.cat([keep, keep.new_ones(len(keep), 1)], 1)[:, features.index.expand(main.shape[1:])]
        variants = torch.where(kept.to(main.device), main, self.blank(batch))
        return batch.repeat(len(keep)).with_inputs({batch.main: variants})

    def changed(self, example: Any, removed: Sequence[int], variant: Batch) -> Any:
        """The example without the ``removed`` features, given the ``variant`` that :meth:`remove` made of it."""
        return variant.inputs[variant.main][0]

    def show(self, example: Any, position: int | None, grid: tuple[int, ...]) -> Excerpt:
        """The example as text, with the layer's flat ``position`` located in it."""
        return Excerpt(example if isinstance(example, str) else "")

    def place(self, example: Any, position: int, grid: tuple[int, ...]) -> str:
        """A short name for the layer's flat ``position`` in the example, such as its word."""
        cell = ", ".join(map(str, np.unravel_index(position, grid)))
        return self.show(example, position, grid).word or f"position {cell}"

    def boxes(self, example: Any, grid: tuple[int, ...]) -> np.ndarray | None:
        """For a picture, ``(positions, 4)``: the ``Excerpt.box`` of each flat position, or NaN if it has none."""
        return None

    def outline(self, example: Any, features: Features) -> Excerpt:
        """The example as a whole, on which its features' scores are drawn. A ``"record"`` lists their names."""
        are_cells = features.index.squeeze().ndim > 1 or list(features.names[:1]) == ["0"]
        if are_cells and can_be_pictured(example):
            return Excerpt(kind="picture")
        parts = [example] if isinstance(example, str) else example
        if isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts):
            return Excerpt((SEPARATOR if len(parts) == 2 else " ").join(parts), kind="text")
        return Excerpt(kind="record")

    def word_reader(self, ordinary: Iterable[Any]) -> Callable[[Any], Iterable[str]] | None:
        """A function from an example to the words that could name a unit, given some ordinary examples."""
        return None

    def count_words(self, example: Any) -> int | None:
        """How many tags the example takes, if each word has one."""
        return None if is_array(example) or type(self) is Modality else len(self.features(example).names)

    def fingerprint(self, example: Any) -> frozenset[Any]:
        """Examples whose sets mostly overlap count as near-duplicates. By default, only equal ones do."""
        encoded = self.encode([example])
        parts = encoded.values() if isinstance(encoded, Mapping) else Batch.of(encoded).args
        tensors = (
            part.detach().cpu().double().numpy().tobytes() for part in parts if isinstance(part, Tensor)
        )
        return frozenset([hashlib.sha256(b"".join(tensors)).digest()])

    def lengths(self, examples: Iterable[Any]) -> Sequence[int] | None:
        """Each example's length, where batching like with like saves padding."""
        return None

    def direct_intake(self) -> Intake | None:
        """What the model takes, if the items of a tuple go to it as they are."""
        return self._intake if type(self).encode is Modality.encode else None

    def bind(self, model: Model) -> "Modality":
        """This modality adapted to the model and its facts. The package calls it; there is no need to override it."""
        intake = model.intake
        needs_intake = self.direct_intake() is not None or intake.dtype is not None or intake.is_causal
        return self._with_intake(model) if needs_intake else self
