"""Units as communities of the neurons' dependency graph."""

import warnings
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from ..dictionary import Dictionary
from ..dictionary.pursuit import MAX_ACTIVE, MAX_LATENTS
from ..graph import DependencyGraph
from ..units.collection import ConceptUnits
from ..units.scores import Scorer
from .activations import Activations
from .decomposition import require_unit_count
from .members import merge_duplicates, self_contained
from .partition import METHODS, among, at_most, communities, count_units, renumbered, search
from .signals import Statistics, contrast_scorer, prepared, refined_units, without_twins
from .sizing import learn_dictionary

UNITS_PER_ROOT_NEURON = 1.5
SUBDIVIDED = 64  # Narrower layers keep the communities that plain modularity gives.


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
            the output on held-out examples. Each unit has at least one, so 0 gives one direction a unit.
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
        if self.n_units is not None:
            require_unit_count(self.n_units)
        if not 0 < self.alpha < 1:
            raise ValueError(f"alpha is an error level between 0 and 1, not the penalty; got {self.alpha}.")
        if not 0 <= self.min_penalty < np.inf:
            raise ValueError(f"min_penalty must be finite and not negative, got {self.min_penalty}.")
        if self.rule not in ("or", "and"):
            raise ValueError(f"rule must be 'or' or 'and', got {self.rule!r}.")
        if self.partition not in METHODS:
            raise ValueError(f"partition must be one of {METHODS}, got {self.partition!r}.")
        if self.resolution is not None and not 0 < self.resolution < np.inf:
            raise ValueError(f"resolution must be positive and finite, got {self.resolution}.")
        if self.n_units is not None and (self.resolution is not None or self.partition == "components"):
            raise ValueError("n_units works by choosing the resolution: drop resolution and 'components'.")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be between 0 and 2**32 - 1, got {self.seed}.")
        for name, least, most in (("n_latents", 0, MAX_LATENTS), ("n_active", 1, MAX_ACTIVE)):
            count = getattr(self, name)
            is_whole = isinstance(count, Integral) and not isinstance(count, bool)
            if count is not None and not (is_whole and least <= int(count) <= most):
                raise ValueError(
                    f"{name} must be None or a whole number from {least} to {most:,}, not {count!r}."
                )
            if count is not None and not (self.directions and self.refine):
                raise ValueError(f"Without directions the latents are the neurons. Leave {name} out.")

    @classmethod
    def paper(cls, **options: Any) -> "GraphCommunities":
        """The method of Naik, Jain and Muis (2019): no penalty floor, Louvain, and no refinement.

        A unit's score is the mean activation inside it minus the mean outside. ``options`` override fields,
        as in ``paper(rule="and")``, ``paper(standardize=False)`` or ``paper(partition="components")``.
        """
        resolution = None if options.get("n_units") else 1.0
        return replace(
            cls(min_penalty=0.0, partition="louvain", resolution=resolution, refine=False), **options
        )

    def prepare(self, rows: Tensor) -> Tensor:
        return prepared(rows) if self.refine else rows

    def learn_graph(self, activations: Activations) -> DependencyGraph:
        if self.standardize:
            activations.moments.condense()
        graph = activations.graph(
            alpha=self.alpha,
            min_penalty=self.min_penalty,
            rule=self.rule,
            standardize=self.standardize,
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

    def discover(self, activations: Activations) -> ConceptUnits:
        graph = self.learn_graph(activations)
        membership, scorer = self.divide(activations, graph.adjacency)
        if not (self.directions and self.refine and scorer.n_units):
            neurons = Dictionary.of_membership(
                membership, scorer.n_units, bool(activations.sample().min() < 0)
            )
            return ConceptUnits.from_membership(membership, scorer, graph, neurons)
        learned = learn_dictionary(activations, scorer, membership, self.n_latents, self.n_active)
        return ConceptUnits.from_membership(membership, scorer, graph, *learned)

    def divide(
        self, activations: Activations, adjacency: csr_array, parent: Scorer | None = None
    ) -> tuple[np.ndarray, Scorer]:
        """Memberships and a scorer from a graph's edges, which may be those inside one ``parent`` unit."""
        layer = Statistics(activations) if self.refine and adjacency.nnz else None
        if layer is not None:
            adjacency = among(adjacency, layer.live)
        membership = self._communities(adjacency, layer)
        count = count_units(membership)
        if 0 < count < (self.n_units or 0):
            warnings.warn(
                f"The graph divides into only {count} units, not {self.n_units}. Ask for fewer, or get more "
                "edges with more examples or a lower min_penalty.",
                stacklevel=2,
            )
        if layer is None or not count:
            return membership, contrast_scorer(membership)
        found = refined_units(layer, adjacency, membership, self.seed, parent)
        return found if self.n_units else without_twins(layer, *found)

    def _communities(self, adjacency: csr_array, layer: Statistics | None) -> np.ndarray:
        def split(resolution: float) -> np.ndarray:
            found = communities(adjacency, self.partition, resolution, self.seed)
            return renumbered(found, min_size=2 if self.refine else 1)

        if self.n_units is not None:
            return at_most(self.n_units, adjacency, search(split, self.n_units))
        if self.resolution is not None or self.partition == "components":
            return split(self.resolution or 1.0)

        # A count that follows from the width is the same in every refit, which a fixed resolution's is not.
        width = adjacency.shape[0]
        wanted = round(UNITS_PER_ROOT_NEURON * width**0.5)
        # Above 1 on wide layers, where modularity would lump small groups together.
        membership = coarse = split(max(1.0, wanted / 40))
        whole = coarse < 0
        if layer is not None:
            whole |= np.append(self_contained(adjacency, layer.correlation, coarse), True)[coarse]

        def finer(resolution: float) -> np.ndarray:
            parts = split(resolution)
            return renumbered(np.where(whole, coarse, np.where(parts < 0, -1, parts + width)), min_size=2)

        if width >= SUBDIVIDED and count_units(coarse) < wanted and not whole.all():
            membership = search(finer, wanted)
        if layer is not None:
            membership = merge_duplicates(layer.correlation, membership)
        return at_most(max(wanted, count_units(coarse)), adjacency, membership)
