"""Examples in encoded batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.hashing import content_hashes
from ..base.progress import progress_bar
from ..base.sampling import shuffled, subsample
from .batch import Batch
from .columns import Columns, DifferentShapes, shapes
from .examples import Examples
from .intake import BatchEncoder
from .label_or_input import ends_in_a_label

MAX_WAITING = 16  # Batches' worth of examples that may wait for others of their shape.


@dataclass(frozen=True, eq=False)
class Feed:
    """Examples in encoded batches. ``extra`` is ``additional_forward_args`` for all the examples."""

    examples: Examples
    modality: BatchEncoder
    batch_size: int = 32
    extra: Any = None
    show_progress: bool | None = False

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {self.batch_size}.")
        examples = self.examples
        if self.modality.labels_are_inputs():
            examples = replace(examples, keeps_targets=True)
        if examples.last_is_label is None:
            n_extra = len(self.extra_for(examples.indices[:1]))
            examples = replace(examples, last_is_label=ends_in_a_label(examples, self.modality, n_extra))
        object.__setattr__(self, "examples", examples)

    def only(self, indices: Any) -> "Feed":
        """The feed of these examples, which keep their indices."""
        return replace(self, examples=replace(self.examples, indices=np.asarray(indices)))

    def sample(self, count: int) -> "Feed":
        """The feed of a uniform sample of up to ``count`` examples."""
        return self.only(subsample(self.examples.indices, count))

    def labels(self) -> dict[int, Any]:
        """Each example's label or None, by its index. Labels that lie in the data are read from it."""
        indices = self.examples.indices
        if self.examples.labels is not None:
            return {index: self.examples.given_label(index) for index in indices.tolist()}
        labels = [label for _, group in self.examples.read(self._groups(indices)) for label in group]
        return dict(zip(indices.tolist(), labels, strict=True))

    def extra_for(self, indices: np.ndarray) -> tuple[Any, ...]:
        """The additional arguments for a batch of these examples."""

        def part(value: Any) -> Any:
            per_example = isinstance(value, Tensor) and value.shape[:1] == (len(self.examples.items),)
            return value[torch.from_numpy(indices - self.examples.offset)] if per_example else value

        extra = () if self.extra is None else self.extra if isinstance(self.extra, tuple) else (self.extra,)
        return tuple(map(part, extra))

    def encode(self, indices: np.ndarray, examples: Sequence[Any]) -> Batch:
        batch = Batch.of(self.modality.encode(examples), self.extra_for(indices))
        if len(batch) != len(examples):
            raise ValueError(
                f"{type(self.modality).__name__}.encode made {len(batch)} rows of {len(examples)} examples. "
                "It must return one example in each row, batch first."
            )
        return batch

    def one(self, index: int) -> Batch:
        """One example as a batch that takes no part in the user's autograd graph."""
        return self.encode(np.array([index]), [self.examples[index]]).map(Tensor.detach)

    def whole(self) -> Batch:
        """All the examples as one batch."""
        indices = self.examples.indices
        examples = next(self.examples.read([indices]))[0]
        try:
            return self.encode(indices, examples)
        except DifferentShapes:
            return Batch.of(self.modality.encode_padded(examples), self.extra_for(indices))

    def parts(self) -> Iterator[tuple[np.ndarray, "Feed"]]:
        """Feeds of one batch each, with their examples' places in this one. The order holds where padding allows."""
        indices = self.examples.indices
        lengths = None if self.modality.may_pad() else self.modality.lengths(self.examples)
        kinds = np.zeros(len(indices)) if lengths is None else np.array(lengths)
        with progress_bar("Attributing", self.show_progress, len(indices)) as progress:
            for alike in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
                for places in self._groups(alike):
                    yield places, replace(self.only(indices[places]), show_progress=False)
                    progress.update(len(places))

    def encoded_parts(self) -> Iterator[tuple[np.ndarray, "Feed", Batch]]:
        """The :meth:`parts` with their batches. A part whose examples encode to several shapes is split."""
        for places, part in self.parts():
            indices = part.examples.indices
            examples = next(part.examples.read([indices]))[0]
            for chosen, batch, chosen_places in self._encoded(
                list(zip(indices, examples, places, strict=True))
            ):
                yield np.array(chosen_places), part.only(chosen), batch

    def first(self, count: int = 2) -> Batch:
        """Up to ``count`` examples from the start."""
        return next(self.batches(self.examples.indices[: min(count, self.batch_size)], title=None))[1]

    def by_content(self, indices: np.ndarray) -> np.ndarray:
        """The examples in an order that follows from their content, so that shuffled data gives the same batches.

        A model rounds differently in other batches, which is enough to change a learned dictionary. A data set
        that is read on demand keeps its order, unless every example is read for its length anyway.
        """
        is_read_anyway = len(indices) and self.modality.lengths([self.examples[indices[0]]]) is not None
        if not (is_read_anyway or isinstance(self.examples.items, list | tuple | Columns)):
            return indices
        items, examples = self.examples.items, self.only(indices).examples
        is_one_array = isinstance(items, Columns) and isinstance(items.columns, Tensor | np.ndarray)
        if is_one_array and items.columns.ndim == 2 and len(indices) == len(items):
            return indices[content_hashes(items.columns)[indices - examples.offset].argsort(kind="stable")]
        return indices[content_hashes(examples).argsort(kind="stable")]

    def batches(
        self, indices: np.ndarray | None = None, title: str | None = "Running the model"
    ) -> Iterator[tuple[np.ndarray, Batch, list[Any]]]:
        """Indices, inputs and labels. Examples of like length go together, so that little is padding."""
        indices = self.examples.indices if indices is None else indices
        lengths = self.modality.lengths(self.only(indices).examples)
        exact_lengths = {}
        if lengths is not None:
            if not self.modality.may_pad():
                exact_lengths = dict(zip(indices.tolist(), lengths, strict=True))
            indices = indices[np.argsort(lengths, kind="stable")]
        groups = self._groups(indices)
        # Shuffled, so that whatever part fits in memory is a fair one and the progress bar's estimate holds.
        groups = [groups[number] for number in shuffled(range(len(groups)))]
        shown = self.show_progress if title else False
        with progress_bar(title or "", shown, len(indices)) as progress:
            for rows in self._stackable(groups, exact_lengths):
                yield from self._encoded(rows)
                progress.update(len(rows))

    def _encoded(self, rows: list[tuple[Any, ...]]) -> list[tuple[np.ndarray, Batch, list[Any]]]:
        """One batch, or several if the examples encode to several shapes, as pictures that keep their aspect do."""

        def batch(rows: list[tuple[Any, ...]]) -> tuple[np.ndarray, Batch, list[Any]]:
            indices, examples, labels = map(list, zip(*rows, strict=True))
            return np.array(indices), self.encode(np.array(indices), examples), labels

        try:
            return [batch(rows)]
        except DifferentShapes:
            by_shape = defaultdict(list)
            for row in rows:
                by_shape[shapes(self.modality.encode([row[1]]))].append(row)
            return list(map(batch, by_shape.values()))

    def _groups(self, indices: np.ndarray) -> list[np.ndarray]:
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]

    def _stackable(
        self, groups: list[np.ndarray], lengths: dict[int, int]
    ) -> Iterator[list[tuple[Any, ...]]]:
        """Batches of examples of one shape. A few wait for their like, so that ragged data still fills batches."""
        waiting = defaultdict(list)
        for group, (examples, labels) in zip(groups, self.examples.read(groups), strict=True):
            for index, example, label in zip(group.tolist(), examples, labels, strict=True):
                shape = shapes(example), lengths.get(index)
                waiting[shape].append((index, example, label))
                if len(waiting[shape]) >= len(group):
                    yield waiting.pop(shape)
            while sum(map(len, waiting.values())) > MAX_WAITING * self.batch_size:
                yield waiting.pop(max(waiting, key=lambda shape: len(waiting[shape])))
        yield from waiting.values()
