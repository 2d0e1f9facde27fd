"""The result of discovery: units, one by one and together."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, overload

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from ..base.labels import as_text
from ..base.tensors import unit_length
from ..dictionary import Codes, Dictionary
from ..dictionary.definition import Definition
from ..graph import DependencyGraph
from .census import Census
from .excerpts import Prototype
from .naming import placeholder_name
from .scores import Scorer
from .top_examples import LatentExamples

N_NEIGHBORS = 5


@dataclass(frozen=True, eq=False)
class ConceptUnit:
    """A group of neurons and what it responds to.

    A text's unit is named by up to three words that are unusually common where it peaks. A name such as ``not good``
    or ``full stop in texts with dull`` shows that the context makes it fire. Top examples flatter a unit, so read its
    ``quantiles`` too.

    Attributes:
        index: Its place among the units.
        neurons: Its neurons' indices, ascending. A family has none.
        latents: Its latents' indices, ascending.
        member_kind: What the graph's nodes are: ``"neuron"`` or, for an autoencoder's family, ``"latent"``.
        name: A short name that no other unit has, from its distinctive words, its classes or its labels.
        prototypes: Its best examples, best first, without near-duplicates.
        label_counts: The labels of its top 100 examples (of the top tenth, in data with fewer than 1,000).
        top_words: The words at which it peaks in those examples or, on a layer without token positions,
            the words whose examples score highest.
        quantiles: Examples from lower down: ``quantiles[0.9]`` score higher than 90% of the data.
        histogram: Counts and bin edges of its scores over a sample of the examples.
        neighbors: The units most strongly tied to it in the graph, each with its share of this unit's
            outward edge weight.
        promotes: The classes or next tokens that fall when it is removed from its best prototypes.
        correlation: With continuous labels, that of its score with them. They have no ``label_counts``.
        accuracy: For a unit from ``define``, its balanced accuracy on held-out examples.
        label_names: The model's names for the labels, if those are its classes.
    """

    index: int
    neurons: np.ndarray
    name: str
    prototypes: tuple[Prototype, ...] = ()
    label_counts: Mapping[Hashable, int] = field(default_factory=dict)
    top_words: tuple[str, ...] = ()
    quantiles: Mapping[float, tuple[Prototype, ...]] = field(default_factory=dict)
    histogram: tuple[np.ndarray, np.ndarray] | None = None
    neighbors: Mapping[int, float] = field(default_factory=dict)
    promotes: tuple[str, ...] = field(default=(), kw_only=True)
    correlation: float | None = field(default=None, kw_only=True)
    accuracy: float | None = field(default=None, kw_only=True)
    latents: np.ndarray = field(default_factory=lambda: np.empty(0, int), kw_only=True)
    member_kind: str = field(default="neuron", kw_only=True)
    label_names: Mapping[Hashable, str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.neurons.setflags(write=False)
        self.latents.setflags(write=False)

    @property
    def members(self) -> np.ndarray:
        """Its latents if it is a family, and else its neurons."""
        return self.neurons if self.member_kind == "neuron" else self.latents

    @property
    def all_prototypes(self) -> tuple[Prototype, ...]:
        """The ``prototypes``, and then the examples of the ``quantiles``."""
        return sum(self.quantiles.values(), self.prototypes)

    @property
    def label(self) -> Hashable:
        """The commonest label among the top examples, or None."""
        return max(self.label_counts, key=self.label_counts.__getitem__, default=None)

    @property
    def purity(self) -> float:
        """That label's share of the top examples; NaN without labels."""
        counts = self.label_counts.values()
        return max(counts) / sum(counts) if counts else float("nan")

    def __repr__(self) -> str:
        is_single = self.member_kind == "latent" and len(self.latents) == 1
        size = f"latent {self.members[0]}" if is_single else f"{len(self.members)} {self.member_kind}s"
        parts = [repr(self.name), size]
        if self.label_counts:
            parts.append(
                f"{self.purity:.0%} {(self.label_names or {}).get(self.label) or as_text(self.label)}"
            )
        if self.correlation is not None:
            parts.append(f"correlation {self.correlation:+.2f}")
        if self.accuracy is not None:
            parts.append(f"held-out accuracy {self.accuracy:.2f}")
        if self.promotes:
            parts.append(f"promotes {', '.join(map(repr, self.promotes[:3]))}")
        return f"<Unit {self.index}: {', '.join(parts)}>"


@dataclass(frozen=True, eq=False)
class ConceptUnits(Sequence[ConceptUnit]):
    """An immutable sequence of :class:`ConceptUnit`, largest first. Those that a user defined come last.

    Attributes:
        scorer: The scores of the discovered units. Those of an autoencoder's families are their codes.
        dictionary: The latents of all the units.
        directions: ``(units, neurons)``: the mean of each unit's latents' directions, weighted by their use. Learned
            ones have length 1, and a family's has the scale of its decoder. None where the latents are the neurons,
            as in the paper's method.
        census: For families, how many latents are ``dead``, ``rare``, ``alone`` or ``grouped``, and which.
    """

    units: tuple[ConceptUnit, ...]
    scorer: Scorer | Dictionary
    dictionary: Dictionary
    _: KW_ONLY
    graph: DependencyGraph | None = None
    directions: Tensor | None = None
    census: Census | None = None
    latent_examples: LatentExamples = field(default_factory=LatentExamples)

    def __post_init__(self) -> None:
        latent_units = self.dictionary.latent_units.cpu().numpy()
        order = latent_units.argsort(kind="stable")
        members = np.split(order, latent_units[order].searchsorted(np.arange(len(self))))[1:]
        names = self.latent_examples.label_names
        units = (
            unit
            if np.array_equal(unit.latents, latents) and unit.label_names is names
            else replace(unit, latents=latents, label_names=names)
            for unit, latents in zip(self.units, members, strict=True)
        )
        object.__setattr__(self, "units", tuple(units))

    @classmethod
    def from_membership(
        cls,
        membership: np.ndarray,
        scorer: Scorer,
        graph: DependencyGraph | None,
        dictionary: Dictionary,
        directions: Tensor | None = None,
        *,
        largest_first: bool = True,
    ) -> "ConceptUnits":
        """The scorer's units, without prototypes. ``membership`` gives each neuron's unit, or -1."""
        groups = [np.flatnonzero(membership == unit) for unit in range(scorer.n_units)]
        order = list(range(len(groups)))
        if largest_first:
            order.sort(key=lambda unit: (-len(groups[unit]), groups[unit][:1].tolist()))
        members = (ConceptUnit(rank, groups[unit], placeholder_name(rank)) for rank, unit in enumerate(order))
        directions = None if directions is None else directions[order]
        units = cls(tuple(members), scorer.select(order), dictionary.select(order), directions=directions)
        return units if graph is None else units.with_graph(graph)

    def with_graph(self, graph: DependencyGraph) -> "ConceptUnits":
        """These units as the communities of ``graph``, with their neighbours in it."""
        membership = self.membership
        members = np.flatnonzero(membership >= 0)
        indicator = sparse.csr_array(
            (np.ones(len(members)), (members, membership[members])), shape=(len(membership), len(self))
        )
        ties = sparse.csr_array(indicator.T @ graph.adjacency @ indicator).sorted_indices()
        units = []
        for unit, start, end in zip(self, ties.indptr, ties.indptr[1:], strict=False):
            others = ties.indices[start:end]
            row = ties.data[start:end] * (others != unit.index)
            nearest = np.argsort(-row, kind="stable")[:N_NEIGHBORS]
            shares = {int(others[i]): float(row[i] / row.sum()) for i in nearest if row[i] > 0}
            units.append(replace(unit, neighbors=shares))
        return replace(self, units=tuple(units), graph=replace(graph, communities=membership))

    @overload
    def __getitem__(self, index: int) -> ConceptUnit: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[ConceptUnit, ...]: ...
    def __getitem__(self, index: int | slice) -> ConceptUnit | tuple[ConceptUnit, ...]:
        try:
            return self.units[index]
        except IndexError:
            raise IndexError(
                f"There is no unit {index}: this fit has {len(self)}, numbered from 0."
            ) from None
        except TypeError:
            raise TypeError(
                f"A unit is chosen by its number, such as 3 or unit.index, not {index!r:.60}."
            ) from None

    def __iter__(self) -> Iterator[ConceptUnit]:
        return iter(self.units)

    def __len__(self) -> int:
        return len(self.units)

    @property
    def n_neurons(self) -> int:
        return self.dictionary.coder.width

    @property
    def definitions(self) -> tuple[Definition, ...]:
        return self.dictionary.definitions

    @property
    def discovered(self) -> tuple[ConceptUnit, ...]:
        return self.units[: len(self) - len(self.definitions)]

    @property
    def member_kind(self) -> str:
        """What the graph's nodes are."""
        return "neuron" if self.census is None else "latent"

    @property
    def scores_are_codes(self) -> bool:
        """Whether a unit scores 0 wherever it is silent, as a family does on most examples."""
        return isinstance(self.scorer, Dictionary)

    @property
    def has_directions(self) -> bool:
        """False if the latents are only the neurons again, so that they say nothing more."""
        return self.directions is not None

    def direction(self, unit: int) -> Tensor:
        """``(neurons,)``, of length 1. A unit whose latents are its neurons has that of its score's weights."""
        definition = self.definition(unit)
        if definition is not None:
            return unit_length(definition.direction)
        if self.directions is not None:
            return unit_length(self.directions[unit].float())
        assert isinstance(self.scorer, Scorer)
        return unit_length(self.scorer.weights[unit])

    @property
    def membership(self) -> np.ndarray:
        """Each neuron's discovered unit, or -1. For families, each latent's."""
        membership = np.full(self.n_neurons if self.census is None else len(self.census.firings), -1)
        for unit in self.discovered:
            membership[unit.members] = unit.index
        return membership

    @cached_property
    def groups(self) -> Dictionary:
        """The dictionary in which each unit's part is its members in the graph: its neurons, or a family's latents."""
        if self.census is not None:
            return self.dictionary
        return Dictionary.of_neurons([unit.neurons for unit in self], self.n_neurons)

    def random_groups(self, rng: np.random.Generator, among_members: bool = False) -> Dictionary:
        """As :attr:`groups`, with members drawn at random.

        ``among_members`` leaves out the neurons in no unit, since dead ones make a control too easy to beat.
        """
        if self.census is not None:
            return self.dictionary.shuffled(rng)
        substitutes = np.arange(self.n_neurons)
        pool = np.arange(self.n_neurons)
        if among_members:
            pool = np.unique(np.concatenate([unit.neurons for unit in self]))
        substitutes[pool] = pool[rng.permutation(len(pool)).argsort()]
        return Dictionary.of_neurons([substitutes[unit.neurons] for unit in self], self.n_neurons)

    def require_neurons(self, what: str) -> None:
        if self.census is not None:
            raise TypeError(
                f"{what} works on groups of neurons, and these units are families of latents. Use explain, "
                "attribute or intervene(remove=...)."
            )

    def with_definition(self, unit: ConceptUnit, definition: Definition) -> "ConceptUnits":
        """With one more unit, which is the one latent of ``definition``."""
        directions = self.directions
        if directions is not None:
            directions = torch.cat([directions, definition.direction[None]])
        dictionary = self.dictionary.with_definitions([*self.definitions, definition])
        return replace(self, units=(*self.units, unit), dictionary=dictionary, directions=directions)

    def definition(self, unit: int) -> Definition | None:
        place = self[unit].index - len(self.discovered)
        return self.definitions[place] if place >= 0 else None

    def scores(self, rows: Tensor, codes: Codes | None = None) -> Tensor:
        """``(rows, units)``. Where scores are codes, the rows' ``codes`` spare a second encoding."""
        if codes is not None and self.scores_are_codes and not self.definitions:
            return self.dictionary.by_unit(codes)
        scores = self.scorer(rows)
        defined = [definition.score(rows) for definition in self.definitions]
        return torch.cat([scores, *defined], -1) if defined else scores

    def transform(self, activations: Any) -> Any:
        """Scores ``(rows, units)`` of activations ``(rows, neurons)``: a tensor for a tensor, else an array."""
        return self._read(self.scores, activations)

    def codes(self, activations: Any) -> Any:
        """As :meth:`transform`, the codes. A unit's is the sum of its latents'."""
        return self._read(self.dictionary.codes, activations)

    def _read(self, read: Callable[[Tensor], Tensor], activations: Any) -> Any:
        is_tensor = isinstance(activations, Tensor)
        rows = activations if is_tensor else torch.from_numpy(np.array(activations, dtype=np.float32))
        if rows.shape[-1:] != (self.n_neurons,):
            raise ValueError(
                f"These units span {self.n_neurons} neurons, but the activations have shape "
                f"{tuple(rows.shape)}. Pass an array (rows, {self.n_neurons})."
            )
        values = read(rows.float().reshape(-1, self.n_neurons)).reshape(*rows.shape[:-1], len(self))
        return values if is_tensor else values.numpy()

    def renamed(self, names: Mapping[int, str] | Callable[[ConceptUnit], str]) -> "ConceptUnits":
        """A copy with other names: ``{unit: name}``, or a function from a unit to its name."""
        chosen = {unit.index: names(unit) for unit in self} if callable(names) else names
        units = list(self)
        for index, name in chosen.items():
            units[index] = replace(self[index], name=str(name))
        return replace(self, units=tuple(units))

    def map_prototypes(self, change: Callable[[int, Prototype], Prototype]) -> "ConceptUnits":
        """A copy with ``change(unit index, prototype)`` for each prototype, those of the quantiles too."""
        units = []
        for unit in self:
            apply = partial(change, unit.index)
            quantiles = {level: tuple(map(apply, examples)) for level, examples in unit.quantiles.items()}
            units.append(replace(unit, prototypes=tuple(map(apply, unit.prototypes)), quantiles=quantiles))
        return replace(self, units=tuple(units))

    def to_dataframe(self) -> pd.DataFrame:
        """A table with a row for each unit."""
        kind = self.member_kind
        columns: dict[str, Callable[[ConceptUnit], Any]] = {
            "name": lambda unit: unit.name,
            "size": lambda unit: len(unit.members),
            "label": lambda unit: unit.label,
            "purity": lambda unit: unit.purity,
            "top_words": lambda unit: list(unit.top_words),
            "prototypes": lambda unit: [prototype.index for prototype in unit.prototypes],
            "neighbors": lambda unit: list(unit.neighbors),
            f"{kind}s": lambda unit: unit.members.tolist() if unit.member_kind == kind else [],
            "promotes": lambda unit: list(unit.promotes),
            "n_latents": lambda unit: len(unit.latents),
        }
        if any(unit.correlation is not None for unit in self):
            columns["correlation"] = lambda unit: unit.correlation
        table = {column: [read(unit) for unit in self] for column, read in columns.items()}
        return pd.DataFrame(table, index=pd.RangeIndex(len(self), name="unit"))

    @property
    def extent(self) -> str:
        """What the units divide, in words."""
        if self.census is not None:
            n_members = np.count_nonzero(self.membership >= 0)
            is_whole = n_members == len(self.census.grouped)
            return f"over {self.census}" if is_whole else f"over {n_members:,} of {self.census}"
        if self.has_directions and self.dictionary.n_latents > len(self):
            return f"with {self.dictionary.n_latents:,} latents over {self.n_neurons} neurons"
        return f"over {self.n_neurons} neurons"

    def __repr__(self) -> str:
        lines = [f"{len(self)} concept units {self.extent}", *map(repr, self[:10])]
        if len(self) > 10:
            lines.append(f"… and {len(self) - 10} more")
        return "\n  ".join(lines)
