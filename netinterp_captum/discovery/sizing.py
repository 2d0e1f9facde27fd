"""The dictionary for a set of units: it starts at one direction a unit, and grows while that pays on held-out rows."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import unit_length
from ..dictionary import Dictionary
from ..dictionary.pursuit import PursuitCoder
from ..units.scores import Scorer
from .activations import Activations
from .learning import ROWS_FOR_STATISTICS, Learned, TrainingRows, learn_directions, sums_by_latent

MOST_LEARNED, MEDIUM, GROWTH = 4096, 1024, 4
ROWS_THAT_PAY = 40  # Rows of data for each latent of a dictionary above the medium size.
FEWEST_ROWS, ROWS_A_LATENT, MIN_ROWS = 8, 32, 8192  # Rows for each latent: at least, and at most; and in all.
LEAST_BUDGET = 2**24  # bytes. A fit that keeps no activations may still have a thousand latents.
USUAL_ACTIVE, UNITS_ACTIVE = 16, 10
UNIT_ROUNDS, LATENT_ROUNDS = (1, 1, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10), (1, 8, 8)
FEW_UNITS, WORTH_MOVING = 32, 0.75
# Levels of held-out recovery, and changes in it.
POOR, ENOUGH, COMPLETE = 0.75, 0.95, 0.99
GAIN, NOISE, GAIN_OF_DOUBLING = 0.005, 0.03, 0.0125


class LearnedDictionary(NamedTuple):
    """``directions`` is ``(units, neurons)``: the mean of each unit's latents, by their use, at length 1."""

    dictionary: Dictionary
    directions: Tensor


def _closest_units(learned: Learned, coder: PursuitCoder, scorer: Scorer) -> Tensor:
    """For each latent, the unit whose score correlates most with its code, or else with its direction."""
    rows = learned.rows
    mean, spread = rows.scores.mean(0), rows.scores.std(0, correction=0).clamp(min=1e-30)
    covariance = sums_by_latent(
        learned.indices, learned.values, (rows.scores - mean) / spread, coder.n_latents
    )
    unused = ~covariance.any(1)
    typical = rows.deviations[:ROWS_FOR_STATISTICS].norm(dim=1).mean()
    covariance[unused] = (
        scorer(rows.offsets.origins[0] + typical * coder.directions[unused]) - mean
    ) / spread
    return covariance.argmax(1)


def _assembled(
    learned: Learned, coder: PursuitCoder, latent_units: Tensor, n_units: int
) -> LearnedDictionary:
    use = learned.values.new_full((coder.n_latents,), 1e-6 * learned.rows.min_length)
    use.index_add_(0, learned.indices.flatten(), learned.values.flatten())
    dictionary = Dictionary(coder, latent_units, n_units)
    return LearnedDictionary(dictionary, unit_length(dictionary.mean_directions(use)))


def _usual_active(width: int) -> int:
    """Codes that are dense beside the layer would recover anything."""
    return min(USUAL_ACTIVE, max(4, width // 4))


def _one_a_unit(rows: TrainingRows, n_active: int | None) -> LearnedDictionary:
    """Codes are never negative, so a few units may cover the rows far better from their edge than their mean."""
    rows, n_units = rows.first(MIN_ROWS), rows.scores.shape[1]
    n_active = n_active or min(UNITS_ACTIVE, _usual_active(rows.deviations.shape[1]))
    schedule, start = [min(count, n_active) for count in UNIT_ROUNDS], rows.unit_directions(n_units)
    learned = learn_directions(rows, start, schedule, anchored=True)
    coder = rows.coder(learned.directions, n_active)
    if n_units < FEW_UNITS and not len(rows.neurons):
        moved = learn_directions(rows, start, schedule + schedule[-6:], anchored=True, moves_offset=True)
        moved_coder = moved.rows.coder(moved.directions, n_active)
        if moved.rows.error(moved_coder) < WORTH_MOVING * rows.error(coder):
            learned, coder = moved, moved_coder
    return _assembled(learned, coder, torch.arange(n_units), n_units)


def _many_a_unit(
    rows: TrainingRows, scorer: Scorer, membership: np.ndarray, n_learned: int, n_active: int, neurons: Tensor
) -> LearnedDictionary:
    """The first latents start at the units' own directions and stay theirs, so that every unit has one."""
    n_units = scorer.n_units
    rows = rows.first(max(MIN_ROWS, ROWS_A_LATENT * n_learned))
    start = torch.cat([rows.unit_directions(n_units), rows.seed_directions(n_learned - n_units)])
    schedule = [min(count, n_active) for count in LATENT_ROUNDS]
    learned = learn_directions(rows, start, schedule, neurons=neurons)
    coder = rows.coder(learned.directions.half().float(), n_active, neurons)  # As a file holds them.
    latent_units = _closest_units(learned, coder, scorer)
    latent_units[:n_units] = torch.arange(n_units)
    in_graph = torch.from_numpy(membership)[neurons]
    latent_units[len(start) :] = in_graph.where(in_graph >= 0, latent_units[len(start) :])
    return _assembled(learned, coder, latent_units, n_units)


def _with_active(found: LearnedDictionary, n_active: int) -> LearnedDictionary:
    dictionary = found.dictionary
    assert isinstance(dictionary.coder, PursuitCoder)
    coder = dictionary.coder.with_active(n_active)
    return LearnedDictionary(Dictionary(coder, dictionary.latent_units, len(dictionary)), found.directions)


def _judge(activations: Activations) -> Callable[[Dictionary], float]:
    """What a dictionary recovers of the model's output or, where that is not known, of the rows themselves."""

    def judge(dictionary: Dictionary) -> float:
        recovered = math.nan if activations.recovered is None else activations.recovered(dictionary)
        if not math.isnan(recovered):
            return recovered
        rows, offsets = (
            activations.mixed_sample(ROWS_FOR_STATISTICS, held_out=True)[0],
            dictionary.coder.offsets,
        )
        assert offsets is not None
        total = (rows - offsets.mean_of(rows)).square().sum()
        return float(1 - (rows - dictionary.reconstruction(rows)).square().sum() / total) if total else 1.0

    return judge


def learn_dictionary(
    activations: Activations,
    scorer: Scorer,
    membership: np.ndarray,
    n_latents: int | None,
    n_active: int | None,
) -> LearnedDictionary:
    """``membership`` gives each neuron's unit. ``n_latents`` and ``n_active`` are chosen where they are None."""
    rows, n_units = TrainingRows.draw(activations, scorer), scorer.n_units
    usual = n_active or _usual_active(len(membership))

    def of_size(n_learned: int, neurons: Tensor = rows.neurons) -> LearnedDictionary:
        return _many_a_unit(rows, scorer, membership, n_learned, usual, neurons)

    if (
        n_latents is None and activations.dictionary_size is not None
    ):  # A refit, which does not run the model.
        n_latents, n_active = activations.dictionary_size[0], n_active or activations.dictionary_size[1]
    if n_latents is not None:
        if n_latents <= n_units:
            return _one_a_unit(rows, n_active)
        neurons = rows.neurons if n_latents >= n_units + len(rows.neurons) else rows.neurons[:0]
        return _with_active(of_size(n_latents - len(neurons), neurons), n_active or usual)

    judge, best = _judge(activations), _one_a_unit(rows, n_active)
    recovered, size = judge(best.dictionary), n_units
    # The Gram matrix and the normal equations are each latents by latents.
    budget = min(max(activations.memory_budget, LEAST_BUDGET), sys.maxsize)
    affordable = math.isqrt(int(budget) // 16) - len(rows.neurons)
    largest = min(MOST_LEARNED, len(rows) // FEWEST_ROWS, affordable)
    # Learning and coding cost in proportion to the size, so the large sizes are for data whose pass is long too.
    largest = min(largest, max(MEDIUM, 0 if len(rows.neurons) else activations.n_rows // ROWS_THAT_PAY))
    if len(rows.neurons):  # They need no rows to learn from, so they are tried however few those are.
        largest = max(largest, min(affordable, n_units + 1))
    while recovered < COMPLETE and size < largest:
        size *= GROWTH**2 if recovered < POOR else GROWTH
        size = largest if 2 * size > largest else size
        candidate = of_size(size)
        score = judge(candidate.dictionary)
        # While much is missing, a small change either way is the noise of a few held-out examples.
        if score - recovered < (GAIN if recovered >= ENOUGH else -NOISE):
            break
        best, recovered = candidate, score
    if (
        recovered < 1 - GAIN_OF_DOUBLING
        and n_active is None
        and usual == USUAL_ACTIVE
        and best.dictionary.n_latents > n_units
    ):
        candidate = _with_active(best, 2 * usual)
        if judge(candidate.dictionary) > recovered + GAIN_OF_DOUBLING:
            best = candidate
    coder = best.dictionary.coder
    assert isinstance(coder, PursuitCoder)
    activations.dictionary_size = (coder.n_latents if coder.n_latents > n_units else 0), coder.n_active
    return best


@torch.autocast("cpu", enabled=False)  # Opening a unit does not go through Activations.units.
def inner_dictionary(
    activations: Activations, scorer: Scorer, outer: Dictionary, unit: int
) -> LearnedDictionary:
    """The scorer's units in the place of one unit of ``outer``. The other units' latents stay on, in no unit.

    Each inner unit gets a new direction in the place of the unit's first latent, and they share its other latents.
    """
    coder, n_units = outer.coder, scorer.n_units
    assert isinstance(coder, PursuitCoder)
    rows = TrainingRows.draw(activations, scorer, like=coder).first(MIN_ROWS)
    inside, neurons = outer.latent_units[: coder.n_latents].cpu() == unit, coder.neurons.cpu()
    stays = torch.arange(coder.n_latents) != inside.int().argmax()
    start = torch.cat(
        [rows.unit_directions(n_units + len(outer)), coder.learned.cpu()[stays[: coder.n_learned]]]
    )
    schedule = [coder.n_active] * 4
    learned = learn_directions(rows, start, schedule, neurons=neurons, n_free=n_units, anchored=True)
    inner = rows.coder(learned.directions, coder.n_active, neurons)
    shared = _closest_units(learned, inner, scorer)[n_units:].where(inside[stays], -1)
    return _assembled(learned, inner, torch.cat([torch.arange(n_units), shared]), n_units)


def fixed_dictionary(
    activations: Activations, scorer: Scorer, directions: Tensor, from_zero: bool = False
) -> LearnedDictionary:
    """One latent for each of a decomposition's own directions, from the mean or from zero."""
    rows, directions = TrainingRows.draw(activations, scorer, emphasised=False), unit_length(directions)
    offsets = rows.offsets.with_origin(rows.offsets.means[0] * (not from_zero))
    n_active = min(UNITS_ACTIVE, _usual_active(directions.shape[1]))
    coder = PursuitCoder(directions, offsets, rows.emphasis, rows.min_length, n_active)
    return LearnedDictionary(Dictionary(coder, torch.arange(len(directions)), len(directions)), directions)
