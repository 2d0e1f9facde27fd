"""The reader of format 2: format 1 and the units' directions. It is frozen too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..discovery.activations import Discovery
from ..discovery.communities import GraphCommunities
from ..discovery.decomposition import SVD
from ..discovery.hierarchy import Inside
from ..units.excerpts import Excerpt
from ..units.offsets import Offsets
from ..units.sparse import SparseCodes
from . import format1
from .format1 import Record
from .stored import StoredFit
from .trials import Recovery


def _excerpt(record: Record, example: Any) -> Excerpt:
    shown = record["excerpt"]
    return replace(format1.excerpt(record, example), kind=shown["kind"], fields=shown["fields"])


def _sparse_codes(record: Record) -> SparseCodes:
    offsets = record["offsets"]
    return SparseCodes(
        directions=record["directions"],
        offsets=Offsets(
            means=offsets["means"],
            origins=offsets["origins"],
            weights=offsets["weights"],
            bias=offsets["bias"],
        ),
        emphasis=record["emphasis"],
        penalty=record["penalty"],
        min_length=record["min_length"],
        max_active=record["max_active"],
        n_hidden=record["n_hidden"],
    )


def _discovery(whole: Discovery, settings: Record) -> Discovery:
    given, inside = settings["discovery"]["fields"], settings["inside"]
    if isinstance(whole, SVD):
        return replace(whole, graph=given["graph"])
    if not isinstance(whole, GraphCommunities):
        return whole
    whole = replace(whole, directions=given["directions"])
    if inside is None:
        return whole
    return Inside(
        whole=whole,
        n_units=inside["n_units"],
        neurons=inside["neurons"],
        scorer=format1.scorer(inside["scorer"]),
        unit=inside["unit"],
        outer=inside["outer"] and _sparse_codes(inside["outer"]),
    )


def read(content: Record, examples: Mapping[int, Any]) -> StoredFit:
    stored, codes, recovery = format1.read(content, examples, _excerpt), content["codes"], content["recovery"]
    return replace(
        stored,
        units=replace(stored.units, sparse_codes=codes and _sparse_codes(codes)),
        discovery=_discovery(stored.discovery, content["settings"]),
        recovery=recovery
        and Recovery(
            recovered=recovery["recovered"], active=recovery["active"], n_examples=recovery["n_examples"]
        ),
        reason=content["settings"]["reason"],
        overrides=content["settings"]["facts"],
    )
