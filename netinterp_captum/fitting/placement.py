"""Fitting an autoencoder at the place in the model where it was trained."""

from dataclasses import replace

from torch import nn

from ..data.batch import Batch
from ..discovery.activations import Discovery
from ..discovery.hierarchy import outermost
from ..discovery.latents import Latents
from ..model.layer import Layer
from ..model.model import Model
from ..model.places import carry_the_same, enclosing_model, find_place
from ..model.site import Site, named_layers


def _sites(root: nn.Module, place: str) -> list[Site]:
    """A file that names only its block leaves several."""
    sites = [site for name in place.split(" or ") if (site := find_place(root, name))]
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


def autoencoder_layer(model: Model, discovery: Discovery) -> tuple[Layer, str]:
    """The layer for a fit that names none, and why it was chosen."""
    place = getattr(outermost(discovery), "place", None)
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


def require_place(layer: Layer, discovery: Discovery, batch: Batch | None) -> None:
    """Refuse a layer other than the one that an autoencoder says it was trained on."""
    latents = outermost(discovery)
    if not (isinstance(latents, Latents) and latents.strict and latents.place and batch is not None):
        return
    root = enclosing_model(layer, batch)
    sites, modules = _sites(root, latents.place), named_layers(root)
    trained = (
        replace(layer, site=site, module=modules[str(site.layer)], name=str(site.layer)) for site in sites
    )
    if not any(carry_the_same(layer, other, batch) for other in trained):
        side = "input" if layer.site.use_input else "output"
        raise ValueError(
            f"The autoencoder was trained on {latents.place}, which in this model is {_as_arguments(sites)}, and not "
            f"the {side} of {layer.label}. Fit that layer. To use it here all the same, give Latents strict=False."
        )
    norms = {type(module).__name__ for module in modules.values() if "Norm" in type(module).__name__}
    if latents.normalize == "center" and norms and all("RMSNorm" in name for name in norms):
        raise ValueError(
            "The autoencoder would centre each row, but TransformerLens never centres a model with RMSNorm, as this "
            "one is. Give Latents normalize=None or, if it was trained on centred rows all the same, strict=False."
        )
