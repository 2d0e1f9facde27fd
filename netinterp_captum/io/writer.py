"""A fit as the plain records of the newest format. Each field is named here, so a rename changes no file."""

import dataclasses
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np
import torch

from ..base.failures import Attempt
from ..base.files import PathLike, write_atomically
from ..base.labels import as_text
from ..data.batch import Batch
from ..dictionary.autoencoder import Autoencoder, Encoder
from ..dictionary.codes import Coder
from ..dictionary.definition import Definition
from ..dictionary.neurons import NeuronCoder
from ..dictionary.pursuit import PursuitCoder
from ..discovery.activations import Discovery
from ..discovery.autoencoders.latents import Latents
from ..discovery.opening import OpenedCommunity, OpenedFamily, outermost
from ..fitting.fit import Fit
from ..graph import DependencyGraph
from ..units.concept_units import ConceptUnit, ConceptUnits
from ..units.excerpts import Prototype
from ..units.scores import Scorer
from ..units.top_examples import LatentExamples
from .container import bundle_file, can_pack, fit_file
from .migrations import Record
from .reader import DISCOVERIES
from .redaction import Redactor, all_prototypes, without_examples
from .verification import made_up_batch, reference_values

SCORER = "weights bias unit_rows link compress loss"
ENCODER = "weights bias shift threshold gain lift k grouped"


def save_fit(path: PathLike, fit: Fit, examples: bool) -> None:
    write_atomically(path, _file(fit, examples))


def save_fits(path: PathLike, fits: Sequence[Fit], examples: bool) -> None:
    write_atomically(path, bundle_file([_file(fit, examples) for fit in fits]))


def _file(fit: Fit, examples: bool) -> bytes:
    units = _trimmed_units(fit) if examples else without_examples(fit.units, fit.modality, fit.latents)
    # Each example is stored once, however many units and latents it is a prototype of.
    of_units = {prototype.index: prototype.example for prototype in all_prototypes(units)}
    record = _fit(dataclasses.replace(fit, units=units), examples)
    return fit_file(record, {**units.latent_examples.examples, **of_units})


def _trimmed_units(fit: Fit) -> ConceptUnits:
    units = Redactor(fit.modality).units(fit.units)
    pairs = zip(all_prototypes(fit.units), all_prototypes(units), strict=True)
    if any(whole.example is not None and saved.example is None for whole, saved in pairs):
        warnings.warn(
            "Some examples are left out of the file, because the part that the model was given cannot be told from "
            "the rest: they are paths, or the modality no longer reads them or reads them at random. A prototype's "
            ".index finds its example in your data.",
            stacklevel=5,
        )
    return units


def _fields(instance: Any, names: str) -> Any:
    """A record of the attributes with these names. None stays None."""
    return None if instance is None else {name: getattr(instance, name) for name in names.split()}


def _fit(fit: Fit, examples: bool) -> Record:
    units, batch = fit.units, fit.trial_batch
    saves_batch = examples and batch and can_pack((batch.inputs, batch.extra))
    if batch is not None and not saves_batch:
        batch = made_up_batch(batch, fit.hook_point.layer)
    row_length = None
    with Attempt():
        row_length = fit.row_length()
    return {
        "settings": _settings(fit, batch if saves_batch else None),
        "n_neurons": units.n_neurons,
        "scorer": _fields(units.scorer, SCORER) if isinstance(units.scorer, Scorer) else None,
        "dictionary": {
            "coder": _coder(units.dictionary.coder),
            "latent_units": units.dictionary.latent_units,
            "definitions": list(map(_definition, units.definitions)),
        },
        "directions": units.directions,
        "census": _fields(units.census, "firings totals n_rows min_firings explained grouped"),
        "recovery": _fields(
            fit.recovery, "recovered active n_examples agreement by_kl by_margin is_held_out"
        ),
        "graph": units.graph and _graph(units.graph),
        "units": list(map(_unit, units)),
        "latents": _latent_examples(units.latent_examples),
        "evidence": reference_values(fit, batch),
        "trial": {"facts": dataclasses.asdict(fit.hook_point.model.facts), "row_length": row_length},
    }


def _settings(fit: Fit, batch: Batch | None) -> Record:
    hook_point = fit.hook_point
    site = _fields(hook_point.layer.site, "output call neuron_axis batch_axis use_input")
    return {
        **_fields(fit, "checksums n_examples n_rows reason"),
        **_fields(hook_point, "n_calls ndim"),
        "site": site | {"layer": hook_point.layer.name},
        "layout": _fields(hook_point.layout, "batch_axis neuron_axis folded"),
        "modality": type(fit.modality).__name__,
        "remembered": fit.modality.saved_settings(),
        "mask": fit.reader.mask is not None,
        "pool": fit.reader.pool,
        "facts": dict(hook_point.model.overrides),
        "dtype": hook_point.model.dtype,
        "discovery": _discovery(outermost(fit.discovery)),
        "inside": _inside(fit.discovery),
        "probe": _fields(batch, "inputs extra"),
    }


def _discovery(discovery: Discovery) -> Record:
    """A dataclass whose fields are numbers and strings is saved whole. Of any other, only the repr is."""
    kind, fields = type(discovery), None
    if dataclasses.is_dataclass(kind):
        in_the_coder = ("encoder", "decoder", "bias", "normalize") if kind is Latents else ()
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        fields = {name: getattr(discovery, name) for name in names if name not in in_the_coder}
        if not all(isinstance(value, str | int | float | np.generic | None) for value in fields.values()):
            fields = None
    name = kind.__name__ if kind in DISCOVERIES.values() else f"{kind.__module__}:{kind.__qualname__}"
    return {"kind": name, "fields": fields, "description": repr(discovery)}


def _inside(discovery: Discovery) -> Any:
    if isinstance(discovery, OpenedCommunity):
        return _fields(discovery, "n_units neurons unit") | {"scorer": _fields(discovery.scorer, SCORER)}
    return _fields(discovery, "n_units latents") if isinstance(discovery, OpenedFamily) else None


def _coder(coder: Coder) -> Record:
    if isinstance(coder, PursuitCoder):
        halved = coder.learned.half()
        return {
            "kind": "pursuit",
            "learned": halved if torch.equal(halved.float(), coder.learned) else coder.learned,
            "offsets": _fields(coder.offsets, "means origins weights bias"),
            **_fields(coder, "emphasis min_length n_active neurons"),
        }
    if isinstance(coder, Autoencoder):
        return {
            "kind": "autoencoder",
            "encoder": _fields(coder.encoder, ENCODER) if isinstance(coder.encoder, Encoder) else None,
            **_fields(coder, "decoder bias normalize"),
            **_fields(coder.offsets, "means"),
        }
    if isinstance(coder, NeuronCoder):
        return {"kind": "neurons", "signed": coder.signed}
    raise TypeError(
        f"A {type(coder).__name__} is code, which no file can hold. Wrap it in Latents(encoder, ...)."
    )


def _definition(definition: Definition) -> Record:
    return {
        **_fields(definition, "direction weights bias threshold spread"),
        "trials": definition.trials if can_pack(definition.trials) else ((), ()),
    }


def _graph(graph: DependencyGraph) -> Record:
    matrix = graph.coefficients
    coefficients = matrix.data, matrix.indices, matrix.indptr
    return {**_fields(graph, "penalty residuals rule communities"), "coefficients": coefficients}


def _label(label: Any) -> Any:
    """No file can hold a class, so an enum is saved as its name, and any other object as its text."""
    if isinstance(label, tuple):
        return tuple(map(_label, label))
    return label if isinstance(label, str | int | float | date | os.PathLike | None) else as_text(label)


def _prototype(prototype: Prototype) -> Record:
    return {
        **_fields(prototype, "index score position profile"),
        "label": _label(prototype.label),
        "excerpt": _fields(prototype.excerpt, "text word span word_index token_spans box kind fields"),
    }


def _unit(unit: ConceptUnit) -> Record:
    label_counts: Counter[Any] = Counter()
    for label, count in unit.label_counts.items():
        label_counts[_label(label)] += count
    return {
        **_fields(unit, "index neurons name top_words histogram neighbors promotes correlation accuracy"),
        "label_counts": label_counts,
        "prototypes": list(map(_prototype, unit.prototypes)),
        "quantiles": {level: list(map(_prototype, group)) for level, group in unit.quantiles.items()},
    }


def _latent_examples(table: LatentExamples) -> Record:
    return {
        **_fields(table, "predictions grids names areas label_names"),
        "hits": {name: table.hits[name] for name in ("latent", "code", "example", "position")},
        "examples": list(table.examples),
        "labels": {index: _label(label) for index, label in table.labels.items() if label is not None},
    }
