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


def _prototype_records(prototypes: Any) -> list[dict[str, Any]]:
    return [
        {"index": best.index, "score": best.score, "text": best.excerpt.text, "word": best.excerpt.word}
        for best in prototypes
    ]


def unit_record(unit: Any) -> dict[str, Any]:
    names = ("name", "top_words", "promotes", "label", "purity", "correlation", "latents")
    fields = {name: getattr(unit, name) for name in names}
    return {"unit": unit.index, **fields, "prototypes": _prototype_records(unit.prototypes)}


def latent_record(latent: Any) -> dict[str, Any]:
    prototypes = _prototype_records(latent.prototypes)
    return {"latent": latent.index, "unit": latent.unit, "name": latent.name, "prototypes": prototypes}


def fit_record(concepts: Any) -> dict[str, Any]:
    """What the fit did not measure is None."""
    recovery = concepts.recovery
    return {
        "layer": concepts.fitted.tap.layer.name,
        "n_examples": concepts.fitted.n_examples,
        "n_latents": len(concepts.latents),
        **{
            name: recovery and getattr(recovery, name)
            for name in ("recovered", "by_kl", "by_margin", "agreement", "active")
        },
        "n_held_out": recovery and recovery.n_examples,
        "units": list(map(unit_record, concepts.units)),
    }


def ledger_record(ledger: Any) -> dict[str, Any]:
    names = ("target", "output", "base", "remainder", "delta", "adds_up", "is_mostly_remainder")
    return {name: getattr(ledger, name) for name in names} | {
        kind: ledger.to_dataframe(of=kind).reset_index().to_dict("records") for kind in ("units", "latents")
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
