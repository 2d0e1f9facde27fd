"""The examples on which each unit or latent is strongest, from a stream of batches.

A *hit* is an example at the position where a unit's score, or a latent's code, peaks.
"""

from bisect import bisect_left
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..base.rows import Rows
from ..base.sampling import Reservoir
from ..dictionary import Codes

HIT = np.dtype([("latent", np.int32), ("code", np.float32), ("example", np.int64), ("position", np.int32)])
RANKED = np.dtype([("owner", np.int32), ("score", np.float32), ("example", np.int64), ("position", np.int32)])
LATENT_DEPTH = 12
N_NEARBY, NEARBY_CODE = (
    8,
    0.5,
)  # The other positions that are kept of a hit, and their least share of its code.
MERGE_AT = 2**18  # hits
SAMPLE_SIZE, MIN_SAMPLE_SIZE = 4096, 256
MAX_SAMPLE_CELLS = 2**22  # With thousands of units, fewer examples are sampled.

Hit = tuple[float, int, int]  # The score, the example and the flat position.


def _ranks(owners: np.ndarray) -> np.ndarray:
    """Each hit's place among those of its own unit or latent, by which the hits are sorted."""
    return np.arange(len(owners)) - owners.searchsorted(owners)


class Ranking:
    """Keeps the ``depth`` best hits of each *owner*, which is a unit or a latent.

    Ties go to the earlier example, so the order of arrival does not matter.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._thresholds = np.array([-np.inf])  # What a hit must reach. The last one serves all later owners.
        self._hits = np.empty(0, RANKED)
        self._waiting: list[np.ndarray] = []
        self._n_waiting = 0

    def offer(
        self, owners: np.ndarray, scores: np.ndarray, examples: np.ndarray, positions: np.ndarray, **more: Any
    ) -> None:
        """The four arrays broadcast against each other. A score of minus infinity is no hit."""
        entering = (scores > -np.inf) & (scores >= self._thresholds.take(owners, mode="clip"))
        columns = [column[entering] for column in np.broadcast_arrays(owners, scores, examples, positions)]
        columns += [column[entering] for column in more.values()]
        self._waiting.append(np.rec.fromarrays(columns, self._hits.dtype).view(np.ndarray))
        self._n_waiting += len(columns[0])
        if self._n_waiting > max(MERGE_AT, len(self._hits)):
            self._merge([self._hits, *self._waiting])

    def _without_repeats(self, hits: np.ndarray) -> np.ndarray:
        return hits

    def _merge(self, parts: list[np.ndarray]) -> None:
        hits = np.concatenate(parts)
        hits = hits[np.lexsort((hits["position"], hits["example"], -hits["score"], hits["owner"]))]
        hits = self._without_repeats(hits)
        ranks = _ranks(hits["owner"])
        last = hits[ranks == self.depth - 1]
        self._thresholds = np.full(last["owner"].max(initial=0) + 2, -np.inf, np.float32)
        self._thresholds[last["owner"]] = last["score"]
        self._hits, self._waiting, self._n_waiting = hits[ranks < self.depth], [], 0

    def gather(self, processes: Processes = ALONE) -> np.ndarray:
        """The hits of all the processes, sorted by owner and then best first."""
        self._merge([self._hits, *self._waiting])
        self._merge(processes.exchange(self._hits))
        return self._hits

    def of(self, owner: int) -> list[Hit]:
        """One owner's hits after :meth:`gather`, best first."""
        start, end = (bisect_left(self._hits["owner"], bound) for bound in (owner, owner + 1))
        return self._hits[start:end][["score", "example", "position"]].tolist()


class LatentRanking(Ranking):
    """Ranks the examples by each latent's code. With ``keeps_areas``, a hit also says where else the code is high."""

    def __init__(self, n_latents: int, keeps_areas: bool = False) -> None:
        super().__init__(LATENT_DEPTH)
        self.n_latents, self.keeps_areas = n_latents, keeps_areas
        if keeps_areas:
            self._hits = np.empty(0, [*RANKED.descr, ("area", np.int32, (N_NEARBY,))])

    def add(self, rows: Rows, codes: Codes) -> None:
        values = codes.values.float().cpu().numpy()
        examples, positions = rows.keys()
        latents = codes.indices.cpu().numpy()
        if self.keeps_areas:
            row_numbers, slots = np.nonzero(values > 0)
            fired = latents[row_numbers, slots], values[row_numbers, slots]
            self._offer_areas(*fired, examples[row_numbers], positions[row_numbers])
        else:
            self.offer(latents, np.where(values > 0, values, -np.inf), examples[:, None], positions[:, None])

    def _offer_areas(
        self, latents: np.ndarray, codes: np.ndarray, examples: np.ndarray, positions: np.ndarray
    ) -> None:
        """Each latent's peak in each example, with its next highest positions. The peak's own fills the gaps."""
        pairs = examples.astype(np.int64) * self.n_latents + latents
        order = np.lexsort((positions, -codes, pairs))
        ranks = _ranks(pairs[order])
        peaks, hit_numbers = order[ranks == 0], np.cumsum(ranks == 0) - 1
        is_kept = (
            (ranks > 0) & (ranks <= N_NEARBY) & (codes[order] >= NEARBY_CODE * codes[peaks][hit_numbers])
        )
        areas = np.repeat(positions[peaks, None], N_NEARBY, axis=1)
        areas[hit_numbers[is_kept], ranks[is_kept] - 1] = positions[order[is_kept]]
        self.offer(latents[peaks], codes[peaks], examples[peaks], positions[peaks], area=areas)

    def _without_repeats(self, hits: np.ndarray) -> np.ndarray:
        """Every position was offered, so only an example's best one stays."""
        pairs = hits["example"] * self.n_latents + hits["owner"]
        hits = hits[np.sort(np.unique(pairs, return_index=True)[1])]
        # Copies of an example, and texts with a causal model's same opening, give the same code at the same position.
        is_new = (np.diff(hits["owner"], prepend=-1) != 0) | (np.diff(hits["position"], prepend=-1) != 0)
        return hits[is_new | (np.diff(hits["score"], prepend=0) < -1e-5 * hits["score"])]

    def finish(self, processes: Processes = ALONE) -> np.ndarray:
        """Records of :data:`HIT`, sorted by latent and then best first."""
        return self.gather(processes)[["owner", "score", "example", "position"]].astype(HIT)

    @property
    def areas(self) -> np.ndarray | None:
        """After :meth:`finish`, each hit's other positions."""
        if not self.keeps_areas:
            return None
        return self._hits["area"].astype(np.min_scalar_type(-1 - self._hits["area"].max(initial=0)))


@dataclass(frozen=True, eq=False)
class ScoreSample:
    """A uniform sample of ``examples``, with every unit's peak ``scores`` and ``positions``, ``(examples, units)``."""

    examples: np.ndarray
    scores: np.ndarray
    positions: np.ndarray

    def of(self, unit: int) -> list[Hit]:
        columns = self.scores[:, unit], self.examples, self.positions[:, unit]
        return list(zip(*(column.tolist() for column in columns), strict=True))


class UnitRanking(Ranking):
    """Ranks the examples by each unit's score, and keeps a uniform sample of them to compare the best with."""

    def __init__(self, depth: int) -> None:
        super().__init__(depth)
        self.n_examples, self._sample = 0, Reservoir(MIN_SAMPLE_SIZE)

    def add(
        self,
        examples: np.ndarray,
        keys: np.ndarray,
        scores: Tensor,
        positions: Tensor,
        firing: Tensor | None = None,
    ) -> None:
        """The tensors are ``(examples, units)``. A hit that is not ``firing`` stays out of the ranking.

        The examples with the lowest ``keys`` form the sample.
        """
        peaks, places, n_units = scores.detach().cpu().numpy(), positions.cpu().numpy(), scores.shape[1]
        if not self.n_examples:
            affordable = max(MIN_SAMPLE_SIZE, MAX_SAMPLE_CELLS // max(1, n_units))
            self._sample = Reservoir(min(SAMPLE_SIZE, affordable))
        self._sample.offer(keys, examples=examples, scores=peaks, positions=places)
        self.n_examples += len(examples)
        if firing is not None:
            peaks = np.where(firing.cpu().numpy(), peaks, -np.inf)
        self.offer(np.arange(n_units), peaks, examples[:, None], places)

    def finish(self, processes: Processes = ALONE) -> tuple["UnitRanking", ScoreSample]:
        """The ranking and the sample, over all the processes."""
        self.n_examples = sum(processes.exchange(self.n_examples))
        if self.n_examples == 0:
            raise ValueError("No example has a real position. Pass examples that are not empty.")
        self.gather(processes)
        sample = Reservoir(max(processes.exchange(self._sample.capacity)))
        for state in processes.exchange(self._sample.state()):
            sample.offer(**state)
        return self, ScoreSample(*map(sample.draw, ("examples", "scores", "positions")))


def most_used_examples(hits: np.ndarray) -> np.ndarray:
    """The hits' examples, from the one that serves the latents best. A latent's first hit counts most."""
    examples, places = np.unique(hits["example"], return_inverse=True)
    return examples[np.argsort(-np.bincount(places, 1 / (1 + _ranks(hits["latent"])) ** 2), kind="stable")]


@dataclass(frozen=True, eq=False)
class LatentExamples:
    """The examples on which the latents fire most. Each is held once, however many latents it serves.

    Attributes:
        hits: Records of ``latent``, ``code``, ``example`` and flat ``position``, by latent and then best first.
        examples: The hits' examples by their index, as far as there was room for them.
        labels: Their labels.
        predictions: For pictures, the names of their predicted classes.
        grids: The shape of the layer's positions in each of them.
        names: The names that have been worked out so far, by latent.
        areas: For pictures, a row for each hit, of other flat positions at which the code is nearly as high.
        label_names: The model's names for the labels. It is empty if they are not its classes, and None if unknown.
    """

    hits: np.ndarray = field(default_factory=lambda: np.empty(0, HIT))
    examples: Mapping[int, Any] = field(default_factory=dict)
    labels: Mapping[int, Hashable] = field(default_factory=dict)
    predictions: Mapping[int, str] = field(default_factory=dict)
    grids: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    areas: np.ndarray | None = None
    label_names: Mapping[Hashable, str] | None = None

    def rows_of(self, latent: int) -> slice:
        return slice(*self.hits["latent"].searchsorted(np.array([latent, latent + 1], np.int32)))

    def of(self, latent: int) -> np.ndarray:
        return self.hits[self.rows_of(latent)]

    @cached_property
    def n_classes(self) -> int:
        return len(set(map(self.class_of, {*self.labels, *self.predictions})) - {None})

    def class_of(self, example: int) -> Hashable:
        """Its label if that is one of the model's classes, else its prediction, else whatever label it has."""
        label = self.labels.get(example)
        return (self.label_names or {}).get(label) or self.predictions.get(example, label)
