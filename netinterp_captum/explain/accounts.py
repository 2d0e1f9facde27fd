"""Shares that add up: the output's gradient, integrated from the layer's offset to its real rows."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise

import torch
from torch import Tensor

from ..base.roles import PADDING
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..dictionary import Codes, Dictionary
from ..model.reader import Reader
from .gradients import layer_gradients
from .targets import Readout

FIRST_PANELS, SPLITS_A_ROUND = 4, 2
MIN_STEPS = 2 * FIRST_PANELS + 1
TOLERANCE = 0.01  # of the output's change


@dataclass(frozen=True, eq=False)
class Account:
    """One example's ``output = base + shares.sum() + remainder``, but for the error of the integral.

    ``shares`` and ``codes`` are ``(*positions, units)``. ``latents`` are the latents' codes, and ``latent_shares``
    has a share for each of their slots.
    """

    output: float
    base: float
    shares: Tensor
    remainder: float
    codes: Tensor
    latents: Codes
    latent_shares: Tensor

    @property
    def delta(self) -> float:
        return self.base + float(self.shares.sum()) + self.remainder - self.output


@dataclass(frozen=True)
class _Point:
    value: float
    slope: float
    shares: Tensor


@dataclass(eq=False)
class _Path:
    """Simpson's rule on panels. The output is known at their ends, so each panel's error is known exactly."""

    edges: list[Fraction] = field(
        default_factory=lambda: [Fraction(i, FIRST_PANELS) for i in range(FIRST_PANELS + 1)]
    )
    points: dict[Fraction, _Point] = field(default_factory=dict)

    @staticmethod
    def _nodes(start: Fraction, end: Fraction) -> list[tuple[Fraction, float]]:
        sixth = float(end - start) / 6
        return [(start, sixth), ((start + end) / 2, 4 * sixth), (end, sixth)]

    def nodes(self) -> list[tuple[Fraction, float]]:
        return [node for panel in pairwise(self.edges) for node in self._nodes(*panel)]

    def missing(self) -> list[Fraction]:
        return sorted({alpha for alpha, _ in self.nodes()} - set(self.points))

    @property
    def ends(self) -> tuple[float, float]:
        return self.points[Fraction(0)].value, self.points[Fraction(1)].value

    def _error(self, panel: tuple[Fraction, Fraction]) -> float:
        rise = self.points[panel[1]].value - self.points[panel[0]].value
        return abs(sum(weight * self.points[alpha].slope for alpha, weight in self._nodes(*panel)) - rise)

    def refine(self, max_steps: int) -> None:
        """Halve the worst panels, unless the errors are small enough or the steps are spent."""
        panels = sorted(pairwise(self.edges), key=self._error, reverse=True)
        excess = sum(map(self._error, panels)) - TOLERANCE * abs(self.ends[1] - self.ends[0])
        excess -= 1e-6 * max(map(abs, self.ends))  # Rounding, which no step removes.
        for panel in panels[: min(SPLITS_A_ROUND, (max_steps - len(self.points)) // 4)]:
            if excess > 0:
                self.edges = sorted([*self.edges, (panel[0] + panel[1]) / 2])
                excess -= self._error(panel)


def accounts(
    reader: Reader, dictionary: Dictionary, batch: Batch, readout: Readout, n_steps: int, max_rows: int
) -> list[Account]:
    """Each example takes as many steps as it needs, up to ``n_steps``. Its result is its own, in any batch."""
    if n_steps < MIN_STEPS:
        raise ValueError(f"n_steps must be at least {MIN_STEPS} for a ledger, not {n_steps}.")
    values, own = reader.tap.read(batch)
    rows = at_least_float32(values)
    live = torch.from_numpy(reader.roles(batch, values, own) != PADDING).to(rows.device)[..., None]
    codes = dictionary.encode(rows)
    codes = replace(codes, values=codes.values.where(live, 0))
    paths = [_Path() for _ in range(len(batch))]

    def visit(stops: list[tuple[int, Fraction]]) -> None:
        chosen = torch.tensor([example for example, _ in stops])
        alphas = rows.new_tensor([float(alpha) for _, alpha in stops]).view(-1, *[1] * (rows.ndim - 1))
        start, end, outputs = codes.offset[chosen], rows[chosen], []

        def noted(output: object, part: Batch) -> Tensor:
            outputs.append(readout(output, part))
            return outputs[0]

        gradient = layer_gradients(reader.tap, batch.take(chosen), noted, torch.lerp(start, end, alphas))[1]
        slopes = ((end - start) * gradient).flatten(1).sum(1).tolist()
        shares = dictionary.latent_shares(codes[chosen], gradient).where(live[chosen], 0)
        for (example, alpha), *point in zip(stops, outputs[0].tolist(), slopes, shares, strict=True):
            paths[example].points[alpha] = _Point(*point)

    while todo := [(example, alpha) for example, path in enumerate(paths) for alpha in path.missing()]:
        for first in range(0, len(todo), max_rows):
            visit(todo[first : first + max_rows])
        for path in paths:
            path.refine(n_steps)

    def account(path: _Path, latents: Codes) -> Account:
        nodes = [(path.points[alpha], weight) for alpha, weight in path.nodes()]
        by_slot = sum((weight * point.shares for point, weight in nodes), torch.zeros_like(latents.values))
        shares = dictionary.by_unit(latents, by_slot)
        remainder = sum(weight * point.slope for point, weight in nodes) - float(shares.sum())
        return Account(
            path.ends[1], path.ends[0], shares, remainder, dictionary.by_unit(latents), latents, by_slot
        )

    return [account(path, codes[example]) for example, path in enumerate(paths)]
