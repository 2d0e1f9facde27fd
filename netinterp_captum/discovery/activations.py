"""The protocol behind every way of discovering units, and what it is given."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..base.progress import stages
from ..base.roles import ORDINARY
from ..base.rows import Rows
from ..base.sampling import Reservoir, empty_rows, shuffle_keys
from ..base.tensors import in_full_precision, on_device_of
from ..dictionary import Codes, Dictionary
from ..dictionary.autoencoder import Autoencoder
from ..graph import DependencyGraph, Moments, learn_graph, require_width
from ..units.concept_units import ConceptUnits
from .example_keys import COPY_STEP, ExampleKeys, row_keys
from .firings import Firings

MAX_ROWS, MAX_BYTES = 65_536, 768 * 2**20  # The size of the sample of rows.
SMALL_SAMPLE = (
    0.25  # Of that size: for the other positions, and where an autoencoder has little to learn from it.
)
MAX_HELD_OUT = 1024  # The examples held out where no model has to run on them.
# The two samples, by their prefixes in a checkpoint: of the rows that count, and of the other positions.
COUNTED, OTHERS = "", "other_"


@runtime_checkable
class Discovery(Protocol):
    """A way to find units. A subclass needs only ``discover``."""

    def prepare(self, rows: Tensor) -> Tensor:
        """The step, on each row alone, whose result the moments see. ``(rows, neurons)`` in and out."""
        return rows

    def discover(self, activations: "Activations") -> ConceptUnits:
        """Units, without prototypes, from ``activations.moments``, ``.graph()`` or ``.sample()``."""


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
        self._held_out_contents: np.ndarray | None = None
        self._announce: Callable[[str], None] | None = None
        self._clear()

    def _clear(self) -> None:
        self.moments, self.examples = Moments(), ExampleKeys()
        self.firings = Firings(self.discovery.autoencoder) if reads_latents(self.discovery) else None
        self._samples: dict[str, Reservoir] = {}

    @property
    def n_rows(self) -> int:
        return (self.firings or self.moments).count

    def announce(self, stage: str) -> None:
        """Tell the user what the discovery is doing now."""
        if self._announce is not None:
            self._announce(stage)

    def gradients(self) -> Sequence[Tensor]:
        if self.find_gradients is not None:
            self._gradients, self.find_gradients = self.find_gradients(), None
        return self._gradients

    def hold_out(self, max_count: int) -> np.ndarray:
        """Keep up to ``max_count`` examples, and all their copies, from the dictionary. Returns their indices."""
        count = min(max_count, self.examples.n_to_hold_out)
        self.held_out_examples, self._held_out_contents = self.examples.draw(count)
        return self.held_out_examples

    def add(self, rows: Rows) -> None:
        """Take in a batch's rows, and its ``rows.others``. Without ``rows.contents``, indices stand for those."""
        contents = rows.examples.astype(np.uint64) if rows.contents is None else rows.contents
        copies = self.examples.add(rows.examples, contents)
        parts = {COUNTED: rows}
        if rows.others is not None and len(rows.others.values):
            parts[OTHERS] = rows.others
        for number, (name, part) in enumerate(parts.items()):
            owners, places = part.ordinals()
            keys = row_keys(contents[owners], copies[owners], 2 * places + number)
            roles = np.full(len(keys), ORDINARY) if part.roles is None else part.roles
            self._offer(name, keys, part.values, contents[owners], roles)
        if self.firings is None:
            self.moments.update(self.discovery.prepare(rows.values))
        else:
            self.firings.add(rows.values, shuffle_keys(*rows.keys()), rows.roles)

    def _offer(
        self, name: str, keys: np.ndarray, rows: Tensor, contents: np.ndarray, roles: np.ndarray
    ) -> None:
        if name not in self._samples:
            (require_width if self.firings is None else self.firings.autoencoder.require_width)(rows.shape[1])
            share = 1 if name == COUNTED and self.firings is None else SMALL_SAMPLE
            self._samples[name] = Reservoir(
                max(1, int(share * min(MAX_ROWS, MAX_BYTES // (4 * rows.shape[1]))))
            )
        self._samples[name].offer(keys, rows=rows, contents=contents, roles=roles.astype(np.int64))

    def state(self) -> dict[str, np.ndarray]:
        if not self._samples:
            return {}
        state = (self.firings or self.moments).state()
        state["example_keys"] = np.ascontiguousarray(self.examples.table()[:2])
        for name, sample in self._samples.items():
            state |= {name + key: np.asarray(column) for key, column in sample.state().items()}
        return state

    def absorb(self, state: Mapping[str, np.ndarray], device: torch.device | str = "cpu") -> None:
        """Take in the rows behind another's :meth:`state`."""
        if not state:
            return
        for name in (COUNTED, OTHERS):
            if name + "rows" in state:
                keys, rows, contents, roles = (
                    state[name + key] for key in ("keys", "rows", "contents", "roles")
                )
                keys = keys + self.examples.n_copies(contents) * COPY_STEP
                self._offer(name, keys, torch.from_numpy(rows).to(device), contents, roles)
        self.examples.add(*state["example_keys"])
        if self.firings is None:
            self.moments.merge(Moments.from_state(state))
        else:
            self.firings.absorb(state)

    def merge_processes(self) -> None:
        """Afterwards every rank holds the same summary, of all the ranks' rows."""
        if self.processes.size > 1:
            self.processes.fold(self.state, self.absorb)
            state, device = self.processes.from_first(self.state), self.sample(0).device
            self._clear()
            self.absorb(state, device)

    def graph(self, **options: Any) -> DependencyGraph:
        """:func:`~..graph.learn_graph` on the moments, with the neurons shared out among the processes."""
        learn = partial(learn_graph, self.moments, **options)
        return shared_graph(learn, np.arange(self.moments.n_neurons), self.processes)

    def sample(self, n_rows: int | None = None) -> Tensor:
        """Up to ``n_rows`` raw float32 rows, shuffled, as a new tensor on the device that they came from."""
        return self._samples[COUNTED].draw("rows", n_rows) if self._samples else torch.empty(0, 0)

    def mixed_sample(self, n_rows: int, held_out: bool | None = None) -> tuple[Tensor, Tensor]:
        """As :meth:`sample`, with the other positions in their true proportion. Also each row's role, on the CPU.

        ``held_out`` chooses the rows of the held-out examples, or those of all the rest.
        """
        samples = list(self._samples.values())
        keys, contents, roles = (
            np.concatenate([sample[column] for sample in samples]) for column in ("keys", "contents", "roles")
        )
        if self._held_out_contents is None:
            self.hold_out(MAX_HELD_OUT)
        is_held_out = np.isin(contents, np.asarray(self._held_out_contents))
        eligible = keys <= min(sample.threshold for sample in samples)
        # A lone example is not held out, and all the examples on either side may be empty.
        if held_out is not None and 0 < is_held_out.sum() < len(keys):
            eligible &= is_held_out == held_out
        chosen = np.lexsort((keys, ~eligible))[: min(n_rows, eligible.sum())]
        rows, start = empty_rows(len(chosen), samples[0]["rows"]), 0
        for sample in samples:
            places = np.flatnonzero((start <= chosen) & (chosen < start + len(sample)))
            for block in np.array_split(places, 1 + len(places) // 256):
                taken = sample["rows"].index_select(0, on_device_of(sample["rows"], chosen[block] - start))
                rows.index_copy_(0, on_device_of(rows, block), taken.to(rows.device))
            start += len(sample)
        return rows, torch.from_numpy(roles[chosen])

    def known_codes(self, dictionary: Dictionary, rows: Rows) -> Codes | None:
        """The codes of rows that were added, if they were computed then. That spares a second encoding."""
        fired = None if self.firings is None else self.firings.lookup(shuffle_keys(*rows.keys()))
        if fired is None:
            return None
        return dictionary.codes_from(rows.values, *(on_device_of(rows.values, array) for array in fired))

    def serves(self, discovery: Discovery) -> bool:
        """Whether these moments or firings are the ones that ``discovery`` would gather."""
        if reads_latents(discovery) or self.firings is not None:
            return reads_latents(discovery) and discovery.encodes_as(self.discovery)
        rows = self.sample(64)
        return torch.equal(self.discovery.prepare(rows), discovery.prepare(rows))

    def refilled(self, discovery: Discovery, batches: Iterable[Rows]) -> "Activations":
        """A summary of these rows for ``discovery``, with the same other positions and all that the model has told."""
        summary = copy.copy(self)
        summary.discovery = discovery
        summary._clear()
        for rows in batches:
            summary.add(replace(rows, others=None))
        if OTHERS in self._samples:
            summary._samples[OTHERS] = self._samples[OTHERS]
        return summary

    def units(self, discovery: Discovery, show_progress: bool | None = False) -> ConceptUnits:
        if self.n_rows < 2:
            raise ValueError(
                f"Correlations need at least 2 rows of activations, and the data gave {self.n_rows}. "
                "Pass more examples: a few thousand rows (tokens, patches or examples) is a good start."
            )
        with (
            torch.autocast("cpu", enabled=False),
            in_full_precision(self.sample(1)),
            stages("Finding units", show_progress) as self._announce,
        ):
            units = discovery.discover(self)
        self._announce = None
        # Different processors may round differently. Families hold an autoencoder, so they send only their members.
        if self.processes.size == 1 or self.firings is not None:
            return units
        units.dictionary.follow(torch.empty(0))  # Another rank must not receive tensors on this one's device.
        return self.processes.from_first(lambda: units)
