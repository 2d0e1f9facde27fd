"""What made a fit, in words for its report."""

import dataclasses
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..concept_graph import LayerConceptGraph
from ..modalities import Tabular
from .labels import model_config, shorten
from .pages import number


def model_name(concepts: LayerConceptGraph) -> str:
    name = getattr(model_config(concepts), "name_or_path", None)
    if isinstance(name, str) and name:
        return Path(name).name if Path(name).is_absolute() else name  # A shared report keeps folders private.
    function = concepts.fitted.tap.model.function
    return getattr(function, "__name__", type(function).__name__)


def settings(concepts: LayerConceptGraph, notes: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Entries under headings. ``notes`` say how each measure was taken, or why it was not."""
    fit, graph = concepts.fitted, concepts.units.graph
    modality = repr(fit.modality) if dataclasses.is_dataclass(fit.modality) else type(fit.modality).__name__
    if isinstance(fit.modality, Tabular):  # Its baseline may be a whole row, with columns that are not read.
        modality = (
            f"{type(fit.modality).__name__}(feature_names={list(map(str, fit.modality.feature_names))})"
        )
    modality = re.sub(r"np\.\w+\((.*?)\)", r"\1", modality)  # Names often come as NumPy strings.
    reading = {
        "model": model_name(concepts),
        **vars(fit.tap.layer.site),
        "layer": fit.tap.layer.label,
        "modality": "plain tensors" if modality == "Modality" else shorten(modality, 400),
        "pool": fit.reader.pool,
        "mask": fit.reader.mask and "a function of the inputs",
        "examples": number(fit.n_examples),
        "rows of activations": number(fit.n_rows),
    }
    found = {
        "discovery": repr(fit.discovery),
        "neurons": number(fit.units.n_neurons),
        "latents": number(len(concepts.latents)),
        f"{fit.units.member_kind}s in no unit": number(int((fit.units.membership < 0).sum())),
    }
    if (census := fit.units.census) is not None:
        found |= {"autoencoder": repr(census), "variance that it explains": number(census.explained)}
    if graph is not None:
        found |= {
            "lasso penalty": number(float(np.median(graph.penalty))),
            "edges": number(graph.n_edges),
            "density": number(graph.density),
            "modularity": number(graph.modularity),
        }
    return {
        "Model and data": {
            key: value for key, value in reading.items() if value is not None and value is not False
        },
        "Graph and units": found,
        "Measures": notes,
        "Versions": {"netinterp_captum": __version__} | {name: version(name) for name in ("captum", "torch")},
    }
