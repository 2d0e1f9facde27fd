"""From each older file format to the next, as plain records. A step is frozen once its format has been released."""

import io
import os
from typing import Any

import numpy as np
import torch
from PIL import Image

Record = dict[str, Any]


def _prototypes(fit: Record) -> list[Record]:
    return [
        prototype
        for unit in fit["units"]
        for group in (unit["prototypes"], *unit["quantiles"].values())
        for prototype in group
    ]


def _from_1(fit: Record, examples: dict[int, Any]) -> None:
    """Format 2 added directions, and the kind of each excerpt. Without a kind, the example's type decides."""
    for prototype in _prototypes(fit):
        prototype["excerpt"] |= {"kind": None, "fields": ()}
    fit |= {"codes": None, "recovery": None}
    fit["settings"] |= {"reason": None, "facts": {}, "inside": None}


def _from_2(fit: Record, examples: dict[int, Any]) -> None:
    """Format 3 added what units promote, defined units, families, and the modality's settings."""
    for unit in fit["units"]:
        unit |= {"promotes": (), "correlation": None, "accuracy": None}
    fit["scorer"]["loss"] = (2.0, 0.0, 0.0)
    fit |= {"definitions": [], "thumbnails": {}, "families": None}
    # Until then, a table's column was removed by setting it to 0.
    fit["settings"] |= {"remembered": {"baseline": 0.0}, "dtype": None}


def _replace_moved_pictures(fit: Record, examples: dict[int, Any]) -> None:
    """Format 3 holds the paths of picture files, and small copies that stand in for those that have moved."""
    thumbnails = fit.pop("thumbnails", {})
    moved = {index: copy for index, copy in thumbnails.items() if not os.path.isfile(copy["path"])}
    for index, copy in moved.items():
        examples[index] = Image.open(io.BytesIO(copy["content"].tobytes()), formats=["WEBP"]).copy()
        examples[index].info["is_thumbnail"] = True
    for prototype in _prototypes(fit):
        box = prototype["excerpt"]["box"]
        if box and prototype["index"] in moved:
            prototype["excerpt"]["box"] = tuple(edge * moved[prototype["index"]]["scale"] for edge in box)


def _family_directions(families: Record, n_units: int) -> torch.Tensor:
    membership, totals = families["membership"], families["census"]["totals"]
    members = np.flatnonzero(membership >= 0)
    shares = totals[members] / np.bincount(membership[members], totals[members])[membership[members]]
    parts = families["decoder"][members] * torch.from_numpy(shares).float()[:, None]
    return parts.new_zeros(n_units, parts.shape[1]).index_add_(
        0, torch.from_numpy(membership[members]).long(), parts
    )


def _from_3(fit: Record, examples: dict[int, Any]) -> None:
    """Format 4 holds every kind of fit as one dictionary of latents, and what ``load`` checks the model by."""
    _replace_moved_pictures(fit, examples)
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


def migrate(fit: Record, examples: dict[int, Any], version: int) -> None:
    """Bring a fit's record and its examples from format ``version`` to the newest, in place."""
    for step in (_from_1, _from_2, _from_3)[version - 1 :]:
        step(fit, examples)
