"""From each older file format to the next, as plain records. A step is frozen once its format has been released."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..modalities.kinds import with_kind
from ..units.excerpts import Excerpt

Record = dict[str, Any]


def _prototypes(fit: Record) -> list[Record]:
    return [
        best
        for unit in fit["units"]
        for some in (unit["prototypes"], *unit["quantiles"].values())
        for best in some
    ]


def _from_1(fit: Record, examples: Mapping[int, Any]) -> None:
    """Format 2 added directions, and the kind of each excerpt."""
    for prototype in _prototypes(fit):
        is_in_a_sequence = isinstance(prototype["position"], int)
        excerpt = with_kind(Excerpt(**prototype["excerpt"]), examples[prototype["index"]], is_in_a_sequence)
        prototype["excerpt"] |= {"kind": excerpt.kind, "fields": excerpt.fields}
    fit |= {"codes": None, "recovery": None}
    fit["settings"] |= {"reason": None, "facts": {}, "inside": None}


def _from_2(fit: Record, examples: Mapping[int, Any]) -> None:
    """Format 3 added what units promote, defined units, families, and the modality's settings."""
    for unit in fit["units"]:
        unit |= {"promotes": (), "correlation": None, "accuracy": None}
    fit["scorer"]["loss"] = (2.0, 0.0, 0.0)
    fit |= {"definitions": [], "thumbnails": {}, "families": None}
    fit["settings"] |= {"remembered": {}, "dtype": None}


def _family_directions(families: Record, n_units: int) -> torch.Tensor:
    membership, totals = families["membership"], families["census"]["totals"]
    members = np.flatnonzero(membership >= 0)
    shares = totals[members] / np.bincount(membership[members], totals[members])[membership[members]]
    parts = families["decoder"][members] * torch.from_numpy(shares).float()[:, None]
    return parts.new_zeros(n_units, parts.shape[1]).index_add_(
        0, torch.from_numpy(membership[members]).long(), parts
    )


def _from_3(fit: Record, examples: Mapping[int, Any]) -> None:
    """Format 4 holds every kind of fit as one dictionary of latents, and the evidence that ``load`` checks."""
    codes, families, definitions = fit.pop("codes"), fit.pop("families"), fit.pop("definitions")
    settings, n_units, directions = fit["settings"], len(fit["units"]) - len(definitions), None
    fit["census"] = None
    if families:
        coder = {name: families[name] for name in ("encoder", "decoder", "bias", "normalize", "means")}
        coder["kind"], latent_units = "autoencoder", families["membership"]
        directions = _family_directions(families, n_units)
        fields = {name: families[name] for name in ("n_units", "alpha", "min_penalty", "min_firings", "seed")}
        settings["discovery"] |= {"kind": "Latents", "fields": fields}
        settings["inside"] = families["inside"]
        fit |= {
            "scorer": None,
            "graph": families["graph"],
            "census": families["census"] | {"min_firings": fields["min_firings"]},
        }
    elif codes:  # Each direction becomes its unit's one latent.
        coder = {name: codes[name] for name in ("offsets", "emphasis", "min_length")}
        coder |= {
            "kind": "pursuit",
            "learned": codes["directions"],
            "n_active": codes["max_active"],
            "neurons": None,
        }
        latent_units = np.r_[np.arange(n_units), np.full(codes["n_hidden"], -1)]
        directions = codes["directions"][:n_units]
    else:
        coder, membership = {"kind": "neurons", "signed": True}, np.full(fit["n_neurons"], -1)
        for unit in fit["units"][:n_units]:
            membership[unit["neurons"]] = unit["index"]
        latent_units = np.tile(membership, 2)
    if directions is not None:
        directions = torch.cat([directions, *(definition["direction"][None] for definition in definitions)])
    if settings["inside"]:
        settings["inside"].pop("outer", None)
    if fit["recovery"]:
        fit["recovery"] |= {"agreement": float("nan"), "by_kl": float("nan"), "is_held_out": False}
    latent_units = np.r_[latent_units, np.arange(n_units, len(fit["units"]))]
    fit["dictionary"] = {"coder": coder, "latent_units": latent_units, "definitions": definitions}
    fit |= {"directions": directions, "latents": None, "trial": {"facts": {}, "row_length": None}}
    fit["evidence"] = {"weights": {}, "batch": None, "response": {}, "signature": {}, "prototypes": None}


STEPS: tuple[Callable[[Record, Mapping[int, Any]], None], ...] = (_from_1, _from_2, _from_3)


def migrate(fit: Record, examples: Mapping[int, Any], version: int) -> None:
    """Bring the record of a fit from format ``version`` to the newest, in place."""
    for step in STEPS[version - 1 :]:
        step(fit, examples)
