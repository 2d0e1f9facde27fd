"""What a default fit recovers and costs, how its ledgers read, and how it compares with an autoencoder."""

import itertools
import time
from unittest import mock

import numpy as np
import torch

from netinterp_captum import GraphCommunities, LayerConceptGraph, intervene
from netinterp_captum.discovery.communities import graph_communities
from netinterp_captum.discovery.dictionary_learning import growth
from netinterp_captum.discovery.dictionary_learning.training_rows import TrainingRows
from netinterp_captum.evaluation.stability import unit_stability
from netinterp_captum.fitting import prototypes

from .autoencoder import train_top_k
from .sites import PlainHooks

PASS_SHARE = 8  # A plain pass is timed on one in so many examples.
LONGER = 10  # The autoencoder trains for so many times as long as the dictionary learned.
STABILITY_ROWS = 10_000


def timed_fit(subject):
    """The fit, and its seconds.

    ``learning`` covers the whole dictionary, with its gradients and held-out checks. ``growing`` is the part of that
    which a fit with one direction a unit does not pay. ``coding`` is the pass that codes all the rows for prototypes.
    """
    starts, ends = {}, {}

    def timed(module, name, stage):
        function = getattr(module, name)

        def run(*args, **kwargs):
            starts.setdefault(stage, time.perf_counter())
            result = function(*args, **kwargs)
            ends[stage] = time.perf_counter()
            return result

        return mock.patch.object(module, name, run)

    with (
        timed(LayerConceptGraph, "fit", "fit"),
        timed(graph_communities, "learn_dictionary", "learning"),
        timed(growth, "_many_latents_per_unit", "growing"),
        timed(prototypes, "_rank", "coding"),
    ):
        concepts = LayerConceptGraph(subject.model, subject.layer, modality=subject.modality).fit(
            subject.train
        )
    ends["growing"] = ends["learning"]
    return concepts, {stage: ends[stage] - started for stage, started in starts.items()}


@torch.inference_mode()
def plain_pass_seconds(subject):
    started = time.perf_counter()
    some = sorted(subject.train, key=len) if isinstance(subject.train[0], str) else subject.train
    batches = [some[start : start + 16] for start in range(0, len(some), 16)][PASS_SHARE // 2 :: PASS_SHARE]
    for batch in itertools.chain.from_iterable(map(subject.batches, batches)):
        subject.model(**batch)
    return (time.perf_counter() - started) * len(some) / sum(map(len, batches))


def recovered(hooks, rebuilt, at_mean):
    margin, divergence, agreement = hooks.errors(rebuilt)
    return {
        "by margin": 1 - margin / at_mean[0],
        "by KL": 1 - divergence / at_mean[1],
        "agreement": agreement,
    }


def our_recovery(concepts, hooks, at_mean):
    """The layer is rebuilt from the codes and ``latents.directions``."""
    codes = concepts.units.dictionary.encode(hooks.rows)
    rebuilt = codes.offset + codes.sparse(len(concepts.latents)) @ concepts.latents.directions
    figures = {"latents": len(concepts.latents), "active": float((codes.values > 0).sum(1).float().mean())}
    return (
        figures
        | recovered(hooks, rebuilt, at_mean)
        | {"printed": concepts.recovery.recovered, "printed by margin": concepts.recovery.by_margin}
    )


def training_rows(concepts):
    """The rows that the dictionary learned from, less their offsets."""
    return TrainingRows.draw(concepts.fitted.activations, concepts.units.scorer).deviations


def autoencoder_recovery(concepts, rows, seconds, hooks, at_mean, checkpoint):
    """Of the same size and sparsity, on the same rows and from the same offsets. None while it is still training."""
    coder = concepts.units.dictionary.coder
    autoencoder = train_top_k(rows, coder.n_latents, coder.n_active, LONGER * seconds, checkpoint)
    if autoencoder is None:
        return None
    offset = coder.offsets.origin_of(hooks.rows)
    with torch.no_grad():
        rebuilt = offset + torch.cat(
            [autoencoder.rebuild(block) for block in (hooks.rows - offset).split(2048)]
        )
    return {"steps": autoencoder.n_steps} | recovered(hooks, rebuilt, at_mean)


def ledger_figures(ledgers):
    changes = np.array([abs(ledger.output - ledger.base) for ledger in ledgers])
    sizes = [np.sort(np.abs(ledger.shares))[::-1] for ledger in ledgers]
    return {
        "median remainder": np.median([abs(ledger.remainder) for ledger in ledgers] / changes),
        "ten units hold": np.median([shares[:10].sum() / shares.sum() for shares in sizes]),
        "mostly remainder": np.mean([ledger.is_mostly_remainder for ledger in ledgers]),
        "median delta": np.median([abs(ledger.delta) for ledger in ledgers] / changes),
    }


def left_after_removal(concepts, n_units=12):
    """The mean of a unit's code on its best prototypes with the unit removed, over its code before."""
    left = []
    for unit in concepts.units[:: 1 + len(concepts.units) // n_units]:
        examples = [prototype.example for prototype in unit.prototypes[:2]]
        if examples:
            before = concepts.codes(examples)[:, unit.index].sum()
            with intervene(concepts, remove=[unit.index]):
                left.append(float(concepts.codes(examples)[:, unit.index].sum() / before))
    return np.mean(left)


def stability(subject):
    """Between fits of 1,024 latents on the two halves of the data, on the test rows."""
    options = {"modality": subject.modality, "discovery": GraphCommunities(n_latents=1024)}
    first, second = (
        LayerConceptGraph(subject.model, subject.layer, **options).fit(subject.train[half::2])
        for half in (0, 1)
    )
    rows = PlainHooks(subject, first.layer).rows[:STABILITY_ROWS]

    def between(read):
        one, other = (read(fit).numpy() for fit in (first, second))
        return unit_stability(one, other), max(one.shape[1], other.shape[1])

    readings = {
        "scores": lambda fit: fit.units.transform(rows),
        "codes": lambda fit: fit.units.codes(rows),
        "codes with one latent a unit": lambda fit: fit.refit(GraphCommunities(n_latents=0)).units.codes(
            rows
        ),
        "latents": lambda fit: fit.units.dictionary.per_latent().codes(rows),
    }
    figures = {"n_latents": len(first.latents)}
    for name, read in readings.items():
        matches, count = between(read)
        figures[name] = matches.sum() / count
    return figures | {"latents above 0.7": np.mean(matches > 0.7)}
