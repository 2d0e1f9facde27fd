"""The second stage: choosing the layers, checking them against an autoencoder's place, and attaching readers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..base.failures import is_model_failure
from ..base.processes import Processes
from ..data.batch import Batch
from ..discovery.activations import Discovery
from ..discovery.autoencoders.latents import Latents
from ..discovery.opening import outermost
from ..modalities import Images, Modality
from ..model.hook_names import enclosing_model, same_activations, site_of_hook_name
from ..model.hook_point import HookPoint
from ..model.layer import Layer, Site
from ..model.layer_choice import choose_layer, choose_layers
from ..model.model import Model, named_layers
from ..model.reader import Reader
from .examination import attach
from .fit import checksums
from .preparation import Prepared
from .settings import FitSettings


@dataclass(frozen=True, eq=False)
class Placement:
    """One layer's reader, the modality aligned to its positions, and why the layer was chosen, if it was."""

    reader: Reader
    modality: Modality
    checksums: dict[str, int]
    reason: str | None


def is_named_by_classes(reader: Reader, modality: Modality, example: Any) -> bool:
    """Pictures have no words."""
    is_picture = isinstance(modality, Images) or getattr(example, "ndim", 0) == 3
    return is_picture and reader.hook_point.model.facts.task in ("classes", "labels")


def place(
    layers: Sequence[Layer | None] | None, prepared: Prepared, settings: FitSettings, processes: Processes
) -> list[Placement]:
    batch, placements = prepared.trial_batch, []
    for hook_point, reason in _hook_points(layers, prepared.model, batch, settings.discovery):
        require_place(hook_point, settings.discovery, batch)
        example = prepared.short_example or batch.split(2)[0]
        reader, modality = attach(hook_point, prepared.modality, example, settings.mask, settings.pool)
        is_classifier = reader.hook_point.model.facts.task == "classes"
        if is_classifier and is_named_by_classes(reader, modality, batch.inputs[batch.main][0]):
            reader = replace(reader, predicts=True)
        placements.append(Placement(reader, modality, checksums(hook_point.layer), reason))
    weights = [placement.checksums for placement in placements]
    if any(other != weights for other in processes.exchange(weights)):
        raise ValueError("The ranks' models have different weights. Load the same weights on every rank.")
    return placements


def _hook_points(
    layers: Sequence[Layer | None] | None, model: Model, batch: Batch, discovery: Discovery
) -> list[tuple[HookPoint, str | None]]:
    """This is the first call of the model that must succeed, so here a failure is explained."""
    try:
        return [
            (HookPoint.calibrate(layer, batch), reason)
            for layer, reason in _layers(layers, model, batch.split(2)[0], discovery)
        ]
    except (AssertionError, AttributeError, LookupError, RuntimeError) as error:
        if not is_model_failure(error):
            raise
        shapes = {key: tuple(value.shape) for key, value in batch.inputs.items() if isinstance(value, Tensor)}
        raise ValueError(
            f"The model fails on a batch of the first examples, {shapes}: {type(error).__name__}: {error}. It must "
            "take any number of examples, one in each row, and none may depend on another, as a graph's nodes do. If "
            "it needs other inputs, give LayerConceptGraph a function that adds them."
        ) from error


def _layers(
    layers: Sequence[Layer | None] | None, model: Model, batch: Batch, discovery: Discovery
) -> Sequence[tuple[Layer, str | None]]:
    if layers is None:
        choices = choose_layers(model, batch)
        if not choices:
            raise ValueError(
                "No hidden layer was found. Name some; list_layers(model, inputs) shows them all."
            )
        return [_announced(Layer.find(model, choice.site), choice.reason) for choice in choices]

    return [
        (replace(layer, model=model), None) if layer else _announced(*_default_layer(model, batch, discovery))
        for layer in layers
    ]


def _announced(layer: Layer, reason: str) -> tuple[Layer, str]:
    side = "the input of " if layer.site.use_input else ""
    logging.getLogger("netinterp_captum").warning("Fitting %slayer %s: %s.", side, layer.label, reason)
    return layer, reason


def _sites(root: nn.Module, place: str) -> list[Site]:
    """A file that names only its block leaves several."""
    sites = list(filter(None, (site_of_hook_name(root, name) for name in place.split(" or "))))
    if not sites:
        raise ValueError(
            f"The autoencoder was trained on {place}, and no layer of this model is known to give that. Check that "
            "it is the model that the autoencoder was trained on. If you know the layer, name it, and give Latents "
            "place=None."
        )
    return sites


def _as_arguments(sites: list[Site]) -> str:
    return " or ".join(
        f"Site({site.layer!r}, use_input=True, neuron_axis=-1)" if site.use_input else repr(site.layer)
        for site in sites
    )


def _default_layer(model: Model, batch: Batch, discovery: Discovery) -> tuple[Layer, str]:
    """The layer for a fit that names none, and why it was chosen."""
    latents = outermost(discovery)
    if not isinstance(latents, Latents):
        return choose_layer(model, batch)
    place = latents.place
    if place is None or model.root is None:
        raise ValueError(
            "An autoencoder belongs to one layer, and this one does not say which. Name it, as in "
            'LayerConceptGraph(model, "transformer.h.3", ...); list_layers shows the names.'
        )
    sites = _sites(model.root, place)
    if " or " in place:
        raise ValueError(
            f"The autoencoder's path gives only its block. Name its layer: {_as_arguments(sites)}."
        )
    site = replace(sites[0], neuron_axis=-1)
    return Layer.find(model, site), f"the place where the autoencoder was trained, {place}"


def require_place(hook_point: HookPoint, discovery: Discovery, batch: Batch | None) -> None:
    """Refuse a layer other than the one that an autoencoder was trained on."""
    latents = outermost(discovery)
    if isinstance(latents, Latents):
        if latents.strict and latents.place and batch is not None:
            _require_trained_here(hook_point.layer, latents, latents.place, batch)
        latents.autoencoder.require_width(hook_point.width)


def _require_trained_here(layer: Layer, latents: Latents, place: str, batch: Batch) -> None:
    root = enclosing_model(layer, batch)
    sites, modules = _sites(root, place), named_layers(root)
    trained = (
        replace(layer, site=site, module=modules[str(site.layer)], name=str(site.layer)) for site in sites
    )
    if not any(same_activations(layer, other, batch) for other in trained):
        side = "input" if layer.site.use_input else "output"
        raise ValueError(
            f"The autoencoder was trained on {place}, which in this model is {_as_arguments(sites)}, and not "
            f"the {side} of {layer.label}. Fit that layer. To use it here all the same, give Latents strict=False."
        )
    norms = {type(module).__name__ for module in modules.values() if "Norm" in type(module).__name__}
    if latents.normalize == "center" and norms and all("RMSNorm" in name for name in norms):
        raise ValueError(
            "The autoencoder would centre each row, but TransformerLens never centres a model with RMSNorm, as this "
            "one is. Give Latents normalize=None or, if it was trained on centred rows all the same, strict=False."
        )
