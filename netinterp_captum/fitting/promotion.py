"""What each unit promotes: the outputs that fall when it is removed from its prototypes."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.classes import configured_names
from ..base.failures import Attempt
from ..base.processes import ALONE, Processes
from ..base.tensors import at_least_float32
from ..capture.outputs import output_tensor
from ..capture.reader import Reader
from ..data.batch import Batch
from ..data.feed import Feed
from ..modalities import Images, Modality, Text
from ..units.collection import ConceptUnits
from ..units.dictionary import Dictionary, without
from ..units.excerpts import Prototype
from ..units.naming import unique_names

AT_A_POSITION = ("tags", "next_token", "sequence_to_sequence")
WHOLE = ("classes", "labels", "score", "similarity", "regression")
MIN_PROTOTYPES, MAX_PROTOTYPES, EXAMPLES_A_PROTOTYPE = 2, 5, 50
MAX_UNITS = 256
N_LISTED, ROWS = 5, 8
WEAK, NEAR_THE_BEST = 0.05, 0.5  # of the strongest unit's effect, and of the unit's own


@torch.no_grad()
def _drops(reader: Reader, dictionary: Dictionary, batch: Batch, places: list[tuple[int, Any]]) -> Tensor:
    """``(places, outputs)``: what each unit adds to one example's output, at its position if outputs have one."""
    task = reader.tap.model.facts.task
    removed = torch.tensor([-1, *(unit for unit, _ in places)])[:, None] == torch.arange(len(dictionary))
    grids: list[torch.Size] = []

    def edit(values: Tensor) -> Tensor:
        grids.append(values.shape[1:-1])
        return without(dictionary, values, removed.view(len(removed), *[1] * (values.ndim - 2), -1))

    output = at_least_float32(output_tensor(reader.tap.run(batch.repeat(len(removed)), edit))).cpu()
    if task in AT_A_POSITION:
        is_aligned = grids[0] == output.shape[1:2]
        at = [position if is_aligned and position is not None else -1 for _, position in places]
        # Roots of probabilities: logits would favour tokens that never come, and probabilities only the commonest.
        return output[0, at].softmax(-1).sqrt() - output[range(1, len(output)), at].softmax(-1).sqrt()
    drops = (output[:1] - output[1:]).reshape(len(places), -1)
    return drops - drops.mean(1, keepdim=True) if task == "classes" else drops


def _output_names(reader: Reader, modality: Modality, indices: list[int], count: int) -> tuple[str, ...]:
    task, names = reader.tap.model.facts.task, configured_names(reader.tap.model.config)
    if isinstance(modality, Text) and task in AT_A_POSITION and count >= modality.tokenizer.vocab_size:
        return tuple(modality.tokenizer.decode([index]) for index in indices)
    return tuple(
        names.get(index, f"{'output' if task == 'regression' else 'class'} {index}") for index in indices
    )


def _is_named_by_classes(reader: Reader, modality: Modality, prototype: Prototype) -> bool:
    """Pictures have no words."""
    is_picture = isinstance(modality, Images) or getattr(prototype.example, "ndim", 0) == 3
    return is_picture and reader.tap.model.facts.task in ("classes", "labels")


def with_promotions(
    units: ConceptUnits,
    reader: Reader,
    modality: Modality,
    feed: Feed,
    processes: Processes = ALONE,
    first: int = 0,
) -> ConceptUnits:
    """For the units from ``first`` on, whose prototypes ``feed`` holds. An output counts if it falls on most."""
    chosen = [unit for unit in units[first:][:MAX_UNITS] if unit.prototypes]
    if not chosen or reader.tap.model.facts.task not in (*AT_A_POSITION, *WHOLE):
        return units
    count = sum(processes.exchange(len(feed.examples))) // (EXAMPLES_A_PROTOTYPE * len(chosen))
    wanted = defaultdict(list)
    for unit in chosen:
        for each in unit.prototypes[: np.clip(count, MIN_PROTOTYPES, MAX_PROTOTYPES)]:
            wanted[each.index].append((unit.index, each.position))
    own = []
    for index in processes.paced(np.intersect1d(list(wanted), feed.examples.indices).tolist()):
        batch = feed.encode(np.array([index]), [feed.examples[index]]).map(Tensor.detach)
        for start in range(0, len(wanted[index]), ROWS):
            places = wanted[index][start : start + ROWS]
            with Attempt() as attempt:
                drops = _drops(reader, units.dictionary, batch, places).nan_to_num(0, 0, 0)
            if attempt.error is not None:  # A fit needs the model only as far as the layer.
                continue
            own += [(index, unit, row.numpy()) for (unit, _), row in zip(places, drops, strict=True)]
    found = defaultdict(list)
    for _, number, row in sorted((x for part in processes.exchange(own) for x in part), key=lambda x: x[:2]):
        found[number].append(row)
    # What most prototypes do not agree on counts as 0.
    means = {
        number: (mean := np.mean(rows, 0)) * (np.mean(np.array(rows) * mean > 0, 0) > 0.5)
        for number, rows in found.items()
    }
    least = WEAK * max((abs(mean).max() for mean in means.values()), default=0)
    described = list(units)
    for number, mean in means.items():
        best = np.argsort(-mean, kind="stable")[:N_LISTED]
        best = best[mean[best] > max(least, NEAR_THE_BEST * mean.max())].tolist()
        promoted = _output_names(reader, modality, best, len(mean))
        if len(mean) == 1:
            promoted = (f"a {'higher' if mean[0] > 0 else 'lower'} output",) * bool(abs(mean[0]) > least)
        described[number] = replace(units[number], promotes=promoted)
    if not first and _is_named_by_classes(reader, modality, chosen[0].prototypes[0]):
        names = unique_names([unit.promotes for unit in described])
        described = [replace(unit, name=name) for unit, name in zip(described, names, strict=True)]
    return replace(units, units=tuple(described))
