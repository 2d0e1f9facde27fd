"""Opening a coarse unit into finer ones."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from ..dictionary import Dictionary
from ..dictionary.autoencoder import Autoencoder
from ..graph import DependencyGraph
from ..units.collection import ConceptUnits
from ..units.scores import Scorer
from .activations import Activations, Discovery
from .communities import GraphCommunities
from .decomposition import require_unit_count
from .grouping import attraction
from .latents import Latents
from .partition import among, count_units, exactly
from .sizing import inner_dictionary


@dataclass(frozen=True, eq=False)
class Inside:
    """Finds the communities among one unit's ``neurons``, scored to tell apart the rows on which it fires.

    The result spans the same layer, with every other neuron at -1, and can be opened in turn. ``whole`` is the
    discovery that divided the layer, and ``scorer`` gives the opened unit's score. ``outer`` is the dictionary
    that holds that ``unit``, if its latents were learned.
    """

    whole: GraphCommunities
    n_units: int
    neurons: np.ndarray = field(repr=False)
    scorer: Scorer = field(repr=False)
    unit: int
    outer: Dictionary | None = field(repr=False)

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
        assert isinstance(units.scorer, Scorer)
        count = max(2, round(len(unit.neurons) ** 0.5 / 2)) if n_units is None else n_units
        outer = None if units.directions is None else units.dictionary
        return cls(whole, count, unit.neurons, units.scorer.select([unit.index]), unit.index, outer)

    def prepare(self, rows: Tensor) -> Tensor:
        return self.whole.prepare(rows)

    def discover(self, activations: Activations, graph: DependencyGraph | None = None) -> ConceptUnits:
        """``graph`` is that of these activations, if it has been learned already."""
        graph = self.whole.learn_graph(activations) if graph is None else graph
        inner = among(graph.adjacency, np.isin(np.arange(activations.moments.n_neurons), self.neurons))
        partition = "louvain" if self.whole.partition == "louvain" else "leiden"
        finer = replace(self.whole, n_units=self.n_units, resolution=None, partition=partition)
        membership, scorer = finer.divide(activations, inner, self.scorer)
        if self.outer is None or not scorer.n_units:
            neurons = Dictionary.of_membership(membership, scorer.n_units)
            return ConceptUnits.from_membership(membership, scorer, graph, neurons)
        learned = inner_dictionary(activations, scorer, self.outer, self.unit)
        return ConceptUnits.from_membership(membership, scorer, graph, *learned)


@dataclass(frozen=True, eq=False)
class InsideFamily:
    """Divides one family's ``latents`` into ``n_units`` smaller families or, by default, into single latents."""

    whole: Latents
    n_units: int | None
    latents: np.ndarray = field(repr=False)

    @classmethod
    def of(
        cls, units: ConceptUnits, index: int, discovery: Discovery, n_units: int | None = None
    ) -> "InsideFamily":
        whole, unit = outermost(discovery), units[index]
        assert isinstance(whole, Latents)
        if len(unit.latents) == 1:
            raise ValueError(
                f"Unit {unit.index} is the single latent {unit.latents[0]}. Open a family of several."
            )
        if n_units is not None:
            require_unit_count(n_units)
        return cls(whole, n_units, unit.latents)

    @property
    def autoencoder(self) -> Autoencoder:
        return self.whole.autoencoder

    def encodes_as(self, other: Any) -> bool:
        return self.whole.encodes_as(other)

    def prepare(self, rows: Tensor) -> Tensor:
        return rows

    def discover(self, activations: Activations) -> ConceptUnits:
        return self.divide(self.whole.discover(activations))

    def divide(self, outer: ConceptUnits) -> ConceptUnits:
        """``outer`` are any units of the same autoencoder, for their graph and census."""
        census, graph = outer.census, outer.graph
        assert census is not None and graph is not None
        totals = census.totals
        membership, latents = np.full(len(totals), -1), self.latents[totals[self.latents] > 0]
        if self.n_units is None or self.n_units >= len(latents):
            membership[latents] = np.arange(len(latents))
        else:
            inner = attraction(graph)[latents][:, latents]
            membership[latents] = exactly(self.n_units, inner, self.whole.seed, min_size=1)
            if (count := count_units(membership)) < self.n_units:
                warnings.warn(f"The graph divides into only {count} units, not {self.n_units}.", stacklevel=4)
        return ConceptUnits.from_families(outer.dictionary.coder, membership, census, graph)


def outermost(discovery: Discovery) -> Discovery:
    """The discovery that divided the whole layer."""
    return discovery.whole if isinstance(discovery, Inside | InsideFamily) else discovery
