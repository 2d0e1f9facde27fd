"""A fit as the plain records of the current format. Each field is named here, so a rename changes no file."""

from collections import Counter
from datetime import date
from os import PathLike
from typing import Any

import torch

from ..base.labels import as_text
from ..discovery.activations import Discovery
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from ..discovery.hierarchy import Inside, InsideFamily, outermost
from ..discovery.latents import Latents
from ..graph import DependencyGraph
from ..units.autoencoder import Encoder
from ..units.collection import ConceptUnit
from ..units.defined import Definition
from ..units.excerpts import Prototype
from ..units.scores import Scorer
from ..units.sparse import SparseCodes
from .packing import Packer, Unpackable
from .stored import Evidence, StoredFit

SETTINGS = {
    GraphCommunities: "n_units alpha min_penalty rule standardize partition resolution refine seed directions",
    SVD: "n_units unit_rows graph",
}
SCORER = "weights bias unit_rows link compress loss"


def _named(instance: Any, names: str) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in names.split()}


def _label(label: Any) -> Any:
    """No file can hold a class, so an enum is saved as its name, and any other object as its text."""
    if isinstance(label, tuple):
        return tuple(map(_label, label))
    return label if isinstance(label, str | int | float | date | PathLike | None) else as_text(label)


def _prototype(prototype: Prototype) -> dict[str, Any]:
    excerpt = _named(prototype.excerpt, "text word span word_index token_spans box kind fields")
    return _named(prototype, "index score position profile") | {
        "label": _label(prototype.label),
        "excerpt": excerpt,
    }


def _unit(unit: ConceptUnit) -> dict[str, Any]:
    return _named(unit, "index neurons name top_words histogram neighbors promotes correlation accuracy") | {
        "label_counts": sum((Counter({_label(x): n}) for x, n in unit.label_counts.items()), Counter[Any]()),
        "prototypes": list(map(_prototype, unit.prototypes)),
        "quantiles": {quantile: list(map(_prototype, some)) for quantile, some in unit.quantiles.items()},
    }


def _definition(definition: Definition) -> dict[str, Any]:
    try:
        Packer().pack(trials := definition.trials)
    except Unpackable:
        trials = (), ()
    others = {"at_input": definition.at_input and _definition(definition.at_input), "trials": trials}
    return _named(definition, "direction weights bias threshold spread traces") | others


def _graph(graph: DependencyGraph) -> dict[str, Any]:
    matrix = graph.coefficients
    return _named(graph, "penalty residuals rule communities") | {
        "coefficients": (matrix.data, matrix.indices, matrix.indptr)
    }


def _discovery(discovery: Discovery) -> dict[str, Any]:
    names = SETTINGS.get(type(discovery))
    return {
        "kind": type(discovery).__name__,
        "fields": names and _named(discovery, names),
        "description": repr(discovery),
    }


def _sparse_codes(codes: SparseCodes | None) -> dict[str, Any] | None:
    if codes is None:
        return None
    offsets = _named(codes.offsets, "means origins weights bias")
    return _named(codes, "directions emphasis penalty min_length max_active n_hidden") | {"offsets": offsets}


def _inside(discovery: Discovery) -> dict[str, Any] | None:
    if not isinstance(discovery, Inside):
        return None
    parts = {"scorer": _named(discovery.scorer, SCORER), "outer": _sparse_codes(discovery.outer)}
    return _named(discovery, "n_units neurons unit") | parts


def _families(fit: StoredFit) -> dict[str, Any] | None:
    whole, families, graph = outermost(fit.discovery), fit.units.families, fit.units.graph
    if families is None or graph is None or not isinstance(whole, Latents):
        return None
    is_weights = isinstance(whole.encoder, Encoder)
    return _named(whole, "decoder bias normalize n_units alpha min_penalty min_firings seed") | {
        "encoder": _named(whole.encoder, "weights bias shift threshold gain lift k grouped")
        if is_weights
        else None,
        "membership": families.membership,
        "means": families.offsets.means,
        "census": _named(families.census, "firings totals n_rows explained grouped"),
        "graph": _graph(graph),
        "inside": _named(fit.discovery, "n_units latents")
        if isinstance(fit.discovery, InsideFamily)
        else None,
    }


def _evidence(evidence: Evidence) -> dict[str, Any]:
    return _named(evidence, "response signature prototypes") | {
        "weights": {part: _named(x, "checksums precisions sample") for part, x in evidence.weights.items()},
        "batch": evidence.batch and _named(evidence.batch, "inputs extra"),
    }


def as_records(fit: StoredFit) -> dict[str, Any]:
    units, codes = fit.units, fit.units.sparse_codes
    scorer = (
        Scorer(torch.zeros(0, units.n_neurons), torch.zeros(0))
        if units.families is not None
        else units.scorer
    )
    return {
        "settings": _named(
            fit, "n_calls ndim modality pool checksums n_examples n_rows reason remembered dtype"
        )
        | {
            "site": fit.site | {"layer": fit.layer},
            "layout": _named(fit.layout, "batch_axis neuron_axis folded"),
            "mask": fit.has_mask,
            "facts": dict(fit.overrides),
            "discovery": _discovery(outermost(fit.discovery)),
            "inside": _inside(fit.discovery),
            "probe": fit.trial_batch and _named(fit.trial_batch, "inputs extra"),
        },
        "n_neurons": units.n_neurons,
        "scorer": _named(scorer, SCORER),
        "codes": _sparse_codes(codes) if isinstance(codes, SparseCodes) else None,
        "recovery": fit.recovery and _named(fit.recovery, "recovered active n_examples"),
        "graph": _graph(units.graph) if units.graph and units.families is None else None,
        "families": _families(fit),
        "units": list(map(_unit, units)),
        "definitions": list(map(_definition, units.definitions)),
        "evidence": _evidence(fit.evidence),
        "trial": _named(fit, "facts row_length"),
    }
