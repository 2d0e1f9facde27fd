"""Examples in encoded batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..base.sampling import shuffle_keys, subsample
from .batch import Batch
from .columns import Columns, shapes
from .draws import checksum
from .examples import Examples
from .intake import Intake
from .pairs import ends_in_a_label

MAX_WAITING = 16


class Encoder(Protocol):
    """The part of a modality that reading needs."""

    def encode(self, examples: Sequence[Any]) -> Any: ...

    def mask(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None: ...

    def roles(self, batch: Batch, grid: tuple[int, ...]) -> Tensor | None: ...

    def lengths(self, examples: Iterable[Any]) -> Sequence[int] | None: ...

    def may_pad(self) -> bool: ...

    def labels_are_inputs(self) -> bool: ...

    def direct_intake(self) -> Intake | None: ...


@dataclass(frozen=True, eq=False)
class Feed:
    """Examples in encoded batches. ``extra`` is ``additional_forward_args`` for all the examples."""

    examples: Examples
    encoder: Encoder
    batch_size: int = 32
    extra: Any = None
    show_progress: bool = False

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {self.batch_size}.")
        if self.encoder.labels_are_inputs():
            object.__setattr__(self, "examples", replace(self.examples, keeps_targets=True))
        if self.examples.last_is_label is None:
            object.__setattr__(
                self, "examples", replace(self.examples, last_is_label=self._ends_in_a_label())
            )

    def _ends_in_a_label(self) -> bool:
        examples, intake = self.examples, self.encoder.direct_intake()
        if not len(examples):
            return False
        if intake is not None:
            intake = intake.beside(len(self.extra_for(examples.indices[:1])))

        def can_encode(example: Any) -> bool:
            try:
                self.encoder.encode([example])
            except (AttributeError, LookupError, TypeError, ValueError):
                return False
            return True

        labels = None if examples.labels is None else dict(enumerate(examples.labels, examples.offset))
        return ends_in_a_label(examples.__getitem__, examples.indices, labels, intake, can_encode)

    def extra_for(self, indices: np.ndarray) -> tuple[Any, ...]:
        def own_part(value: Any) -> Any:
            per_example = isinstance(value, Tensor) and value.shape[:1] == (len(self.examples.items),)
            return value[torch.from_numpy(indices - self.examples.offset)] if per_example else value

        extra = () if self.extra is None else self.extra if isinstance(self.extra, tuple) else (self.extra,)
        return tuple(map(own_part, extra))

    def encode(self, indices: np.ndarray, examples: Sequence[Any]) -> Batch:
        batch = Batch.of(self.encoder.encode(examples), self.extra_for(indices))
        if len(batch) != len(examples):
            raise ValueError(
                f"{type(self.encoder).__name__}.encode made {len(batch)} rows of {len(examples)} examples. "
                "It must return one example a row, batch first."
            )
        return batch

    def one(self, index: int) -> Batch:
        """One example as a batch that takes no part in the user's autograd graph."""
        return self.encode(np.array([index]), [self.examples[index]]).map(Tensor.detach)

    def only(self, indices: np.ndarray) -> "Feed":
        """The feed of these examples, which keep their indices."""
        return replace(self, examples=replace(self.examples, indices=np.asarray(indices)))

    def sample(self, count: int) -> "Feed":
        """The feed of a uniform sample of up to ``count`` examples."""
        return self.only(subsample(self.examples.indices, count))

    def labels(self) -> dict[int, Any]:
        """Each example's label or None, by its index. Labels that lie in the data are read from it."""
        examples = self.examples
        if examples.labels is not None:
            return {index: examples.labels[index - examples.offset] for index in examples.indices.tolist()}
        groups = np.split(examples.indices, range(self.batch_size, len(examples), self.batch_size))
        labels = [label for _, group_labels in examples.read(groups) for label in group_labels]
        return dict(zip(examples.indices.tolist(), labels, strict=True))

    def whole(self) -> Batch:
        """All the examples as one batch."""
        return self.encode(self.examples.indices, next(self.examples.read([self.examples.indices]))[0])

    def parts(self) -> Iterator[tuple[np.ndarray, "Feed"]]:
        """Feeds of one batch each, with their examples' places in this one. The order holds where padding allows."""
        indices = self.examples.indices
        lengths = None if self.encoder.may_pad() else self.encoder.lengths(self.examples)
        kinds = np.zeros(len(indices)) if lengths is None else np.array(lengths)
        for alike in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
            for start in range(0, len(alike), self.batch_size):
                places = alike[start : start + self.batch_size]
                yield (
                    places,
                    replace(
                        self, examples=replace(self.examples, indices=indices[places]), show_progress=False
                    ),
                )

    def first(self, count: int = 2) -> Batch:
        """Up to ``count`` examples from the start."""
        return next(self.batches(self.examples.indices[: min(count, self.batch_size)], title=None))[1]

    def by_content(self, indices: np.ndarray) -> np.ndarray:
        """The examples in an order that follows from their content, so that shuffled data gives the same batches.

        A model rounds differently in other batches, which is enough to change a learned dictionary. A data set
        that is read on demand keeps its order, unless every example is read for its length anyway.
        """
        is_read_anyway = len(indices) and self.encoder.lengths([self.examples[indices[0]]]) is not None
        if not (is_read_anyway or isinstance(self.examples.items, list | tuple | Columns)):
            return indices
        return indices[np.argsort([checksum(self.examples[index]) for index in indices], kind="stable")]

    def batches(
        self, indices: np.ndarray | None = None, title: str | None = "Running the model"
    ) -> Iterator[tuple[np.ndarray, Batch, list[Any]]]:
        """Indices, inputs and labels. Examples of like length go together, so that little is padding."""
        indices = self.examples.indices if indices is None else indices
        exact: dict[int, int] = {}
        if (lengths := self.encoder.lengths(map(self.examples.__getitem__, indices))) is not None:
            exact = {} if self.encoder.may_pad() else dict(zip(indices.tolist(), lengths, strict=True))
            indices = indices[np.argsort(lengths, kind="stable")]
        groups = [
            indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)
        ]
        # Shuffled, so that whatever part fits in memory is a fair one and the progress bar's estimate holds.
        groups = [groups[i] for i in np.argsort(shuffle_keys(np.arange(len(groups))))]
        quiet = not (self.show_progress and title and groups)
        with tqdm(total=len(indices), desc=title, unit=" examples", disable=quiet) as progress:
            for rows in self._alike(groups, exact):
                numbers, examples, labels = zip(*rows, strict=True)
                group = np.array(numbers)
                yield group, self.encode(group, list(examples)), list(labels)
                progress.update(len(group))

    def _alike(
        self, groups: list[np.ndarray], lengths: dict[int, int]
    ) -> Iterator[list[tuple[int, Any, Any]]]:
        """Batches of examples of one shape. A few wait for their like, so that ragged data still fills batches."""
        waiting: dict[Any, list[tuple[int, Any, Any]]] = {}
        for group, (examples, labels) in zip(groups, self.examples.read(groups), strict=True):
            for row in zip(group.tolist(), examples, labels, strict=True):
                kind = shapes(row[1]), lengths.get(row[0])
                waiting.setdefault(kind, []).append(row)
                if len(waiting[kind]) >= len(group):
                    yield waiting.pop(kind)
            while sum(map(len, waiting.values())) > MAX_WAITING * self.batch_size:
                yield waiting.pop(max(waiting, key=lambda kind: len(waiting[kind])))
        yield from waiting.values()
