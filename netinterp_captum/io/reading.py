"""From the plain records of the newest format, as records.py writes them, back to a fit."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..data.batch import Batch
from ..dictionary import Dictionary
from ..dictionary.autoencoder import Autoencoder, Encoder
from ..dictionary.codes import Coder
from ..dictionary.definition import Definition
from ..dictionary.neurons import NeuronCoder
from ..dictionary.offsets import Offsets, Sinks
from ..dictionary.pursuit import PursuitCoder
from ..discovery.activations import Discovery
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from ..discovery.hierarchy import Inside, InsideFamily
from ..discovery.latents import Latents
from ..fitting.recovery import Recovery
from ..graph import DependencyGraph
from ..model.layout import Layout
from ..units.census import Census
from ..units.collection import ConceptUnit, ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.latents import HIT, LatentExamples
from ..units.scores import Scorer
from .stored import Evidence, StoredFit, UnsavedDiscovery
from .thumbnails import Thumbnail
from .weights import Fingerprint

Record = Mapping[str, Any]


def needs_encoder(content: Record) -> bool:
    """Whether the fit's encoder is code, which no file can hold."""
    coder = content["dictionary"]["coder"]
    return coder["kind"] == "autoencoder" and coder["encoder"] is None


def _unit(record: Record, examples: Mapping[int, Any], member_kind: str) -> ConceptUnit:
    def prototypes(records: list[Record]) -> tuple[Prototype, ...]:
        return tuple(
            Prototype(**{**best, "excerpt": Excerpt(**best["excerpt"]), "example": examples[best["index"]]})
            for best in records
        )

    quantiles = {quantile: prototypes(some) for quantile, some in record["quantiles"].items()}
    fields: dict[str, Any] = {
        **record,
        "prototypes": prototypes(record["prototypes"]),
        "quantiles": quantiles,
    }
    return ConceptUnit(**fields, member_kind=member_kind)


def _coder(record: Record, width: int, encoder: Callable[..., Any] | None) -> Coder:
    if record["kind"] == "neurons":
        return NeuronCoder(np.arange(width), width, record["signed"])
    if record["kind"] == "pursuit":
        settings = (record[name] for name in ("emphasis", "min_length", "n_active", "neurons"))
        return PursuitCoder(record["learned"].float(), Offsets(**record["offsets"]), *settings)
    weights = (record[name] for name in ("decoder", "bias", "normalize"))
    return Autoencoder(encoder or Encoder(**record["encoder"]), *weights).with_sinks(
        Sinks.of(record["means"])
    )


def _definition(record: Record) -> Definition:
    return Definition(**{**record, "at_input": record["at_input"] and _definition(record["at_input"])})


def _graph(record: Record) -> DependencyGraph:
    n_nodes = len(record["coefficients"][2]) - 1
    return DependencyGraph(
        **{**record, "coefficients": csr_array(record["coefficients"], shape=(n_nodes, n_nodes))}
    )


def _latent_examples(record: Record | None, examples: Mapping[int, Any]) -> LatentExamples:
    if record is None:
        return LatentExamples()
    hits = np.empty(len(record["hits"]["latent"]), HIT)
    for name, column in record["hits"].items():
        hits[name] = column
    held = {index: examples[index] for index in record["examples"]}
    return LatentExamples(hits, held, *(record[name] for name in ("labels", "predictions", "grids", "names")))


def _units(content: Record, examples: Mapping[int, Any], coder: Coder) -> ConceptUnits:
    record, census = content["dictionary"], content["census"] and Census(**content["census"])
    definitions = list(map(_definition, record["definitions"]))
    n_discovered = len(content["units"]) - len(definitions)
    units = (
        _unit(unit, examples, "latent" if census and unit["index"] < n_discovered else "neuron")
        for unit in content["units"]
    )
    if content["scorer"] is None:
        scorer: Scorer | Dictionary = Dictionary(
            coder, record["latent_units"][: coder.n_latents], n_discovered
        )
    else:
        scorer = Scorer(**content["scorer"])
    return ConceptUnits(
        tuple(units),
        scorer,
        Dictionary(coder, record["latent_units"], len(content["units"]), definitions),
        graph=content["graph"] and _graph(content["graph"]),
        directions=content["directions"],
        census=census,
        latent_examples=_latent_examples(content["latents"], examples),
    )


def _discovery(settings: Record, coder: Coder) -> Discovery:
    kind, fields, inside = settings["discovery"]["kind"], settings["discovery"]["fields"], settings["inside"]
    if fields is None:
        return UnsavedDiscovery(settings["discovery"]["description"])
    if kind == "SVD":
        return SVD(**fields)
    if isinstance(coder, Autoencoder):
        latents = Latents(coder.encoder, coder.decoder, coder.bias, normalize=coder.normalize, **fields)
        return InsideFamily(latents, **inside) if inside else latents
    whole = GraphCommunities(**fields)
    return Inside(whole, **{**inside, "scorer": Scorer(**inside["scorer"])}, outer=None) if inside else whole


def _batch(record: Record | None) -> Batch | None:
    return None if record is None else Batch.of(record["inputs"], record["extra"])


def from_records(
    content: Record, examples: Mapping[int, Any], encoder: Callable[..., Any] | None
) -> StoredFit:
    """``examples`` are the prototypes' own, by their index. ``encoder`` is the user's, where that is code."""
    settings, evidence = content["settings"], content["evidence"]
    coder = _coder(content["dictionary"]["coder"], content["n_neurons"], encoder)
    plain = "n_calls ndim modality pool checksums n_examples n_rows reason remembered dtype".split()  # noqa: SIM905
    weights = {part: Fingerprint(**record) for part, record in evidence["weights"].items()}
    return StoredFit(
        units=_units(content, examples, coder),
        discovery=_discovery(settings, coder),
        layer=settings["site"]["layer"],
        site={name: value for name, value in settings["site"].items() if name != "layer"},
        layout=Layout(**settings["layout"]),
        has_mask=settings["mask"],
        trial_batch=_batch(settings["probe"]),
        recovery=content["recovery"] and Recovery(**content["recovery"]),
        overrides=settings["facts"],
        thumbnails={index: Thumbnail(**record) for index, record in content.get("thumbnails", {}).items()},
        evidence=Evidence(**{**evidence, "weights": weights, "batch": _batch(evidence["batch"])}),
        **content["trial"],
        **{name: settings[name] for name in plain},
    )
