"""Results as JSON, for ``--json``."""

import json
import math
from collections.abc import Mapping
from typing import Any


def _plain(value: Any) -> Any:
    """JSON has no NaN, so what is missing is null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: Any) -> str:
    return json.dumps(_plain(value), default=str, allow_nan=False)


def print_json(value: Any) -> None:
    print(as_json(value))


def _fields(instance: Any, *names: str) -> dict[str, Any]:
    return {name: None if instance is None else getattr(instance, name) for name in names}


def _prototype_records(prototypes: Any) -> list[dict[str, Any]]:
    return [_fields(best, "index", "score") | _fields(best.excerpt, "text", "word") for best in prototypes]


def unit_record(unit: Any) -> dict[str, Any]:
    fields = _fields(unit, "name", "top_words", "promotes", "label", "purity", "correlation", "latents")
    return {"unit": unit.index, **fields, "prototypes": _prototype_records(unit.prototypes)}


def latent_record(latent: Any) -> dict[str, Any]:
    prototypes = _prototype_records(latent.prototypes)
    return {"latent": latent.index, **_fields(latent, "unit", "name", "caption"), "prototypes": prototypes}


def fit_record(concepts: Any) -> dict[str, Any]:
    """What the fit did not measure is None."""
    recovery = concepts.recovery
    return {
        "layer": concepts.fitted.hook_point.layer.name,
        "n_examples": concepts.fitted.n_examples,
        "n_latents": len(concepts.latents),
        **_fields(recovery, "recovered", "by_kl", "by_margin", "agreement", "active"),
        "n_held_out": recovery and recovery.n_examples,
        "units": list(map(unit_record, concepts.units)),
    }


def ledger_record(ledger: Any) -> dict[str, Any]:
    shares = {of: ledger.to_dataframe(of=of).reset_index().to_dict("records") for of in ("units", "latents")}
    return (
        _fields(ledger, "target", "output", "base", "remainder", "delta", "adds_up", "is_mostly_remainder")
        | shares
    )


def continuation_record(result: Any) -> dict[str, Any]:
    return _fields(result, "text", "tokens", "log_probabilities", "words", "scores")


def comparison_record(result: Any) -> dict[str, Any]:
    return _fields(
        result, "target", "target_name", "output", "features", "scores", "switching_points", "flags"
    )


def diagnosis_record(diagnosis: Any) -> dict[str, Any]:
    return {
        "n_examples": len(diagnosis.examples),
        **_fields(diagnosis, "error_rate", "n_tried", "meaning"),
        "classes": diagnosis.classes.reset_index().to_dict("records"),
        **{name: getattr(diagnosis, name).to_dict("records") for name in ("confusions", "causes", "slices")},
        "words": diagnosis.words.reset_index().to_dict("records"),
    }
