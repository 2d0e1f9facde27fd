"""What is kept of a pass over the data, within a memory budget."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..base.rows import Rows
from ..data.feed import Feed
from .reader import Reader, stream


@dataclass(eq=False)
class Recording:
    """The rows that fitted in ``budget`` bytes, and the means to compute the others again."""

    reader: Reader
    feed: Feed
    budget: float
    kept: list[Rows] = field(default_factory=list)
    labels: dict[int, Any] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)  # The positions of examples that may have tags.
    grid: tuple[int, ...] = ()

    def add(self, rows: Rows, labels: list[Any]) -> Rows:
        """Returns the rows as they are kept."""
        self.grid = rows.grid
        untagged_ends = []
        for example, label, real in zip(rows.examples.tolist(), labels, rows.mask, strict=True):
            if label is not None:
                self.labels[example] = label
            if label is not None and rows.grid == (len(label) if isinstance(label, tuple) else 1,):
                self.lengths[example] = rows.grid[0]
                if self.reader.mask is None and len(real) > 1 and label[-2:] == (None, None) and real.all():
                    untagged_ends.append(example)
        if untagged_ends and self._end_in_padding(untagged_ends):
            raise ValueError(
                "Some examples end in a repeated value that has no tag, which looks like padding. Say which positions "
                "count, as in LayerConceptGraph(..., mask=lambda ids: ids != 0)."
            )
        if self.reader.pool is not None:  # The others are then all the positions, far more than the rows.
            rows = replace(rows, others=None)
        self.budget -= rows.values.nbytes + (0 if rows.others is None else rows.others.values.nbytes)
        if self.budget >= 0:
            self.kept.append(rows)
        return rows

    def _end_in_padding(self, examples: list[int]) -> bool:
        """Whether all these examples end in one value, which never has a tag, and nothing masks positions."""
        batch = self.feed.encode(np.array(examples), [self.feed.examples[index] for index in examples])
        main = batch.inputs[batch.main].cpu()
        if self.reader.given_mask(batch, self.grid) is not None or self.grid[0] not in main.shape[1:]:
            return False
        steps = main.movedim(main.shape.index(self.grid[0], 1), 1).reshape(len(main), self.grid[0], -1)
        is_filler = (steps == steps[0, -1]).all(2).numpy()
        has_tag = np.array([[tag is not None for tag in self.labels[index]] for index in examples])
        return bool(is_filler[:, -2:].all() and not (is_filler & has_tag).any())

    @property
    def kept_examples(self) -> np.ndarray:
        return np.concatenate([np.empty(0, int), *(rows.examples for rows in self.kept)])

    def replay(
        self, examples: np.ndarray | None = None, title: str | None = "Running the model"
    ) -> Iterator[Rows]:
        """The rows of these examples, or of all. The model runs only for those that were not kept."""
        missing = np.setdiff1d(
            self.feed.examples.indices if examples is None else examples, self.kept_examples
        )
        for rows in self.kept if examples is None or len(examples) else ():
            if examples is None:
                yield rows
            elif np.isin(rows.examples, examples).any():
                yield rows.only(examples)
        batches = self.feed.batches(missing, title)
        for (rows,), labels in stream([self.reader], batches, recorded=True):
            yield self.add(rows, labels)
