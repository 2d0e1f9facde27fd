"""What makes a unit fire, and how much the units matter to the output."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..base.classes import ClassLabels, class_index, class_name
from ..base.errors import require_choice
from ..concept_graph import LayerConceptGraph
from ..data.batch import Batch
from ..dictionary import Dictionary
from ..evaluation.faithfulness import curve, deletion_order
from ..explain.case import cases
from ..explain.class_shares import mean_class_shares
from ..explain.feature_maps import into_units, through_units
from ..explain.games import lime, shapley
from ..explain.shares import Shares, estimate_shares
from ..explain.targets import Target, ValueFunction
from ..explain.tasks import require_known_threshold
from ..fitting.fit import Fit
from ..fitting.latents import Latent
from ..model.outputs import output_tensor
from .selection import Selection, UnitOrLatent

NO_TARGET = Target(
    "nothing", lambda _, batch: torch.zeros(len(batch)), lambda _, batch: torch.zeros(len(batch))
)


def _parts(concepts: LayerConceptGraph, on: str) -> Dictionary:
    """The dictionary in which a unit's part is its codes, or its neurons."""
    require_choice("on", on, ("codes", "neurons"))
    return concepts.units.dictionary if on == "codes" else concepts.units.groups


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
    show_progress: bool | None = None,
) -> list[pd.DataFrame]:
    """Trace units back to words, regions or columns: for each example, a table ``(features, units)``.

    Args:
        units: Units' numbers, or latents. A latent's column is called ``"latent 7"``.
        target: For ``to="output"``, as in :func:`compare`.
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
    fit, dictionary, chosen = concepts.fitted, _parts(concepts, on), Selection.of(concepts.units, units)
    parts = [
        chosen.dictionary.select([column]) if isinstance(item, Latent) else dictionary.select([item])
        for column, item in enumerate(chosen.items)
    ]

    def responses(rows: Tensor) -> Tensor:
        scores, columns = fit.units.transform(rows), rows.new_empty(len(rows), len(chosen))
        for column, item in enumerate(chosen.items):
            columns[:, column] = (
                parts[column].codes(rows)[:, 0] if isinstance(item, Latent) else scores[:, item]
            )
        return columns

    if to == "unit":  # The model need not have an output that could be a target.
        target = NO_TARGET
    feed, tables = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress), []
    has_latents = any(isinstance(item, Latent) for item in chosen.items)
    for case in cases(fit, feed, target):
        maps = (
            into_units(case, responses, has_latents) if to == "unit" else through_units(case, parts, n_steps)
        )
        features = pd.Index(case.features.names, name="feature")
        tables.append(pd.DataFrame(maps.T, features, pd.Index(chosen.labels, name="unit")))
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
    show_progress: bool | None = None,
) -> Tensor:
    """Shapley values or LIME weights of the units, ``(batch, units)``.

    Args:
        target: As in :func:`compare`.
        method: ``"shapley"`` or ``"lime"``.
        on: A removed unit loses its ``"codes"``, as in ``intervene(remove=...)``, or its ``"neurons"``, which become 0.
        n_samples: For ``"shapley"``, orders of the units, each of which runs the model once for each unit; 25 by
            default. For ``"lime"``, runs of the model; by default 5 for each unit, and at least 300.

    Example:
        >>> values = unit_importance(concepts, ["not bad at all"], method="lime")
    """
    require_choice("method", method, ("shapley", "lime"))
    dictionary, solve = _parts(concepts, on), shapley if method == "shapley" else lime
    feed = concepts.fitted.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    rows: list[Any] = [
        solve(case.unit_game(dictionary), case.seed(seed), n_samples) if len(dictionary) else []
        for case in cases(concepts.fitted, feed, target)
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
    show_progress: bool | None = None,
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
        raise ValueError(
            f"n_deleted must be at least 1 and n_random at least 0, not {n_deleted} and {n_random}."
        )
    fit, rng = concepts.fitted, np.random.default_rng(seed)
    groupings = {("units", 0): _parts(concepts, on)}
    groupings |= {("random", draw): fit.units.random_groups(rng) for draw in range(n_random)}
    feed = fit.feed(inputs, None, batch_size, additional_forward_args, show_progress)
    counts, rows = np.arange(1, min(n_deleted, len(fit.units)) + 1), []
    for example, case in enumerate(cases(fit, feed, target)):
        at_layer, direction = case.layer_gradients(), case.target.direction
        for (grouping, draw), groups in groupings.items():
            is_ledger = grouping == "units" and on == "codes"
            shares = case.shares(groups) if is_ledger else Shares.at(groups, *at_layer)
            order = deletion_order(shares.totals[0].numpy(force=True), direction)
            values, flipped = curve(case.unit_game(groups), order, counts)
            points = [(0, 0.0, False), *zip(counts, direction * (case.output - values), flipped, strict=True)]
            rows += [(example, grouping, draw, *point) for point in points]
    return pd.DataFrame(rows, columns=["example", "grouping", "draw", "deleted", "drop", "flipped"])


def _latent_totals(fit: Fit, max_rows: int, batch: Batch, value: ValueFunction) -> Tensor:
    """``(batch, latents)``. A latent in no unit counts as remainder."""
    dictionary = fit.units.dictionary
    shares = estimate_shares(fit.reader, dictionary, batch, value, max_rows=max_rows)
    latents = shares.codes.indices.flatten(1).long()
    amounts = shares.latents.flatten(1).where(dictionary.latent_units[latents] >= 0, 0)
    return amounts.new_zeros(len(batch), dictionary.n_latents).scatter_add(1, latents, amounts)


def _two_classes(between: Sequence[int | str], labels: ClassLabels) -> tuple[int, int]:
    given = [between] if isinstance(between, str | int) else between
    indices = [class_index(labels, item) if isinstance(item, str) else int(item) for item in given]
    if len(indices) != 2 or indices[0] == indices[1]:
        raise ValueError(f"between takes two different classes, such as (0, 1), not {between!r:.60}.")
    return indices[0], indices[1]


def class_importance(
    concepts: LayerConceptGraph,
    data: Any,
    labels: Any = None,
    *,
    method: str = "code",
    of: str = "units",
    between: Sequence[int | str] | None = None,
    threshold: float | None = None,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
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
        of: ``"latents"`` gives a row for each latent, which is finer. It needs ``method="code"``.
        between: Two classes, by index or name. Each one's column then has the shares in its logit's lead over the
            other's, which is what tells them apart. Examples of other classes do not count.
        threshold: For a model with one output, the value above which it predicts class 1. The default is
            0.5 for a probability, and otherwise 0.

    Example:
        >>> leading = class_importance(concepts, texts, [1] * 48 + [0] * 48)[1].nlargest(5)
    """
    require_choice("of", of, ("units", "latents"))
    fit, measure = concepts.fitted, concepts.share_function(method, batch_size)
    if of == "latents":
        if method != "code":
            raise ValueError(f'method={method!r} acts on neurons. Use method="code" with of="latents".')
        measure = partial(_latent_totals, fit, batch_size)
    feed = fit.feed(data, labels, batch_size, additional_forward_args, show_progress)
    pair = None if between is None else _two_classes(between, fit.hook_point.model.class_labels)
    if pair is not None and labels is not None and fit.hook_point.model.facts.task == "classes":
        wanted = [index for index, label in feed.labels().items() if label in pair]
        feed = feed.only(wanted) if wanted else feed
    means, counts = mean_class_shares(
        fit.reader, feed, measure, use_labels=labels is not None, threshold=threshold, between=pair
    )
    for index in pair or ():
        if index not in means:
            raise ValueError(
                f"No example is {'predicted' if labels is None else 'labelled'} as "
                f"{class_name(fit.hook_point.model.class_labels, index)}. Pass examples of both classes, with their "
                "labels."
            )
    if labels is None and threshold is None and list(counts) == [1]:
        with torch.no_grad():
            output = output_tensor(fit.hook_point.model(feed.first(batch_size)))
        if output[0].numel() == 1 and output.max() <= 1:  # It may be a probability, which is always above 0.
            require_known_threshold(fit.hook_point.model, feed.first(1))
    rows = pd.RangeIndex(len(fit.units if of == "units" else fit.latents), name=of[:-1])
    table = pd.DataFrame(means, rows, pair).rename_axis(columns="class")
    if pair is not None:
        table.attrs["between"] = pair
    return table
