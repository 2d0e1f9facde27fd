"""The reader of format 3: format 2, what units promote, defined units, families, and the modality's settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..discovery.hierarchy import InsideFamily
from ..discovery.latents import Latents
from ..units.autoencoder import Encoder
from ..units.defined import Definition
from ..units.families import Census, Families, Sinks
from ..units.scores import Scorer
from . import format1, format2
from .format1 import Record
from .stored import StoredFit
from .thumbnails import Thumbnail


def _definition(record: Record) -> Definition:
    return Definition(
        direction=record["direction"],
        weights=record["weights"],
        bias=record["bias"],
        threshold=record["threshold"],
        spread=record["spread"],
        traces=record["traces"],
        at_input=record["at_input"] and _definition(record["at_input"]),
        trials=record["trials"],
    )


def unsaved_encoder(_: Tensor) -> Tensor:
    """Stands for an encoder that is code, which no file can hold."""
    raise RuntimeError("The file does not hold the encoder. Pass it to LayerConceptGraph.load as encoder=.")


def _fields(record: Record, names: str) -> dict[str, Any]:
    return {name: record[name] for name in names.split()}


def _with_families(stored: StoredFit, record: Record) -> StoredFit:
    weights, membership, inside = record["encoder"], record["membership"], record["inside"]
    whole = Latents(
        Encoder(**_fields(weights, "weights bias shift threshold gain lift k grouped"))
        if weights
        else unsaved_encoder,
        **_fields(record, "decoder bias normalize n_units alpha min_penalty min_firings seed"),
    )
    census = Census(
        **_fields(record["census"], "firings totals n_rows explained grouped"), min_firings=whole.min_firings
    )
    families = Families(
        whole.autoencoder, membership, len(stored.units.discovered), Sinks.of(record["means"]), census
    )
    found = [replace(unit, latents=own) for unit, own in zip(stored.units, families.members(), strict=False)]
    units = replace(
        stored.units,
        units=(*found, *stored.units[len(found) :]),
        scorer=families,
        sparse_codes=families,
        graph=format1._graph(record["graph"], len(membership)),
    )
    discovery = InsideFamily(whole, inside["n_units"], inside["latents"]) if inside else whole
    return replace(stored, units=units, discovery=discovery)


def read(content: Record, examples: Mapping[int, Any]) -> StoredFit:
    stored, settings = format2.read(content, examples), content["settings"]
    assert isinstance(stored.units.scorer, Scorer)
    described = (
        replace(unit, promotes=each["promotes"], correlation=each["correlation"], accuracy=each["accuracy"])
        for unit, each in zip(stored.units, content["units"], strict=True)
    )
    units = replace(
        stored.units,
        units=tuple(described),
        scorer=replace(stored.units.scorer, loss=content["scorer"]["loss"]),
        definitions=tuple(map(_definition, content["definitions"])),
    )
    thumbnails = {
        index: Thumbnail(path=each["path"], content=each["content"], scale=each["scale"])
        for index, each in content["thumbnails"].items()
    }
    stored = replace(
        stored, units=units, thumbnails=thumbnails, remembered=settings["remembered"], dtype=settings["dtype"]
    )
    return _with_families(stored, content["families"]) if content["families"] else stored
