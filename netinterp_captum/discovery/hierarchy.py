"""Opening a coarse unit into finer ones."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from ..graph import DependencyGraph
from ..units.collection import ConceptUnits
from ..units.scores import Scorer
from ..units.sparse import SparseCodes
from .activations import Activations, Discovery
from .communities import GraphCommunities
from .directions import inner_dictionary
from .partition import among


@dataclass(frozen=True, eq=False)
class Inside:
    """Finds the communities among one unit's ``neurons``, scored to tell apart the rows on which it fires.

    The result spans the same layer, with every other neuron at -1, and can be opened in turn. ``whole`` is the
    discovery that divided the layer, and ``scorer`` gives the opened unit's score. ``outer`` is the dictionary
    that holds that ``unit``, if there is one.
    """

    whole: GraphCommunities
    n_units: int
    neurons: np.ndarray = field(repr=False)
    scorer: Scorer = field(repr=False)
    unit: int
    outer: SparseCodes | None = field(repr=False)

    @classmethod
    def of(
        cls, units: ConceptUnits, index: int, discovery: Discovery, n_units: int | None = None
    ) -> "Inside":
        """``n_units`` defaults to half the square root of the unit's size, and at least 2."""
        whole = outermost(discovery)
        if not isinstance(whole, GraphCommunities) or units.graph is None:
            raise TypeError(
                f"Only communities of the graph can be opened, and these units come from {discovery!r}. "
                "Call refit(GraphCommunities()) first."
            )
        unit = units[index]
        n_edges = among(units.graph.adjacency, units.membership == unit.index).nnz // 2
        if len(unit.neurons) < 4 or not n_edges:
            raise ValueError(
                f"Unit {unit.index} has {len(unit.neurons)} neurons and {n_edges} edges among them, too few to "
                "divide. Open a larger unit, or refit with a smaller n_units."
            )
        count = max(2, round(len(unit.neurons) ** 0.5 / 2)) if n_units is None else n_units
        return cls(
            whole, count, unit.neurons, units.scorer.select([unit.index]), unit.index, units.sparse_codes
        )

    def prepare(self, rows: Tensor) -> Tensor:
        return self.whole.prepare(rows)

    def discover(self, activations: Activations, graph: DependencyGraph | None = None) -> ConceptUnits:
        """``graph`` is that of these activations, if it has been learned already."""
        graph = self.whole.learn_graph(activations) if graph is None else graph
        inner = among(graph.adjacency, np.isin(np.arange(activations.moments.n_neurons), self.neurons))
        partition = "louvain" if self.whole.partition == "louvain" else "leiden"
        finer = replace(self.whole, n_units=self.n_units, resolution=None, partition=partition)
        membership, scorer = finer.divide(activations, inner, self.scorer)
        codes = (
            inner_dictionary(activations, scorer, self.outer, self.unit)
            if self.outer and scorer.n_units
            else None
        )
        return ConceptUnits.from_membership(membership, scorer, graph, codes)


def outermost(discovery: Discovery) -> Discovery:
    """The discovery that divided the whole layer."""
    return discovery.whole if isinstance(discovery, Inside) else discovery
