"""Results as JSON, for ``--json``."""

import json
import math
from collections.abc import Mapping
from typing import Any


def _plain(value: Any) -> Any:
    """JSON has no NaN, so what is missing is null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value), default=str, allow_nan=False))


def unit_record(unit: Any) -> dict[str, Any]:
    names = ("name", "top_words", "promotes", "label", "purity", "correlation")
    prototypes = [
        {"index": each.index, "score": each.score, "text": each.excerpt.text, "word": each.excerpt.word}
        for each in unit.prototypes
    ]
    return {"unit": unit.index} | {name: getattr(unit, name) for name in names} | {"prototypes": prototypes}


def ledger_record(ledger: Any) -> dict[str, Any]:
    names = ("target", "output", "base", "remainder", "delta", "adds_up")
    return {name: getattr(ledger, name) for name in names} | {
        "units": ledger.to_dataframe().reset_index().to_dict("records")
    }


def comparison_record(result: Any) -> dict[str, Any]:
    names = ("target", "target_name", "output", "features", "scores", "switching_points", "flags")
    return {name: getattr(result, name) for name in names}


def diagnosis_record(found: Any) -> dict[str, Any]:
    overall = {"n_examples": len(found.examples), "error_rate": found.error_rate, "n_tried": found.n_tried}
    return overall | {
        "meaning": found.meaning,
        "slices": found.slices.to_dict("records"),
        "words": found.words.reset_index().to_dict("records"),
    }
