"""The method of optimal directions: rounds that code the rows, and then solve for the directions by least squares."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...base.tensors import unit_length
from ...dictionary.pursuit import PursuitCoder
from .settings import SETTINGS
from .training_rows import ROWS_FOR_STATISTICS, TrainingRows

BLOCK_ROWS = 8192


def sums_by_latent(indices: Tensor, values: Tensor, rows: Tensor, n_latents: int) -> Tensor:
    """``codes.T @ rows``, where the codes ``(rows, latents)`` are given as indices and values."""
    latents, order = indices.flatten().sort(stable=True)
    starts = torch.searchsorted(latents, torch.arange(n_latents, device=latents.device))
    weights = values.flatten()[order]
    return functional.embedding_bag(
        order // indices.shape[1], rows, starts, per_sample_weights=weights, mode="sum"
    )


def _products(indices: Tensor, values: Tensor, n_latents: int) -> Tensor:
    """``codes.T @ codes``."""
    products = values.new_zeros(n_latents**2)
    for latents, amounts in zip(indices.split(BLOCK_ROWS), values.split(BLOCK_ROWS), strict=True):
        cells = latents[:, :, None] * n_latents + latents[:, None]
        terms = (amounts[:, :, None] * amounts[:, None]).flatten()
        if (
            products.is_cuda
        ):  # There index_add_ sums in another order each time, and the rounds would magnify that.
            products.index_put_((cells.flatten(),), terms, accumulate=True)
        else:
            products.index_add_(0, cells.flatten(), terms)
    return products.view(n_latents, n_latents)


def _solve(products: Tensor, sums: Tensor) -> Tensor:
    """As ``cholesky_solve``, which Apple's GPUs lack."""
    factor = torch.linalg.cholesky(products)
    halfway = torch.linalg.solve_triangular(factor, sums, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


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
    anchored: bool = False,
    moves_offset: bool = False,
) -> Learned:
    """One round for each number of active latents in ``schedule``. A round with 1 is a step of spherical k-means.

    Args:
        neurons: These are latents too. They compete for the rows, but do not move.
        anchored: Pull each direction towards its start, so that it stays the unit that it was.
        moves_offset: Learn the ordinary rows' offset too, as one more direction whose code never varies.
    """
    directions, n_learned = start, len(start)
    for n_active in schedule:
        coder = rows.coder(directions, n_active, neurons)
        indices, values = coder.code_deviations(rows.deviations)
        is_learned = indices < n_learned
        latents, amounts = indices.where(is_learned, 0), values.where(is_learned, 0) * rows.weights
        targets = rows.deviations
        if coder.n_latents > n_learned:  # The directions need to explain only what the neurons leave.
            chosen = coder.neurons[(indices - n_learned).clamp(min=0)]
            targets = targets.scatter_add(1, chosen, -values.where(~is_learned, 0))
        prior = start if anchored else directions
        if moves_offset:
            typical = rows.min_length / SETTINGS.short_row
            latents = functional.pad(latents, (0, 1), value=n_learned)
            amounts = torch.cat([amounts, typical * rows.weights * rows.ordinary[:, None]], 1)
            prior = functional.pad(prior, (0, 0, 0, 1))
        products = _products(latents, amounts, len(prior))
        pull = products.new_full((len(prior),), SETTINGS.inertia)
        pull[:n_learned] += (SETTINGS.anchor if anchored else 1e-4) * products.diagonal()[:n_learned]
        products.diagonal().add_(pull)
        sums = sums_by_latent(latents, amounts * rows.weights, targets, len(prior)) + pull[:, None] * prior
        solved = _solve(products, sums)
        directions = unit_length(solved[:n_learned])
        if moves_offset:
            rows = rows.shifted(typical * solved[-1])
    return Learned(directions, rows, indices, values)


def closest_units(learned: Learned, coder: PursuitCoder) -> Tensor:
    """For each latent, the unit whose score correlates most with its code or, if it never fired, with its direction."""
    rows = learned.rows
    mean, spread = rows.scores.mean(0), rows.scores.std(0, correction=0).clamp(min=1e-30)
    scores = (rows.scores - mean) / spread
    covariance = sums_by_latent(learned.indices, learned.values, scores, coder.n_latents)
    is_unused = ~covariance.any(1)
    typical_length = rows.deviations[:ROWS_FOR_STATISTICS].norm(dim=1).mean()
    made_up_rows = rows.offsets.origins[0] + typical_length * coder.directions[is_unused]
    covariance[is_unused] = (rows.scorer(made_up_rows) - mean) / spread
    return covariance.argmax(1).cpu()
