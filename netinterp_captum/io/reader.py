"""From the plain records of the newest format back to a fit, on the model and the modality that the user passes."""

import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array

from ..base.failures import is_resource_failure
from ..data.batch import Batch
from ..dictionary import Dictionary
from ..dictionary.autoencoder import Autoencoder, Encoder
from ..dictionary.codes import Coder
from ..dictionary.definition import Definition
from ..dictionary.neurons import NeuronCoder
from ..dictionary.offsets import Offsets
from ..dictionary.pursuit import PursuitCoder
from ..discovery.activations import Discovery
from ..discovery.autoencoders.latents import Latents
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from ..discovery.opening import OpenedCommunity, OpenedFamily
from ..fitting.examination import attach, examine
from ..fitting.fit import Fit, checksums
from ..fitting.preparation import readapted
from ..fitting.recovery import Recovery
from ..graph import DependencyGraph
from ..modalities import Modality
from ..modalities.excerpt_kinds import with_kind
from ..model.facts import checked_overrides
from ..model.hook_point import HookPoint
from ..model.layer import Layer, Site
from ..model.layout import Layout
from ..model.model import Model
from ..units.census import Census
from ..units.concept_units import ConceptUnit, ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.scores import Scorer
from ..units.top_examples import HIT, LatentExamples
from .container import SavedFit, reporting_damage
from .migrations import Record
from .verification import Mismatch, check_modality_class, verify

Function = Callable[..., Any]
T = TypeVar("T")

# A file names these by their class alone, so that they can move, and any other as "module:class".
DISCOVERIES = {"GraphCommunities": GraphCommunities, "SVD": SVD, "Latents": Latents}


@dataclass(frozen=True, repr=False)
class UnsavedDiscovery:
    """Stands for a discovery that is code, such as a scikit-learn estimator, of which a file has only the name."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def prepare(self, *_: Any) -> Any:
        raise RuntimeError(f"The file only names {self.description}. Set .discovery before you fit again.")

    discover = prepare


def load_fit(
    saved: SavedFit,
    forward_func: Function,
    modality: Modality | None,
    layer: Any,
    mask: Function | None,
    facts: Mapping[str, Any] | None,
    encoder: Function | None,
    strict: bool,
) -> Fit:
    """The arguments are those of ``LayerConceptGraph.load``."""
    record, settings = saved.record, saved.record["settings"]
    with reporting_damage(saved.name):
        _require_code(saved, layer, mask, encoder)
        units = _units(record, saved.examples, encoder)
        discovery = _discovery(settings, units.dictionary.coder)
        real_batch = _batch(settings["probe"])
        # A file without examples has a made-up one.
        batch = real_batch or _batch(record["evidence"]["batch"])
    model = Model(forward_func, {**settings["facts"], **checked_overrides(facts)})
    modality = (modality or Modality()).restored(settings["remembered"])
    modality = readapted(modality, model, settings["remembered"], batch)
    try:
        check_modality_class(modality, settings)
        example = next((prototype.example for unit in units for prototype in unit.prototypes), None)
    except Mismatch as mismatch:
        if strict:
            raise mismatch.refusal(saved.name) from None
        example = None

    rows = [] if real_batch is None else real_batch.split(1)
    model, sample = examine(model, modality, lambda _: [(example, row) for row in rows])
    if not rows:  # There is nothing to find the facts out on.
        known = record["trial"]["facts"]
        model = model.with_facts(**{name: known[name] for name in vars(model.facts) if name in known})
    hook_point = _hook_point(saved, model, layer, batch)
    reader, modality = attach(hook_point, modality, sample or real_batch, mask, settings["pool"])
    weight = next(
        itertools.chain(*(module.parameters() for module in reversed(hook_point.layer.lineage()))), None
    )
    if weight is not None and not weight.is_meta:
        units.dictionary.follow(weight)
    fit = Fit(
        reader=reader,
        modality=modality,
        discovery=discovery,
        units=units,
        trial_batch=real_batch or (batch and batch.take(torch.arange(0))),
        saved_row_length=record["trial"]["row_length"],
        **{name: settings[name] for name in ("checksums", "n_examples", "n_rows", "reason")},
    )

    try:
        is_verified_to_the_output = verify(fit, record, batch)
    except Mismatch as mismatch:
        if strict:
            raise mismatch.refusal(saved.name) from None
        return fit
    recovery = Recovery(**record["recovery"]) if record["recovery"] and is_verified_to_the_output else None
    return replace(fit, checksums=checksums(hook_point.layer), recovery=recovery)


def _require_code(saved: SavedFit, layer: Any, mask: Function | None, encoder: Function | None) -> None:
    """No file holds code, so the user passes it again."""
    name, settings, coder = saved.name, saved.record["settings"], saved.record["dictionary"]["coder"]
    needs_encoder = coder["kind"] == "autoencoder" and coder["encoder"] is None
    if needs_encoder and encoder is None:
        raise ValueError(
            f"{name} was fitted with an encoder that is code, which no file can hold. Pass it as encoder=."
        )
    if encoder is not None and not needs_encoder:
        raise ValueError(f"{name} was not fitted with an encoder of your own. Leave encoder= out.")
    if settings["site"]["layer"] is None and layer is None:
        raise ValueError(f"{name} was fitted through a function, so it has no layer name. Pass layer=module.")
    if settings["mask"] and mask is None:
        raise ValueError(f"{name} was fitted with a mask function, which no file can hold. Pass it as mask=.")


def _hook_point(saved: SavedFit, model: Model, layer: Any, batch: Batch | None) -> HookPoint:
    settings, width = saved.record["settings"], saved.record["n_neurons"]
    if not isinstance(layer, Site):
        layer = Site(**settings["site"] if layer is None else settings["site"] | {"layer": layer})
    layer = Layer.find(model, layer)
    if batch is None:
        return HookPoint(layer, Layout(**settings["layout"]), settings["n_calls"], width, settings["ndim"])
    try:
        hook_point = HookPoint.calibrate(layer, batch)
    except (RuntimeError, IndexError, TypeError) as error:
        if is_resource_failure(error):
            raise
        raise ValueError(
            f"This model does not run on the inputs that {saved.name} was fitted on ({error}). Load the file with "
            f"the model that it was fitted to, whose layer has a width of {width} neurons."
        ) from error
    if hook_point.width != width:
        raise ValueError(
            f"{saved.name} was fitted to a width of {width} neurons, but layer {layer.label} of this model has "
            f"{hook_point.width}. Load the file with the model that it was fitted to, or fit anew."
        )
    return hook_point


def _build(kind: Callable[..., T], record: Record, **changes: Any) -> T:
    return kind(**record | changes)


def _batch(record: Record | None) -> Batch | None:
    return None if record is None else Batch.of(record["inputs"], record["extra"])


def _discovery(settings: Record, coder: Coder) -> Discovery:
    record, inside = settings["discovery"], settings["inside"]
    module, _, name = record["kind"].rpartition(":")
    # A file must not run code. So nothing is imported, and only a discovery's dataclass is called.
    kind: Any = getattr(sys.modules.get(module), name, None) if module else DISCOVERIES.get(name)
    fields = record["fields"]
    if fields is None or not (isinstance(kind, type) and is_dataclass(kind) and hasattr(kind, "discover")):
        return UnsavedDiscovery(record["description"])
    if kind is Latents:
        assert isinstance(coder, Autoencoder)
        latents = Latents(coder.encoder, coder.decoder, coder.bias, normalize=coder.normalize, **fields)
        return OpenedFamily(latents, **inside) if inside else latents
    try:
        whole: Any = kind(**fields)
    except TypeError:  # The user's class has changed since.
        return UnsavedDiscovery(record["description"])
    if not inside:
        return whole
    return _build(OpenedCommunity, inside, whole=whole, scorer=Scorer(**inside["scorer"]), outer=None)


def _units(record: Record, examples: Mapping[int, Any], encoder: Function | None) -> ConceptUnits:
    coder = _coder(record["dictionary"]["coder"], record["n_neurons"], encoder)
    latent_units = record["dictionary"]["latent_units"]
    definitions = list(map(_definition, record["dictionary"]["definitions"]))
    n_discovered = len(record["units"]) - len(definitions)
    units = tuple(
        _unit(unit, examples, "latent" if record["census"] and unit["index"] < n_discovered else "neuron")
        for unit in record["units"]
    )
    if record["scorer"] is None:  # An autoencoder's scores are its codes.
        scorer: Scorer | Dictionary = Dictionary(coder, latent_units[: coder.n_latents], n_discovered)
    else:
        scorer = Scorer(**record["scorer"])
    return ConceptUnits(
        units,
        scorer,
        Dictionary(coder, latent_units, len(units), definitions),
        graph=record["graph"] and _graph(record["graph"]),
        directions=record["directions"],
        census=record["census"] and Census(**record["census"]),
        latent_examples=_latent_examples(record["latents"], examples),
    )


def _coder(record: Record, width: int, encoder: Function | None) -> Coder:
    if record["kind"] == "neurons":
        return NeuronCoder(np.arange(width), width, record["signed"])
    if record["kind"] == "pursuit":
        settings = (record[name] for name in ("emphasis", "min_length", "n_active", "neurons"))
        return PursuitCoder(record["learned"].float(), Offsets(**record["offsets"]), *settings)
    encoder = encoder or Encoder(**record["encoder"])
    autoencoder = Autoencoder(encoder, record["decoder"], record["bias"], record["normalize"])
    return autoencoder.with_sinks(Offsets.nearest(record["means"]))


def _definition(record: Record) -> Definition:
    names = ("direction", "weights", "bias", "threshold", "spread", "trials")
    return Definition(**{name: record[name] for name in names})


def _graph(record: Record) -> DependencyGraph:
    n_nodes = len(record["coefficients"][2]) - 1
    coefficients = csr_array(record["coefficients"], shape=(n_nodes, n_nodes))
    return _build(DependencyGraph, record, coefficients=coefficients)


def _prototype(record: Record, examples: Mapping[int, Any]) -> Prototype:
    example, excerpt = examples[record["index"]], Excerpt(**record["excerpt"])
    if example is not None or excerpt.text:
        excerpt = with_kind(excerpt, example, isinstance(record["position"], int))
    return _build(Prototype, record, excerpt=excerpt, example=example)


def _unit(record: Record, examples: Mapping[int, Any], member_kind: str) -> ConceptUnit:
    def prototypes(records: list[Record]) -> tuple[Prototype, ...]:
        return tuple(_prototype(prototype, examples) for prototype in records)

    quantiles = {level: prototypes(group) for level, group in record["quantiles"].items()}
    best = prototypes(record["prototypes"])
    return _build(ConceptUnit, record, prototypes=best, quantiles=quantiles, member_kind=member_kind)


def _latent_examples(record: Record | None, examples: Mapping[int, Any]) -> LatentExamples:
    if record is None:
        return LatentExamples()
    hits = np.empty(len(record["hits"]["latent"]), HIT)
    for name, column in record["hits"].items():
        hits[name] = column
    held = {index: examples[index] for index in record["examples"]}
    return _build(LatentExamples, record, hits=hits, examples=held)
