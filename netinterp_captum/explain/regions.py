"""What each region of a picture adds to the target, read at the hidden layers whose positions lie on it.

A deep network's gradient at the pixels is too noisy to rank regions.
"""

import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage, sparse
from torch import Tensor

from ..base.pictures import place_name
from ..base.tensors import at_least_float32
from ..evaluation.faithfulness import deletion_order
from ..modalities import Images
from ..model.hooks import OperationHook
from ..model.outputs import float_tensors
from ..model.tracing import trace_neuron_axes
from .balanced import InPlaceInSight, balanced, graph_steps
from .case import Case
from .feature_maps import NO_WAY, pull
from .gradients import NoGradient, recording_gradients
from .shares import Shares

N_SAMPLES, SAMPLES_A_PAIR = 10, 4
DELETED = (0.06, 0.56)  # The shares of the regions that the first and the last deletion lack.
DISCOUNT, ROUNDING = 0.75, 1e-4  # A clear gap keeps the order in a ranking by the leading units alone.
MAX_LAYERS = 8  # Every pass keeps their rows and gradients.
SKIPPED = 1 / 3  # The lowest layers are nearly as noisy as the pixels.


def region_places(index: np.ndarray) -> np.ndarray:
    """Each region's place in words, such as "upper left". ``index`` has the region of each pixel."""
    regions = index.reshape(-1, *index.shape[-2:])[0]
    centres = ndimage.center_of_mass(np.ones(regions.shape), regions, range(regions.max() + 1))
    return np.array([place_name(*((np.array(centre) + 0.5) / regions.shape)[::-1]) for centre in centres])


def has_regions(case: Case) -> bool:
    """Whether the example is a picture, and the layer's positions lie on it."""
    return isinstance(case.removal, Images) and case.hook_point.model.facts.patch_grid is not None


def _overlaps(case: Case, grid: tuple[int, ...]) -> sparse.csr_array | None:
    """``(regions, positions)``: the part of each position's cell that is in each region. A class token is in none."""
    boxes = case.removal.boxes(case.example, grid)
    if boxes is None:
        return None
    view = case.removal.outline(case.example, case.features).box
    regions = case.features.index.expand(case.batch.inputs[case.batch.main].shape[1:])[0].cpu().numpy()
    placed = np.flatnonzero(~np.isnan(boxes[:, 0]))

    def cell_of_pixels(axis: int, n_pixels: int) -> tuple[np.ndarray, int]:
        assert view is not None
        centres = view[axis] + (view[axis + 2] - view[axis]) * (np.arange(n_pixels) + 0.5) / n_pixels
        ends = np.unique(boxes[placed, axis + 2])
        return np.searchsorted(ends, centres), len(ends)

    (columns, n_columns), (rows, n_rows) = map(cell_of_pixels, (0, 1), regions.shape[::-1])
    is_read = (rows < n_rows)[:, None] & (columns < n_columns) & (regions >= 0)
    positions = placed[(rows[:, None] * n_columns + columns)[is_read]]
    parts = 1 / np.bincount(positions)[positions]
    return sparse.csr_array((parts, (regions[is_read], positions)), shape=(case.n_features, len(boxes)))


def _bottlenecks(total: Tensor, source: Tensor) -> list[Any]:
    """Autograd's nodes through which every path from the source to the total goes, in order."""
    steps = graph_steps(total.grad_fn, source)
    last_reader = {child: node for node, step in steps.items() for child, _ in step.inputs.values()}
    bottlenecks, unread = [], set[Any]()
    for node, step in steps.items():
        unread -= {child for child, _ in step.inputs.values() if last_reader[child] is node}
        if not unread:
            bottlenecks.append(node)
        unread.add(node)
    return bottlenecks


class _Layer(NamedTuple):
    """A tensor of one picture's pass, and its axis of neurons. That is 0 if it is not known."""

    tensor: Tensor
    axis: int

    def rows(self, values: Tensor | None = None) -> Tensor:
        """``(1, *positions, neurons)``."""
        return at_least_float32((self.tensor if values is None else values).detach().movedim(self.axis, -1))


class _Pass(NamedTuple):
    """The rows and the balanced gradients of the layers that are read, and last of the fit's own."""

    rows: list[Tensor]
    gradients: list[Tensor]
    chosen: dict[int, int]  # Their places among the bottlenecks, and their axes.
    is_bypassed: bool
    unknown: list[str]
    has_flipped: bool


def _is_copy(rows: Tensor, other: Tensor) -> bool:
    starts_alike = torch.equal(*(tensor[(0,) * (tensor.ndim - 1)] for tensor in (rows, other)))
    return starts_alike and torch.equal(rows.flatten(), other.flatten())


def _choose(case: Case, layers: list[_Layer]) -> dict[int, int]:
    """Which to read: no copies, no maps too coarse to tell the regions apart, and none that are off the picture."""
    usable, previous = [], torch.empty(0)
    for index, rows in ((index, layer.rows()) for index, layer in enumerate(layers) if layer.axis):
        grid, is_copy, previous = tuple(rows.shape[1:-1]), _is_copy(rows, previous.to(rows)), rows
        is_fine = len(grid) == 1 or math.prod(grid) >= case.n_features
        if is_fine and not is_copy and case.removal.boxes(case.example, grid) is not None:
            usable.append(index)
    last = max(index for index, layer in enumerate(layers) if layer.axis)
    upper = usable[round(SKIPPED * len(usable)) :] or [last]
    return {index: layers[index].axis for index in upper[:: -math.ceil(len(upper) / MAX_LAYERS)]}


@recording_gradients()
def _run(case: Case, keep: np.ndarray, chosen: dict[int, int] | None = None) -> _Pass:
    """One pass each way. It reads the ``chosen`` bottlenecks up to the fit's layer, such as a residual stream."""
    batch = case.variants(torch.from_numpy(keep[None]))
    pixels = batch.inputs[batch.main].detach().clone().requires_grad_()
    batch = batch.with_inputs({batch.main: pixels})
    made: dict[int, Tensor] = {}
    sites: list[Tensor] = []

    def record(func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not sites and isinstance(result, Tensor | tuple | list):
            made.update((id(tensor), tensor) for tensor in float_tensors(result) if tensor.ndim in (3, 4))

    def keep_site(rows: Tensor) -> Tensor:
        sites.append(rows if case.has_gradient() and rows.requires_grad else rows.detach().requires_grad_())
        return sites[0]

    tracing: AbstractContextManager[Any] = nullcontext({}) if chosen else trace_neuron_axes()
    with tracing as axes, OperationHook(record), InPlaceInSight():
        output = case.hook_point.run(batch, keep_site)
        total = case.target.value(output, batch).sum()
    if not total.requires_grad:
        raise NoGradient(NO_WAY)
    site = _Layer(sites[0], -1)
    source = site.tensor if site.tensor.is_leaf else pixels
    bottlenecks = _bottlenecks(total, source)
    layers = [_Layer(pixels, 1)] if source is pixels else []
    outputs_of = defaultdict(list)
    for tensor in made.values():
        outputs_of[tensor.grad_fn].append(tensor)
    for outputs in (outputs_of[node] for node in bottlenecks):
        if len(outputs) == 1 and len(outputs[0]) == 1:
            layers.append(_Layer(outputs[0], axes.get(outputs[0]) or 0))
    is_bypassed = source is pixels and site.tensor.grad_fn not in bottlenecks
    if not is_bypassed:
        layers.append(site)
    chosen = chosen or _choose(case, layers)
    layers = [*(_Layer(layers[index].tensor, axis) for index, axis in chosen.items()), site]
    with balanced(total, source) as unknown:
        gradients = pull(total, [layer.tensor for layer in layers])
    case.meter.forward += 1
    case.meter.backward += 1
    return _Pass(
        [layer.rows() for layer in layers],
        [layer.rows(gradient) for layer, gradient in zip(layers, gradients, strict=True)],
        chosen,
        is_bypassed,
        unknown or [],
        bool((case.target.decision(output, batch) != case.decision).any()),
    )


class RegionPasses:
    """The picture, copies that lack half of its regions, and then copies that lack more and more of the leading ones.

    A network that loses its best evidence turns to the next best, which the intact picture does not show. So a
    region is scored on a copy without the regions that rank before it. The deletions end when the decision flips.

    Attributes:
        keep: ``(passes, regions)``: the regions that each copy has. The first is the intact picture.
        scores: ``(regions,)``: what each adds to the target.
    """

    def __init__(self, case: Case, seed: int, n_samples: int | None = None) -> None:
        n_samples = N_SAMPLES if n_samples is None else n_samples
        self.case, self._overlaps = case, cache(partial(_overlaps, case))
        self.keep = np.ones((1, case.n_features), bool)
        self.passes = [_run(case, self.keep[0])]
        rng = np.random.default_rng(seed)
        for _ in range(max(1, n_samples // SAMPLES_A_PAIR)):  # So every region is blank equally often.
            half = rng.permutation(case.n_features) % 2 == 0
            self._add(half)
            self._add(~half)
        first, last = np.sqrt(DELETED)
        fractions = np.linspace(first, last, max(0, n_samples - len(self.passes))) ** 2
        self.scores = case.target.direction * self._delete_in_turn(np.ceil(case.n_features * fractions))

    def _add(self, keep: np.ndarray) -> None:
        self.keep = np.vstack([self.keep, keep])
        self.passes.append(_run(self.case, keep, self.passes[0].chosen))

    def _delete_in_turn(self, counts: np.ndarray) -> np.ndarray:
        """How far each region upholds the decision. Later scores are scaled to stay below those of deleted regions."""
        scores, keep = self._support(latest=0), self.keep[0].copy()
        for count in np.unique(counts).astype(int):
            leaders = deletion_order(scores)[:count]
            leaders = leaders[scores[leaders] > 0]
            if not keep[leaders].any():
                break
            keep[leaders] = False
            self._add(keep)
            later, least = self._support(latest=-1)[keep], scores[leaders[-1]]
            if later.max(initial=0) > least * (1 + ROUNDING):
                later[later > 0] *= DISCOUNT * least / later.max()
            scores[keep] = later
            if self.passes[-1].has_flipped:
                break
        return scores

    def _support(self, latest: int) -> np.ndarray:
        """Gradient times activation, as a mean over the layers. The ``latest`` pass weighs as much as the others."""
        weights = np.ones(len(self.passes))
        weights[latest] += len(weights)
        layers = (self._layer(index, weights) for index in range(len(self.passes[0].chosen)))
        scores = [self._by_region((rows * slopes).sum(-1, True), weights)[0] for rows, slopes in layers]
        return np.asarray(self.case.target.direction * np.mean(scores, 0))

    @property
    def unknown(self) -> list[str]:
        """The operations for which the balanced gradient has no rule."""
        return sorted({name for run in self.passes for name in run.unknown})

    def _layer(self, index: int, weights: np.ndarray) -> tuple[Tensor, Tensor]:
        """``(passes, *positions, neurons)``: a layer's rows and gradients. A map's passes share their mean one."""
        rows = torch.cat([run.rows[index] for run in self.passes])
        gradients = torch.cat([run.gradients[index] for run in self.passes])
        if rows.ndim == 4:
            gradients = torch.tensordot(rows.new_tensor(weights / weights.sum()), gradients, 1)
        return rows, gradients.expand_as(rows)

    def _by_region(self, values: Tensor, weights: np.ndarray, from_blank: bool = True) -> np.ndarray:
        """``(maps, regions)`` from ``(passes, *positions, maps)``: the weighted mean where a region is kept.

        A map's mean where it is blank is taken off. Attention fills a blank token from the others, so a token
        has no such baseline.
        """
        overlaps = self._overlaps(tuple(values.shape[1:-1]))
        if overlaps is None:
            return np.zeros((values.shape[-1], self.case.n_features))
        factors = self.keep * weights[:, None] / (weights @ self.keep)
        if from_blank and values.ndim == 4:
            factors = factors - ~self.keep / (~self.keep).sum(0)
        pooled = [overlaps @ cells for cells in values.flatten(1, -2).cpu().double().numpy()]
        return np.einsum("pr,prm->mr", factors, pooled)

    def by_unit(self) -> tuple[np.ndarray, np.ndarray]:
        """The units' shares in the intact picture, and their parts of the regions' ``scores``, ``(units, regions)``.

        A unit's part is its share at the region's positions. The layers below know better which region the layer's
        positions drew on, so what their score differs by is divided in proportion to the sizes of the shares there.
        """
        weights = np.ones(len(self.passes))
        dictionary, (rows, gradients) = self.case.fit.units.dictionary, self._layer(-1, weights)
        shares = Shares.at(dictionary, rows, gradients)
        intact = Shares.at(
            dictionary, rows[:1], self.passes[0].gradients[-1], shares.codes[torch.tensor([0])]
        )
        cells = torch.cat([shares.units, shares.remainder[..., None]], -1)
        maps = self._by_region(cells, weights)
        if not self.passes[0].is_bypassed:
            sizes = self._by_region(cells.abs(), weights, from_blank=False)
            # After the last block only the class token has shares.
            overall = cells.abs().flatten(0, -2).sum(0).cpu().double().numpy()
            sizes = np.where(sizes.any(0), sizes, overall[:, None])
            maps += (self.scores - maps.sum(0)) * sizes / sizes.sum(0).clip(min=np.finfo(float).tiny)
        return intact.totals[0].cpu().double().numpy(), maps[:-1]
