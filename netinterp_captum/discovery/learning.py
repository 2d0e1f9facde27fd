"""Dictionary learning: rounds that code a sample of rows, and then solve for the directions by least squares."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base.tensors import unit_length
from ..dictionary.offsets import Offsets
from ..dictionary.pursuit import PursuitCoder, weighted_length
from ..units.scores import Scorer
from .activations import Activations
from .emphasis import find_emphasis
from .kinds import find_offsets

SAMPLE_VALUES, BLOCK_ROWS, ROWS_FOR_STATISTICS = 2**26, 1024, 2048
SHORT_ROW, FAR, LONG_ROW = 0.05, 0.5, 8  # of the median length
MEDIAN_STEPS = 5
SPARSE = 0.75  # A layer is sparse if at least this share of its values is exactly 0.
MAX_NEURON_LATENTS = 4096
PULL = 0.2  # The weight of a direction's last value, in rows. It holds a latent that few rows use.
ANCHOR = 0.1  # The weight of a unit's starting direction, as a share of the rows that use it.


def _robust(offsets: Offsets, rows: Tensor) -> Offsets:
    """A few very long rows, as vision transformers have, pull the mean away from all the others.

    The geometric median then takes its place as the offset.
    """
    rows, mean = rows[offsets.kinds(rows) == 0], offsets.means[0]
    median = mean
    for _ in range(MEDIAN_STEPS):
        distances = (rows - median).norm(dim=1)
        weights = 1 / distances.clamp(min=SHORT_ROW * float(distances.mean()) or 1.0)
        median = weights @ rows / weights.sum()
    is_far = (
        torch.dist(median, mean) > FAR * distances.median()
        and distances.max() > LONG_ROW * distances.median()
    )
    return offsets.with_origin(median) if is_far else offsets


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Shuffled rows of every role, from the examples that are not held out.

    Attributes:
        deviations: ``(rows, neurons)``: each row less its offset.
        weights: ``(rows, 1)``: the factor by which each row counts. It gives rows equal lengths, except in a sparse
            layer, where the long rows are the ones that hold something.
        ordinary: ``(rows,)``: true where a row is of the ordinary kind.
        scores: ``(rows, units)``.
        neurons: In a sparse layer, the neurons that serve as latents. Else empty.
    """

    deviations: Tensor
    weights: Tensor
    ordinary: Tensor
    scores: Tensor
    offsets: Offsets
    emphasis: Tensor
    min_length: float
    neurons: Tensor

    @classmethod
    def draw(
        cls,
        activations: Activations,
        scorer: Scorer,
        like: PursuitCoder | None = None,
        emphasised: bool = True,
    ) -> "TrainingRows":
        """With ``like``, the offsets and the emphasis are that coder's."""
        rows, roles = activations.mixed_sample(SAMPLE_VALUES // activations.moments.n_neurons, held_out=False)
        scores = torch.cat([scorer(block) for block in rows.split(BLOCK_ROWS)])
        is_sparse = rows.count_nonzero() <= (1 - SPARSE) * rows.numel() and rows.min() == 0
        neurons = torch.zeros(0, dtype=torch.long)
        if like is not None:
            offsets = Offsets(*(part.cpu() for part in like.offsets.buffers()))
        elif is_sparse:
            offsets = Offsets.single(rows.mean(0)).with_origin(torch.zeros_like(rows[0]))
            neurons = (
                rows.norm(dim=0).argsort(descending=True, stable=True)[:MAX_NEURON_LATENTS].sort().values
            )
        else:
            offsets = _robust(find_offsets(rows, roles), rows[:ROWS_FOR_STATISTICS])
        kinds = torch.cat([offsets.kinds(block) for block in rows.split(BLOCK_ROWS)])
        for block, block_kinds in zip(rows.split(BLOCK_ROWS), kinds.split(BLOCK_ROWS), strict=True):
            block -= offsets.origins[block_kinds]
        gradients = activations.gradients() if emphasised and like is None and not is_sparse else ()
        emphasis = (
            find_emphasis(gradients, unit_length(rows[:ROWS_FOR_STATISTICS]))
            if like is None
            else like.emphasis.cpu()
        )
        peak = float(rows[:BLOCK_ROWS].abs().max()) or 1.0  # Dividing by it keeps squares finite.
        lengths = peak * torch.cat(
            [weighted_length(block / peak, emphasis) for block in rows.split(BLOCK_ROWS)]
        )
        min_length = SHORT_ROW * float(lengths[lengths > 0].median()) if lengths.any() else 1.0
        if is_sparse:
            lengths = peak * (lengths / peak).square().mean().sqrt().expand_as(lengths)
        return cls(
            rows,
            1 / lengths.clamp(min=min_length),
            kinds == 0,
            scores,
            offsets,
            emphasis,
            min_length,
            neurons,
        )

    def __len__(self) -> int:
        return len(self.deviations)

    def first(self, count: int) -> "TrainingRows":
        columns = ("deviations", "weights", "ordinary", "scores")
        return replace(self, **{name: getattr(self, name)[:count] for name in columns})

    def shifted(self, shift: Tensor) -> "TrainingRows":
        """With the ordinary rows' offset moved by ``shift``."""
        offsets = self.offsets.with_origin(self.offsets.origins[0] + shift)
        return replace(self, deviations=self.deviations - self.ordinary[:, None] * shift, offsets=offsets)

    def coder(self, directions: Tensor, n_active: int, neurons: Tensor | None = None) -> PursuitCoder:
        offsets = copy.deepcopy(self.offsets)  # The coder may move to the model's device, and the rows stay.
        return PursuitCoder(directions, offsets, self.emphasis, self.min_length, n_active, neurons)

    def unit_directions(self, n_rivals: int) -> Tensor:
        """``(units, neurons)``: the mean direction of the ordinary rows that score highest on each unit."""
        scores = self.scores.where(self.ordinary[:, None], -torch.inf)
        count = int(self.ordinary.sum())
        top = scores.topk(max(1, min(count // 4, 2 * count // n_rivals)), dim=0).indices.T
        sums = functional.embedding_bag(
            top, self.deviations, per_sample_weights=self.weights[top, 0], mode="sum"
        )
        return unit_length(sums)

    def seed_directions(self, count: int) -> Tensor:
        """Up to ``count`` directions of rows, which are drawn in proportion to their weighted squared lengths.

        A row that repeats an earlier one, as a plain background does, comes after all the others.
        """
        energy = (self.deviations.norm(dim=1) * self.weights[:, 0]).square()
        draws = torch.Generator().manual_seed(0)
        luck = torch.empty_like(energy).exponential_(generator=draws)
        probe = torch.randn(self.deviations.shape[1], generator=draws, dtype=energy.dtype)
        shadows = torch.cat([(block * probe).sum(1) for block in self.deviations.split(BLOCK_ROWS)])
        is_repeat = np.ones(len(self), bool)
        is_repeat[np.unique(shadows.numpy(), return_index=True)[1]] = False
        order = np.lexsort(((luck / energy).numpy(), is_repeat, (energy == 0).numpy()))
        chosen = torch.from_numpy(order[: min(count, int(energy.count_nonzero()))])
        return unit_length(self.deviations[chosen.sort().values])

    def error(self, coder: PursuitCoder) -> float:
        rows = self.deviations[:ROWS_FOR_STATISTICS]
        left = rows - coder.combine(*coder.code_deviations(rows))
        return float(weighted_length(left, self.emphasis).square().sum())


def sums_by_latent(indices: Tensor, values: Tensor, rows: Tensor, n_latents: int) -> Tensor:
    """``codes.T @ rows``, where the codes ``(rows, latents)`` are given as indices and values."""
    latents, order = indices.flatten().sort(stable=True)
    starts = torch.searchsorted(latents, torch.arange(n_latents))
    weights = values.flatten()[order]
    return functional.embedding_bag(
        order // indices.shape[1], rows, starts, per_sample_weights=weights, mode="sum"
    )


def _products(indices: Tensor, values: Tensor, n_latents: int) -> Tensor:
    """``codes.T @ codes``."""
    products = values.new_zeros(n_latents**2)
    for some, amounts in zip(indices.split(8 * BLOCK_ROWS), values.split(8 * BLOCK_ROWS), strict=True):
        cells = some[:, :, None] * n_latents + some[:, None]
        products.index_add_(0, cells.flatten(), (amounts[:, :, None] * amounts[:, None]).flatten())
    return products.view(n_latents, n_latents)


@dataclass(frozen=True, eq=False)
class Learned:
    """Directions, the rows with the offset that goes with them, and those rows' codes in the last round."""

    directions: Tensor
    rows: TrainingRows
    indices: Tensor
    values: Tensor


def learn_directions(
    rows: TrainingRows,
    start: Tensor,
    schedule: Sequence[int],
    *,
    neurons: Tensor | None = None,
    n_free: int | None = None,
    anchored: bool = False,
    moves_offset: bool = False,
) -> Learned:
    """One round for each number of active latents in ``schedule``. A round with 1 is a step of spherical k-means.

    Args:
        n_free: Only the first so many directions move. The others, and the ``neurons``, compete for the rows.
        anchored: Pull each direction towards its start, so that it stays the unit that it was.
        moves_offset: Learn the ordinary rows' offset too, as one more direction whose code never varies.
    """
    directions, n_free = start, len(start) if n_free is None else n_free
    for n_active in schedule:
        coder = rows.coder(directions, n_active, neurons)
        indices, values = coder.code_deviations(rows.deviations)
        free, amounts = indices.where(indices < n_free, 0), values * (indices < n_free) * rows.weights
        targets = rows.deviations
        if coder.n_latents > n_free:
            targets = coder.combine(indices, values * (indices >= n_free)).neg_().add_(targets)
        prior = (start if anchored else directions)[:n_free]
        if moves_offset:
            typical = rows.min_length / SHORT_ROW
            free = functional.pad(free, (0, 1), value=n_free)
            amounts = torch.cat([amounts, typical * rows.weights * rows.ordinary[:, None]], 1)
            prior = functional.pad(prior, (0, 0, 0, 1))
        products = _products(free, amounts, len(prior))
        pull = products.new_full((len(prior),), PULL)
        pull[:n_free] += (ANCHOR if anchored else 1e-4) * products.diagonal()[:n_free]
        products.diagonal().add_(pull)
        sums = sums_by_latent(free, amounts * rows.weights, targets, len(prior)) + pull[:, None] * prior
        solved = torch.cholesky_solve(sums, torch.linalg.cholesky(products))
        directions = torch.cat([unit_length(solved[:n_free]), start[n_free:]])
        if moves_offset:
            rows = rows.shifted(typical * solved[-1])
    return Learned(directions, rows, indices, values)
