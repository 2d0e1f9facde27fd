"""The dictionary for a set of units: it starts at one latent for each, and grows while that pays on held-out rows."""

import math
import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...base.tensors import unit_length
from ...dictionary import Dictionary
from ...dictionary.pursuit import PursuitCoder
from ...units.scores import Scorer
from ..activations import Activations
from .directions import Learned, closest_units, learn_directions
from .settings import SETTINGS
from .training_rows import ROWS_FOR_STATISTICS, TrainingRows


class LearnedDictionary(NamedTuple):
    """``directions`` is ``(units, neurons)``: the mean of each unit's latents, by their use, at length 1."""

    dictionary: Dictionary
    directions: Tensor

    @property
    def coder(self) -> PursuitCoder:
        assert isinstance(self.dictionary.coder, PursuitCoder)
        return self.dictionary.coder

    def with_active(self, n_active: int) -> "LearnedDictionary":
        coder, units = self.coder.with_active(n_active), self.dictionary.latent_units
        return LearnedDictionary(Dictionary(coder, units, len(self.dictionary)), self.directions)


def learn_dictionary(
    activations: Activations,
    scorer: Scorer,
    membership: np.ndarray,
    n_latents: int | None,
    n_active: int | None,
) -> LearnedDictionary:
    """``membership`` gives each neuron's unit. ``n_latents`` and ``n_active`` are chosen where they are None."""
    rows = TrainingRows.draw(activations, scorer)
    if n_latents is not None:
        return _of_size(rows, membership, n_latents, n_active)
    if activations.dictionary_size is not None:
        return _of_earlier_size(rows, membership, activations.dictionary_size, n_active)
    grown = _grow(activations, rows, membership, n_active)
    has_grown = grown.coder.n_latents > scorer.n_units
    activations.dictionary_size = grown.coder.n_latents if has_grown else 0, grown.coder.n_active
    return grown


def _grow(
    activations: Activations, rows: TrainingRows, membership: np.ndarray, n_active: int | None
) -> LearnedDictionary:
    best = _one_latent_per_unit(rows, n_active)
    recovered = _recovered(activations, best)
    size, largest = rows.n_units, _largest_size(activations, rows)
    while recovered < SETTINGS.complete_recovery and size < largest:
        size *= SETTINGS.growth**2 if recovered < SETTINGS.poor_recovery else SETTINGS.growth
        if 2 * size > largest:
            size = largest
        is_cheap = size * rows.deviations.shape[1] <= SETTINGS.cheap_step
        if recovered >= SETTINGS.nearly_complete_recovery and not is_cheap:
            break
        activations.announce(f"Learning {size:,} latents")
        candidate = _many_latents_per_unit(rows, membership, size, rows.neurons, n_active)
        candidate_recovered = _recovered(activations, candidate)
        needed_gain = SETTINGS.min_gain if recovered >= SETTINGS.good_recovery else -SETTINGS.tolerated_loss
        if candidate_recovered - recovered < needed_gain:
            break
        best, recovered = candidate, candidate_recovered

    # Only a grown dictionary on a layer that is not narrow has the full number of active latents.
    may_double = n_active is None and best.coder.n_active == SETTINGS.n_active
    if may_double and recovered < SETTINGS.nearly_complete_recovery:
        doubled = best.with_active(2 * SETTINGS.n_active)
        if _recovered(activations, doubled) > recovered + SETTINGS.min_gain_of_doubling:
            return doubled
    return best


def _largest_size(activations: Activations, rows: TrainingRows) -> int:
    """The most latents to learn, beside a sparse layer's neurons."""
    budget = min(max(activations.memory_budget, SETTINGS.min_memory_budget), sys.maxsize)
    # The Gram matrix and the normal equations are each latents by latents.
    affordable = math.isqrt(int(budget) // 16) - len(rows.neurons)
    largest = min(SETTINGS.max_learned, len(rows) // SETTINGS.sampled_rows_per_latent, affordable)
    if len(rows.neurons):  # They need no rows to learn from, so they are tried however few those are.
        return max(min(largest, SETTINGS.medium_size), min(affordable, rows.n_units + 1))
    return min(largest, max(SETTINGS.medium_size, activations.n_rows // SETTINGS.data_rows_per_latent))


def _recovered(activations: Activations, learned: LearnedDictionary) -> float:
    """What a dictionary recovers of the model's output or, where that is not known, of the held-out rows."""
    recovered = math.nan if activations.recovered is None else activations.recovered(learned.dictionary)
    if not math.isnan(recovered):
        return recovered
    rows = activations.mixed_sample(ROWS_FOR_STATISTICS, held_out=True)[0]
    total = (rows - learned.coder.offsets.mean_of(rows)).square().sum()
    error = (rows - learned.dictionary.reconstruction(rows)).square().sum()
    return float(1 - error / total) if total else 1.0


def _of_size(
    rows: TrainingRows, membership: np.ndarray, n_latents: int, n_active: int | None
) -> LearnedDictionary:
    if n_latents <= rows.n_units:
        return _one_latent_per_unit(rows, n_active)
    neurons = rows.neurons if n_latents >= rows.n_units + len(rows.neurons) else rows.neurons[:0]
    return _many_latents_per_unit(rows, membership, n_latents - len(neurons), neurons, n_active)


def _of_earlier_size(
    rows: TrainingRows, membership: np.ndarray, size: tuple[int, int], n_active: int | None
) -> LearnedDictionary:
    """A refit does not run the model, so it keeps the numbers of latents and of active ones that the fit chose."""
    n_latents, earlier_active = size
    if n_latents <= rows.n_units:
        return _one_latent_per_unit(rows, n_active or earlier_active)
    return _of_size(rows, membership, n_latents, n_active).with_active(n_active or earlier_active)


def _may_move_offset(rows: TrainingRows) -> bool:
    """Codes are never negative, so a few units may cover the rows far better from their edge than from their mean."""
    return rows.n_units < SETTINGS.few_units and not len(rows.neurons)


def _one_latent_per_unit(rows: TrainingRows, n_active: int | None) -> LearnedDictionary:
    rows = rows.first(SETTINGS.min_training_rows)
    n_active = n_active or rows.limit_active(SETTINGS.n_active_units)
    schedule = [min(count, n_active) for count in SETTINGS.unit_rounds]
    start = rows.unit_directions(rows.n_units)
    learned = learn_directions(rows, start, schedule, anchored=True)
    coder = rows.coder(learned.directions, n_active)
    if _may_move_offset(rows):
        moved = learn_directions(rows, start, schedule + schedule[-6:], anchored=True, moves_offset=True)
        moved_coder = moved.rows.coder(moved.directions, n_active)
        if moved.rows.error(moved_coder) < SETTINGS.worth_moving * rows.error(coder):
            learned, coder = moved, moved_coder
    return _assemble(learned, coder, torch.arange(rows.n_units))


def _many_latents_per_unit(
    rows: TrainingRows, membership: np.ndarray, n_learned: int, neurons: Tensor, n_active: int | None
) -> LearnedDictionary:
    """The first latents start at the units' own directions and stay theirs, so that every unit has one."""
    rows = rows.first(max(SETTINGS.min_training_rows, SETTINGS.training_rows_per_latent * n_learned))
    n_active = n_active or rows.limit_active(SETTINGS.n_active)
    schedule = [min(count, n_active) for count in SETTINGS.latent_rounds]
    start = torch.cat([rows.unit_directions(rows.n_units), rows.seed_directions(n_learned - rows.n_units)])
    learned = learn_directions(rows, start, schedule, neurons=neurons)
    coder = rows.coder(learned.directions.half().float(), n_active, neurons)  # As a file holds them.
    latent_units = closest_units(learned, coder)
    latent_units[: rows.n_units] = torch.arange(rows.n_units)
    graph_units = torch.from_numpy(membership)[neurons.cpu()]
    latent_units[len(start) :] = graph_units.where(graph_units >= 0, latent_units[len(start) :])
    return _assemble(learned, coder, latent_units)


def _assemble(learned: Learned, coder: PursuitCoder, latent_units: Tensor) -> LearnedDictionary:
    indices, values = learned.indices.flatten().cpu(), learned.values.flatten().cpu()
    use = values.new_full((coder.n_latents,), 1e-6 * learned.rows.min_length).index_add_(0, indices, values)
    dictionary = Dictionary(coder, latent_units, learned.rows.n_units)
    return LearnedDictionary(dictionary, unit_length(dictionary.mean_directions(use)))


def inner_dictionary(activations: Activations, scorer: Scorer, outer: Scorer) -> LearnedDictionary:
    """One latent for each unit inside an opened one. The ``outer`` units get one too, which is in no unit.

    The fit's own latents would not do: many of them mix several parts, and would take the inner units' codes. The
    offset moves wherever it may, since from the mean a code also has to make up for the parts that a row lacks.
    """
    rows = TrainingRows.draw(activations, scorer.joined(outer)).first(SETTINGS.min_training_rows)
    n_active = rows.limit_active(SETTINGS.n_active_units)
    schedule = [min(count, n_active) for count in SETTINGS.unit_rounds]
    start = rows.unit_directions(rows.n_units)
    learned = learn_directions(rows, start, schedule, anchored=True, moves_offset=_may_move_offset(rows))
    coder = learned.rows.coder(learned.directions, n_active)
    dictionary, directions = _assemble(learned, coder, torch.arange(rows.n_units))
    return LearnedDictionary(dictionary.select(range(scorer.n_units)), directions[: scorer.n_units])


def fixed_dictionary(
    activations: Activations, scorer: Scorer, directions: Tensor, from_zero: bool = False
) -> LearnedDictionary:
    """One latent for each of the given directions, from the mean or from zero."""
    rows, directions = TrainingRows.draw(activations, scorer, emphasised=False), unit_length(directions)
    mean = rows.offsets.means[0]
    offsets = rows.offsets.with_origin(torch.zeros_like(mean) if from_zero else mean)
    n_active = rows.limit_active(SETTINGS.n_active_units)
    coder = PursuitCoder(directions.to(mean.device), offsets, rows.emphasis, rows.min_length, n_active)
    return LearnedDictionary(Dictionary(coder, torch.arange(rows.n_units), rows.n_units), directions)
