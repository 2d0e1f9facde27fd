"""Each unit's best examples, and a fair sample of the rest, from a stream of scores."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..base.shuffling import shuffle_keys
from ..base.tensors import on_device_of

SAMPLE_SIZE = 4096
MERGE_EVERY = 4096


@dataclass(frozen=True)
class Hits:
    """Scores, with the example and the flat position of each. All three are ``(hits, units)``."""

    scores: Tensor
    examples: Tensor
    positions: Tensor

    @staticmethod
    def join(parts: list["Hits"]) -> "Hits":
        return Hits(
            *(torch.cat(column) for column in zip(*(vars(part).values() for part in parts), strict=True))
        )

    def cpu(self) -> "Hits":
        return Hits(*(column.cpu() for column in vars(self).values()))

    def take(self, order: Tensor) -> "Hits":
        return Hits(*(column.gather(0, order) for column in vars(self).values()))

    def best(self, k: int) -> "Hits":
        """Ties go to the earlier example, so the order of arrival does not matter."""
        ordered = self.take(self.examples.argsort(dim=0))
        return ordered.take(ordered.scores.argsort(dim=0, descending=True, stable=True)[:k])

    def of(self, unit: int) -> list[tuple[float, int, int]]:
        hits = zip(*(column[:, unit].tolist() for column in vars(self).values()), strict=True)
        return [hit for hit in hits if hit[0] > -torch.inf]


class TopExamples:
    """Keeps ``depth`` hits a unit and a uniform sample of examples, on the scores' device."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.n_examples = 0
        self._pending: list[tuple[np.ndarray, Hits]] = []
        self._n_merged = 0
        self._top: list[Hits] = []
        self._sample: list[tuple[np.ndarray, Hits]] = []

    def add(
        self, examples: np.ndarray, scores: Tensor, positions: Tensor, firing: Tensor | None = None
    ) -> None:
        """All but ``examples`` are ``(examples, units)``. A hit that is not ``firing`` stays out of the top."""
        owners = on_device_of(scores, examples)[:, None].expand_as(scores)
        self._pending.append((shuffle_keys(examples), Hits(scores, owners, positions)))
        self._top.append(
            Hits(scores if firing is None else scores.where(firing, -torch.inf), owners, positions)
        )
        self.n_examples += len(examples)
        if self.n_examples - self._n_merged >= MERGE_EVERY:
            self._merge()

    def _merge(self) -> None:
        self._top = [Hits.join(self._top).best(self.depth)]
        parts = self._sample + self._pending
        keys = np.concatenate([keys for keys, _ in parts])
        kept = np.argsort(keys)[:SAMPLE_SIZE]
        pool = Hits.join([hits for _, hits in parts])
        order = on_device_of(pool.scores, kept)[:, None].expand(-1, pool.scores.shape[1])
        self._sample = [(keys[kept], pool.take(order))]
        self._pending, self._n_merged = [], self.n_examples

    def finish(self, processes: Processes = ALONE) -> tuple[Hits, Hits]:
        """The top hits and the sample over all processes, each sorted best first."""
        if self._pending:
            self._merge()
        own = [hits.cpu() for hits in self._top], [(keys, hits.cpu()) for keys, hits in self._sample]
        tops, samples, counts = zip(*processes.exchange((*own, self.n_examples)), strict=True)
        self._top, self._sample, self.n_examples = list(chain(*tops)), list(chain(*samples)), sum(counts)
        if self.n_examples == 0:
            raise ValueError("No example has a real position. Pass examples that are not empty.")
        self._merge()
        return self._top[0], self._sample[0][1].best(SAMPLE_SIZE)
