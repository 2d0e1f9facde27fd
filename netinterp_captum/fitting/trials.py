"""The few whole passes of a fit: where the output listens to the layer, and how much of it the units recover."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..attribution.decisions import Decision
from ..attribution.gradients import layer_gradients
from ..base.failures import Attempt
from ..base.processes import ALONE, Processes
from ..base.roles import PADDING
from ..base.shuffling import shuffle_keys
from ..base.tensors import at_least_float32
from ..capture.outputs import NoOutput
from ..capture.reader import Reader
from ..data.batch import Batch
from ..data.feed import Feed
from ..discovery.emphasis import strongest_rows
from ..units.dictionary import reconstruction
from ..units.families import Families
from ..units.sparse import SparseCodes

N_GRADIENTS, N_CHECKS = 32, 24
EXAMPLES_A_TRIAL, MAX_SCALE = 3000, 4  # Larger data pays for up to four times as many.
LITTLE = 0.5
T = TypeVar("T")


@dataclass(frozen=True)
class Recovery:
    """How far the units can be trusted, on ``n_examples`` examples.

    Attributes:
        recovered: 1 less the output's error with the layer rebuilt from the units, over its error with the
            layer at its mean. NaN if the output is no tensor, or does not depend on the layer.
        active: The mean number of codes above 0 at a position.
    """

    recovered: float
    active: float
    n_examples: int

    def __str__(self) -> str:
        recovered = "not measurable" if math.isnan(self.recovered) else f"{self.recovered:.2f}"
        active = f"{self.active:.1f} units active at a position"
        return f"recovered {recovered} on {self.n_examples} of the examples, with {active}"

    def warn_if_little(self, label: str, stacklevel: int) -> None:
        if self.recovered < LITTLE:
            warnings.warn(
                f"The units of layer {label} recover only {max(self.recovered, 0):.0%} of what it does to the "
                "output, so explanations will be mostly remainder. Fit on more examples, ask for more units with "
                "GraphCommunities(n_units=...), or choose a later layer. With Latents, see units.census.",
                stacklevel=stacklevel + 1,
            )


def drawn_examples(feed: Feed, processes: Processes = ALONE) -> tuple[np.ndarray, np.ndarray]:
    """Examples for gradients, and others for checks where there are enough. Ranks do not change the draw."""

    def first(indices: np.ndarray, count: int) -> np.ndarray:
        return indices[np.argsort(shuffle_keys(indices))[:count]]

    scale = min(MAX_SCALE, max(1, sum(processes.exchange(len(feed.examples))) / EXAMPLES_A_TRIAL))
    n_gradients, n_checks = round(scale * N_GRADIENTS), round(scale * N_CHECKS)
    count = n_gradients + n_checks
    drawn = first(np.concatenate(processes.exchange(first(feed.examples.indices, count))), count)
    return drawn[:n_gradients], drawn[-n_checks:]


def _each(run: Callable[[Batch], T], feed: Feed, examples: np.ndarray, processes: Processes) -> list[T]:
    """``run`` on each example alone, by the rank that holds it."""

    def own() -> Iterator[tuple[int, T]]:
        for index in np.intersect1d(examples, feed.examples.indices).tolist():
            yield index, run(feed.encode(np.array([index]), [feed.examples[index]]).map(Tensor.detach))

    found = {
        index: result for part in processes.exchange(list(processes.paced(own()))) for index, result in part
    }
    return [found[index] for index in examples.tolist()]


def sample_gradients(reader: Reader, feed: Feed, examples: np.ndarray, processes: Processes) -> list[Tensor]:
    """The decision's gradients at the layer, for the examples that have one."""

    def gradient(batch: Batch) -> Tensor | None:
        def strength(output: Any, _: Batch) -> Tensor:
            return Decision.of(output, torch.tensor(True), reader.tap.model.facts.task).strength(output)

        with Attempt():
            return strongest_rows(layer_gradients(reader.tap, batch, strength)[1])
        return None  # Some operations have no backward pass.

    return [each for each in _each(gradient, feed, examples, processes) if each is not None]


@torch.no_grad()
def measure_recovery(
    reader: Reader,
    dictionary: SparseCodes | Families,
    feed: Feed,
    examples: np.ndarray,
    processes: Processes = ALONE,
) -> Recovery:
    def totals(batch: Batch) -> list[float]:
        """The two errors, the active codes and the positions."""
        seen: list[Tensor] = []

        def variants(values: Tensor) -> Tensor:
            seen.append(rows := at_least_float32(values[:1]))
            return torch.cat([rows, reconstruction(dictionary, rows), dictionary.offsets.mean_of(rows)])

        output = reader.tap.run(batch.repeat(3), variants)
        live = torch.from_numpy(reader.roles(batch, seen[0], None) != PADDING)[0]
        try:
            errors = Decision.of(output, live, reader.tap.model.facts.task).error(output)[1:].tolist()
        except NoOutput:
            errors = [math.nan, math.nan]
        return [*errors, int((dictionary.codes(seen[0])[0].cpu()[live] > 0).sum()), int(live.sum())]

    rebuilt, at_mean, n_codes, n_positions = np.sum(_each(totals, feed, examples, processes), axis=0).tolist()
    recovered = 1 - rebuilt / at_mean if at_mean > 0 else math.nan
    return Recovery(recovered, n_codes / max(1, n_positions), len(examples))
