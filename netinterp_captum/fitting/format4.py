"""The reader of format 4: format 3 without thumbnails, and with the evidence that ``load`` checks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..data.batch import Batch
from . import format3
from .format1 import Record
from .stored import Evidence, StoredFit
from .weights import Fingerprint


def _evidence(record: Record) -> Evidence:
    batch = record["batch"]
    return Evidence(
        weights={
            part: Fingerprint(checksums=x["checksums"], precisions=x["precisions"], sample=x["sample"])
            for part, x in record["weights"].items()
        },
        batch=batch and Batch.of(batch["inputs"], batch["extra"]),
        response=record["response"],
        signature=record["signature"],
        prototypes=record["prototypes"],
    )


def read(content: Record, examples: Mapping[int, Any]) -> StoredFit:
    return replace(
        format3.read({**content, "thumbnails": {}}, examples),
        evidence=_evidence(content["evidence"]),
        facts=content["trial"]["facts"],
        row_length=content["trial"]["row_length"],
    )
