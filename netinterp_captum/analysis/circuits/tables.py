"""The table of a circuit's nodes, with their labels and the names of their places, and what drawings need beside it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...base.classes import class_index, configured_names
from ...explain.case import Case
from ...explain.targets import Token, Versus, token_id
from ...fitting.fit import Fit
from ...io.redaction import Redactor
from ...model.outputs import output_tensor
from ...units.concept_units import ConceptUnits
from ..reporting.latents import LatentSummary, summarize
from .circuit import N_DRAWN, OUTPUT, CircuitContext
from .nodes import ALL, TracedLayer

MAX_TOKENS = 512  # Naming a position reads the example again.
COLUMNS = {
    "kind": object,
    "layer": "Int64",
    "unit": "Int64",
    "position": object,
    "name": object,
    "where": object,
}
COLUMNS |= {"code": float, "effect": float, "estimate": float, "latent": "Int64", "latent_name": object}


def _label_and_names(node: Any, case: Case, layers: Sequence[TracedLayer]) -> tuple[str, dict[str, Any]]:
    if node.kind == "input":
        name = str(case.features.names[node.cell])
        return f"input {node.cell}", {"position": node.cell, "name": name, "where": name}
    layer = layers[node.depth]
    if node.kind == "remainder":
        return f"layer {layer.index} remainder", {"layer": layer.index, "name": "remainder"}
    label, latent = f"layer {layer.index} unit {node.unit}", layer.leading_latent(node.unit, node.cell)
    names = {"layer": layer.index, "unit": node.unit, "name": layer.fit.units[node.unit].name}
    if latent is not None:
        names |= {"latent": latent, "latent_name": layer.fit.latents[latent].name}
    if node.cell == ALL or not layer.grid:
        return label, names
    position = node.cell if len(layer.grid) == 1 else tuple(map(int, np.unravel_index(node.cell, layer.grid)))
    where = layer.fit.modality.place(case.example, node.cell, layer.grid)
    return f"{label} at {position}", names | {"position": position, "where": where}


def node_table(nodes: pd.DataFrame, case: Case, layers: Sequence[TracedLayer]) -> pd.DataFrame:
    """``Circuit.nodes`` from measured nodes, in their order, and then the output."""
    blank, records = dict.fromkeys(COLUMNS) | {"where": "", "latent_name": ""}, {}
    for node in nodes.itertuples():
        label, names = _label_and_names(node, case, layers)
        figures = {"kind": node.kind, "code": node.code, "effect": node.effect, "estimate": node.estimate}
        records[label] = blank | names | figures
    records[OUTPUT] = blank | {"kind": OUTPUT, "name": case.target.description, "effect": case.output}
    return pd.DataFrame(list(records.values()), pd.Index(list(records), name="node"), dtype=object).astype(
        COLUMNS
    )


def _probability(case: Case, target: Any) -> float:
    """That of the explained class or token or, for a margin, of its first. NaN for any other target."""
    model = case.hook_point.model
    if isinstance(target, Token) or (isinstance(target, str) and model.facts.generates_tokens):
        return float(np.exp(case.output))
    if model.facts.task not in ("classes", "next_token"):
        return np.nan
    logits = output_tensor(model(case.batch))
    chances = logits.reshape(-1, logits.shape[-1])[-1].float().softmax(0)
    index = target.first if isinstance(target, Versus) else case.target.index
    if isinstance(index, str):
        tokenizer = getattr(case.fit.modality, "tokenizer", None)
        index = (
            token_id(tokenizer, index)
            if model.facts.generates_tokens
            else class_index(model.class_labels, index)
        )
    if isinstance(index, int):
        return float(chances[index])
    return float(chances.max()) if target is None else np.nan


def _shown_units(fit: Fit, nodes: pd.DataFrame) -> tuple[ConceptUnits, dict[int, LatentSummary]]:
    """The layer's units, and its nodes' latents. What a drawing shows of them is cut to what the model was given."""
    redactor, units = Redactor(fit.modality, for_page=True), list(fit.units)
    latents = {latent: summarize(fit, latent, redactor) for latent in set(nodes.latent.dropna().tolist())}
    illustrated = [latent for latent, summary in latents.items() if summary.prototypes]
    for unit in set(nodes.unit[~nodes.latent.isin(illustrated)].dropna().tolist()):
        drawn, others = units[unit].prototypes[:N_DRAWN], units[unit].prototypes[N_DRAWN:]
        units[unit] = replace(units[unit], prototypes=(*map(redactor.prototype, drawn), *others))
    return replace(fit.units, units=tuple(units)), latents


def circuit_context(
    case: Case, target: Any, fits: Sequence[Fit], grid: tuple[int, ...], nodes: pd.DataFrame
) -> CircuitContext:
    """``grid`` has the first layer's positions."""
    shown = [_shown_units(fit, nodes[nodes.layer == index]) for index, fit in enumerate(fits)]
    model, modality = case.hook_point.model, case.fit.modality
    excerpt = modality.outline(case.example, case.features)
    n_tokens = grid[0] if len(grid) == 1 and grid[0] <= MAX_TOKENS and excerpt.kind == "text" else 0
    return CircuitContext(
        units=[units for units, _ in shown],
        latents=[latents for _, latents in shown],
        features=case.features.names,
        feature_index=case.features.index.cpu().numpy(),
        excerpt=excerpt,
        tokens=[modality.place(case.example, cell, grid) for cell in range(n_tokens)],
        model_name=getattr(model.config, "name_or_path", "") or type(model.root or model.function).__name__,
        class_names=configured_names(model.class_labels),
        probability=_probability(case, target),
    )
