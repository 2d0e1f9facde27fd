"""The fourth stage: finding the units, with the model at hand to size their dictionary and to measure it."""

import math
from collections.abc import MutableMapping
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..base.failures import Attempt
from ..data.feed import Feed
from ..dictionary import Dictionary
from ..dictionary.codes import Coder
from ..discovery.activations import Activations, Discovery
from ..discovery.communities import GraphCommunities
from ..discovery.dictionary_learning.emphasis import strongest_rows
from ..explain.gradients import differentiate
from ..model.hook_point import Edit
from ..model.recording import Recording
from ..model.resumption import Resumer, Run
from ..units.concept_units import ConceptUnits
from .recovery import HeldOut, Recovery, n_affordable
from .reference_output import ReferenceOutput

N_GRADIENTS = 32


def discover(
    activations: Activations, recording: Recording, resumer: Resumer
) -> tuple[ConceptUnits, Recovery | None]:
    reader, processes = recording.reader, activations.processes
    rows_per_example = resumer.rows_per_example
    examples = activations.hold_out(
        n_affordable(reader.hook_point.model.facts, rows_per_example, reader.hook_point.width)
    )
    held_out = HeldOut(resumer, recording.feed, examples, processes)
    measured: MutableMapping[Coder, Recovery | None] = WeakKeyDictionary()

    def recovered(dictionary: Dictionary) -> float:
        recovery = measured[dictionary.coder] = held_out.measure(dictionary)
        if recovery is None:
            return math.nan
        # A classifier's dictionary is sized by the margin, since that is what a ledger explains.
        return recovery.recovered if math.isnan(recovery.by_margin) else recovery.by_margin

    activations.recovered = recovered
    activations.find_gradients = partial(_gradients, activations, recording.feed, resumer)
    units = activations.units(activations.discovery, recording.feed.show_progress)
    activations.recovered = activations.find_gradients = None  # A refit does not run the model.
    units.dictionary.follow(activations.sample(1))
    # Rank 0 hands its units to the others, which then have another object. So they all measure again.
    if processes.size == 1 and units.dictionary.coder in measured:
        recovery = measured[units.dictionary.coder]
    else:
        recovery = held_out.measure(units.dictionary) if len(units) else None
    return with_a_graph(units, activations.discovery, activations), recovery


def _gradients(activations: Activations, feed: Feed, resumer: Resumer) -> list[Tensor]:
    """The prediction's gradients at the layer, on a few examples that are not held out."""
    hook_point, processes = resumer.reader.hook_point, activations.processes
    if hook_point.model.facts.generates_tokens:  # The output then listens to nearly every axis.
        return []

    def strength(run: Run, edit: Edit) -> Tensor:
        output = run(edit)
        return ReferenceOutput(output, torch.tensor(True), hook_point.model.facts).strength(output)[None]

    n_held_out = len(activations.held_out_examples)
    examples = activations.examples.draw(n_held_out + N_GRADIENTS)[0][n_held_out:].tolist()
    gradients: dict[int, Tensor] = {}
    in_shard = np.array(examples, int)[np.isin(examples, feed.examples.indices)]
    alone = hook_point.model.facts.task == "embedding"  # Its output may hold the padding's states.
    for indices, batch in processes.paced(resumer.batches(feed, in_shard, alone=alone)):
        run = resumer.once(indices, batch)
        with Attempt():  # Some operations have no backward pass.
            gradient_of = differentiate(hook_point, partial(strength, run))[2]
            gradients.update(zip(indices.tolist(), map(strongest_rows, gradient_of(0).split(1)), strict=True))
    gradients = processes.union(gradients)
    return [gradients[index] for index in examples if index in gradients]


def with_a_graph(units: ConceptUnits, discovery: Discovery, activations: Activations) -> ConceptUnits:
    """Discoveries that need no graph get the default one, for neighbours and plots, unless they decline it."""
    if units.graph is not None or not getattr(discovery, "graph", True):
        return units
    return units.with_graph(activations.graph(min_penalty=GraphCommunities().min_penalty))
