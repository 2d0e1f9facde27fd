"""Several fits of one model, checked against each other and put in the order in which their layers run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...base.roles import PADDING
from ...base.tensors import at_least_float32
from ...concept_graph import LayerConceptGraph
from ...data.batch import Batch
from ...dictionary import Codes, Dictionary
from ...fitting.fit import Fit
from ...model.tap import Tap, read_all, run_edited


class Node(NamedTuple):
    """``depth`` counts the stages, from -1 for the input. ``cell`` is a flat position, or an input's feature.

    A unit without a cell stands for all its positions.
    """

    kind: str
    depth: int
    unit: int | None = None
    cell: int | None = None


@dataclass(frozen=True, eq=False)
class Stage:
    """One layer on one example. ``layer`` is its place among the user's fits.

    ``rows`` are ``(cells, neurons)``, and ``live`` is ``(cells, 1)``, false on padding.
    """

    layer: int
    fit: Fit
    dictionary: Dictionary
    grid: tuple[int, ...]
    rows: Tensor
    live: Tensor

    @property
    def tap(self) -> Tap:
        return self.fit.tap

    @cached_property
    def latent_codes(self) -> Codes:
        return self.dictionary.encode(self.rows)

    @cached_property
    def codes(self) -> Tensor:
        """``(cells, units)``."""
        return self.dictionary.by_unit(self.latent_codes).where(self.live, 0)

    def leading_latent(self, node: Node) -> int | None:
        """The unit's latent with the largest code at the node's place. None if the unit has only one latent."""
        if node.unit is None or len(self.fit.units[node.unit].latents) < 2:
            return None
        latents, cells = self.latent_codes.indices, slice(None) if node.cell is None else node.cell
        values = self.latent_codes.values.where(
            self.live & (self.dictionary.latent_units[latents] == node.unit), 0
        )
        return int(latents[cells].flatten()[values[cells].argmax()])

    def code(self, node: Node) -> float:
        own = self.codes[:, node.unit]
        return float(own.max() if node.cell is None else own[node.cell])

    def firing(self, depth: int, per: str) -> list[Node]:
        if per == "example":
            return [Node("unit", depth, unit) for unit in self.codes.any(0).nonzero()[:, 0].tolist()]
        return [Node("unit", depth, unit, cell) for cell, unit in self.codes.nonzero().tolist()]

    def marks(self, nodes: Iterable[Node]) -> Tensor:
        """Booleans ``(cells, units)``, true at these unit nodes."""
        marked = torch.zeros(self.codes.shape, dtype=torch.bool)
        for node in nodes:
            marked[slice(None) if node.cell is None else node.cell, node.unit] = True
        return marked.to(self.rows.device) & self.live

    def position(self, cell: int | None) -> int | tuple[int, ...] | None:
        """As a prototype's: a token's index, a (row, column), or None."""
        if cell is None or not self.grid:
            return None
        return cell if len(self.grid) == 1 else tuple(map(int, np.unravel_index(cell, self.grid)))


def fits_of(graphs: Any) -> list[Fit]:
    """The fits of one model behind a list of ``LayerConceptGraph``, or behind one."""
    listed = list(graphs) if isinstance(graphs, Iterable) else [graphs]
    if not listed or not all(isinstance(each, LayerConceptGraph) for each in listed):
        raise TypeError(
            f"fits must be what fit_layers returns, or a list of fitted LayerConceptGraph, not {graphs!r:.60}."
        )
    fits = [each.fitted for each in listed]
    first, seen = fits[0].tap.model, dict[Any, int]()
    for number, fit in enumerate(fits):
        model, layer = fit.tap.model, fit.tap.layer
        if model.function != first.function and (model.root is None or model.root is not first.root):
            raise ValueError(
                f"Fits 0 and {number} belong to different models, or to different copies of one. Fit the layers "
                "together with fit_layers, or load each fit with the same model object."
            )
        site = layer.module, layer.site.use_input, layer.site.output, layer.which_call(fit.tap.n_calls)
        if seen.setdefault(site, number) != number:
            raise ValueError(
                f"Fits {seen[site]} and {number} are both of layer {layer.label}. Leave one out."
            )
    return fits


def _require_same_inputs(fits: Sequence[Fit], example: Any) -> None:
    first, *others = (Batch.of(fit.modality.encode([example])) for fit in fits)
    for number, other in enumerate(others, 1):
        ours, theirs = first.inputs[first.main], other.inputs[other.main]
        if ours.shape != theirs.shape or not ours.allclose(theirs.to(ours), equal_nan=True):
            raise ValueError(
                f"Fits 0 and {number} turn the same example into different inputs. Give all the fits one modality, "
                "and preprocessing that is not random."
            )


def running_order(fits: Sequence[Fit], example: Any, batch: Batch) -> list[int]:
    """The fits' places, from the layer that the model reaches first."""
    _require_same_inputs(fits, example)
    order: list[int] = []

    def note(number: int, values: Tensor) -> Tensor:
        order.append(number)
        return values

    with torch.no_grad():
        run_edited({fit.tap: partial(note, number) for number, fit in enumerate(fits)}, batch)
    return order


def stages_of(fits: Sequence[Fit], example: Any, batch: Batch) -> list[Stage]:
    """``batch`` holds the one example."""
    readings, stages = read_all([fit.tap for fit in fits], batch), []
    for number in running_order(fits, example, batch):
        fit, (values, own) = fits[number], readings[number]
        roles = fit.reader.roles(batch, values, own)
        rows = at_least_float32(values).reshape(-1, values.shape[-1])
        live = torch.from_numpy(roles != PADDING).reshape(-1, 1).to(rows.device)
        stages.append(Stage(number, fit, fit.units.dictionary, tuple(values.shape[1:-1]), rows, live))
    return stages


def layer_name(fit: Fit) -> str:
    layer = fit.tap.layer
    call = "" if layer.site.call is None else f", call {layer.site.call}"
    return f"{'input of ' * layer.site.use_input}{layer.name or layer.label}{call}"
