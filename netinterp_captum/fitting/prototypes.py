"""The fifth stage: a pass over the recorded rows, which finds each unit's and each latent's best examples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..base.classes import configured_names
from ..base.hashing import size_in_bytes
from ..base.processes import ALONE, Processes
from ..base.rows import Rows
from ..base.sampling import shuffle_keys
from ..dictionary import Codes
from ..discovery.activations import Activations
from ..modalities.base import Modality
from ..model.recording import Recording
from ..units.concept_units import ConceptUnits
from ..units.description import DEPTH, describe
from ..units.excerpts import Prototype
from ..units.top_examples import LatentExamples, LatentRanking, UnitRanking, most_used_examples
from .catalog import ExampleCatalog

EXAMPLE_BYTES = 2**28  # The most that copies of the latents' examples take.


def with_prototypes(
    units: ConceptUnits,
    recording: Recording,
    modality: Modality,
    activations: Activations | None = None,
    among: np.ndarray | None = None,
) -> ConceptUnits:
    """The units and their latents, described by the recording's examples or by those ``among`` them.

    ``activations`` summarises the same examples, on all the ranks.
    """
    if not units:
        return units
    dictionary, processes = units.dictionary, ALONE if activations is None else activations.processes

    def known_codes(rows: Rows) -> Codes | None:
        return None if activations is None else activations.known_codes(dictionary, rows)

    unit_ranking, latent_ranking, batches = UnitRanking(DEPTH), LatentRanking(dictionary.n_latents), []
    for rows in processes.paced(recording.replay(among)):
        codes = known_codes(rows) or dictionary.encode(rows.values)
        _rank(
            unit_ranking,
            units,
            rows,
            codes,
            shuffle_keys if activations is None else activations.examples.keys,
        )
        latent_ranking.add(rows, codes)
        if rows.others is not None and len(rows.others.values):  # Latents fire at special positions too.
            latent_ranking.add(rows.others, dictionary.encode(rows.others.values))
        batches.append((rows.examples, rows.grid, rows.predictions))

    catalog = ExampleCatalog(recording, modality, processes)
    units = describe(units, unit_ranking, catalog, processes)
    latent_examples = _latent_examples(latent_ranking.finish(processes), batches, catalog, processes)
    locate = _locator(
        [unit.all_prototypes for unit in units],
        recording,
        lambda rows: units.scores(rows.values, known_codes(rows)),
        processes,
    )
    return replace(units.map_prototypes(locate), latent_examples=latent_examples)


def best_examples(
    units: ConceptUnits, recording: Recording, modality: Modality, k: int, firing: bool
) -> list[list[Prototype]]:
    """Each unit's top ``k`` examples, exactly."""
    ranking = UnitRanking(k)
    for rows in recording.replay():
        _rank(ranking, units, rows, units.dictionary.encode(rows.values) if firing else None, shuffle_keys)
    top, catalog = ranking.finish()[0], ExampleCatalog(recording, modality)
    best = [[catalog.prototype(*hit) for hit in top.of(unit.index)] for unit in units]
    locate = _locator(best, recording, lambda rows: units.scores(rows.values))
    return [[locate(unit, prototype) for prototype in prototypes] for unit, prototypes in enumerate(best)]


def _rank(
    ranking: UnitRanking,
    units: ConceptUnits,
    rows: Rows,
    codes: Codes | None,
    sampling_keys: Callable[[np.ndarray], np.ndarray],
) -> None:
    """With ``codes``, an example counts only if the unit's code fires where its score peaks."""
    examples, peaks, positions = replace(rows, values=units.scores(rows.values, codes)).peaks()
    fires = None if codes is None else replace(rows, values=units.dictionary.by_unit(codes)).at(positions) > 0
    ranking.add(examples, sampling_keys(examples), peaks, positions, fires)


def _latent_examples(
    hits: np.ndarray,
    batches: Iterable[tuple[np.ndarray, tuple[int, ...], np.ndarray | None]],
    catalog: ExampleCatalog,
    processes: Processes,
) -> LatentExamples:
    """``batches`` has each batch's examples, the shape of its positions, and its predicted classes if known."""
    wanted = dict.fromkeys(most_used_examples(hits).tolist())
    class_names = configured_names(catalog.recording.reader.hook_point.model.config)
    grids, predictions = {}, {}
    for examples, grid, classes in batches:
        for row, example in enumerate(examples.tolist()):
            if example not in wanted:
                continue
            grids[example] = grid
            # The model's names, which also name the units, go before the labels, which may be codes.
            if classes is not None and (class_names or not isinstance(catalog.labels.get(example), str)):
                predictions[example] = class_names.get(int(classes[row]), f"class {classes[row]}")
    copies, room = {}, EXAMPLE_BYTES / processes.size
    for example in processes.paced(index for index in wanted if index in grids and room > 0):
        copies[example] = catalog.example(example)
        room -= size_in_bytes(copies[example])
    labels = {} if catalog.labels.kind == "tags" else {index: catalog.labels.get(index) for index in grids}
    tables: list[dict[int, Any]] = [copies, labels, predictions, grids]
    return LatentExamples(hits, *map(processes.union, tables))


def _locator(
    prototypes: Sequence[Sequence[Prototype]],
    recording: Recording,
    score: Callable[[Rows], torch.Tensor],
    processes: Processes = ALONE,
) -> Callable[[int, Prototype], Prototype]:
    """A function that gives one of each unit's ``prototypes`` its profile, and a position in the layer's own axes."""
    units_of = defaultdict(set)
    for unit, unit_prototypes in enumerate(prototypes if recording.grid else ()):
        for prototype in unit_prototypes:
            units_of[prototype.index].add(unit)
    profiles = {}
    held = np.intersect1d(np.array(list(units_of), int), recording.feed.examples.indices)
    for rows in processes.paced(recording.replay(held)):
        scores = replace(rows, values=score(rows)).padded(torch.nan).cpu().numpy()
        for example, mask, profile in zip(rows.examples.tolist(), rows.mask, scores, strict=True):
            end = (
                np.flatnonzero(mask)[-1] + 1 if mask.ndim == 1 else None
            )  # The padding depends on the batch.
            profiles.update({(unit, example): profile[:end, ..., unit].copy() for unit in units_of[example]})
    profiles = processes.union(profiles)

    def locate(unit: int, prototype: Prototype) -> Prototype:
        profile = profiles.get((unit, prototype.index))
        if profile is None:
            return replace(prototype, position=None)
        cell = tuple(map(int, np.unravel_index(np.asarray(prototype.position), profile.shape)))
        return replace(prototype, position=cell if len(cell) > 1 else cell[0], profile=profile)

    return locate
