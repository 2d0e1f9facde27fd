"""What a unit or a latent promotes: the outputs that fall when it is removed from its prototypes.

A removal measures all the outputs in one pass, where shares would take a backward pass for each class or token. A
language model's latent is instead added to an empty row, which is cheap enough to do whenever one is printed.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.classes import configured_names
from ..base.failures import Attempt
from ..base.processes import ALONE, Processes
from ..base.tensors import at_least_float32
from ..data.batch import Batch
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..modalities import Modality, Text
from ..model.outputs import output_tensor
from ..model.reader import Reader
from ..model.resumption import Resumer
from ..units.concept_units import ConceptUnits
from ..units.excerpts import Prototype

AT_A_POSITION = ("tags", "next_token", "sequence_to_sequence")
MEASURED_TASKS = (*AT_A_POSITION, "classes", "labels", "score", "similarity", "regression")
MIN_PROTOTYPES, MAX_PROTOTYPES, EXAMPLES_A_PROTOTYPE = 2, 5, 50
LATENT_PROTOTYPES = 3
N_LISTED, MOST_OUTPUTS = 5, 256
WEAK, NEAR_THE_BEST = 0.05, 0.5  # of the strongest unit's effect, and of this unit's largest
NEGLIGIBLE = 1e-3  # of the largest output
NEUTRAL_TEXT, LATENTS_A_PASS = "and the", 64

Place = tuple[int, Any]  # A unit, and the position of its prototype.


@dataclass(frozen=True, eq=False)
class _Drop:
    """What a removal takes from those of an example's ``n_outputs`` that it moves most, and the outputs' ``size``."""

    outputs: np.ndarray
    amounts: np.ndarray
    n_outputs: int
    size: float


@torch.no_grad()
def _drops(
    resumer: Resumer, dictionary: Dictionary, indices: np.ndarray, batch: Batch, rounds: list[list[Place]]
) -> dict[tuple[int, int], _Drop]:
    """By example and unit: what the unit adds to the outputs, at its position if outputs have one.

    Each of the ``rounds`` is one call of the model, and has a place for each row of the batch.
    """
    facts = resumer.reader.hook_point.model.facts
    output, values, _, run = resumer.start(indices, batch)
    intact, codes = output_tensor(output), dictionary.encode(values)

    def read(outputs: Tensor, row: int, position: Any) -> Tensor:
        if facts.task in AT_A_POSITION:
            at = position if values.shape[1:-1] == outputs.shape[1:2] and position is not None else -1
            # Roots of probabilities: logits would favour tokens that never come, and probabilities the commonest.
            return facts.logits(at_least_float32(outputs[row, at])).softmax(-1).sqrt()
        scores = at_least_float32(outputs).reshape(len(batch), -1)[row]
        return scores - scores.mean() if facts.task == "classes" else scores

    def without(units: list[int]) -> Tensor:
        is_removed = torch.arange(len(dictionary)) == torch.tensor(units).view(-1, *[1] * (values.ndim - 1))
        part = dictionary.part(codes, is_removed)
        return output_tensor(run(lambda rows: (rows - part).to(rows)))

    drops = {}
    for places in rounds:
        changed = without([unit for unit, _ in places])
        for row, (unit, position) in enumerate(places):
            before = read(intact, row, position)
            amounts = (before - read(changed, row, position)).nan_to_num(0, 0, 0)
            outputs = amounts.abs().topk(min(MOST_OUTPUTS, len(amounts))).indices
            size = float(before.nan_to_num(0, 0, 0).abs().max())
            drops[int(indices[row]), unit] = _Drop(
                outputs.cpu().numpy(), amounts[outputs].cpu().numpy(), len(amounts), size
            )
    return drops


def _measured_drops(
    resumer: Resumer,
    dictionary: Dictionary,
    feed: Feed,
    places: Mapping[int, list[Place]],
    processes: Processes,
) -> dict[tuple[int, int], _Drop]:
    """Of all the ranks. Where examples share a batch, each has a row for each of its places."""
    indices = np.intersect1d(list(places), feed.examples.indices)
    shares_batches = resumer.reader.hook_point.model.facts.has_one_prediction
    if shares_batches:
        indices = np.repeat(indices, [len(places[index]) for index in indices])
    waiting, drops = {index: iter(own) for index, own in places.items()}, {}
    for chosen, batch in processes.paced(resumer.batches(feed, indices, "Measuring what the units promote")):
        if shares_batches:
            rounds = [[next(waiting[index]) for index in chosen]]
        else:
            rounds = [[place] for place in places[chosen[0]]]
        with Attempt():  # A fit needs the model only as far as the layer.
            drops.update(_drops(resumer, dictionary, chosen, batch, rounds))
    return processes.union(drops)


def _places_by_example(prototypes: Mapping[int, Sequence[Prototype]]) -> dict[int, list[Place]]:
    places = defaultdict(list)
    for unit, chosen in prototypes.items():
        for prototype in chosen:
            places[prototype.index].append((unit, prototype.position))
    return places


def _agreed_drop(drops: Sequence[_Drop]) -> np.ndarray:
    """The mean drop of each output. What most of the prototypes do not agree on counts as 0."""
    rows = np.zeros((len(drops), drops[0].n_outputs))
    for row, drop in zip(rows, drops, strict=True):
        row[drop.outputs] = drop.amounts
    mean = rows.mean(0)
    return np.where(np.mean(rows * mean > 0, 0) > 0.5, mean, 0)


def _promoted_names(mean: np.ndarray, least: float, reader: Reader, modality: Modality) -> tuple[str, ...]:
    """The names of the outputs that fall most, and by more than ``least``."""
    if len(mean) == 1:
        return (f"a {'higher' if mean[0] > 0 else 'lower'} output",) if abs(mean[0]) > least else ()
    falling = np.flatnonzero(mean > max(least, NEAR_THE_BEST * mean.max()))
    best = falling[np.argsort(-mean[falling], kind="stable")[: 2 * N_LISTED]].tolist()
    task, names = reader.hook_point.model.facts.task, configured_names(reader.hook_point.model.class_labels)
    if isinstance(modality, Text) and task in AT_A_POSITION and len(mean) >= modality.tokenizer.vocab_size:
        tokens = (modality.tokenizer.decode([index]) for index in best)
        # A token that is only some of a character's bytes cannot be shown.
        return tuple(token for token in tokens if token and "\ufffd" not in token)[:N_LISTED]
    kind = "output" if task == "regression" else "class"
    return tuple(names.get(index, f"{kind} {index}") for index in best[:N_LISTED])


def with_promotions(
    units: ConceptUnits,
    resumer: Resumer,
    modality: Modality,
    feed: Feed,
    processes: Processes = ALONE,
    first: int = 0,
) -> ConceptUnits:
    """For the units from ``first`` on, whose prototypes ``feed`` holds."""
    reader, chosen = resumer.reader, [unit for unit in units[first:] if unit.prototypes]
    if not chosen or reader.hook_point.model.facts.task not in MEASURED_TASKS:
        return units
    affordable = sum(processes.exchange(len(feed.examples))) // (EXAMPLES_A_PROTOTYPE * len(chosen))
    count = np.clip(affordable, MIN_PROTOTYPES, MAX_PROTOTYPES)
    places = _places_by_example({unit.index: unit.prototypes[:count] for unit in chosen})
    drops = defaultdict(list)
    for (_, number), drop in sorted(
        _measured_drops(resumer, units.dictionary, feed, places, processes).items()
    ):
        drops[number].append(drop)
    least = WEAK * max((abs(_agreed_drop(unit_drops)).max() for unit_drops in drops.values()), default=0)
    described = list(units)
    for number, unit_drops in drops.items():
        described[number] = replace(
            units[number], promotes=_promoted_names(_agreed_drop(unit_drops), least, reader, modality)
        )
    return replace(units, units=tuple(described))


def latent_promotions(
    prototypes: Mapping[int, Sequence[Prototype]],
    dictionary: Dictionary,
    reader: Reader,
    modality: Modality,
    extra_for: Callable[[int], tuple[Any, ...]],
) -> dict[int, tuple[str, ...]]:
    """For the latents that have these ``prototypes``. ``extra_for`` gives an example's ``additional_forward_args``."""
    promotions: dict[int, tuple[str, ...]] = dict.fromkeys(prototypes, ())
    if reader.hook_point.model.facts.task not in MEASURED_TASKS:
        return promotions
    chosen = {latent: best[:LATENT_PROTOTYPES] for latent, best in prototypes.items()}
    examples = {prototype.index: prototype.example for best in chosen.values() for prototype in best}
    if any(example is None for example in examples.values()):
        raise ValueError(
            "What a latent promotes is measured on its prototypes, and this fit was saved without its examples. "
            "Use steering_curve on examples of your own, or the unit's promotes."
        )
    resumer, latents, drops = Resumer(reader), dictionary.per_latent(), defaultdict(list)
    for index, places in _places_by_example(chosen).items():
        batch = Batch.of(modality.encode([examples[index]]), extra_for(index)).map(Tensor.detach)
        rounds = [[place] for place in places]
        for (_, latent), drop in _drops(resumer, latents, np.array([index]), batch, rounds).items():
            drops[latent].append(drop)
    for latent, latent_drops in drops.items():
        least = NEGLIGIBLE * max(drop.size for drop in latent_drops)
        promotions[latent] = _promoted_names(_agreed_drop(latent_drops), least, reader, modality)
    return promotions


def promotes_next_tokens(reader: Reader, modality: Modality) -> bool:
    """Whether :func:`next_tokens` applies."""
    point = reader.hook_point
    return isinstance(modality, Text) and point.model.facts.task == "next_token" and point.ndim == 3


@torch.no_grad()
def next_tokens(
    largest_codes: Mapping[int, float],
    dictionary: Dictionary,
    reader: Reader,
    modality: Modality,
    extra: tuple[Any, ...],
) -> dict[int, tuple[str, ...]]:
    """For each latent, the tokens that rise when a short text's last row is its offset and that latent alone."""
    text, promotions = Batch.of(modality.encode([NEUTRAL_TEXT]), extra).map(Tensor.detach), {}

    def roots(parts: Tensor) -> Tensor:
        def edit(values: Tensor) -> Tensor:
            codes = dictionary.encode(values[:1, -1:])
            rows = codes.offset + codes.scale * parts[:, None].to(codes.offset)
            return torch.cat([values[:, :-1], rows.to(values)], 1)

        scores = at_least_float32(output_tensor(reader.hook_point.run(text.repeat(len(parts)), edit))[:, -1])
        return reader.hook_point.model.facts.logits(scores).softmax(-1).sqrt().nan_to_num(0).cpu()

    for latents in torch.tensor(list(largest_codes)).split(LATENTS_A_PASS):
        codes = torch.tensor([largest_codes[latent] for latent in latents.tolist()], dtype=torch.float32)
        parts = codes[:, None] * dictionary.directions(latents)
        without, *each_alone = roots(torch.cat([torch.zeros_like(parts[:1]), parts]))
        for latent, alone in zip(latents.tolist(), each_alone, strict=True):
            least = NEGLIGIBLE * float(without.max())
            promotions[latent] = _promoted_names((alone - without).numpy(), least, reader, modality)
    return promotions
