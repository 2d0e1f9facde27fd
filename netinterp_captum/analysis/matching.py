"""Finding one fit's units again in another: another seed, checkpoint, layer, model or data set."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..base.errors import require_choice
from ..concept_graph import LayerConceptGraph
from ..data.feed import Feed
from ..evaluation.stability import pair_units
from ..fitting.fit import Fit, checksums
from ..model.reader import stream
from ..units.concept_units import ConceptUnits


def _scores(fit: Fit, feed: Feed, per: str) -> tuple[np.ndarray, np.ndarray]:
    """``(rows, units)`` scores in the order of the data, and each row's example and position."""
    if checksums(fit.hook_point.layer) != fit.checksums:
        warnings.warn(
            f"The model's weights have changed since layer {fit.hook_point.layer.label} was fitted, so old units are "
            "scored on new activations. Fit each checkpoint on its own copy.deepcopy(model), or use GraphHistory.",
            stacklevel=4,
        )
    if per == "example":
        return fit.scores(feed, per).cpu().numpy(), feed.examples.indices
    keys, scores = [], []
    for (rows,), _ in stream([fit.reader], feed.batches()):
        keys.append(np.stack(rows.keys()))
        scores.append(fit.units.transform(rows.values).cpu())
    places = np.concatenate(keys, axis=1)
    order = np.lexsort(places[::-1])
    return torch.cat(scores).numpy()[order], places[:, order]


def _scores_of_both(first: Fit, second: Fit, feed: Feed, per: str) -> tuple[np.ndarray, np.ndarray]:
    has_changed = any(second.checksums.get(part, value) != value for part, value in first.checksums.items())
    if has_changed and first.hook_point.layer.module is second.hook_point.layer.module:
        raise ValueError(
            "Both fits refer to one model, whose weights changed between them, so the earlier weights are gone. "
            "Fit each checkpoint on its own copy.deepcopy(model), or use GraphHistory."
        )
    scores, places = _scores(first, feed, per)
    other_scores, other_places = _scores(second, replace(feed, modality=second.modality), per)
    if not np.array_equal(places, other_places):
        raise ValueError(
            f"The two layers read these inputs at different positions ({len(scores):,} and "
            f"{len(other_scores):,} of them). Pass per='example' to compare each example's highest scores."
        )
    return scores, other_scores


def match_units(
    first: LayerConceptGraph | ConceptUnits,
    second: LayerConceptGraph | ConceptUnits,
    inputs: Any,
    *,
    per: str = "position",
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
) -> pd.DataFrame:
    """Pair the units of two fits, one to one, by the correlation of their scores on the same inputs.

    The neurons play no part, so the layers may differ in width and the models in kind.

    Args:
        first, second: Two fitted :class:`LayerConceptGraph`, or two results of :func:`find_units`.
        inputs: Examples that both can read. For results of :func:`find_units`, activations ``(rows, neurons)``,
            or a tuple with each one's activations for the same rows.
        per: ``"position"`` correlates the scores token by token or cell by cell. ``"example"`` takes each
            example's highest, for layers whose positions differ; long texts then score high on every unit.

    Returns:
        A row for each unit of ``first``, with its ``name``, its ``partner`` in ``second`` (-1 for none), the
        ``partner_name``, and their ``correlation``. That is negative for a mirror image, and 0 without a
        partner. ``runner_up`` is the largest absolute correlation with any other unit of ``second``.

    Example:
        >>> pairs = match_units(concepts, concepts.refit(GraphCommunities(seed=1)), texts)
        >>> agreement = pairs.correlation.abs().mean()
    """
    require_choice("per", per, ("position", "example"))
    if isinstance(first, ConceptUnits) and isinstance(second, ConceptUnits):
        units, other_units = first, second
        rows, other_rows = inputs if isinstance(inputs, tuple) else (inputs, inputs)
        scores = torch.as_tensor(first.transform(rows)).numpy(force=True)
        other_scores = torch.as_tensor(second.transform(other_rows)).numpy(force=True)
    elif isinstance(first, LayerConceptGraph) and isinstance(second, LayerConceptGraph):
        units, other_units = first.units, second.units
        feed = first.fitted.feed(inputs, None, batch_size, additional_forward_args, show_progress)
        scores, other_scores = _scores_of_both(first.fitted, second.fitted, feed, per)
    else:
        raise TypeError(
            f"Pass two LayerConceptGraphs or two ConceptUnits, not a {type(first).__name__} and a "
            f"{type(second).__name__}."
        )
    partner, correlation, runner_up = pair_units(scores, other_scores)
    table = {
        "name": [unit.name for unit in units],
        "partner": partner,
        "partner_name": [other_units[index].name if index >= 0 else "" for index in partner],
        "correlation": correlation,
        "runner_up": runner_up,
    }
    return pd.DataFrame(table, pd.RangeIndex(len(units), name="unit"))
