"""A layer's graph and units at chosen steps of training."""

import copy
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..concept_graph import LayerConceptGraph
from ..evaluation.stability import membership_agreement, unit_stability
from ..units.concept_units import ConceptUnits

N_ROWS = 4096


class GraphHistory(Mapping[float, ConceptUnits]):
    """Snapshots of one layer through training: ``history[step]`` is its units then, with their ``.graph``.

    A snapshot is a whole fit on ``data``, of which the units, the graph and the scores of up to 4,096 rows are
    kept. It leaves the model, its gradients and PyTorch's random state as they were.

    Args:
        concepts: Says which layer, modality and discovery. It need not be fitted, and is not changed.
        data, labels, options: As in :meth:`LayerConceptGraph.fit`. Every snapshot reads the data again.

    Example:
        >>> network, inputs = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)), torch.randn(500, 4)
        >>> optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        >>> history = GraphHistory(LayerConceptGraph(network, "1"), inputs)
        >>> with history.watch(optimizer, steps=range(0, 21, 10)):
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         network(inputs).square().mean().backward()
        ...         optimizer.step()
        >>> history.to_dataframe().index.tolist()
        [0, 10, 20]
    """

    def __init__(self, concepts: LayerConceptGraph, data: Any, labels: Any = None, **options: Any) -> None:
        if not isinstance(concepts, LayerConceptGraph):
            raise TypeError(f"Pass LayerConceptGraph(model, layer), not a {type(concepts).__name__}.")
        if isinstance(data, Iterator):
            raise TypeError("Every snapshot reads the data again, which a generator cannot do. Pass a list.")
        if options.get("distributed"):
            raise ValueError("A history is kept by one process. Drop distributed, and record on one rank.")
        self._concepts, self._data, self._labels, self._options = concepts, data, labels, options
        self._units: dict[float, ConceptUnits] = {}
        self._scores: dict[float, np.ndarray] = {}

    def record(self, step: float) -> ConceptUnits:
        """Take a snapshot of the model as it is now. ``step`` is any number: a batch, an epoch, a checkpoint."""
        if step in self._units:
            raise ValueError(f"Step {step} is recorded already. Use a new GraphHistory for a new run.")
        # A shuffling loader draws from the generator that training uses.
        with torch.random.fork_rng(devices=[]):
            fit = copy.copy(self._concepts).fit(self._data, self._labels, **self._options).fitted
        assert fit.activations is not None
        # The sample's rows depend only on their places in the data, so they are the same in every snapshot.
        self._scores[step] = fit.units.transform(fit.activations.sample(N_ROWS)).cpu().numpy()
        self._units[step] = fit.units
        return fit.units

    @contextmanager
    def watch(self, optimizer: torch.optim.Optimizer, steps: Iterable[int]) -> Iterator[None]:
        """Record after these numbers of ``optimizer.step()`` calls, counted from the start of the block."""
        if not isinstance(steps, Iterable):
            raise TypeError(f"steps lists the steps to record, as in range(0, 1001, 100), not {steps!r}.")
        wanted: Container[int] = steps if isinstance(steps, range) else {int(step) for step in steps}
        counter = itertools.count()

        def advance(*_: Any) -> None:
            step = next(counter)
            if step in wanted:
                self.record(step)

        advance()
        with optimizer.register_step_post_hook(advance):
            yield

    def __getitem__(self, step: float) -> ConceptUnits:
        if step not in self._units:
            raise KeyError(f"Step {step} was not recorded. These were: {list(self)}.")
        return self._units[step]

    def __iter__(self) -> Iterator[float]:
        return iter(sorted(self._units))

    def __len__(self) -> int:
        return len(self._units)

    def to_dataframe(self) -> pd.DataFrame:
        """One row for each step: the number of ``units`` and ``edges``, the ``density`` and the ``modularity``.

        Two columns say how much of the last snapshot is in place. ``same_neurons`` is the adjusted Rand index
        of the memberships. ``same_scores`` is the mean absolute correlation of the last units with their
        partners at that step.
        """
        rows, last = [], max(self, default=0)
        for step, units in self.items():
            graph, stability = units.graph, unit_stability(self._scores[last], self._scores[step])
            of_graph = [np.nan] * 3 if graph is None else [graph.n_edges, graph.density, graph.modularity]
            same_neurons = membership_agreement(self[last].membership, units.membership)
            rows.append((len(units), *of_graph, same_neurons, stability.mean() if len(stability) else np.nan))
        columns = ["units", "edges", "density", "modularity", "same_neurons", "same_scores"]
        return pd.DataFrame(rows, pd.Index(list(self), name="step"), columns)

    def __repr__(self) -> str:
        title = f"GraphHistory of {len(self)} steps"
        return f"{title}\n{self.to_dataframe().round(3)}" if self else title
