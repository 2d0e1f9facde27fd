"""What makes a unit fire, and how much the units matter to the output."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..base.errors import require_choice
from ..concept_graph import LayerConceptGraph
from ..data.feed import Feed
from ..evaluation.faithfulness import curve, deletion_order
from ..explain import surrogates
from ..explain.case import Case, cases
from ..explain.classes import class_shares, mean_shares, where_firing
from ..explain.ledgers import case_account
from ..explain.routes import into_units, through_units
from ..explain.shares import Attribution
from ..explain.targets import as_readout
from ..explain.tasks import require_known_threshold
from ..fitting.fit import Fit
from ..fitting.latents import Latent
from ..model.outputs import output_tensor
from .selection import Selection, UnitOrLatent, checked

PARTS = ("neurons", "codes")


def _cases(concepts: LayerConceptGraph, inputs: Any, target: Any, *options: Any) -> Iterator[Case]:
    return cases(concepts.fitted, concepts.fitted.feed(inputs, None, *options), target)


def unit_features(
    concepts: LayerConceptGraph,
    inputs: Any,
    units: UnitOrLatent | Iterable[UnitOrLatent],
    target: Any = None,
    *,
    to: str = "unit",
    on: str = "codes",
    n_steps: int = 16,
    batch_size: int = 16,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> list[pd.DataFrame]:
    """Trace units back to words, regions or columns: for each example, a table ``(features, units)``.

    Args:
        units: Units' numbers, or latents. A latent's column is called ``"latent 7"``.
        target: For ``to="output"``, as in :func:`compare`. The default is the prediction.
        to: ``"unit"``: what makes the unit fire, as the drop in its score without each feature, at the
            position where it peaks. A latent's code takes the place of the score. ``"output"``: what each
            feature adds to the target through the unit alone, by integrated gradients in ``n_steps`` steps.
        on: For ``to="output"``, whether that is through the unit's ``"codes"`` or its ``"neurons"``.

    Example:
        >>> unit_features(concepts, ["not bad at all"], units=[0, 2])[0].index.tolist()
        ['not', 'bad', 'at', 'all']
    """
    require_choice("to", to, ("unit", "output"))
    if to == "unit" and target is not None:
        raise ValueError('What makes a unit fire does not depend on a target. Did you mean to="output"?')
    require_choice("on", on, PARTS)
    items = [checked(concepts.units, item) for item in (units if isinstance(units, Iterable) else [units])]
    selections = [Selection(concepts.units, (item,)) for item in items]
    parts = [
        concepts.units.groups.select([item])
        if on == "neurons" and not isinstance(item, Latent)
        else selection.dictionary
        for item, selection in zip(items, selections, strict=True)
    ]

    def responses(rows: Tensor) -> Tensor:
        scores = concepts.units.transform(rows)
        columns = [
            part.codes(rows) if isinstance(item, Latent) else scores[:, item, None]
            for item, part in zip(items, parts, strict=True)
        ]
        return torch.cat([scores[:, :0], *columns], 1)

    if to == "unit":  # The model need not have an output that could be a target.
        target = lambda output, batch: torch.zeros(len(batch))  # noqa: E731
    columns, tables = pd.Index([selection.labels[0] for selection in selections], name="unit"), []
    for case in _cases(concepts, inputs, target, batch_size, additional_forward_args, show_progress):
        if to == "unit":
            maps = into_units(case, responses, any(isinstance(item, Latent) for item in items))
        else:
            maps = through_units(case, parts, n_steps)
        tables.append(pd.DataFrame(maps.T, pd.Index(case.features.names, name="feature"), columns))
    return tables


def unit_importance(
    concepts: LayerConceptGraph,
    inputs: Any,
    target: Any = None,
    *,
    method: str = "shapley",
    on: str = "codes",
    n_samples: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> Tensor:
    """Shapley values or LIME weights of the units, ``(batch, units)``.

    Args:
        target: As in :func:`compare`. The default is the prediction.
        method: ``"shapley"`` or ``"lime"``.
        on: A removed unit loses its ``"codes"``, as in ``intervene(remove=...)``, or its ``"neurons"``, which become 0.
        n_samples: For ``"shapley"``, orders of the units, each of which runs the model once a unit; 25 by
            default. For ``"lime"``, runs of the model; by default 5 a unit, and at least 300.

    Example:
        >>> values = unit_importance(concepts, ["not bad at all"], method="lime")
    """
    require_choice("method", method, ("shapley", "lime"))
    require_choice("on", on, PARTS)
    dictionary = concepts.units.dictionary if on == "codes" else concepts.units.groups
    explain = getattr(surrogates, method)
    rows: list[Any] = [
        explain(case.unit_game(dictionary), case.seed(seed), n_samples) if len(dictionary) else []
        for case in _cases(concepts, inputs, target, batch_size, additional_forward_args, show_progress)
    ]
    return torch.from_numpy(np.array(rows, dtype=np.float32))


def unit_deletion(
    concepts: LayerConceptGraph,
    inputs: Any,
    target: Any = None,
    *,
    on: str = "codes",
    n_deleted: int = 10,
    n_random: int = 5,
    seed: int = 0,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> pd.DataFrame:
    """Deletion curves for the units, and for ``n_random`` random partitions into groups of the same sizes.

    The units lose their codes, as in ``intervene(remove=...)``, in the order of their ledger's shares. The random
    groups, and the units with ``on="neurons"``, lose their neurons, in the order of gradient times activation.

    Returns:
        One row for each ``example``, ``grouping`` (``"units"`` or ``"random"``), ``draw`` and number of
        groups ``deleted``, from 0 to ``n_deleted``. ``drop`` is how far the target has moved against the
        decision, and ``flipped`` whether that has changed.

    Example:
        >>> curves = unit_deletion(concepts, texts[:5]).pivot_table("drop", "deleted", "grouping")
    """
    if n_deleted < 1 or n_random < 0:
        raise ValueError(f"n_deleted must be at least 1 and n_random 0, not {n_deleted} and {n_random}.")
    require_choice("on", on, PARTS)
    units, rng = concepts.units, np.random.default_rng(seed)
    partitions = [
        units.dictionary if on == "codes" else units.groups,
        *(units.random_groups(rng) for _ in range(n_random)),
    ]
    counts, tables = np.arange(min(n_deleted, len(units)) + 1), []
    each = _cases(concepts, inputs, target, batch_size, additional_forward_args, show_progress)
    for example, case in enumerate(each):
        at_layer, direction = case.layer_gradients(), case.goal.direction
        for number, groups in enumerate(partitions):
            if on == "codes" and not number:
                shares = case_account(case).shares[None].flatten(0, -2).sum(0).cpu().double().numpy()
            else:
                shares = groups.total_shares(*at_layer)
            order = deletion_order(shares, direction)
            values, flipped = curve(case.unit_game(groups), order, counts[1:])
            place = {
                "example": example,
                "grouping": "random" if number else "units",
                "draw": max(0, number - 1),
            }
            found = {"drop": np.r_[0, direction * (case.output - values)], "flipped": np.r_[False, flipped]}
            tables.append(pd.DataFrame({**place, "deleted": counts, **found}))
    return pd.concat(tables, ignore_index=True)


@torch.no_grad()
def _may_be_a_probability(fit: Fit, feed: Feed) -> bool:
    output = output_tensor(fit.tap.model(feed.first(feed.batch_size)))
    return output[0].numel() == 1 and bool(output.max() <= 1)


def class_importance(
    concepts: LayerConceptGraph,
    data: Any,
    labels: Any = None,
    *,
    method: str = "code",
    threshold: float | None = None,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool = False,
) -> pd.DataFrame:
    """``(units, classes)``: each unit's mean share in a class's logit, over the examples of that class.

    The columns are the class indices that occur. For a tagger they are the predicted tags, and means are over
    tokens.

    Args:
        labels: Each example's class index. The default is the prediction, even if the data has labels.
        method: ``"code"`` takes the unit's share in the logit's ledger, as ``explain`` gives it. The others act on
            its neurons. ``"firing"`` sums gradient times activation over the positions where the unit is in the
            top tenth of the units' scores, or the top three. ``"gradient"`` sums it over all positions, where a
            unit's silence counts too. ``"ablation"`` runs the model once for each unit.
        threshold: For a model with one output, the value above which it predicts class 1. The default is
            0.5 for a probability, and otherwise 0.

    Example:
        >>> leading = class_importance(concepts, texts, [1] * 48 + [0] * 48)[1].nlargest(5)
    """
    require_choice("method", method, ("firing", "gradient", "ablation", "code"))
    fit = concepts.fitted
    run = Attribution(
        fit.reader,
        fit.units.dictionary if method == "code" else fit.units.groups,
        as_readout(None, 1),
        max_rows=batch_size,
    )
    if method == "firing" and fit.units.member_kind == "neuron":  # A silent family has no share as it is.
        run = replace(run, counts=partial(where_firing, fit.units.transform))
    method = "gradient" if method == "firing" else method
    feed = fit.feed(data, labels, batch_size, additional_forward_args, show_progress)
    means, counts = mean_shares(
        total
        for examples, batch, own in feed.batches()
        for total in class_shares(
            run,
            method,
            examples,
            batch,
            None if labels is None else own,
            fit.tap.model.facts.threshold if threshold is None else threshold,
        )
    )
    if labels is None and threshold is None and list(counts) == [1] and _may_be_a_probability(fit, feed):
        require_known_threshold(fit.tap.model, feed.first(1))
    return pd.DataFrame(means, pd.RangeIndex(len(fit.units), name="unit")).rename_axis(columns="class")
