"""``trace``: from words or regions, through the units of several layers, to one output."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from ...base.errors import require_choice
from ...concept_graph import LayerConceptGraph
from ...data.columns import is_array
from ...data.feed import Feed
from ...explain.case import cases
from ...explain.tasks import Margin
from ...fitting.fit import Fit
from .estimates import Estimates, estimate
from .faithfulness import faithfulness
from .removals import Bench
from .result import OUTPUT, Circuit
from .selection import NEGLIGIBLE, candidate_inputs, candidate_units, shown_units, strong_edges
from .stages import Node, fits_of, layer_name, stages_of
from .tables import label_of, node_table, setting_of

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
    one: Any = next((each.example for unit in fit.units for each in unit.prototypes), None)
    if is_array(one) and first is given:
        return bool(first.ndim > one.ndim)
    fitted = fit.trial_batch and next(iter(fit.trial_batch.inputs.values()))
    return bool(first.ndim >= fitted.ndim if isinstance(fitted, torch.Tensor) else first.shape[:1] == (1,))


def _one_example(fit: Fit, example: Any, batch_size: int, extra: Any) -> Feed:
    feed = fit.feed(example if _is_batch(fit, example) else [example], None, batch_size, extra)
    if len(feed.examples) != 1:
        raise ValueError(
            f"trace follows one example, not {len(feed.examples)}. Call it for each, or use unit_flow for a data set."
        )
    return feed


def _completed(
    bench: Bench, firing: Sequence[Node], balanced: Estimates, plain: Estimates
) -> tuple[Estimates, Estimates]:
    """The two estimates, with the effect of a removal for each node that no gradient reaches."""
    unreached = [node for node in firing if np.isnan(balanced[node]) or np.isnan(plain[node])]
    effects = bench.drops(unreached, [])[:, -1]

    def complete(estimates: Estimates) -> Estimates:
        units = [np.nan_to_num(stage) for stage in estimates.units]
        for node, effect in zip(unreached, effects, strict=True):
            units[node.depth][node.cell or 0, node.unit] = effect
        return replace(estimates, units=units)

    return complete(balanced), complete(plain)


def circuit_on(bench: Bench, target: Any, max_nodes: int, per: str, seed: int) -> Circuit:
    case, stages = bench.case, bench.stages
    balanced, plain = estimate(case, stages)
    noise = min(ROUNDINGS * case.tap.model.rounding, NEGLIGIBLE) * abs(case.output)
    firing = [node for depth, stage in enumerate(stages) for node in stage.firing(depth, per)]
    measured = candidate_units(firing, *_completed(bench, firing, balanced, plain), max_nodes)
    inputs = candidate_inputs(balanced, plain, max_nodes)
    remainders = [Node("remainder", depth) for depth in range(len(stages))]
    total = bench.drops(sources := [*inputs, *measured, *remainders], measured)
    if not np.isfinite(total).all():
        node = sources[int(np.isfinite(total).all(1).argmin())]
        raise ValueError(
            f"The model gives NaN or infinity without {label_of(node, stages)}. Explain a finite target, such as a "
            "logit; if the model runs in float16, try bfloat16 or float32."
        )
    effects = dict(zip(sources, total[:, -1].tolist(), strict=True))
    units = shown_units(bench, {node: effects[node] for node in measured}, balanced, max_nodes, noise)

    shown = [*inputs, *units, *remainders]
    total = total[np.ix_([sources.index(node) for node in shown], [*map(measured.index, units), -1])]
    direct, below = total.copy(), [row for row, node in enumerate(shown) if node.depth < len(stages) - 1]
    below = [row for row in below if total[row].any()]
    direct[below] = bench.drops([shown[row] for row in below], units, hold=True)
    codes = np.array([stages[node.depth].code(node) for node in units])
    pairs = strong_edges(total, direct, codes, np.array([effects[node] for node in units]), max_nodes, noise)

    targets = [*(label_of(node, stages) for node in units), OUTPUT]
    edges = pd.DataFrame(
        [(label_of(shown[i], stages), targets[j], total[i, j], direct[i, j]) for i, j in pairs],
        columns=["source", "target", "weight", "direct"],
    ).astype({"weight": float, "direct": float})
    joined = {shown[row] for row, _ in pairs}
    kept = {node: effects[node] for node in shown if node.kind != "input" or node in joined}
    tested, base = faithfulness(bench, units, firing, seed, noise)
    nodes = node_table(kept, balanced, case, stages)
    return Circuit(
        example=case.example,
        target=case.target_in_words,
        output=case.output,
        base=base,
        nodes=nodes,
        edges=edges,
        faithfulness=tested,
        layers=[layer_name(stage.fit) for stage in sorted(stages, key=lambda stage: stage.layer)],
        order=[stage.layer for stage in stages],
        n_firing=len(firing),
        n_measured=len(measured),
        calls=case.meter.forward,
        setting=setting_of(case, stages, target, nodes),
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
    show_progress: bool = False,
) -> Circuit:
    """The circuit behind one output: words or regions, then (layer, unit, position) nodes, then the output.

    The balanced gradient estimates every node's effect. The leading ones are then removed one by one, and the
    circuit's effects and weights are what those removals did.

    Args:
        fits: What :func:`fit_layers` returns, or a list of fits of one model, in any order.
        example: One example, bare or as a batch of one.
        target: As in :func:`compare`. The default is the prediction's margin over the runner-up.
        max_nodes: The most unit nodes in the circuit. The model runs on about five rows for each and, in a layer
            without a gradient, on one more for every node that fires.
        per: With ``"example"`` a node is a unit at all its positions, and its code is the largest over them.
            That suits pictures and long texts, where no single position matters much.
        seed: Draws the random circuits that the test sets beside this one.
        batch_size: The most rows in one call of the model.

    Returns:
        A :class:`~netinterp_captum.analysis.circuits.result.Circuit`, with the tables ``nodes``, ``edges`` and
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
    fitted, target = fits_of(fits), Margin() if target is None else target
    if not fitted[0].tap.model.facts.repeatable:
        warnings.warn(
            "The model's output varies between calls, so small effects and weights are noise.", stacklevel=2
        )
    (case,) = cases(fitted[0], _one_example(fitted[0], example, batch_size, additional_forward_args), target)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        tqdm(desc="Removing nodes", unit=" rows", disable=not show_progress) as progress,
    ):
        bench = Bench(case, stages_of(fitted, case.example, case.batch), progress)
        return circuit_on(bench, target, int(max_nodes), per, seed)
