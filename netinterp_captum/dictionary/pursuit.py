"""The coder of learned latents: a greedy, non-negative pursuit, followed by least squares."""

import copy

import torch
from torch import Tensor

from ..base.tensors import in_full_precision
from ..graph import _solver
from ..graph.dense import inner, is_sparse, sparse_product
from .codes import BLOCK_CELLS, Coder, Codes
from .offsets import Offsets

MAX_LATENTS, MAX_ACTIVE = 16_384, 64  # The Gram matrix of so many latents takes 1 GiB.
# A latent fires only if it accounts for a share of the row's squared length: at least the first, and at least the
# second over the number of latents. With few directions, nearly every one would otherwise fire a little.
MIN_GAIN, GAIN_AMONG_FEW = 1e-4, 0.04
DAMPING = 0.1  # Holds back a direction that lies almost in the span of the chosen ones.
MIN_PIVOT = 1e-3  # With less of its squared length outside that span it is barred, as in csrc/kernels.hpp.


def weighted_length(vectors: Tensor, emphasis: Tensor) -> Tensor:
    """``(rows, 1)``: the length in which the ``emphasis`` axes count a second time."""
    plain = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return torch.linalg.vector_norm(torch.cat([plain, vectors @ emphasis.T], -1), dim=-1, keepdim=True)


def pursuit_in_torch(gram: Tensor, projections: Tensor, n_active: int, min_gain: float = MIN_GAIN) -> Tensor:
    """``(rows, n_active)``: the chosen latents, or -1. The steps are those of csrc/coder.hpp, for any device."""
    products, lengths = projections.clone(), gram.diagonal().expand_as(projections).clone()
    basis = projections.new_zeros(len(projections), n_active, len(gram))
    chosen, is_open = [], torch.ones_like(projections[:, :1], dtype=torch.bool)
    for step in range(n_active):
        gains = products.square() / (lengths.abs() + DAMPING + MIN_PIVOT)
        gain, latent = gains.where((products > 0) & (lengths > MIN_PIVOT), 0).max(1, keepdim=True)
        is_open = is_open & (gain > min_gain)
        chosen.append(latent.where(is_open, -1))
        weights = basis[:, :step].take_along_dim(latent[:, None], 2)
        scale = lengths.gather(1, latent).clamp(min=MIN_PIVOT).rsqrt() * is_open
        axis = (gram[latent[:, 0]] - (weights.mT @ basis[:, :step])[:, 0]) * scale
        basis[:, step] = axis
        products -= axis * (products.gather(1, latent) * scale)
        lengths -= axis.square()
    return torch.cat(chosen, 1)


def _choose(gram: Tensor, projections: Tensor, n_active: int) -> Tensor:
    min_gain = max(MIN_GAIN, GAIN_AMONG_FEW / len(gram))
    if projections.is_cpu:
        chosen = _solver.pursue(
            gram.numpy(),
            projections.numpy(),
            max_active=n_active,
            min_gain=min_gain,
            damping=DAMPING,
            n_threads=torch.get_num_threads(),
        )
        return torch.from_numpy(chosen)
    step = max(1, 16 * BLOCK_CELLS // (n_active * len(gram)))
    return torch.cat([pursuit_in_torch(gram, block, n_active, min_gain) for block in projections.split(step)])


def _least_squares(gram: Tensor, projections: Tensor, active: Tensor) -> Tensor:
    """For each row, on its ``active`` slots. ``gram`` is ``(rows, slots, slots)``."""
    system = gram * (active[:, :, None] & active[:, None]) + torch.diag_embed(~active)
    return torch.linalg.solve_ex(system, projections * active).result


def _nonnegative_fit(gram: Tensor, projections: Tensor, active: Tensor) -> Tensor:
    """A latent that a later choice makes negative is dropped, and the others are fitted again."""
    with torch.no_grad():
        values = _least_squares(gram, projections, active)
        while (values < 0).any():
            again = (values < 0).any(1)
            values[again] = _least_squares(gram[again], projections[again], values[again] > 0)
    # The same values, with the derivative that they have while the choice stays as it is.
    return _least_squares(gram, projections, values > 0).clamp(min=0) if projections.requires_grad else values


class PursuitCoder(Coder):
    """Codes a row's deviation from its offset with at most ``n_active`` latents. Codes grow in step with it.

    Args:
        learned: ``(latents, neurons)``, each of length 1.
        emphasis: ``(axes, neurons)``. An error ``e`` costs ``|e|² + |emphasis @ e|²``.
        min_length: A shorter deviation counts as this long, so that rounding error fires nothing.
        neurons: The neurons that are latents too, in ascending order, after the learned ones.
    """

    offsets: Offsets
    emphasis: Tensor
    neurons: Tensor
    lengths: Tensor
    emphasised: Tensor
    by_neuron: Tensor
    gram: Tensor

    def __init__(
        self,
        learned: Tensor,
        offsets: Offsets,
        emphasis: Tensor,
        min_length: float,
        n_active: int,
        neurons: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.offsets, self.min_length = offsets, min_length
        self.n_active, self.n_learned = n_active, len(learned)
        neurons = torch.zeros(0, dtype=torch.long) if neurons is None else neurons
        # Products round by their operands' layout, and a loaded fit must give the very same codes.
        neurons, emphasis = neurons.to(learned.device), emphasis.to(learned).contiguous().clone()
        axes = learned.new_zeros(len(neurons), learned.shape[1]).scatter_(1, neurons[:, None], 1.0)
        self.hold(directions=torch.cat([learned, axes]), emphasis=emphasis, neurons=neurons)
        learned = self.learned
        with in_full_precision(learned):
            lengths = weighted_length(self.directions, emphasis)[:, 0].clamp(min=1e-30)
            self.hold(lengths=lengths)
            emphasised = torch.addmm(learned, learned @ emphasis.T, emphasis) if len(emphasis) else learned
            self.hold(emphasised=emphasised)
            # With a row for each neuron, a sparse row's products are a short sum of rows.
            self.hold(by_neuron=emphasised.T.contiguous() if len(neurons) else learned[:0])
            gram = torch.cat([self._projections(learned), self._projections(axes)])
            self.hold(gram=gram.div_(lengths[:, None]))

    def with_active(self, n_active: int) -> "PursuitCoder":
        """The same latents, of which another number may fire on a row."""
        other = copy.copy(self)
        other._buffers, other.n_active = dict(self._buffers), n_active
        return other

    @property
    def learned(self) -> Tensor:
        return self.directions[: self.n_learned]

    def _projections(self, vectors: Tensor) -> Tensor:
        """``(rows, latents)``: inner products under the emphasis, with directions that have length 1 under it."""
        if not len(self.neurons):
            return inner(vectors, self.emphasised).div_(self.lengths)
        products = (
            sparse_product(vectors, self.by_neuron) if is_sparse(vectors) else inner(vectors, self.emphasised)
        )
        if len(self.emphasis):
            vectors = torch.addmm(vectors, vectors @ self.emphasis.T, self.emphasis)
        own = vectors if len(self.neurons) == self.width else vectors[:, self.neurons]
        return torch.cat([products, own], 1).div_(self.lengths)

    def _code_block(self, deviations: Tensor) -> tuple[Tensor, Tensor]:
        relative = deviations.detach() / self.min_length  # Its square is finite at any scale of the layer.
        relative_size = weighted_length(relative, self.emphasis).clamp(min=1)
        size = self.min_length * relative_size
        with torch.no_grad():
            projections = self._projections(relative).div_(relative_size)
            chosen = _choose(self.gram, projections, min(self.n_active, self.n_latents))
        indices = chosen.clamp(min=0)
        if deviations.requires_grad and torch.is_grad_enabled():
            # Only the chosen latents are kept for the backward pass.
            scaled = deviations / size
            scaled = scaled + scaled @ self.emphasis.T @ self.emphasis
            projections = self.slopes(indices, scaled) / self.lengths[indices]
        else:
            projections = projections.gather(1, indices)
        gram = self.gram.take(indices[:, :, None] * self.n_latents + indices[:, None])
        values = _nonnegative_fit(gram, projections, chosen >= 0)
        return indices, values * size / self.lengths[indices]

    def code_deviations(self, deviations: Tensor) -> tuple[Tensor, Tensor]:
        """Indices and values for float32 ``(rows, neurons)`` that have lost their offset already."""
        step = max(1, BLOCK_CELLS // max(self.n_latents, self.width, self.n_active**2))
        indices, values = zip(*map(self._code_block, deviations.split(step)), strict=True)
        return torch.cat(indices), torch.cat(values)

    def encode(self, rows: Tensor) -> Codes:
        offset = self.offsets.origin_of(rows)
        indices, values = self.code_deviations((rows - offset).float())
        return Codes(indices, values.to(rows.dtype), offset, rows.new_ones(len(rows), 1))
