"""The protocol behind every way of discovering units, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..base.rows import Rows
from ..base.shuffling import shuffle_keys
from ..base.tensors import in_full_precision
from ..dictionary import Dictionary
from ..dictionary.autoencoder import Autoencoder
from ..graph import DependencyGraph, Moments, learn_graph, require_width
from ..units.collection import ConceptUnits
from .firings import Firings
from .keys import COPY_STEP, ExampleKeys, row_keys
from .sample import RowSample, draw_together

OTHERS_SHARE = 0.25
MOST_HELD_OUT = 1024  # examples, where no model has to run on them
LATENTS_SHARE = 0.25  # Of the usual sample, since families learn next to nothing from it.


@runtime_checkable
class Discovery(Protocol):
    def prepare(self, rows: Tensor) -> Tensor:
        """The step, on each row alone, whose result the moments see. ``(rows, neurons)`` in and out."""
        return rows

    def discover(self, activations: "Activations") -> ConceptUnits:
        """Units, without prototypes."""


class LatentDiscovery(Discovery, Protocol):
    """A discovery that is shown an autoencoder's firings, in place of the neurons' moments."""

    @property
    def autoencoder(self) -> Autoencoder: ...

    def encodes_as(self, other: Any) -> bool:
        """Whether the discovery ``other`` has the same autoencoder."""


def reads_latents(discovery: Discovery) -> TypeGuard[LatentDiscovery]:
    return isinstance(getattr(discovery, "autoencoder", None), Autoencoder)


def shared_graph(
    learn: Callable[..., DependencyGraph], nodes: np.ndarray, processes: Processes
) -> DependencyGraph:
    """``learn(nodes=...)``, with the nodes shared out among the processes."""
    first, *others = processes.exchange(learn(nodes=nodes[processes.rank :: processes.size]))
    return replace(
        first,
        coefficients=sum((part.coefficients for part in others), first.coefficients),
        residuals=sum((part.residuals for part in others), first.residuals),
    )


class Activations:
    """What discovery sees of a layer, in bounded memory.

    ``moments`` covers every row, after ``discovery.prepare``. ``sample`` draws raw rows. For an autoencoder,
    ``firings`` covers every row, and the moments stay empty.

    Attributes:
        find_gradients: Gives the output's gradients at the layer on a few examples, if a model is at hand.
        recovered: Measures how much of the output a dictionary recovers on held-out examples, if a model is at hand.
        dictionary_size: The numbers of latents and of active ones that were chosen by that measure.
    """

    def __init__(
        self, discovery: Discovery, processes: Processes = ALONE, memory_budget: float = 2**31
    ) -> None:
        self.discovery, self.processes, self.memory_budget = discovery, processes, memory_budget
        self.find_gradients: Callable[[], Sequence[Tensor]] | None = None
        self._gradients: Sequence[Tensor] = ()
        self.recovered: Callable[[Dictionary], float] | None = None
        self.dictionary_size: tuple[int, int] | None = None
        self.held_out_examples = np.empty(0, int)
        self._held_out: np.ndarray | None = None  # Their contents.
        self._clear()

    def _clear(self) -> None:
        self.moments, self.examples = Moments(), ExampleKeys()
        self.firings = Firings(self.discovery.autoencoder) if reads_latents(self.discovery) else None
        # Of the rows that count, and of the other positions, such as special tokens, which only codes see.
        self._samples: dict[str, RowSample] = {}

    @property
    def n_rows(self) -> int:
        return (self.moments if self.firings is None else self.firings).count

    def gradients(self) -> Sequence[Tensor]:
        if self.find_gradients is not None:
            self._gradients, self.find_gradients = self.find_gradients(), None
        return self._gradients

    def emptied(self, discovery: Discovery) -> "Activations":
        """A summary to fill anew for ``discovery``, with the same other positions and what the model has told."""
        empty = Activations(discovery, memory_budget=self.memory_budget)
        empty._gradients, empty._held_out, empty.dictionary_size = (
            self._gradients,
            self._held_out,
            self.dictionary_size,
        )
        empty.held_out_examples = self.held_out_examples
        if "other_" in self._samples:
            empty._samples["other_"] = self._samples["other_"]
        return empty

    def hold_out(self, most: int) -> np.ndarray:
        """Keep up to ``most`` examples, and all their copies, from the dictionary. Returns their indices."""
        self.held_out_examples, self._held_out = self.examples.draw(min(most, self.examples.n_to_hold_out))
        return self.held_out_examples

    def add(self, rows: Rows) -> None:
        """Take in a batch's rows, and its ``rows.others``. Without ``rows.contents``, indices stand for those."""
        contents = rows.examples.astype(np.uint64) if rows.contents is None else rows.contents
        copies = self.examples.add(rows.examples, contents)
        for number, (name, part) in enumerate({"": rows, "other_": rows.others}.items()):
            if part is not None and (len(part.values) or part is rows):
                owners, places = part.ordinals()
                keys = row_keys(contents[owners], copies[owners], 2 * places + number)
                self._offer(name, part.values, keys, contents[owners], part.roles)
        if self.firings is None:
            self.moments.update(self.discovery.prepare(rows.values))
        else:
            self.firings.add(rows.values, shuffle_keys(*rows.keys()), rows.roles)

    def _offer(
        self, name: str, rows: Tensor, keys: np.ndarray, contents: np.ndarray, roles: np.ndarray | None
    ) -> None:
        if name not in self._samples:
            (require_width if self.firings is None else self.firings.autoencoder.require_width)(rows.shape[1])
            share = 1.0 if self.firings is None else LATENTS_SHARE
            self._samples[name] = RowSample(rows, OTHERS_SHARE if name else share)
        self._samples[name].offer(rows, keys, contents, roles)

    def state(self) -> dict[str, np.ndarray]:
        if not self._samples:
            return {}
        state = (self.moments if self.firings is None else self.firings).state() | self.examples.state()
        for name, sample in self._samples.items():
            state |= {name + key: array for key, array in sample.state().items()}
        return state

    def absorb(self, state: Mapping[str, np.ndarray]) -> None:
        """Take in the rows behind another's :meth:`state`."""
        if not state:
            return
        for name in ("", "other_"):
            if name + "rows" in state:
                contents = state[name + "contents"]
                keys = state[name + "keys"] + self.examples.copies_so_far(contents) * COPY_STEP
                self._offer(
                    name, torch.from_numpy(state[name + "rows"]), keys, contents, state[name + "roles"]
                )
        self.examples.absorb(state)
        if self.firings is None:
            self.moments.merge(Moments.from_state(state))
        else:
            self.firings.absorb(state)

    def merge_processes(self) -> None:
        """Afterwards every rank holds the same summary, of all the ranks' rows."""
        if self.processes.size > 1:
            self.processes.fold(self.state, self.absorb)
            state = self.processes.from_first(self.state)
            self._clear()
            self.absorb(state)

    def graph(self, **options: Any) -> DependencyGraph:
        """:func:`~..graph.learn_graph` on the moments, with the neurons shared out among the processes."""
        learn = partial(learn_graph, self.moments, **options)
        return shared_graph(learn, np.arange(self.moments.n_neurons), self.processes)

    def sample(self, n_rows: int | None = None) -> Tensor:
        """Up to ``n_rows`` raw float32 rows, shuffled, as a new tensor on the device that they came from."""
        return self._samples[""].draw(n_rows) if "" in self._samples else torch.empty(0, 0)

    def mixed_sample(self, n_rows: int, held_out: bool | None = None) -> tuple[Tensor, Tensor]:
        """As :meth:`sample` on the CPU, with the other positions in their true proportion. Also each row's role.

        ``held_out`` chooses the rows of the held-out examples, or those of all the rest.
        """
        if self._held_out is None:
            self.hold_out(MOST_HELD_OUT)

        def is_wanted(contents: np.ndarray) -> np.ndarray:
            is_held_out = np.isin(contents, self._held_out)  # type: ignore[arg-type]
            # A lone example is not held out, and all the examples on either side may be empty.
            if held_out is None or is_held_out.all() or not is_held_out.any():
                return np.ones_like(is_held_out)
            return is_held_out == held_out

        return draw_together(list(self._samples.values()), n_rows, is_wanted)

    def serves(self, discovery: Discovery) -> bool:
        """Whether these moments or firings are the ones that ``discovery`` would gather."""
        if reads_latents(discovery) or self.firings is not None:
            return reads_latents(discovery) and discovery.encodes_as(self.discovery)
        rows = self.sample(64)
        return torch.equal(self.discovery.prepare(rows), discovery.prepare(rows))

    def units(self, discovery: Discovery) -> ConceptUnits:
        if self.n_rows < 2:
            raise ValueError(
                f"Correlations need at least 2 rows of activations, and the data gave {self.n_rows}. "
                "Pass more examples: a few thousand rows (tokens, patches or examples) is a good start."
            )
        with torch.autocast("cpu", enabled=False), in_full_precision(self.sample(1)):
            units = discovery.discover(self)
        # Different processors may round differently. Families hold an autoencoder, so they send only their members.
        return self.processes.from_first(lambda: units) if self.firings is None else units
