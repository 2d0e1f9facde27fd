"""``trace``: from words or regions, through the units of several layers, to one output."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...base.errors import require_choice
from ...base.progress import progress_bar
from ...concept_graph import LayerConceptGraph
from ...data.columns import is_array
from ...explain.case import cases
from ...explain.last_position import is_below_the_head
from ...fitting.fit import Fit
from . import pruning
from .ablation import NodeAblation, faithfulness
from .circuit import OUTPUT, Circuit
from .estimates import with_estimates
from .nodes import all_nodes, fits_of, layer_name, read_layers
from .tables import circuit_context, node_table

ROUNDINGS = 8  # An effect of fewer roundings of the output than this may come from batching alone.


def _is_batch(fit: Fit, given: Any) -> bool:
    """Whether this holds examples, as ``[text]`` and ``inputs[:1]`` do, or is one itself."""
    if isinstance(given, list):
        part = str | Number if fit.modality.lists_are_examples() else Number
        return not (given and isinstance(given[0], part))
    if isinstance(given, pd.DataFrame):
        return True
    parts = given.values() if isinstance(given, Mapping) else given if isinstance(given, tuple) else [given]
    first: Any = next(iter(parts), None)
    if not is_array(first):
        return False
    one: Any = next((prototype.example for unit in fit.units for prototype in unit.prototypes), None)
    if is_array(one) and first is given:
        return bool(first.ndim > one.ndim)
    fitted = fit.trial_batch and next(iter(fit.trial_batch.inputs.values()))
    return bool(first.ndim >= fitted.ndim if isinstance(fitted, Tensor) else first.shape[:1] == (1,))


def _circuit(game: NodeAblation, fits: Sequence[Fit], target: Any, max_nodes: int, seed: int) -> Circuit:
    case, layers = game.case, game.layers
    noise = min(ROUNDINGS * case.hook_point.model.rounding, pruning.NEGLIGIBLE) * abs(case.output)
    nodes = with_estimates(case, layers, game.nodes)
    inputs, measured = pruning.candidates(game, nodes, max_nodes)
    total = game.drops([*inputs, *measured, *game.remainders], measured)
    nodes["effect"] = total[OUTPUT]
    broken = total.index[~np.isfinite(total).all(axis=1)]
    if len(broken):
        raise ValueError(
            f"The model gives NaN or infinity without {node_table(nodes.loc[broken[:1]], case, layers).index[0]}. "
            "Explain a finite target, such as a logit; if the model runs in float16, try bfloat16 or float32."
        )
    units = pruning.circuit_units(game, nodes.loc[measured], max_nodes, noise)

    total = total.loc[sorted([*inputs, *units, *game.remainders]), [*units, OUTPUT]]
    direct = total.copy()
    may_be_indirect = total.index[total.any(axis=1) & (nodes.depth[total.index] < len(layers) - 1)]
    direct.loc[may_be_indirect] = game.drops(may_be_indirect, units, hold=True)
    is_edge = pruning.strong_edges(total.to_numpy(), direct.to_numpy(), nodes.loc[units], max_nodes, noise)

    shown = total.index[is_edge.any(1) | ~total.index.isin(inputs)]
    table = node_table(nodes.loc[shown], case, layers)
    labels, (sources, targets) = pd.Series(table.index, [*shown, OUTPUT]), is_edge.nonzero()
    edges = {
        "source": labels.loc[total.index[sources]].tolist(),
        "target": labels.loc[total.columns[targets]].tolist(),
        "weight": total.to_numpy()[is_edge],
        "direct": direct.to_numpy()[is_edge],
    }
    tested, base = faithfulness(game, units, seed, noise)
    return Circuit(
        example=case.example,
        target=case.target.description,
        output=case.output,
        base=base,
        nodes=table,
        edges=pd.DataFrame(edges),
        faithfulness=tested,
        layers=list(map(layer_name, fits)),
        order=[layer.index for layer in layers],
        n_firing=int((nodes.kind == "unit").sum()),
        n_measured=len(measured),
        calls=case.meter.forward,
        context=circuit_context(case, target, fits, layers[0].grid, table),
    )


def trace(
    fits: Sequence[LayerConceptGraph],
    example: Any,
    target: Any = None,
    *,
    max_nodes: int = 40,
    per: str = "position",
    seed: int = 0,
    batch_size: int = 16,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
) -> Circuit:
    """The circuit behind one output: words or regions, then (layer, unit, position) nodes, then the output.

    The balanced gradient estimates every node's effect. The leading ones are then removed one by one, and the
    circuit's effects and weights are what those removals did.

    Twice ``max_nodes`` are measured, and those below 1% of the largest effect are dropped. If too many are left,
    several rankings compete, and the circuit that comes nearest to the model when it runs alone wins. An edge needs
    both its ``weight`` and its ``direct`` part to reach 5% of its target's code, so a chain is not also shown as a
    short cut. In ``faithfulness``, ``survives`` and ``lost`` are erratic where the output is near its base.

    Args:
        fits: What :func:`fit_layers` returns, or a list of fits of one model, in any order.
        example: One example, bare or as a batch of one.
        target: As in :func:`compare`.
        max_nodes: The most unit nodes in the circuit. The model runs on about five rows for each and, in a layer
            without a gradient, on one more for every node that fires.
        per: With ``"example"`` a node is a unit at all its positions, and its code is the largest over them.
            That suits pictures and long texts, where no single position matters much.
        seed: Draws the random circuits that the test sets beside this one.
        batch_size: The most rows in one call of the model.

    Returns:
        A :class:`~netinterp_captum.analysis.circuits.circuit.Circuit`, with the tables ``nodes``, ``edges`` and
        ``faithfulness``.

    Example:
        >>> layers = ["bert.encoder.layer.0", "bert.encoder.layer.1"]
        >>> circuit = trace(fit_layers(model, layers, texts, modality=Text(tokenizer)), "the plot was never good")
        >>> circuit.nodes.kind.unique().tolist(), circuit.edges.columns.tolist()
        (['input', 'unit', 'remainder', 'output'], ['source', 'target', 'weight', 'direct'])
    """
    require_choice("per", per, ("position", "example"))
    if not isinstance(max_nodes, int | np.integer) or max_nodes < 1:
        raise ValueError(f"max_nodes must be a whole number of at least 1, not {max_nodes!r}.")
    fitted = fits_of(fits)
    if not fitted[0].hook_point.model.facts.repeatable:
        warnings.warn(
            "The model's output varies between calls, so small effects and weights are noise.", stacklevel=2
        )
    examples = example if _is_batch(fitted[0], example) else [example]
    feed = fitted[0].feed(examples, None, batch_size, additional_forward_args)
    if len(feed.examples) != 1:
        raise ValueError(
            f"trace follows one example, not {len(feed.examples)}. Call it for each, or use unit_flow for a data set."
        )
    (case,) = cases(fitted[0], feed, target)
    if not all(is_below_the_head(fit.hook_point) for fit in fitted):  # Such a layer needs all its positions.
        inputs = {key: value for key, value in case.batch.inputs.items() if key != "logits_to_keep"}
        case = replace(case, batch=replace(case.batch, inputs=inputs))
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        progress_bar("Removing nodes", show_progress, unit="rows") as progress,
    ):
        layers = read_layers(fitted, case.example, case.batch)
        game = NodeAblation(case, layers, all_nodes(case.n_features, layers, per), progress)
        return _circuit(game, fitted, target, int(max_nodes), seed)
