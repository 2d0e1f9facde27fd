"""Each unit's effect when it is ablated, beside that of random groups of its size."""

from typing import Any

import numpy as np
from torch import Tensor

from ..concept_graph import LayerConceptGraph
from ..dictionary import Dictionary
from ..explain.unit_shares import unit_drops
from ..fitting.fit import Fit


def _drops(
    fit: Fit,
    dictionary: Dictionary,
    inputs: Any,
    *,
    target: Any,
    baselines: Any,
    additional_forward_args: Any,
    internal_batch_size: int,
    show_progress: bool,
) -> Tensor:
    feed = fit.feed(inputs, None, internal_batch_size, additional_forward_args)
    return unit_drops(fit, feed, dictionary, target, baselines, internal_batch_size, show_progress)


def ablation_ranks(
    concepts: LayerConceptGraph, inputs: Any, n_random: int, seed: int, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's mean absolute effect, and the share of random groups of its size that have a smaller one."""

    def mean(drops: Tensor) -> np.ndarray:
        return drops.abs().mean(0).cpu().double().numpy()

    units, rng = concepts.units, np.random.default_rng(seed)
    groups = [unit.members for unit in (units if units.member_kind == "neuron" else units.discovered)]
    sizes, firsts, size_of = np.unique([len(each) for each in groups], return_index=True, return_inverse=True)
    if units.member_kind == "neuron":
        # Drawn from neurons that are in some unit, since dead ones would make a control too easy to beat.
        pool = np.concatenate(groups)
        groups += [rng.choice(pool, size, replace=False) for size in sizes for _ in range(n_random)]
        own, controls = np.split(mean(concepts.ablation_effects(inputs, groups, **options)), [len(units)])
    else:
        random = [units.random_groups(rng).select(firsts.tolist()) for _ in range(n_random)]
        own, *draws = (
            mean(_drops(concepts.fitted, each, inputs, **options)) for each in (units.groups, *random)
        )
        controls = np.array(draws).T
    effects, controls = own[: len(size_of), None], controls.reshape(-1, n_random)[size_of]
    ranks = np.where(np.isclose(effects, controls, atol=0), 0.5, effects > controls).mean(axis=1)
    return own, np.append(
        ranks, np.full(len(own) - len(ranks), np.nan)
    )  # A defined unit has no latents to match.
