"""A fit with one more unit, which a user has defined by examples and counterexamples."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..base.hashing import size_in_bytes
from ..base.sampling import subsample
from ..data.columns import detached
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..dictionary.definition import Definition
from ..discovery.user_concept import ExampleRows, learn_definition
from ..model.reader import Reader, stream
from ..model.recording import Recording
from ..model.resumption import Resumer
from ..units.concept_units import ConceptUnit, ConceptUnits
from ..units.scores import Scorer
from .fit import Fit
from .promotion import with_promotions
from .prototypes import with_prototypes

MIN_EXAMPLES = 3
# A fit keeps so many examples of each side for erase: the larger number if they take no more than these bytes.
FEW_TRIALS, MANY_TRIALS, TRIAL_BYTES = 128, 1024, 2**22
MAX_BYTES = 2**30


def _rows_by_example(reader: Reader, feed: Feed, what: str) -> list[ExampleRows]:
    by_example, size = {}, 0
    for (rows,), _ in stream([replace(reader, predicts=False)], feed.batches(), recorded=True):
        others = rows.others
        assert others is not None
        size += rows.values.nbytes + others.values.nbytes
        if size > MAX_BYTES:
            raise ValueError(
                f"The {what}' activations take more than 1 GiB. A few hundred examples are plenty."
            )
        for example in np.unique(rows.keys()[0]):
            parts = [part.only(np.array([example])) for part in (rows, others)][: 1 if reader.pool else 2]
            roles = [np.zeros(len(part.values), int) if part.roles is None else part.roles for part in parts]
            values = torch.cat([part.values for part in parts]).cpu()
            by_example[example] = ExampleRows(
                values, np.concatenate(roles), np.arange(len(values)) < len(parts[0].values)
            )
    if len(by_example) < MIN_EXAMPLES:
        raise ValueError(
            f"A concept needs at least {MIN_EXAMPLES} {what} that are not empty, and there are {len(by_example)}. "
            "Pass a list of them; 50 or more make its accuracy worth reading."
        )
    return [by_example[example] for example in sorted(by_example)]


def _recording(fit: Fit, examples: Feed) -> tuple[Recording, np.ndarray | None]:
    """Prototypes come from the fitted data, if its rows were kept. Else from the examples, numbered after it."""
    if fit.recording is not None and fit.recording.kept:
        return fit.recording, fit.recording.kept_examples
    shown = (prototype.index for unit in fit.units for prototype in unit.all_prototypes)
    start = max(fit.n_examples, 1 + max(shown, default=0))
    moved = replace(examples.examples, indices=examples.examples.indices + start, offset=start)
    return Recording(fit.reader, replace(examples, examples=moved, show_progress=False), MAX_BYTES), None


def _described(
    fit: Fit, definition: Definition, recording: Recording, among: np.ndarray | None
) -> ConceptUnit:
    size = int(np.median([len(unit.neurons) for unit in fit.units] or [1]).clip(1, fit.hook_point.width))
    neurons = np.sort(definition.direction.abs().topk(size).indices.numpy())
    nothing = Scorer(torch.zeros(0, fit.hook_point.width), torch.zeros(0))
    empty = ConceptUnits((), nothing, Dictionary.of_neurons([], fit.hook_point.width))
    alone = empty.with_definition(ConceptUnit(0, neurons, ""), definition)
    return with_prototypes(alone, recording, fit.modality, among=among)[0]


def _trials(*feeds: Feed) -> list[list[Any]]:
    """The sample goes by the places in the list, so two lists of one length stay paired."""

    def sample(feed: Feed, count: int) -> list[Any]:
        indices = feed.examples.indices
        return [detached(feed.examples[index]) for index in indices[subsample(range(len(indices)), count)]]

    size = max(size_in_bytes(example) for feed in feeds for example in sample(feed, MIN_EXAMPLES))
    return [
        sample(feed, int(np.clip(TRIAL_BYTES // max(size, 1), FEW_TRIALS, MANY_TRIALS))) for feed in feeds
    ]


def with_defined_unit(fit: Fit, name: str, examples: Feed, counterexamples: Feed) -> Fit:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"The first argument is the concept's name, not {name!r:.40}.")
    # The user's name wins, and a unit that had it says whose it is.
    namesakes = {unit.index: f"{name} (unit {unit.index})" for unit in fit.units if unit.name == name}
    fit = replace(fit, units=fit.units.renamed(namesakes))
    positives = _rows_by_example(fit.reader, examples, "examples")
    negatives = _rows_by_example(fit.reader, counterexamples, "counterexamples")
    with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
        definition, accuracy = learn_definition(positives, negatives)
    if examples.extra is None:
        with_concept, without = _trials(examples, counterexamples)
        definition = replace(definition, trials=(with_concept, without))
    if accuracy < 0.5 + max(0.1, math.sqrt(1 / len(positives) + 1 / len(negatives)) / 2):
        warnings.warn(
            f"The concept {name!r} has a held-out accuracy of {accuracy:.2f}, where chance gives 0.50. The layer may "
            "not hold it. Pass more examples, counterexamples that differ only in the concept, or another layer.",
            stacklevel=3,
        )
    recording, among = _recording(fit, examples)
    unit = _described(fit, definition, recording, among)
    if not unit.prototypes and among is not None:  # It fires nowhere in the fitted data.
        recording, among = _recording(replace(fit, recording=None), examples)
        unit = _described(fit, definition, recording, among)
    unit = replace(unit, index=len(fit.units), name=name, accuracy=accuracy)
    units = fit.units.with_definition(unit, definition)
    return replace(
        fit, units=with_promotions(units, Resumer(fit.reader), fit.modality, recording.feed, first=unit.index)
    )
