"""How good a fit's units are, in one table."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from tqdm.auto import trange

from ..base.errors import require_choice
from ..concept_graph import LayerConceptGraph
from ..discovery.activations import Activations, Discovery
from ..discovery.hierarchy import Inside, InsideFamily
from ..evaluation.coherence import unit_coherence, unit_distinctness
from ..evaluation.probing import (
    ProbeResult,
    ValueProbeResult,
    correlations,
    linear_probe,
    probe_units,
    value_probe,
)
from ..evaluation.stability import membership_agreement, unit_redundancy, unit_stability
from ..fitting.fit import Fit
from ..fitting.recovery import HeldOut, Recovery
from ..units.collection import ConceptUnits
from .controls import ablation_ranks
from .evidence import Evidence

N_TOP = 10
N_BACKGROUND = 500
SEARCH_DEPTH = 2000
MIN_GAIN = 0.1
MAX_CELLS = 2**26  # Of families' scores, which may number thousands a row.


def _recovery(fit: Fit, evidence: Evidence, n_examples: int, seed: int) -> Recovery | None:
    if not n_examples or not len(fit.units):
        return None
    if (
        evidence.recording is fit.recording
    ):  # The dictionary has learned from all of these but the held-out ones.
        assert fit.activations is not None
        if fit.recovery is not None:
            return fit.recovery
        examples = fit.activations.held_out_examples
    else:
        examples = np.random.default_rng(seed).permutation(evidence.recording.feed.examples.indices)
    held_out = HeldOut(
        fit.reader, evidence.recording.feed, examples[:n_examples], fit.n_rows / fit.n_examples
    )
    return held_out.measure(fit.units.dictionary)


def _affordable(fit: Fit, evidence: Evidence, seed: int) -> Evidence:
    """The evidence, or as many of its examples as leave the scores a size that fits in memory."""
    share = MAX_CELLS / (len(evidence.examples) * len(fit.units))
    if fit.units.member_kind == "neuron" or share >= 1:
        return evidence
    examples, recording = np.unique(evidence.examples), evidence.recording
    some = np.sort(
        np.random.default_rng([seed, 1]).permutation(examples)[: max(8, int(share * len(examples)))]
    )
    warnings.warn(
        f"With {len(fit.units):,} units, scores are compared on {len(some):,} of the {len(examples):,} examples. A "
        "family that seldom fires may be absent from those, and then has a stability of 0.",
        stacklevel=3,
    )
    feed = replace(recording.feed, examples=replace(recording.feed.examples, indices=some))
    return Evidence(replace(recording, feed=feed, kept=list(recording.replay(some))), fit.modality)


def _resampled(
    units: ConceptUnits,
    discovery: Discovery,
    whole: Evidence,
    evidence: Evidence,
    scores: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, float]:
    """Stability and agreement of memberships against a refit on half of the examples, scored on the rest."""
    examples = np.unique(whole.examples)
    groups = whole.groups(examples)
    n_groups = groups.max() + 1
    half = examples[np.isin(groups, np.random.default_rng(seed).permutation(n_groups)[: n_groups // 2])]
    activations = Activations(discovery)
    activations.dictionary_size = 0, 1  # Only scores are compared.
    for rows in whole.recording.replay(half):
        activations.add(rows)
    with warnings.catch_warnings():
        # A refit that finds fewer units, or none, shows as low stability.
        warnings.filterwarnings("ignore", "The graph")
        other = activations.units(discovery)
    rest = ~np.isin(evidence.examples, half)
    stability = unit_stability(scores[rest], evidence.values(other.transform)[rest])
    return stability, membership_agreement(units.membership, other.membership)


def _coherence(
    evidence: Evidence, scores: np.ndarray, embed: Callable[[list], ArrayLike], seed: int
) -> np.ndarray:
    def distinct(rows: np.ndarray, count: int) -> list[Hashable]:
        found: dict[Hashable, None] = {}
        for row in rows.tolist():
            found[evidence.item(row)] = None
            if len(found) == count:
                break
        return list(found)

    # A family's score is 0 on most rows, and those are no top items.
    tops = [
        distinct(np.argsort(-each)[: min(SEARCH_DEPTH, np.count_nonzero(each))], N_TOP) for each in scores.T
    ]
    background = distinct(np.random.default_rng(seed).permutation(len(scores))[:SEARCH_DEPTH], N_BACKGROUND)
    return unit_coherence(tops, lambda items: embed([evidence.shown(item) for item in items]), background)


def evaluate(
    concepts: LayerConceptGraph,
    data: Any = None,
    labels: Any = None,
    *,
    resamples: int = 2,
    embed: Callable[[list], ArrayLike] | None = None,
    ablate: Any = None,
    target: Any = None,
    baselines: Any = None,
    n_random: int = 19,
    n_recovered: int = 256,
    seed: int = 0,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> pd.DataFrame:
    """Measure a fit's units: a table with one row a unit, and the whole layer's figures in its ``attrs``.

    Those include ``recovered``, ``agreement`` and ``active``, where the units have directions.
    See ``LayerConceptGraph.recovery``.

    Args:
        data: Examples in any form that ``fit`` takes, best ones that the fit has not seen. By default its
            own kept activations and labels, with the fit's own ``recovered``, so that the model need not run.
        labels: For ``data``: one an example, or for tagging data a list for each. Labels add the columns
            ``label`` and ``f1`` to the units that fire most reliably for a label. Continuous ones add ``correlation``.
        resamples: How many refits, each on a random half of the examples, give ``stability``. 0 skips it.
        embed: Adds ``coherence``. A function from a list of words (or, on a layer whose positions are not
            words, of examples) to their vectors ``(items, width)``.
        ablate: A few inputs. Adds ``ablation_effect``, the mean absolute change in ``target`` with the unit's
            neurons at ``baselines`` (both as in ``ablation_effects``), and ``ablation_rank``, the share of
            ``n_random`` random groups of the same size that change it less. A family loses its latents.
        n_recovered: The most examples on which ``recovered`` is measured, at three rows each. 0 skips it.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
        >>> inputs = torch.randn(1000, 4)
        >>> concepts = LayerConceptGraph(model, "1").fit(inputs, inputs[:, 0] > 0)
        >>> list(evaluate(concepts, ablate=inputs[:16]).columns)[2:]
        ['redundancy', 'distinctness', 'stability', 'label', 'f1', 'ablation_effect', 'ablation_rank']
    """
    units = concepts.units
    if n_recovered < 0:
        raise ValueError(f"n_recovered must be 0 or more, not {n_recovered}.")
    if resamples < 0 or n_random < 1:
        raise ValueError(
            f"resamples must be 0 or more and n_random 1 or more; got {resamples} and {n_random}."
        )
    if ablate is None and (target is not None or baselines is not None):
        raise ValueError("target and baselines are for ablation. Pass the inputs to ablate as ablate=.")
    if isinstance(ablate, list | range) and all(isinstance(each, int) for each in ablate):
        raise TypeError(
            "ablate takes a few inputs, on which every unit is ablated in turn, not units' numbers."
        )
    if not units:
        raise ValueError("This fit has no units to evaluate. Fit on more examples, or choose another layer.")
    given = Evidence.of(concepts, data, labels, batch_size, additional_forward_args, show_progress)
    evidence = _affordable(concepts.fitted, given, seed)
    scores = evidence.values(units.transform)
    table = units.to_dataframe()[["name", "size"]].assign(
        redundancy=unit_redundancy(scores),
        distinctness=unit_distinctness(
            [[(each.index, each.excerpt.span) for each in unit.prototypes] for unit in units]
        ),
    )
    whole: dict[str, Any] = {}
    if (recovery := _recovery(concepts.fitted, given, n_recovered, seed)) is not None:
        whole |= {"recovered": recovery.recovered, "active": recovery.active, "agreement": recovery.agreement}
        if not isinstance(concepts.fitted.discovery, Inside | InsideFamily):  # Those are a part of the layer.
            recovery.warn_if_little(concepts.fitted.tap.layer.label, stacklevel=2)
    if resamples:
        draws = trange(resamples, desc="Refitting", disable=not show_progress)
        found = [
            _resampled(units, concepts.fitted.discovery, given, evidence, scores, seed + draw)
            for draw in draws
        ]
        table["stability"] = np.mean([stability for stability, _ in found], axis=0)
        table.loc[len(units.discovered) :, "stability"] = np.nan  # No refit looks for a defined unit.
        whole["adjusted_rand_index"] = float(np.mean([agreement for _, agreement in found]))
    if evidence.labels.kind == "values":
        table["correlation"] = correlations(*evidence.labelled(scores)[:2])
    elif evidence.labels:
        features, targets, groups = evidence.labelled(scores)
        probes = probe_units(features, targets, groups=groups, seed=seed)
        if probes.empty:
            warnings.warn(
                "No label has the 20 or so examples that probing needs, so it is left out.", stacklevel=2
            )
        else:
            firing = probe_units(features, targets, groups=groups, both_sides=False, seed=seed)
            # A label that no unit fires for still has a best unit, at about chance.
            firing = firing[firing.f1 - firing.chance > MIN_GAIN * (1 - firing.chance)]
            best = firing.reset_index().sort_values("f1").groupby("unit").last()
            table["label"], table["f1"] = best.label.astype(object), best.f1
            whole |= {"probing": float(probes.f1.mean()), "probes": probes.to_dict("index")}
    if embed is not None:
        table["coherence"] = _coherence(evidence, scores, embed, seed)
    if ablate is not None:
        table["ablation_effect"], table["ablation_rank"] = ablation_ranks(
            concepts,
            ablate,
            n_random,
            seed,
            target=target,
            baselines=baselines,
            additional_forward_args=additional_forward_args,
            internal_batch_size=batch_size,
            show_progress=show_progress,
        )
    table.attrs = (
        table.select_dtypes(float).drop(columns=["f1", "correlation"], errors="ignore").mean().to_dict()
        | whole
    )
    return table


def probe(
    concepts: LayerConceptGraph,
    data: Any = None,
    labels: Any = None,
    *,
    on: str = "units",
    seed: int = 0,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> ProbeResult | ValueProbeResult:
    """A linear probe of the labels from all the ``"units"`` or all the layer's ``"neurons"``.

    ``data`` and ``labels`` are as in :func:`evaluate`. The result has the held-out ``accuracy``, that of a
    ``control`` trained on shuffled labels, the ``majority`` label's, and ``selectivity``. Continuous labels get a
    held-out ``correlation`` and its ``control`` instead.

    Example:
        >>> inputs = torch.randn(1000, 4)
        >>> concepts = LayerConceptGraph(torch.nn.Sequential(torch.nn.Linear(4, 16)), "0").fit(inputs)
        >>> probe(concepts, inputs, inputs[:, 0] > 0, on="neurons").selectivity > 0.3
        True
    """
    require_choice("on", on, ("units", "neurons"))
    if on == "units" and not concepts.units:
        raise ValueError('This fit has no units to probe. Pass on="neurons", or fit on more examples.')
    evidence = Evidence.of(concepts, data, labels, batch_size, additional_forward_args, show_progress)
    evidence = _affordable(concepts.fitted, evidence, seed) if on == "units" else evidence
    if not evidence.labels:
        raise ValueError("A probe needs labels. Give them to fit, or pass data and labels here.")
    features, targets, groups = evidence.labelled(
        evidence.values(concepts.units.transform if on == "units" else lambda rows: rows)
    )
    return (value_probe if evidence.labels.kind == "values" else linear_probe)(
        features, targets, groups=groups, seed=seed
    )
