"""The modality protocol, whose defaults serve plain tensors."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.columns import collate, is_array
from ..data.intake import Intake
from ..model.model import Model, parameters_of
from ..model.tap import Tap
from ..units.excerpts import Excerpt
from .kinds import can_be_pictured

SEPARATOR = " ‖ "  # Between the two texts of a pair.

M = TypeVar("M", bound="Modality")


def intake_of(model: Model) -> Intake:
    """What the model's signature, weights and configuration say of its inputs."""
    dtype = torch.float64 if model.dtype == "float64" else None
    try:
        parameters = parameters_of(model.function).values()
    except ValueError:  # Compiled code may have no signature.
        return Intake(dtype=dtype)
    kinds = {parameter.kind for parameter in parameters}
    positional = [
        parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    # A switch such as return_features=False takes no data, and ends the places that a tuple can fill.
    switches = [isinstance(parameter.default, bool | str) for parameter in positional]
    positional = positional[: [*switches, True].index(True)]
    passes_on = inspect.Parameter.VAR_KEYWORD in kinds
    return Intake(
        dtype=dtype,
        keywords=frozenset(model.parameter_names if passes_on else parameters_of(model.function)),
        positional=tuple(parameter.name for parameter in positional),
        n_required=sum(parameter.default is parameter.empty for parameter in positional),
        takes_more=inspect.Parameter.VAR_POSITIONAL in kinds,
        is_causal=model.generates and not getattr(model.config, "is_encoder_decoder", False),
    )


@dataclass(frozen=True, eq=False)
class Features:
    """The parts of one example that an explanation ranks: words, regions, columns.

    Attributes:
        names: One name a feature.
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


class Modality:
    """Subclass this for your own kind of example, and override what differs from plain tensors."""

    # Fields that a saved fit remembers, and puts back where ``load`` is given their defaults.
    remembered: ClassVar[tuple[str, ...]] = ()
    _intake = Intake()

    def encode(self, examples: Sequence[Any]) -> Any:
        """The model's inputs, one example a row: a tensor, a tuple of arguments or a mapping of keywords."""
        inputs = collate(examples, self._intake.dtype)
        if isinstance(inputs, Mapping):
            self._require_passed(examples[0], inputs)
        return self._intake.with_positions(inputs)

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
        return Features(
            [str(cell) for cell in range(cells.numel())], torch.arange(cells.numel()).view_as(cells)
        )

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

    def lists_are_examples(self) -> bool:
        """Whether a list of strings is one example, and not a batch or a text with its label."""
        return False

    def labels_are_inputs(self) -> bool:
        """Whether tokenised ``labels`` belong to the example, as a translation's do."""
        return False

    def direct_intake(self) -> Intake | None:
        """What the model takes, if the items of a tuple go to it as they are."""
        return self._intake if type(self).encode is Modality.encode else None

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

    def may_pad(self) -> bool:
        """Whether padding leaves the model's results alone. If not, only equal lengths share a batch."""
        return True

    def declared_facts(self, model: Model) -> dict[str, Any]:
        """Fields of ``concepts.facts`` that the model's signature and configuration give."""
        return {}

    def tried_facts(self, model: Model, example: Any, batch: Batch, output: Tensor) -> dict[str, Any]:
        """Those that show when the model runs on variants of one example, whose own ``output`` is given."""
        return {}

    def layer_facts(self, tap: Tap, batch: Batch) -> dict[str, Any]:
        """Those that show at the layer, on a batch of one example."""
        return {}

    def bind(self, model: Model) -> "Modality":
        """This modality adapted to the model, for example to its longest input."""
        intake = intake_of(model)
        needs_it = self.direct_intake() is not None or intake.dtype is not None or intake.is_causal
        return self._taking(intake) if needs_it else self

    def _taking(self: M, intake: Intake) -> M:
        """A copy for a model with this intake. Subclasses need not be dataclasses, and may be frozen."""
        other = copy.copy(self)
        object.__setattr__(other, "_intake", replace(intake, dtype=intake.dtype or self._intake.dtype))
        return other

    def saved_settings(self) -> dict[str, Any]:
        """What a saved fit remembers of this modality."""
        return {name: getattr(self, name) for name in self.remembered}

    def restored(self: M, saved: Mapping[str, Any]) -> M:
        """This modality with a fit's settings, except for those that the user has changed from their defaults."""
        changes = {
            name: saved[name]
            for name in self.remembered
            if name in saved
            and repr(getattr(self, name)) == repr(getattr(type(self), name)) != repr(saved[name])
        }
        return replace(self, **changes) if changes else self  # type: ignore[type-var]

    def in_float64(self: M) -> M:
        """This modality for a function that takes float64, which a function's signature cannot show."""
        return self._taking(replace(self._intake, dtype=torch.float64))

    def align(self, grid_of: Callable[[Batch], tuple[int, ...]]) -> "Modality":
        """This modality adapted to the layer. ``grid_of`` runs a batch and gives the shape of its positions."""
        return self


def field_of(record: Mapping[Any, Any], names: Sequence[str], fits: Callable[[Any], bool], what: str) -> Any:
    """The record's field with one of these names, in any letter case, or else its only fitting one."""
    named = [key for key in record if str(key).lower() in names]
    keys = named[:1] or [key for key, value in record.items() if fits(value)]
    if len(keys) != 1:
        raise ValueError(
            f"It is not clear which of the columns {list(record)} holds the {what}. Pass that column alone, or "
            f"name it {names[0]!r}."
        )
    return record[keys[0]]
