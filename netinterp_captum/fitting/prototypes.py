"""The fifth stage: a pass over the recorded rows, which finds each unit's and each latent's best examples."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..base.classes import configured_names
from ..base.hashing import size_in_bytes
from ..base.labels import as_parts
from ..base.processes import ALONE, Processes
from ..base.progress import progress_bar, stages
from ..base.rows import Rows, in_blocks
from ..base.sampling import shuffle_keys
from ..dictionary import Codes
from ..discovery.activations import Activations
from ..modalities import Images, Modality
from ..model.recording import Recording
from ..units.class_names import class_terms, names_of_labels
from ..units.concept_units import ConceptUnits
from ..units.description import DEPTH, describe
from ..units.excerpts import Prototype
from ..units.naming import unique_names
from ..units.top_examples import LatentExamples, LatentRanking, UnitRanking, most_used_examples
from .catalog import ExampleCatalog

EXAMPLE_BYTES = 2**28  # The most that copies of the latents' examples take.

# Each batch's examples, the shape of its positions, and its predicted classes if they are known.
Batches = list[tuple[np.ndarray, tuple[int, ...], np.ndarray | None]]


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

    unit_ranking = UnitRanking(DEPTH)
    latent_ranking = LatentRanking(dictionary.n_latents, isinstance(modality, Images))
    batches: Batches = []
    for rows in processes.paced(in_blocks(_noted(recording, among, batches))):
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

    catalog = ExampleCatalog(recording, modality, processes)
    with stages("Naming the units", recording.feed.show_progress):
        units = describe(units, unit_ranking, catalog, processes)
    classes = _classes(batches, catalog, processes)
    if isinstance(modality, Images) or recording.reader.predicts:  # Pictures have no words.
        units = _named_by_classes(units, classes)
    latent_examples = _latent_examples(latent_ranking, batches, classes, catalog, processes)
    locate = _locator(
        [unit.all_prototypes for unit in units],
        recording,
        lambda rows: units.scores(rows.values, known_codes(rows)),
        processes,
    )
    return replace(units.map_prototypes(locate), latent_examples=latent_examples)


def _noted(recording: Recording, among: np.ndarray | None, batches: Batches) -> Iterator[Rows]:
    """The recording's rows, under a progress bar. Each batch is noted in ``batches``."""
    total = len(recording.feed.examples if among is None else among)
    with progress_bar("Finding prototypes", recording.feed.show_progress, total) as progress:
        for rows in recording.replay(among, title=None):
            batches.append((rows.examples, rows.grid, rows.predictions))
            yield rows
            progress.update(len(rows.examples))


def best_examples(
    units: ConceptUnits, recording: Recording, modality: Modality, k: int, firing: bool
) -> list[list[Prototype]]:
    """Each unit's top ``k`` examples, exactly."""
    ranking = UnitRanking(k)
    for rows in in_blocks(recording.replay()):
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


def _predictions(batches: Batches, catalog: ExampleCatalog) -> dict[int, str]:
    """The names of the predicted classes. Where the model has no names, labels that are words tell more."""
    class_names = configured_names(catalog.recording.reader.hook_point.model.class_labels)
    return {
        example: class_names.get(predicted, f"class {predicted}")
        for examples, _, classes in batches
        if classes is not None
        for example, predicted in zip(examples.tolist(), classes.tolist(), strict=True)
        if class_names or not isinstance(catalog.labels.get(example), str)
    }


def _classes(batches: Batches, catalog: ExampleCatalog, processes: Processes) -> LatentExamples:
    """A table without hits, which knows the class of every example."""
    predictions = processes.union(_predictions(batches, catalog))
    labels: dict[int, Any] = catalog.labels
    if catalog.labels.kind == "tags":
        tags = {tag for label in catalog.labels.values() for tag in as_parts(label) if tag is not None}
        labels = dict(enumerate(tags))
    class_names = configured_names(catalog.recording.reader.hook_point.model.class_labels)
    return LatentExamples(
        labels={} if catalog.labels.kind == "tags" else labels,
        predictions=predictions,
        label_names=names_of_labels(labels, predictions, class_names),
    )


def _named_by_classes(units: ConceptUnits, classes: LatentExamples) -> ConceptUnits:
    candidates = []
    for unit in units:
        best = [prototype.index for prototype in unit.prototypes]
        terms, otherwise = class_terms(map(classes.class_of, best), classes.n_classes)
        candidates.append(terms or [otherwise])
    return units.renamed(dict(enumerate(unique_names(candidates))))


def _latent_examples(
    ranking: LatentRanking,
    batches: Batches,
    classes: LatentExamples,
    catalog: ExampleCatalog,
    processes: Processes,
) -> LatentExamples:
    hits = ranking.finish(processes)
    wanted = dict.fromkeys(most_used_examples(hits).tolist())
    grids = {index: grid for examples, grid, _ in batches for index in examples.tolist() if index in wanted}
    copies, room = {}, EXAMPLE_BYTES / processes.size
    for example in processes.paced(index for index in wanted if index in grids and room > 0):
        copies[example] = catalog.example(example)
        room -= size_in_bytes(copies[example])
    copies, grids = processes.union(copies), processes.union(grids)
    return replace(
        classes,
        hits=hits,
        areas=ranking.areas,
        examples=copies,
        grids=grids,
        labels={} if catalog.labels.kind == "tags" else {index: catalog.labels.get(index) for index in grids},
        predictions={index: classes.predictions[index] for index in grids if index in classes.predictions},
    )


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
    for rows in processes.paced(in_blocks(recording.replay(held))):
        scores = replace(rows, values=score(rows)).padded(torch.nan).cpu().numpy()
        for example, mask, profile in zip(rows.examples.tolist(), rows.mask, scores, strict=True):
            # The padding depends on the batch.
            end = np.flatnonzero(mask)[-1] + 1 if mask.ndim == 1 else None
            profiles.update({(unit, example): profile[:end, ..., unit].copy() for unit in units_of[example]})
    profiles = processes.union(profiles)

    def locate(unit: int, prototype: Prototype) -> Prototype:
        profile = profiles.get((unit, prototype.index))
        if profile is None:
            return replace(prototype, position=None)
        cell = tuple(map(int, np.unravel_index(np.asarray(prototype.position), profile.shape)))
        return replace(prototype, position=cell if len(cell) > 1 else cell[0], profile=profile)

    return locate
