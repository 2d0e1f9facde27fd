"""Each unit's share in the output: by gradient, conductance, ablation or its ledger."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import at_least_float32, stack_padded
from ..data.batch import Batch
from ..dictionary import Dictionary
from ..model.reader import Reader
from ..model.tap import Tap
from .ablation import ablation_drops, layer_baseline
from .accounts import accounts
from .gradients import conductance, layer_gradients
from .targets import Readout

METHODS = ("gradient", "conductance", "ablation", "code")
GLANCES = 4
GRAINS = ("example", "position", "neuron")


@dataclass(frozen=True, eq=False)
class Attribution:
    """Results are ``(batch, units)``, or ``(batch, *positions, units)`` if ``by_position``.

    The model sees at most ``max_rows`` rows a call. ``counts`` says, from the rows, where a unit's gradient counts.
    """

    reader: Reader
    dictionary: Dictionary
    readout: Readout
    by_position: bool = False
    max_rows: int = 32
    show_progress: bool = False
    counts: Callable[[Tensor], Tensor] | None = None

    @property
    def tap(self) -> Tap:
        return self.reader.tap

    def ledger(self, batch: Batch, n_steps: int = 50) -> tuple[Tensor, Tensor]:
        """The shares of ``explain``, and its deltas."""
        found = [
            each
            for part in batch.split(self.max_rows)
            for each in accounts(self.reader, self.dictionary, part, self.readout, n_steps, self.max_rows)
        ]
        shares = stack_padded([self._summed(each.shares[None]) for each in found])
        return shares, shares.new_tensor([each.delta for each in found])

    def code(self, batch: Batch) -> Tensor:
        return self.ledger(batch)[0]

    def glance(self, batch: Batch) -> Tensor:
        """The ledger's shares from a few fixed steps, which serves for a mean over examples."""
        rows = at_least_float32(self.tap.read(batch)[0])
        offset = self.dictionary.encode(rows).offset
        points = (torch.lerp(offset, rows, (step + 0.5) / GLANCES) for step in range(GLANCES))
        gradients = [layer_gradients(self.tap, batch, self.readout, each)[1] for each in points]
        return self._shares(rows, torch.stack(gradients).mean(0))

    def gradient(self, batch: Batch) -> Tensor:
        parts = batch.split(self.max_rows)
        return stack_padded([self._shares(*layer_gradients(self.tap, part, self.readout)) for part in parts])

    def conductance(self, batch: Batch, baseline: Batch, n_steps: int) -> tuple[Tensor, Tensor]:
        """Also the convergence delta: all neurons' total, less the output's change from the baseline.

        Conductance belongs to neurons, so the dictionary must be one of groups of them.
        """
        if n_steps < 1:
            raise ValueError(f"n_steps must be at least 1, not {n_steps}.")
        shares, deltas = [], []
        for part, start in zip(batch.split(self.max_rows), baseline.split(self.max_rows), strict=True):
            cells = conductance(self.tap, part, start, self.readout, n_steps, self.max_rows)
            with torch.no_grad():
                at_end, at_start = (self.readout(self.tap.model(x), x).to(cells) for x in (part, start))
            shares.append(self._shares(cells, cells.new_ones(())))
            deltas.append(cells.flatten(1).sum(1) - (at_end - at_start))
        return stack_padded(shares), torch.cat(deltas)

    def ablation(self, batch: Batch, baselines: Any = None) -> Tensor:
        parts = batch.split(self.max_rows)
        if getattr(baselines, "ndim", 0) > 1 or isinstance(baselines, tuple):
            starts: Iterable[Tensor] = self._baseline(baselines, batch).split(self.max_rows)
        else:
            starts = (self._baseline(baselines, part) for part in parts)
        return stack_padded(
            [
                ablation_drops(
                    self.tap,
                    part,
                    self.readout,
                    self.dictionary,
                    tuple(start.shape[1:-1]) if self.by_position else (),
                    None if baselines is None else start,
                    self.max_rows,
                    self.show_progress,
                )
                for part, start in zip(parts, starts, strict=True)
            ]
        )

    def _baseline(self, baselines: Any, batch: Batch) -> Tensor:
        return layer_baseline(baselines, self.tap.layout, self.tap.read(batch)[0])

    def _shares(self, values: Tensor, gradient: Tensor) -> Tensor:
        shares = self.dictionary.shares(values, gradient)
        return self._summed(shares if self.counts is None else shares.where(self.counts(values), 0))

    def _summed(self, shares: Tensor) -> Tensor:
        return shares if self.by_position else shares[:, None].flatten(1, -2).sum(1)
