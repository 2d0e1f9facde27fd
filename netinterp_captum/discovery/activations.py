"""The protocol behind every way of discovering units, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..base.processes import ALONE, Processes
from ..base.tensors import in_full_precision
from ..graph import DependencyGraph, Moments, learn_graph, require_width
from ..units.autoencoder import Autoencoder
from ..units.collection import ConceptUnits
from .firings import Firings
from .sample import RowSample, draw_together

OTHERS_SHARE = 0.25
LATENTS_SHARE = 0.25  # Of the usual sample, since families learn next to nothing from it.


@runtime_checkable
class Discovery(Protocol):
    def prepare(self, rows: Tensor) -> Tensor:
        """The step, on each row alone, whose result the moments see. ``(rows, neurons)`` in and out."""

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

    ``moments`` covers every row, after ``discovery.prepare``. ``sample`` draws raw rows. Codes also learn
    from the *other* positions, which scores leave out, and from the output's ``gradients`` on a few examples.
    For an autoencoder, ``firings`` covers every row, and the moments stay empty.
    """

    def __init__(self, discovery: Discovery, processes: Processes = ALONE) -> None:
        self.discovery, self.processes = discovery, processes
        self.gradients: Sequence[Tensor] = ()
        self._clear()

    def _clear(self) -> None:
        self.moments = Moments()
        self.firings = Firings(self.discovery.autoencoder) if reads_latents(self.discovery) else None
        self._sample: RowSample | None = None
        self._others: RowSample | None = None

    @property
    def n_rows(self) -> int:
        return (self.moments if self.firings is None else self.firings).count

    def emptied(self, discovery: Discovery) -> "Activations":
        """A summary to fill anew for ``discovery``, with the same gradients and other positions."""
        empty = Activations(discovery)
        empty.gradients, empty._others = self.gradients, self._others
        return empty

    def add(self, rows: Tensor, keys: np.ndarray, roles: np.ndarray | None = None) -> None:
        """Take in float32 rows, each with its key from :func:`shuffle_keys`."""
        self._offer(rows, keys, roles)
        if self.firings is None:
            self.moments.update(self.discovery.prepare(rows))
        else:
            self.firings.add(rows, keys, roles)

    def add_others(self, rows: Tensor, keys: np.ndarray, roles: np.ndarray | None) -> None:
        if len(rows):
            self._others = self._others or RowSample(rows, OTHERS_SHARE)
            self._others.offer(rows, keys, roles)

    def _offer(self, rows: Tensor, keys: np.ndarray, roles: np.ndarray | None) -> None:
        if self._sample is None:
            (require_width if self.firings is None else self.firings.autoencoder.require_width)(rows.shape[1])
            self._sample = RowSample(rows, 1.0 if self.firings is None else LATENTS_SHARE)
        self._sample.offer(rows, keys, roles)

    def state(self) -> dict[str, np.ndarray]:
        others = (
            {} if self._others is None else {f"other_{name}": x for name, x in self._others.state().items()}
        )
        gathered = self.moments if self.firings is None else self.firings
        return {} if self._sample is None else gathered.state() | self._sample.state() | others

    def absorb(self, state: Mapping[str, np.ndarray]) -> None:
        """Take in the rows behind another's :meth:`state`."""
        if state:
            self._offer(torch.from_numpy(state["rows"]), state["tickets"], state.get("roles"))
            if self.firings is None:
                self.moments.merge(Moments.from_state(state))
            else:
                self.firings.absorb(state)
        if "other_rows" in state:
            self.add_others(
                torch.from_numpy(state["other_rows"]), state["other_tickets"], state["other_roles"]
            )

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
        return torch.empty(0, 0) if self._sample is None else self._sample.draw(n_rows)

    def mixed_sample(self, n_rows: int) -> tuple[Tensor, Tensor]:
        """As :meth:`sample` on the CPU, with the other positions in their true proportion. Also each row's role."""
        return draw_together([each for each in (self._sample, self._others) if each is not None], n_rows)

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
