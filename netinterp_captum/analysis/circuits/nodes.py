"""Several layers of one model on one example, and every node that a circuit through them could have."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ...base.tensors import at_least_float32
from ...concept_graph import LayerConceptGraph
from ...data.batch import Batch
from ...dictionary import Codes, Dictionary
from ...fitting.fit import Fit
from ...model.hook_point import read_all, run_edited
from ...model.replay import Replay, Replayer

ALL = -1  # As a node's unit or cell: it is not about any single one.


@dataclass(frozen=True, eq=False)
class TracedLayer:
    """One layer on one example. ``index`` is its place among the user's fits, and a cell is a flat position.

    ``rows`` are ``(cells, neurons)``, and ``live`` is ``(cells, 1)``, false on padding.
    """

    index: int
    fit: Fit
    dictionary: Dictionary
    grid: tuple[int, ...]
    rows: Tensor
    live: Tensor
    batch: Batch

    @cached_property
    def latent_codes(self) -> Codes:
        return self.dictionary.encode(self.rows)

    @cached_property
    def unit_codes(self) -> Tensor:
        """``(cells, units)``, 0 on padding."""
        return self.dictionary.by_unit(self.latent_codes).where(self.live, 0)

    @cached_property
    def replay(self) -> Replay:
        return Replayer(self.fit.hook_point).start(self.batch)[-1]

    def leading_latent(self, unit: int, cell: int) -> int | None:
        """The unit's latent with the largest code at the cell. None if the unit has only one latent."""
        if len(self.fit.units[unit].latents) < 2:
            return None
        latents, cells = self.latent_codes.indices, slice(None) if cell == ALL else cell
        values = self.latent_codes.values.where(
            self.live & (self.dictionary.latent_units[latents] == unit), 0
        )
        return int(latents[cells].flatten()[values[cells].argmax()])


def all_nodes(n_features: int, layers: Sequence[TracedLayer], per: str) -> pd.DataFrame:
    """The input's features, then each layer's firing units and its remainder. A node goes by its row's number.

    ``depth`` counts the layers as they run, from -1 for the input, whose ``cell`` is the feature's number.
    """
    nodes = [("input", -1, ALL, feature, None) for feature in range(n_features)]
    for depth, layer in enumerate(layers):
        codes = layer.unit_codes.cpu()
        codes = codes.amax(0, keepdim=True) if per == "example" else codes
        for (cell, unit), code in zip(codes.nonzero().tolist(), codes[codes != 0].tolist(), strict=True):
            nodes.append(("unit", depth, unit, ALL if per == "example" else cell, code))
        nodes.append(("remainder", depth, ALL, ALL, None))
    return pd.DataFrame(nodes, columns=["kind", "depth", "unit", "cell", "code"]).astype({"code": float})


def fits_of(graphs: Any) -> list[Fit]:
    """The fits of one model behind a list of ``LayerConceptGraph``, or behind one."""
    listed = list(graphs) if isinstance(graphs, Iterable) else [graphs]
    if not listed or not all(isinstance(graph, LayerConceptGraph) for graph in listed):
        raise TypeError(
            f"fits must be what fit_layers returns, or a list of fitted LayerConceptGraph, not {graphs!r:.60}."
        )
    fits = [graph.fitted for graph in listed]
    first, seen = fits[0].hook_point.model, dict[Any, int]()
    for index, fit in enumerate(fits):
        model, layer = fit.hook_point.model, fit.hook_point.layer
        if model.function != first.function and (model.root is None or model.root is not first.root):
            raise ValueError(
                f"Fits 0 and {index} belong to different models, or to different copies of one. Fit the layers "
                "together with fit_layers, or load each fit with the same model object."
            )
        site = layer.module, layer.site.use_input, layer.site.output, layer.which_call(fit.hook_point.n_calls)
        if seen.setdefault(site, index) != index:
            raise ValueError(f"Fits {seen[site]} and {index} are both of layer {layer.label}. Leave one out.")
    return fits


@torch.no_grad()
def running_order(fits: Sequence[Fit], example: Any, batch: Batch) -> list[int]:
    """The fits' indices, from the layer that the model reaches first. All must read the example alike."""
    encoded = (Batch.of(fit.modality.encode([example])) for fit in fits)
    first, *others = (inputs.inputs[inputs.main] for inputs in encoded)
    for index, other in enumerate(others, 1):
        if first.shape != other.shape or not first.allclose(other.to(first), equal_nan=True):
            raise ValueError(
                f"Fits 0 and {index} turn the same example into different inputs. Give all the fits one modality, "
                "and preprocessing that is not random."
            )
    order: list[int] = []

    def note(index: int, values: Tensor) -> Tensor:
        order.append(index)
        return values

    run_edited({fit.hook_point: partial(note, index) for index, fit in enumerate(fits)}, batch)
    return order


def read_layers(fits: Sequence[Fit], example: Any, batch: Batch) -> list[TracedLayer]:
    """The layers in the order in which they run. ``batch`` holds the one example."""
    readings, layers = read_all([fit.hook_point for fit in fits], batch), []
    for index in running_order(fits, example, batch):
        fit, (values, model_mask) = fits[index], readings[index]
        rows = at_least_float32(values).reshape(-1, values.shape[-1])
        live = fit.reader.not_padding(batch, values, model_mask).reshape(-1, 1)
        layers.append(
            TracedLayer(index, fit, fit.units.dictionary, tuple(values.shape[1:-1]), rows, live, batch)
        )
    return layers


def layer_name(fit: Fit) -> str:
    layer = fit.hook_point.layer
    side = "input of " if layer.site.use_input else ""
    call = "" if layer.site.call is None else f", call {layer.site.call}"
    return f"{side}{layer.name or layer.label}{call}"
