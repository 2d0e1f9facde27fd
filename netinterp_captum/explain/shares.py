"""The one estimator of shares: each latent's part of a row, times the target's gradient at that row.

The gradient is taken at one point, or integrated from the layer's offset to its real rows so that the shares add up.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.errors import require_choice
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..dictionary import Codes, Dictionary
from ..model.hook_point import Edit
from ..model.reader import Reader
from ..model.replay import Replay, Replayer
from .gradients import differentiate
from .targets import ValueFunction

FIRST_PANELS, SPLITS_A_ROUND = 2, 2
FEW_WEIGHTS = 2**22  # A smaller model starts with twice the panels, which take it no longer.
TOLERANCE = 0.01  # of the output's change, for the error of the whole integral
STEP_TOLERANCE = 0.04  # of the output's range, for the steps' errors before they cancel
ROUNDING = 1e-6  # of the output, which no further step removes


@dataclass(frozen=True, eq=False)
class Shares:
    """What each latent adds to a target, at each position of each example.

    Attributes:
        codes: The latents that fired, ``(batch, *positions, slots)``.
        latents: ``(batch, *positions, slots)``: the share of the latent in each of those slots.
        whole: ``(batch, *positions)``: the share of the whole row, from its offset.
        output, base: ``(batch,)``: the target's value, and that with the layer at its offset. NaN if not measured.
    """

    dictionary: Dictionary
    codes: Codes
    latents: Tensor
    whole: Tensor
    output: Tensor
    base: Tensor

    @classmethod
    def at(
        cls, dictionary: Dictionary, rows: Tensor, gradient: Tensor, codes: Codes | None = None
    ) -> "Shares":
        """The shares for a gradient in hand, as a differentiable function of the rows."""
        codes = dictionary.encode(rows) if codes is None else codes
        whole, unknown = ((rows - codes.offset) * gradient).sum(-1), rows.new_full(rows.shape[:1], torch.nan)
        return cls(dictionary, codes, dictionary.latent_shares(codes, gradient), whole, unknown, unknown)

    def first_positions(self, count: int) -> "Shares":
        """Of a sequence, only the first ``count`` positions."""
        codes = Codes(*(part[:, :count] for part in vars(self.codes).values()))
        return replace(self, codes=codes, latents=self.latents[:, :count], whole=self.whole[:, :count])

    @cached_property
    def units(self) -> Tensor:
        """``(batch, *positions, units)``."""
        return self.dictionary.by_unit(self.codes, self.latents)

    @property
    def totals(self) -> Tensor:
        """``(batch, units)``."""
        return self.units[:, None].flatten(1, -2).sum(1)

    @cached_property
    def remainder(self) -> Tensor:
        """``(batch, *positions)``: the share of what no unit holds."""
        return self.whole - self.units.sum(-1)

    @property
    def delta(self) -> Tensor:
        """``(batch,)``: the error of the integral."""
        return self.whole.reshape(len(self.whole), -1).sum(1) - (self.output - self.base)


class _Point(NamedTuple):
    """One example at one point of its path. ``slope`` is the sum of ``whole``."""

    value: float
    slope: float
    latents: Tensor
    whole: Tensor


@dataclass(eq=False)
class _Simpson:
    """Simpson's rule on panels from 0 to 1. The target is known at every point, so each step's error is too."""

    edges: list[float]
    points: dict[float, _Point] = field(default_factory=dict)

    @staticmethod
    def _weights(start: float, end: float) -> list[tuple[float, float]]:
        sixth = (end - start) / 6
        return [(start, sixth), ((start + end) / 2, 4 * sixth), (end, sixth)]

    def weights(self) -> list[tuple[float, float]]:
        return [node for panel in pairwise(self.edges) for node in self._weights(*panel)]

    def missing(self) -> list[float]:
        return sorted({alpha for alpha, _ in self.weights()} - set(self.points))

    def _errors(self, panel: tuple[float, float]) -> np.ndarray:
        """By how much the parabola through a panel's three slopes misses the target's rise over each half."""
        values, slopes = np.array([self.points[alpha][:2] for alpha, _ in self._weights(*panel)]).T
        return np.array([[5, 8, -1], [-1, 8, 5]]) @ slopes * (panel[1] - panel[0]) / 24 - np.diff(values)

    def refine(self, max_steps: int) -> None:
        """Halve the worst panels, unless the errors are small enough or the steps are spent."""
        errors = {panel: self._errors(panel) for panel in pairwise(self.edges)}
        sizes = {panel: abs(halves).sum() for panel, halves in errors.items()}
        values = np.array([point.value for point in self.points.values()])
        excess = max(
            abs(np.sum(list(errors.values()))) - TOLERANCE * abs(self.points[1].value - self.points[0].value),
            sum(sizes.values()) - STEP_TOLERANCE * np.ptp(values),
        )
        worst = sorted(sizes, key=sizes.__getitem__, reverse=True)
        for panel in worst[: min(SPLITS_A_ROUND, (max_steps - len(self.points)) // 4)]:
            if excess > ROUNDING * abs(values).max():
                self.edges = sorted([*self.edges, sum(panel) / 2])
                excess -= sizes[panel]

    def integral(self, part: str) -> Tensor:
        return sum(weight * getattr(self.points[alpha], part) for alpha, weight in self.weights())  # type: ignore


Stop = tuple[int, float]  # An example, and its fraction of the way from the offset.


def _calls(stops: Mapping[Stop, list[int]], max_rows: int) -> Iterator[list[Stop]]:
    """The stops of each call of the model. They serve equally many targets, so no backward pass has an idle row."""
    for n_targets in sorted(set(map(len, stops.values()))):
        alike = [stop for stop, targets in stops.items() if len(targets) == n_targets]
        for first in range(0, len(alike), max_rows):
            yield alike[first : first + max_rows]


@torch.inference_mode(False)
@torch.no_grad()
def shares_of_targets(
    reader: Reader,
    dictionary: Dictionary,
    batch: Batch,
    value: ValueFunction,
    n_targets: int,
    *,
    gradient: str = "plain",
    path: str = "integrated",
    n_steps: int = 50,
    max_rows: int = 32,
    replay: Replay | None = None,
) -> list[Shares]:
    """A batch's shares in each column of ``value``. The targets share the forward passes.

    The modules below the layer run once, and the examples' steps share the model's calls.

    Args:
        gradient: ``"plain"`` or ``"balanced"``.
        path: ``"point"`` takes the gradient at the real rows. With ``"integrated"``, each example takes as many
            steps as it needs for each target, up to ``n_steps``, whatever else is in the batch.
        replay: The batch's, if it has run already.
    """
    require_choice("gradient", gradient, ("plain", "balanced"))
    require_choice("path", path, ("point", "integrated"))
    if n_steps < 3:
        raise ValueError(f"n_steps must be at least 3 for a ledger, not {n_steps}.")
    replay = replay or Replayer(reader.hook_point).start(batch)[-1]
    rows = at_least_float32(replay.activations)
    codes = dictionary.encode(rows)
    is_padding = ~reader.not_padding(batch, replay.activations, replay.mask)
    codes = replace(codes, values=codes.values.masked_fill(is_padding[..., None], 0))

    def shares_at(stops: list[Stop], targets: list[list[int]]) -> Iterator[Shares]:
        """For each stop's first target, then for each one's second, and so on."""
        examples = torch.tensor([example for example, _ in stops])
        fractions = rows.new_tensor([alpha for _, alpha in stops]).view(-1, *[1] * (rows.ndim - 1))

        def run(edit: Edit) -> Tensor:
            values = value(replay(edit, examples), batch.take(examples)).reshape(len(stops), n_targets)
            return values.gather(1, torch.tensor(targets, device=values.device))

        between = torch.lerp(codes.offset[examples], rows[examples], fractions)
        values, _, gradient_of = differentiate(reader.hook_point, run, gradient, at=between)
        for column, outputs in enumerate(values.T):
            shares = Shares.at(dictionary, rows[examples], gradient_of(column), codes[examples])
            # A gradient at padding may be NaN.
            latents = shares.latents.masked_fill(is_padding[examples][..., None], 0)
            yield replace(shares, latents=latents, output=outputs.to(rows))

    examples, targets = range(len(batch)), range(n_targets)
    if path == "point":
        return list(shares_at([(example, 1.0) for example in examples], [list(targets)] * len(batch)))

    n_panels = 2 * FIRST_PANELS if reader.hook_point.model.n_weights < FEW_WEIGHTS else FIRST_PANELS
    edges = np.linspace(0, 1, 1 + min(n_panels, (n_steps - 1) // 2)).tolist()
    paths = {key: _Simpson(edges) for key in product(examples, targets)}
    while any(rule.missing() for rule in paths.values()):
        waiting = defaultdict(list)
        for (example, target), rule in paths.items():
            for alpha in rule.missing():
                waiting[example, alpha].append(target)
        for stops in _calls(waiting, max_rows):
            for column, shares in enumerate(shares_at(stops, [waiting[stop] for stop in stops])):
                slopes = shares.whole.reshape(len(stops), -1).sum(1).tolist()
                points = map(_Point, shares.output.tolist(), slopes, shares.latents, shares.whole)
                for (example, alpha), point in zip(stops, points, strict=True):
                    paths[example, waiting[example, alpha][column]].points[alpha] = point
        for rule in paths.values():
            rule.refine(n_steps)

    def integrated(rules: list[_Simpson]) -> Shares:
        latents, whole = (
            torch.stack([rule.integral(part) for rule in rules]) for part in ("latents", "whole")
        )
        ends = rows.new_tensor([[rule.points[end].value for rule in rules] for end in (1, 0)])
        return Shares(dictionary, codes, latents, whole, *ends)

    return [integrated([paths[example, target] for example in examples]) for target in targets]


def estimate_shares(
    reader: Reader, dictionary: Dictionary, batch: Batch, value: ValueFunction, **options: Any
) -> Shares:
    """:func:`shares_of_targets` for one target."""
    return shares_of_targets(reader, dictionary, batch, value, 1, **options)[0]
