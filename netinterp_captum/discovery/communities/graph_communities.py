"""Units as communities of the neurons' dependency graph."""

import warnings
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from ...base.errors import require_choice
from ...dictionary.pursuit import MAX_ACTIVE, MAX_LATENTS
from ...graph import DependencyGraph
from ...units.concept_units import ConceptUnits
from ...units.scores import Scorer
from ..activations import Activations
from ..arguments import require_count, require_graph_options
from ..custom import mean_difference, units_from_membership
from ..dictionary_learning.growth import learn_dictionary
from ..partition import (
    METHODS,
    count_units,
    detect_communities,
    merge_smallest,
    renumber,
    search_resolution,
    subgraph,
)
from .membership import default_communities
from .scores import LayerStatistics, compress_if_wide, merge_equal_scores, refined_scores


@dataclass(frozen=True)
class GraphCommunities:
    """Learn the lasso graph of the neurons and take its communities as units. This is the default.

    Each community's common signal is then refined, on a sample of the rows, into a score that picks out one
    kind of row, in standard deviations. Each unit then gets the latents that the model's decisions need, so that
    a row is an offset plus a few latents' codes times their directions, and a remainder.

    Args:
        n_units: How many units to aim for. By default about ``1.5 * sqrt(neurons)``, or as many as there are
            self-contained groups. There are fewer, with a warning, if the graph cannot be cut that finely.
        alpha: The error level that sets the lasso's penalty.
        min_penalty: A floor on that penalty, which would otherwise vanish as the rows grow.
        rule: Join two neurons if either predicts the other (``"or"``), or only if both do (``"and"``).
        standardize: Learn the graph on neurons of variance 1, not at their own scales.
        partition: ``"leiden"``, ``"louvain"`` or connected ``"components"``.
        resolution: The partition's resolution, in place of ``n_units``. Higher gives more units.
        refine: If false, rows are used as they are, a unit's score is the mean activation inside it minus
            the mean outside, and there are no directions.
        seed: The same seed and rows give the same units in any process.
        directions: If false, no directions are learned, and a unit's latents are its neurons.
        n_latents: How many latents the units have in all. By default the dictionary grows while it recovers more of
            the output on held-out examples. Each unit has at least one, so 0 gives each a single direction.
            No more are learned than the data has rows.
        n_active: The most latents that fire on a row. By default 16, or 32 where 16 recover too little, and fewer
            on narrow layers.

    Example:
        >>> from netinterp_captum import find_units
        >>> rng = np.random.default_rng(0)
        >>> rows = rng.normal(size=(2000, 2)).repeat(3, axis=1) * [1, 1, -1, 1, -1, 1]
        >>> find_units(rows + 0.5 * rng.normal(size=rows.shape), GraphCommunities()).membership.tolist()
        [0, 0, 0, 1, 1, 1]
    """

    n_units: int | None = None
    _: KW_ONLY
    alpha: float = 0.05
    min_penalty: float = 0.1
    rule: str = "or"
    standardize: bool = True
    partition: str = "leiden"
    resolution: float | None = None
    refine: bool = True
    seed: int = 0
    directions: bool = field(default=True, repr=False)  # A checkpoint, known by the repr, serves either.
    n_latents: int | None = field(default=None, repr=False)
    n_active: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_graph_options(self.n_units, self.alpha, self.min_penalty, self.seed)
        require_choice("rule", self.rule, ("or", "and"))
        require_choice("partition", self.partition, METHODS)
        if self.resolution is not None and not 0 < self.resolution < np.inf:
            raise ValueError(f"resolution must be positive and finite, got {self.resolution}.")
        if self.n_units is not None and (self.resolution is not None or self.partition == "components"):
            raise ValueError("n_units works by choosing the resolution: drop resolution and 'components'.")
        for name, least, most in (("n_latents", 0, MAX_LATENTS), ("n_active", 1, MAX_ACTIVE)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least, most)
                if not (self.directions and self.refine):
                    raise ValueError(f"Without directions the latents are the neurons. Leave {name} out.")

    @classmethod
    def paper(cls, **options: Any) -> "GraphCommunities":
        """The method of Naik, Jain and Muis (2019): no penalty floor, Louvain, and no refinement.

        A unit's score is the mean activation inside it minus the mean outside. ``options`` override fields,
        as in ``paper(rule="and")``, ``paper(standardize=False)`` or ``paper(partition="components")``.
        """
        resolution = None if options.get("n_units") else 1.0
        preset = cls(min_penalty=0.0, partition="louvain", resolution=resolution, refine=False)
        return replace(preset, **options)

    def prepare(self, rows: Tensor) -> Tensor:
        return compress_if_wide(rows) if self.refine else rows

    def discover(self, activations: Activations) -> ConceptUnits:
        activations.announce("Learning the graph")
        graph = self.learn_graph(activations)
        activations.announce("Dividing the graph into units")
        membership, scorer = self.divide(activations, graph.adjacency)
        if not (self.directions and self.refine and scorer.n_units):
            return units_from_membership(activations, membership, scorer, graph)
        activations.announce("Learning latents")
        learned = learn_dictionary(activations, scorer, membership, self.n_latents, self.n_active)
        return ConceptUnits.from_membership(membership, scorer, graph, *learned)

    def learn_graph(self, activations: Activations) -> DependencyGraph:
        if self.standardize:
            activations.moments.condense()
        graph = activations.graph(
            alpha=self.alpha, min_penalty=self.min_penalty, rule=self.rule, standardize=self.standardize
        )
        if graph.n_edges == 0:
            floored = graph.penalty.max() == self.min_penalty
            remedy = "Lower min_penalty" if floored else "Pass more examples, raise alpha"
            warnings.warn(
                f"The graph has no edges, so there are no units: over {activations.moments.count:,} rows, no "
                f"neuron predicts another at the penalty {graph.penalty.max():.2g}. {remedy}, or choose "
                "another layer.",
                stacklevel=2,
            )
        return graph

    def divide(
        self, activations: Activations, adjacency: csr_array, parent: Scorer | None = None
    ) -> tuple[np.ndarray, Scorer]:
        """Memberships and a scorer from a graph's edges, which may be those inside one ``parent`` unit."""
        layer = LayerStatistics(activations) if self.refine and adjacency.nnz else None
        if layer is not None:
            adjacency = subgraph(adjacency, layer.is_live)
        membership = self._communities(adjacency, layer)
        count = count_units(membership)
        if 0 < count < (self.n_units or 0):
            warnings.warn(
                f"The graph divides into only {count} units, not {self.n_units}. Ask for fewer, or get more "
                "edges with more examples or a lower min_penalty.",
                stacklevel=2,
            )
        if layer is None or not count:
            return membership, mean_difference(membership)
        membership, scorer = refined_scores(layer, adjacency, membership, self.seed, parent)
        return (membership, scorer) if self.n_units else merge_equal_scores(layer, membership, scorer)

    def _communities(self, adjacency: csr_array, layer: LayerStatistics | None) -> np.ndarray:
        def split(resolution: float) -> np.ndarray:
            membership = detect_communities(adjacency, self.partition, resolution, self.seed)
            return renumber(membership, min_size=2 if self.refine else 1)

        if self.n_units is not None:
            return merge_smallest(adjacency, search_resolution(split, self.n_units), self.n_units)
        if self.resolution is not None or self.partition == "components":
            return split(self.resolution or 1.0)
        return default_communities(split, adjacency, None if layer is None else layer.correlation)
