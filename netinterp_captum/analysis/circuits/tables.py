"""Measured nodes as the tables of a circuit, with their labels and the names of their places."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...base.classes import configured_names
from ...explain.case import Case
from ...explain.goals import Token
from ...explain.tasks import Margin
from ...io.redaction import Redactor
from ...model.outputs import output_tensor
from ...units.collection import ConceptUnits
from ..latents import LatentSummary, summarize
from .estimates import Estimates
from .result import N_DRAWN, OUTPUT, Setting
from .stages import Node, Stage

MAX_TOKENS = 512  # Naming a position reads the example again.


def label_of(node: Node, stages: Sequence[Stage]) -> str:
    if node.kind == "input":
        return f"input {node.cell}"
    stage = stages[node.depth]
    if node.kind == "remainder":
        return f"layer {stage.layer} remainder"
    position = stage.position(node.cell)
    return f"layer {stage.layer} unit {node.unit}" + ("" if position is None else f" at {position}")


def _record(node: Node, case: Case, stages: Sequence[Stage]) -> dict[str, Any]:
    if node.kind == "input":
        assert node.cell is not None
        name = str(case.features.names[node.cell])
        return {"position": node.cell, "name": name, "where": name}
    stage = stages[node.depth]
    if node.unit is None:
        return {"layer": stage.layer, "name": "remainder"}
    is_placed, latent = node.cell is not None and stage.grid, stage.leading_latent(node)
    return {
        "layer": stage.layer,
        "unit": node.unit,
        "position": stage.position(node.cell),
        "name": stage.fit.units[node.unit].name,
        "where": stage.fit.modality.place(case.example, node.cell or 0, stage.grid) if is_placed else "",
        "code": stage.code(node),
        "latent": latent,
        "latent_name": "" if latent is None else stage.fit.latents[latent].name,
    }


def node_table(
    effects: Mapping[Node, float], estimates: Estimates, case: Case, stages: Sequence[Stage]
) -> pd.DataFrame:
    blank = {
        "kind": OUTPUT,
        "layer": None,
        "unit": None,
        "position": None,
        "name": "",
        "where": "",
        "code": None,
        "effect": None,
        "estimate": None,
        "latent": None,
        "latent_name": "",
    }
    records = {}
    for node in sorted(
        effects, key=lambda node: (node.depth, node.kind != "unit", node.cell or 0, node.unit or 0)
    ):
        figures = {"kind": node.kind, "effect": effects[node], "estimate": estimates[node]}
        records[label_of(node, stages)] = blank | _record(node, case, stages) | figures
    records[OUTPUT] = blank | {"name": case.target_in_words, "effect": case.output}
    table = pd.DataFrame(list(records.values()), pd.Index(list(records), name="node"), dtype=object)
    return table.astype(
        dict.fromkeys(("layer", "unit", "latent"), "Int64")
        | dict.fromkeys(("code", "effect", "estimate"), float)
    )


def _probability(case: Case, target: Any) -> float:
    task, label = case.tap.model.facts.task, case.goal.label
    if isinstance(target, Token):
        return float(np.exp(case.output))
    if task not in ("classes", "next_token") or not (isinstance(target, Margin) or isinstance(label, int)):
        return np.nan
    logits = output_tensor(case.tap.model(case.batch))
    chances = logits.reshape(-1, logits.shape[-1])[-1].float().softmax(0)
    return float(chances[label] if isinstance(label, int) else chances.max())


def _to_show(stage: Stage, nodes: pd.DataFrame) -> tuple[ConceptUnits, dict[int, LatentSummary]]:
    """The layer's units, and its nodes' latents. What a drawing shows of them is cut to what the model was given."""
    fit, nodes = stage.fit, nodes[(nodes.kind == "unit") & (nodes.layer == stage.layer)]
    redactor, units = Redactor.of(fit.modality, for_page=True), list(fit.units)
    latents = {latent: summarize(fit, latent, redactor) for latent in set(nodes.latent.dropna().tolist())}
    illustrated = [latent for latent, summary in latents.items() if summary.prototypes]
    for unit in set(nodes.unit[~nodes.latent.isin(illustrated)].tolist()):
        drawn, others = units[unit].prototypes[:N_DRAWN], units[unit].prototypes[N_DRAWN:]
        units[unit] = replace(units[unit], prototypes=(*map(redactor.prototype, drawn), *others))
    return replace(fit.units, units=tuple(units)), latents


def setting_of(case: Case, stages: Sequence[Stage], target: Any, nodes: pd.DataFrame) -> Setting:
    first, model = stages[0], case.tap.model
    shown = [_to_show(stage, nodes) for stage in sorted(stages, key=lambda stage: stage.layer)]
    excerpt, grid = case.fit.modality.outline(case.example, case.features), first.grid
    count = grid[0] if len(grid) == 1 and grid[0] <= MAX_TOKENS and excerpt.kind == "text" else 0
    return Setting(
        units=[units for units, _ in shown],
        latents=[latents for _, latents in shown],
        features=case.features.names,
        feature_index=case.features.index.cpu().numpy(),
        excerpt=excerpt,
        tokens=[first.fit.modality.place(case.example, cell, grid) for cell in range(count)],
        model_name=getattr(model.config, "name_or_path", "") or type(model.root or model.function).__name__,
        class_names=configured_names(model.config),
        probability=_probability(case, target),
    )
