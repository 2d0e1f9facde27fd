"""The sample of rows from which a dictionary is learned, less their offsets and weighted by their lengths."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...base.tensors import unit_length
from ...dictionary.offsets import Offsets
from ...dictionary.pursuit import PursuitCoder, weighted_length
from ...units.scores import Scorer
from ..activations import Activations
from ..special_positions import find_offsets
from .emphasis import find_emphasis
from .settings import SETTINGS

SAMPLE_VALUES, BLOCK_ROWS, ROWS_FOR_STATISTICS = 2**26, 1024, 2048
MEDIAN_STEPS = 5


def _robust_offsets(offsets: Offsets, rows: Tensor) -> Offsets:
    """A few very long rows, as vision transformers have, pull the mean away from all the others.

    The geometric median then takes its place as the offset.
    """
    rows, mean = rows[offsets.kinds(rows) == 0], offsets.means[0]
    median = mean
    for _ in range(MEDIAN_STEPS):
        distances = (rows - median).norm(dim=1)
        weights = 1 / distances.clamp(min=SETTINGS.short_row * float(distances.mean()) or 1.0)
        median = weights @ rows / weights.sum()
    is_far = torch.dist(median, mean) > SETTINGS.far_mean * distances.median()
    has_long_rows = distances.max() > SETTINGS.long_row * distances.median()
    return offsets.with_origin(median) if is_far and has_long_rows else offsets


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Shuffled rows of every role, from the examples that are not held out, on the layer's device.

    Attributes:
        deviations: ``(rows, neurons)``: each row less its offset.
        weights: ``(rows, 1)``: the factor by which each row counts. It gives rows equal lengths, except in a sparse
            layer, where the long rows are the ones that hold something.
        ordinary: ``(rows,)``: true where a row is of the ordinary kind.
        scores: ``(rows, units)``, by the ``scorer``.
        neurons: In a sparse layer, the neurons that serve as latents. Else empty.
    """

    deviations: Tensor
    weights: Tensor
    ordinary: Tensor
    scores: Tensor
    scorer: Scorer
    offsets: Offsets
    emphasis: Tensor
    min_length: float
    neurons: Tensor

    @classmethod
    def draw(cls, activations: Activations, scorer: Scorer, emphasised: bool = True) -> "TrainingRows":
        rows, roles = activations.mixed_sample(SAMPLE_VALUES // activations.moments.n_neurons, held_out=False)
        blocks = rows.split(BLOCK_ROWS)
        scores = torch.cat([scorer(block) for block in blocks])

        is_sparse = rows.count_nonzero() <= (1 - SETTINGS.sparse_share) * rows.numel() and rows.min() == 0
        if is_sparse:
            offsets = Offsets.single(rows.mean(0)).with_origin(torch.zeros_like(rows[0]))
            loudest = rows.norm(dim=0).argsort(descending=True, stable=True)
            neurons = loudest[: SETTINGS.max_neuron_latents].sort().values
        else:
            offsets = _robust_offsets(find_offsets(rows, roles), rows[:ROWS_FOR_STATISTICS])
            neurons = rows.new_zeros(0, dtype=torch.long)
        kinds = [offsets.kinds(block) for block in blocks]
        for block, block_kinds in zip(blocks, kinds, strict=True):
            block -= offsets.origins[block_kinds]

        gradients = activations.gradients() if emphasised and not is_sparse else ()
        emphasis = find_emphasis(gradients, unit_length(rows[:ROWS_FOR_STATISTICS]))
        peak = float(blocks[0].abs().max()) or 1.0  # Dividing by it keeps squares finite.
        lengths = peak * torch.cat([weighted_length(block / peak, emphasis) for block in blocks])
        min_length = SETTINGS.short_row * float(lengths[lengths > 0].median()) if lengths.any() else 1.0
        if is_sparse:
            lengths = peak * (lengths / peak).square().mean().sqrt().expand_as(lengths)
        weights = 1 / lengths.clamp(min=min_length)
        return cls(
            rows, weights, torch.cat(kinds) == 0, scores, scorer, offsets, emphasis, min_length, neurons
        )

    def __len__(self) -> int:
        return len(self.deviations)

    @property
    def n_units(self) -> int:
        return self.scorer.n_units

    def limit_active(self, n_active: int) -> int:
        """Fewer on a narrow layer, since codes that are dense beside it would recover anything."""
        return min(n_active, max(4, self.deviations.shape[1] // 4))

    def first(self, count: int) -> "TrainingRows":
        columns = ("deviations", "weights", "ordinary", "scores")
        return replace(self, **{name: getattr(self, name)[:count] for name in columns})

    def shifted(self, shift: Tensor) -> "TrainingRows":
        """With the ordinary rows' offset moved by ``shift``."""
        offsets = self.offsets.with_origin(self.offsets.origins[0] + shift)
        return replace(self, deviations=self.deviations - self.ordinary[:, None] * shift, offsets=offsets)

    def coder(self, directions: Tensor, n_active: int, neurons: Tensor | None = None) -> PursuitCoder:
        return PursuitCoder(directions, self.offsets, self.emphasis, self.min_length, n_active, neurons)

    def unit_directions(self, n_rivals: int) -> Tensor:
        """``(units, neurons)``: the mean direction of the ordinary rows that score highest on each unit."""
        scores = self.scores.where(self.ordinary[:, None], -torch.inf)
        count = int(self.ordinary.sum())
        top = scores.topk(max(1, min(count // 4, 2 * count // n_rivals)), dim=0).indices.T
        weights = self.weights[top, 0]
        sums = functional.embedding_bag(top, self.deviations, per_sample_weights=weights, mode="sum")
        return unit_length(sums)

    def seed_directions(self, count: int) -> Tensor:
        """Up to ``count`` directions of rows, which are drawn in proportion to their weighted squared lengths.

        A row that repeats an earlier one, as a plain background does, comes after all the others.
        """
        energy = (self.deviations.norm(dim=1) * self.weights[:, 0]).square().cpu()
        generator = torch.Generator().manual_seed(0)
        waiting_times = torch.empty_like(energy).exponential_(generator=generator)
        probe = torch.randn(self.deviations.shape[1], generator=generator, dtype=energy.dtype)
        probe = probe.to(self.deviations.device)
        projections = torch.cat([(block * probe).sum(1) for block in self.deviations.split(BLOCK_ROWS)])
        is_repeat = np.ones(len(self), bool)
        is_repeat[np.unique(projections.cpu().numpy(), return_index=True)[1]] = False
        order = np.lexsort(((waiting_times / energy).numpy(), is_repeat, (energy == 0).numpy()))
        chosen = torch.from_numpy(order[: min(count, int(energy.count_nonzero()))])
        return unit_length(self.deviations[chosen.sort().values])

    def error(self, coder: PursuitCoder) -> float:
        rows = self.deviations[:ROWS_FOR_STATISTICS]
        errors = rows - coder.combine(*coder.code_deviations(rows))
        return float(weighted_length(errors, self.emphasis).square().sum())
