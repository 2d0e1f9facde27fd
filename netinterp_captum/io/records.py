"""A fit as the plain records of the current format. Each field is named here, so a rename changes no file."""

from collections import Counter
from datetime import date
from os import PathLike
from typing import Any

import torch

from ..base.labels import as_text
from ..dictionary.autoencoder import Autoencoder, Encoder
from ..dictionary.codes import Coder
from ..dictionary.definition import Definition
from ..dictionary.pursuit import PursuitCoder
from ..discovery.activations import Discovery
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from ..discovery.hierarchy import Inside, InsideFamily, outermost
from ..discovery.latents import Latents
from ..graph import DependencyGraph
from ..units.collection import ConceptUnit
from ..units.excerpts import Prototype
from ..units.latents import LatentExamples
from ..units.scores import Scorer
from .packing import Packer, Unpackable
from .stored import Evidence, StoredFit

SETTINGS = {
    GraphCommunities: "n_units alpha min_penalty rule standardize partition resolution refine seed directions "
    "n_latents n_active",
    SVD: "n_units unit_rows graph",
    Latents: "n_units alpha min_penalty min_firings seed place strict",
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


def _coder(coder: Coder) -> dict[str, Any]:
    if isinstance(coder, PursuitCoder):
        learned = coder.learned
        return _named(coder, "emphasis min_length n_active neurons") | {
            "kind": "pursuit",
            "learned": learned.half() if torch.equal(learned.half().float(), learned) else learned,
            "offsets": _named(coder.offsets, "means origins weights bias"),
        }
    if isinstance(coder, Autoencoder):
        assert coder.offsets is not None
        is_weights = isinstance(coder.encoder, Encoder)
        return _named(coder, "decoder bias normalize") | {
            "kind": "autoencoder",
            "encoder": _named(coder.encoder, "weights bias shift threshold gain lift k grouped")
            if is_weights
            else None,
            "means": coder.offsets.means,
        }
    return {"kind": "neurons", "signed": coder.signed}


def _latent_examples(table: LatentExamples) -> dict[str, Any]:
    return _named(table, "predictions grids names") | {
        "hits": {name: table.hits[name] for name in ("latent", "code", "example", "position")},
        "examples": list(table.examples),
        "labels": {index: _label(label) for index, label in table.labels.items() if label is not None},
    }


def _inside(discovery: Discovery) -> dict[str, Any] | None:
    if isinstance(discovery, Inside):
        return _named(discovery, "n_units neurons unit") | {"scorer": _named(discovery.scorer, SCORER)}
    return _named(discovery, "n_units latents") if isinstance(discovery, InsideFamily) else None


def _evidence(evidence: Evidence) -> dict[str, Any]:
    return _named(evidence, "response signature prototypes") | {
        "weights": {part: _named(x, "checksums precisions sample") for part, x in evidence.weights.items()},
        "batch": evidence.batch and _named(evidence.batch, "inputs extra"),
    }


def as_records(fit: StoredFit) -> dict[str, Any]:
    units = fit.units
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
        "scorer": _named(units.scorer, SCORER) if isinstance(units.scorer, Scorer) else None,
        "dictionary": {
            "coder": _coder(units.dictionary.coder),
            "latent_units": units.dictionary.latent_units,
            "definitions": list(map(_definition, units.definitions)),
        },
        "directions": units.directions,
        "census": units.census
        and _named(units.census, "firings totals n_rows min_firings explained grouped"),
        "recovery": fit.recovery
        and _named(fit.recovery, "recovered active n_examples agreement by_kl by_margin is_held_out"),
        "graph": units.graph and _graph(units.graph),
        "units": list(map(_unit, units)),
        "latents": _latent_examples(units.latent_examples),
        "evidence": _evidence(fit.evidence),
        "trial": _named(fit, "facts row_length"),
    }
