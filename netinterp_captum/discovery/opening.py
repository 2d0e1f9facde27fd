"""Opening a unit into the finer ones inside it."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dictionary.autoencoder import Autoencoder
from ..graph import DependencyGraph
from ..units.concept_units import ConceptUnits
from ..units.scores import Scorer
from .activations import Activations, Discovery
from .arguments import require_count
from .autoencoders.families import positive_edges
from .autoencoders.latents import Latents, units_from_families
from .communities import GraphCommunities
from .custom import units_from_membership
from .dictionary_learning.growth import inner_dictionary
from .partition import count_units, leiden_communities, subgraph


@dataclass(frozen=True, eq=False)
class OpenedCommunity:
    """Finds the communities among one ``unit``'s ``neurons``, scored to tell apart the rows on which it fires.

    The result spans the same layer, with every other neuron at -1, and can be opened in turn.

    Attributes:
        whole: The discovery that divided the layer.
        scorer: The opened unit's score.
        outer: The scores of the units around it, if those have directions.
    """

    whole: GraphCommunities
    n_units: int
    neurons: np.ndarray = field(repr=False)
    scorer: Scorer = field(repr=False)
    unit: int
    outer: Scorer | None = field(repr=False)

    @classmethod
    def of(
        cls, units: ConceptUnits, index: int, discovery: Discovery, n_units: int | None = None
    ) -> "OpenedCommunity":
        """``n_units`` defaults to half the square root of the unit's size, and at least 2."""
        whole, unit = outermost(discovery), units[index]
        if not isinstance(whole, GraphCommunities) or units.graph is None:
            raise TypeError(
                f"Only communities of the graph can be opened, and these units come from {discovery!r}. "
                "Call refit(GraphCommunities()) first."
            )
        n_edges = subgraph(units.graph.adjacency, units.membership == unit.index).nnz // 2
        if len(unit.neurons) < 4 or not n_edges:
            raise ValueError(
                f"Unit {unit.index} has {len(unit.neurons)} neurons and {n_edges} edges among them, too few to "
                "divide. Open a larger unit, or refit with a smaller n_units."
            )
        if n_units is None:
            n_units = max(2, round(len(unit.neurons) ** 0.5 / 2))
        assert isinstance(units.scorer, Scorer)
        outer = None
        if units.has_directions:
            outer = units.scorer.select([other.index for other in units.discovered if other is not unit])
            if isinstance(discovery, OpenedCommunity) and discovery.outer is not None:
                outer = outer.joined(discovery.outer)
        return cls(whole, n_units, unit.neurons, units.scorer.select([unit.index]), unit.index, outer)

    def prepare(self, rows: Tensor) -> Tensor:
        return self.whole.prepare(rows)

    @torch.autocast("cpu", enabled=False)  # Opening a unit does not go through Activations.units.
    def discover(self, activations: Activations, graph: DependencyGraph | None = None) -> ConceptUnits:
        """``graph`` is that of these activations, if it has been learned already."""
        graph = graph or self.whole.learn_graph(activations)
        inner = subgraph(graph.adjacency, np.isin(np.arange(activations.moments.n_neurons), self.neurons))
        partition = "louvain" if self.whole.partition == "louvain" else "leiden"
        finer = replace(self.whole, n_units=self.n_units, resolution=None, partition=partition)
        membership, scorer = finer.divide(activations, inner, self.scorer)
        if self.outer is None or not scorer.n_units:
            return units_from_membership(activations, membership, scorer, graph)
        learned = inner_dictionary(activations, scorer, self.outer)
        return ConceptUnits.from_membership(membership, scorer, graph, *learned)


@dataclass(frozen=True, eq=False)
class OpenedFamily:
    """Divides one family's ``latents`` into ``n_units`` smaller families or, by default, into single latents."""

    whole: Latents
    n_units: int | None
    latents: np.ndarray = field(repr=False)

    @classmethod
    def of(
        cls, units: ConceptUnits, index: int, discovery: Discovery, n_units: int | None = None
    ) -> "OpenedFamily":
        whole, unit = outermost(discovery), units[index]
        assert isinstance(whole, Latents)
        if len(unit.latents) == 1:
            raise ValueError(
                f"Unit {unit.index} is the single latent {unit.latents[0]}. Open a family of several."
            )
        if n_units is not None:
            require_count("n_units", n_units)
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
        membership, latents = np.full(len(census.totals), -1), self.latents[census.totals[self.latents] > 0]
        if self.n_units is None or self.n_units >= len(latents):
            membership[latents] = np.arange(len(latents))
        else:
            inner = positive_edges(graph)[latents][:, latents]
            membership[latents] = leiden_communities(inner, self.n_units, self.whole.seed, min_size=1)
            count = count_units(membership)
            if count < self.n_units:
                warnings.warn(f"The graph divides into only {count} units, not {self.n_units}.", stacklevel=5)
        return units_from_families(outer.dictionary.coder, membership, census, graph)


def outermost(discovery: Discovery) -> Discovery:
    """The discovery that divided the whole layer."""
    return discovery.whole if isinstance(discovery, OpenedCommunity | OpenedFamily) else discovery


def open_unit(
    units: ConceptUnits, index: int, discovery: Discovery, n_units: int | None, activations: Activations
) -> tuple[Discovery, ConceptUnits]:
    """The units inside unit ``index``, after the discovery that would find them again."""
    if units.definition(index):
        raise ValueError(
            f"Unit {index} was defined, and is no community of the graph. Open a discovered one."
        )
    if units.census is not None:
        family = OpenedFamily.of(units, index, discovery, n_units)
        return family, family.divide(units)
    community = OpenedCommunity.of(units, index, discovery, n_units)
    return community, community.discover(activations, units.graph)
