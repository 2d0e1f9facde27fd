"""Each unit's best examples, and a fair sample of the rest, from a stream of scores."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..base.tensors import on_device_of

SAMPLE_SIZE, MIN_SAMPLE_SIZE = 4096, 256
CELLS = 2**22  # With thousands of units, fewer examples are sampled, and merged at a time.
MOSTLY_SILENT = 0.2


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

    def rows(self, chosen: np.ndarray) -> "Hits":
        return Hits(*(column[on_device_of(column, chosen)] for column in vars(self).values()))

    def take(self, order: Tensor) -> "Hits":
        return Hits(*(column.gather(0, order) for column in vars(self).values()))

    def best(self, k: int) -> "Hits":
        """Ties go to the earlier example, so the order of arrival does not matter."""
        if (
            self.scores.is_cpu
            and (present := self.scores > -torch.inf).sum() < MOSTLY_SILENT * present.numel()
        ):
            return self._best_of_few(k, *present.nonzero().T.numpy())
        ordered = self.take(self.examples.argsort(dim=0))
        return ordered.take(ordered.scores.argsort(dim=0, descending=True, stable=True)[:k])

    def _best_of_few(self, k: int, rows: np.ndarray, units: np.ndarray) -> "Hits":
        """Sorts only the hits that are present, and has no more rows than the unit with the most needs."""
        scores, examples, positions = (column.detach()[rows, units] for column in vars(self).values())
        order = np.lexsort((examples.numpy(), -scores.double().numpy(), units))
        units = units[order]
        ranks = np.arange(len(units)) - units.searchsorted(units)
        order, units, ranks = order[ranks < k], units[ranks < k], ranks[ranks < k]
        shape = ranks.max(initial=0) + 1, self.scores.shape[1]
        best = Hits(scores.new_full(shape, -torch.inf), examples.new_zeros(shape), positions.new_zeros(shape))
        for column, values in zip(vars(best).values(), (scores, examples, positions), strict=True):
            column[ranks, units] = values[order]
        return best

    def of(self, unit: int) -> list[tuple[float, int, int]]:
        hits = zip(*(column[:, unit].tolist() for column in vars(self).values()), strict=True)
        return [hit for hit in hits if hit[0] > -torch.inf]


class TopExamples:
    """Keeps ``depth`` hits a unit and a uniform sample of examples, on the scores' device."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.n_examples = 0
        self._n_merged = 0
        self._size, self._bar = SAMPLE_SIZE, np.iinfo(np.uint64).max
        self._top: list[Hits] = []
        self._sample: list[tuple[np.ndarray, Hits]] = []

    def add(
        self,
        examples: np.ndarray,
        keys: np.ndarray,
        scores: Tensor,
        positions: Tensor,
        firing: Tensor | None = None,
    ) -> None:
        """The tensors are ``(examples, units)``. A hit that is not ``firing`` stays out of the top.

        The examples with the lowest ``keys`` form the sample.
        """
        owners = on_device_of(scores, examples)[:, None].expand_as(scores)
        self._size = min(SAMPLE_SIZE, max(MIN_SAMPLE_SIZE, CELLS // max(1, scores.shape[1])))
        entering = np.flatnonzero(keys <= self._bar)
        self._sample.append((keys[entering], Hits(scores, owners, positions).rows(entering)))
        self._top.append(
            Hits(scores if firing is None else scores.where(firing, -torch.inf), owners, positions)
        )
        self.n_examples += len(examples)
        if self.n_examples - self._n_merged >= self._size:
            self._merge(slack=self._size // 4)

    def _merge(self, slack: int = 0) -> None:
        """The sample is cut to size only if it has ``slack`` too many."""
        self._top, self._n_merged = [Hits.join(self._top).best(self.depth)], self.n_examples
        keys = np.concatenate([keys for keys, _ in self._sample])
        if not slack or len(keys) > self._size + slack:
            kept = np.argsort(keys)[: self._size]
            self._sample = [(keys[kept], Hits.join([hits for _, hits in self._sample]).rows(kept))]
            self._bar = keys[kept[-1]] if len(kept) == self._size else self._bar

    def finish(self, processes: Processes = ALONE) -> tuple[Hits, Hits]:
        """Over all processes: the top hits, best first, and the sample, with one example a row in key order."""
        if self.n_examples:
            self._merge()
        own = [hits.cpu() for hits in self._top], [(keys, hits.cpu()) for keys, hits in self._sample]
        tops, samples, counts, sizes = zip(
            *processes.exchange((*own, self.n_examples, self._size)), strict=True
        )
        self._size = min(sizes)
        self._top, self._sample, self.n_examples = list(chain(*tops)), list(chain(*samples)), sum(counts)
        if self.n_examples == 0:
            raise ValueError("No example has a real position. Pass examples that are not empty.")
        self._merge()
        return self._top[0], self._sample[0][1]
