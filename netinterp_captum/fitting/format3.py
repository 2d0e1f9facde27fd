"""The reader of format 3: format 2, what units promote, defined units, and the modality's settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..units.defined import Definition
from . import format2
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
    )


def read(content: Record, examples: Mapping[int, Any]) -> StoredFit:
    stored, settings = format2.read(content, examples), content["settings"]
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
    return replace(
        stored, units=units, thumbnails=thumbnails, remembered=settings["remembered"], dtype=settings["dtype"]
    )
