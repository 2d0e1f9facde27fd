"""The protocol behind every way of discovering units, and what it is given."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..graph import DependencyGraph, Moments, learn_graph, require_width
from ..units.collection import ConceptUnits
from .sample import RowSample


@runtime_checkable
class Discovery(Protocol):
    def prepare(self, rows: Tensor) -> Tensor:
        """The step, on each row alone, whose result the moments see. ``(rows, neurons)`` in and out."""

    def discover(self, activations: "Activations") -> ConceptUnits:
        """Units, without prototypes."""


class Activations:
    """What discovery sees of a layer, in memory that does not grow with the rows.

    ``moments`` covers every row, after ``discovery.prepare``. ``sample`` draws raw rows.
    """

    def __init__(self, discovery: Discovery, processes: Processes = ALONE) -> None:
        self.discovery, self.processes = discovery, processes
        self.moments = Moments()
        self._sample: RowSample | None = None

    def add(self, rows: Tensor, keys: np.ndarray) -> None:
        """Take in float32 rows, each with its key from :func:`shuffle_keys`."""
        self._offer(rows, keys)
        self.moments.update(self.discovery.prepare(rows))

    def _offer(self, rows: Tensor, keys: np.ndarray) -> None:
        if self._sample is None:
            require_width(rows.shape[1])
            self._sample = RowSample(rows)
        self._sample.offer(rows, keys)

    def state(self) -> dict[str, np.ndarray]:
        return {} if self._sample is None else self.moments.state() | self._sample.state()

    def absorb(self, state: Mapping[str, np.ndarray]) -> None:
        """Take in the rows behind another's :meth:`state`."""
        if state:
            self._offer(torch.from_numpy(state["rows"]), state["tickets"])
            self.moments.merge(Moments.from_state(state))

    def merge_processes(self) -> None:
        """Afterwards every rank holds the same summary, of all the ranks' rows."""
        if self.processes.size > 1:
            self.processes.fold(self.state, self.absorb)
            state = self.processes.from_first(self.state)
            self.moments, self._sample = Moments(), None
            self.absorb(state)

    def graph(self, **options: Any) -> DependencyGraph:
        """:func:`~..graph.learn_graph` on the moments, with the neurons shared out among the processes."""
        nodes = np.arange(self.processes.rank, self.moments.n_neurons, self.processes.size)
        first, *others = self.processes.exchange(learn_graph(self.moments, nodes=nodes, **options))
        return replace(
            first,
            coefficients=sum((part.coefficients for part in others), first.coefficients),
            residuals=sum((part.residuals for part in others), first.residuals),
        )

    def sample(self, n_rows: int | None = None) -> Tensor:
        """Up to ``n_rows`` raw float32 rows, shuffled, as a new tensor on the device that they came from."""
        return torch.empty(0, 0) if self._sample is None else self._sample.draw(n_rows)

    def serves(self, discovery: Discovery) -> bool:
        """Whether these moments are the ones that ``discovery`` would gather."""
        rows = self.sample(64)
        return torch.equal(self.discovery.prepare(rows), discovery.prepare(rows))

    def units(self, discovery: Discovery) -> ConceptUnits:
        if self.moments.count < 2:
            raise ValueError(
                f"Correlations need at least 2 rows of activations, and the data gave {self.moments.count}. "
                "Pass more examples: a few thousand rows (tokens, patches or examples) is a good start."
            )
        units = discovery.discover(self)
        return self.processes.from_first(lambda: units)  # Different processors may round differently.
