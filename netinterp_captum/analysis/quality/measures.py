"""How good a fit's units are, in one table."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from ...base.errors import require_choice
from ...base.progress import tracked
from ...concept_graph import LayerConceptGraph
from ...dictionary import Dictionary
from ...discovery.activations import Activations
from ...discovery.opening import OpenedCommunity, OpenedFamily
from ...evaluation import probing
from ...evaluation.coherence import unit_coherence, unit_distinctness
from ...evaluation.stability import membership_agreement, unit_redundancy, unit_stability
from ...fitting.fit import Fit
from ...fitting.recovery import HeldOut, Recovery
from ...model.resumption import Resumer
from ...units.concept_units import ConceptUnits
from .activations import LabelledActivations, record_activations

N_TOP, N_BACKGROUND, SEARCH_DEPTH = 10, 500, 2000
MIN_GAIN = 0.1  # of the way from chance to an F1 of 1


def _recovery(fit: Fit, activations: LabelledActivations, n_examples: int, seed: int) -> Recovery | None:
    feed = activations.recording.feed
    if activations.recording is not fit.recording:
        examples = np.random.default_rng(seed).permutation(feed.examples.indices)
    elif fit.recovery is None:  # The dictionary has learned from all the others.
        examples = fit.kept()[1].held_out_examples
    else:
        return fit.recovery
    held_out = HeldOut(Resumer(fit.reader, None, fit.n_rows / fit.n_examples), feed, examples[:n_examples])
    return held_out.measure(fit.units.dictionary)


def _stability(
    fit: Fit, everything: LabelledActivations, scored: LabelledActivations, scores: np.ndarray, seed: int
) -> tuple[np.ndarray, float]:
    """Stability and agreement of memberships against a refit on half of the examples, scored on the rest."""
    examples = np.unique(everything.examples)
    groups = everything.groups(examples)
    n_groups = groups.max() + 1
    half = examples[np.isin(groups, np.random.default_rng(seed).permutation(n_groups)[: n_groups // 2])]
    activations = Activations(fit.discovery)
    activations.dictionary_size = 0, 1  # Only scores are compared.
    for rows in everything.recording.replay(half):
        activations.add(rows)
    with warnings.catch_warnings():
        # A refit that finds fewer units, or none, shows as low stability.
        warnings.filterwarnings("ignore", "The graph")
        other = activations.units(fit.discovery)
    rest = ~np.isin(scored.examples, half)
    stability = unit_stability(scores[rest], scored.values(other.transform)[rest])
    return stability, membership_agreement(fit.units.membership, other.membership)


def _add_probing(
    table: pd.DataFrame, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int
) -> None:
    probes = probing.probe_units(scores, labels, groups=groups, seed=seed)
    if probes.empty:
        warnings.warn(
            "Probing is left out, because it needs a label with about 20 examples or more.", stacklevel=3
        )
        return
    firing = probing.probe_units(scores, labels, groups=groups, both_sides=False, seed=seed)
    # A label that no unit fires for still has a best unit, at about chance.
    firing = firing[firing.f1 - firing.chance > MIN_GAIN * (1 - firing.chance)]
    best = firing.reset_index().sort_values("f1").groupby("unit").last()
    table["label"], table["f1"] = best.label.astype(object), best.f1
    table.attrs |= {"probing": float(probes.f1.mean()), "probes": probes.to_dict("index")}


def _coherence(
    activations: LabelledActivations, scores: np.ndarray, embed: Callable[[list], ArrayLike], seed: int
) -> np.ndarray:
    def distinct(rows: np.ndarray, count: int) -> list[Hashable]:
        items: dict[Hashable, None] = {}
        for row in rows[:SEARCH_DEPTH].tolist():
            items[activations.item(row)] = None
            if len(items) == count:
                break
        return list(items)

    # A family's score is 0 on most rows, and those are no top items.
    tops = [distinct(np.argsort(-column)[: np.count_nonzero(column)], N_TOP) for column in scores.T]
    background = distinct(np.random.default_rng(seed).permutation(len(scores)), N_BACKGROUND)
    return unit_coherence(tops, lambda items: embed(list(map(activations.shown, items))), background)


def _ablation_ranks(
    units: ConceptUnits, drops: Callable[[Dictionary], Tensor], n_random: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's mean absolute effect, and the share of random groups of its size that have a smaller one."""
    ranked = units.discovered if units.scores_are_codes else units  # A defined unit has no latents to match.
    _, firsts, size_of = np.unique(
        [len(unit.members) for unit in ranked], return_index=True, return_inverse=True
    )
    rng = np.random.default_rng(seed)
    # Drawn from the members of some unit, since dead ones would make a control too easy to beat.
    random = (units.random_groups(rng, among_members=True).select(firsts.tolist()) for _ in range(n_random))
    effects, *draws = (
        drops(groups).abs().mean(0).cpu().double().numpy() for groups in (units.groups, *random)
    )
    measured, controls = effects[: len(ranked)], np.array(draws)[:, size_of]
    ranks = np.where(np.isclose(measured, controls, atol=0), 0.5, measured > controls).mean(0)
    return effects, np.pad(ranks, (0, len(units) - len(ranks)), constant_values=np.nan)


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
    show_progress: bool | None = None,
) -> pd.DataFrame:
    """Measure a fit's units: a table with one row for each unit, and the whole layer's figures in its ``attrs``.

    Those include ``recovered``, ``agreement`` and ``active``, where the units have directions.
    See ``LayerConceptGraph.recovery``.

    For ``stability``, each resample fits the units on half of the examples and scores the other half with both fits.
    A unit without a partner counts 0. For ``f1``, a label's best unit and its threshold are chosen on one half and
    tested on the other, and the label needs 10 cases in each. The columns stay empty unless the F1 is clearly above
    chance. Copies of an example stay in the same half.

    ``attrs`` also has each column's mean, the ``adjusted_rand_index`` of the refits' memberships, each label's best
    unit as ``probes``, and their mean F1 as ``probing``.

    ``ablate`` runs the model about ten times for each unit and input, so give it only a few inputs on a CPU. With 19
    random groups, one unit in 20 reaches rank 1 by chance. For ``embed``, use another model than the one studied.

    Args:
        data: Examples in any form that ``fit`` takes, best ones that the fit has not seen. By default its
            own kept activations and labels, with the fit's own ``recovered``, so that the model need not run.
        labels: For ``data``: one for each example, or for tagging data a list for each. Labels add the columns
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
    fit, units = concepts.fitted, concepts.units
    if resamples < 0 or n_recovered < 0 or n_random < 1:
        raise ValueError(
            f"resamples and n_recovered must be 0 or more, and n_random 1 or more; got {resamples}, "
            f"{n_recovered} and {n_random}."
        )
    if ablate is None and (target is not None or baselines is not None):
        raise ValueError("target and baselines are for ablation. Pass the inputs to ablate as ablate=.")
    if isinstance(ablate, list | range) and all(isinstance(item, int) for item in ablate):
        raise TypeError(
            "ablate takes a few inputs, on which every unit is ablated in turn, not units' numbers."
        )
    if not units:
        raise ValueError("This fit has no units to evaluate. Fit on more examples, or choose another layer.")
    everything = record_activations(fit, data, labels, batch_size, additional_forward_args, show_progress)
    scored = everything.affordable(seed)
    scores = scored.values(units.transform)
    tops = [[(prototype.index, prototype.excerpt.span) for prototype in unit.prototypes] for unit in units]
    table = units.to_dataframe()[["name", "size"]]
    table = table.assign(redundancy=unit_redundancy(scores), distinctness=unit_distinctness(tops))
    recovery = _recovery(fit, everything, n_recovered, seed) if n_recovered else None
    if recovery is not None:
        table.attrs |= {name: getattr(recovery, name) for name in ("recovered", "active", "agreement")}
        if not isinstance(fit.discovery, OpenedCommunity | OpenedFamily):  # Those are a part of the layer.
            recovery.warn_if_little(fit.hook_point.layer.label, stacklevel=2)
    if resamples:
        draws = tracked(range(seed, seed + resamples), "Refitting", show_progress, "fits")
        refits = [_stability(fit, everything, scored, scores, draw) for draw in draws]
        table["stability"] = np.mean([stability for stability, _ in refits], axis=0)
        table.loc[len(units.discovered) :, "stability"] = np.nan  # No refit looks for a defined unit.
        table.attrs["adjusted_rand_index"] = float(np.mean([agreement for _, agreement in refits]))
    if scored.labels.kind == "values":
        table["correlation"] = probing.correlations(*scored.labelled(scores)[:2])
    elif scored.labels:
        _add_probing(table, *scored.labelled(scores), seed)
    if embed is not None:
        table["coherence"] = _coherence(scored, scores, embed, seed)
    if ablate is not None:
        drops = partial(
            concepts.ablation_effects,
            list(ablate) if isinstance(ablate, Iterator) else ablate,
            target=target,
            baselines=baselines,
            additional_forward_args=additional_forward_args,
            internal_batch_size=batch_size,
            show_progress=show_progress,
        )
        table["ablation_effect"], table["ablation_rank"] = _ablation_ranks(units, drops, n_random, seed)
    means = table.select_dtypes(float).drop(columns=["f1", "correlation"], errors="ignore").mean()
    table.attrs = means.to_dict() | table.attrs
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
    show_progress: bool | None = None,
) -> probing.ProbeResult | probing.ValueProbeResult:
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
    rows = record_activations(
        concepts.fitted, data, labels, batch_size, additional_forward_args, show_progress
    )
    if not rows.labels:
        raise ValueError("A probe needs labels. Give them to fit, or pass data and labels here.")
    rows = rows.affordable(seed) if on == "units" else rows
    features, targets, groups = rows.labelled(
        rows.values(concepts.units.transform if on == "units" else Tensor.detach)
    )
    fit_probe = probing.value_probe if rows.labels.kind == "values" else probing.linear_probe
    return fit_probe(features, targets, groups=groups, seed=seed)
