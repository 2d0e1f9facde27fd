"""``unit_flow``: which units feed which over a data set, by the neighbourhood lasso on all the layers' codes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...base.errors import require_choice
from ...base.rows import Rows
from ...concept_graph import LayerConceptGraph
from ...data.feed import Feed
from ...fitting.fit import Fit
from ...graph import Moments, learn_graph, require_width
from ...model.hook_point import editing
from ...model.reader import stream
from .exports import as_digraph
from .nodes import fits_of, layer_name, running_order

N_PRINTED = 10


def _codes(fits: Sequence[Fit], step: Any) -> list[Rows]:
    """Every layer's codes at all its positions but padding, for one step of ``Feed.batches``."""
    ((layers, _),) = stream([fit.reader.for_codes for fit in fits], [step])
    return [rows.map(fit.units.codes) for fit, rows in zip(fits, layers, strict=True)]


def _lasso_rows(codes: Rows, per: str) -> Tensor:
    """``(positions, units)``, or each example's largest codes ``(examples, units)``."""
    if per == "position":
        return codes.values
    return codes.padded(0.0)[:, None].flatten(1, -2).amax(1)


@dataclass(frozen=True, eq=False, repr=False)
class Flow:
    """Dependence between the units of different layers. An edge is a statistical tie until it is checked.

    Attributes:
        nodes: Every unit, with its ``layer`` (an index into the fits), ``unit``, ``name`` and mean ``code``.
        edges: Strongest first, each from an earlier layer to a later one. ``coefficient`` is the source's, in
            standard deviations, in the lasso that predicts the target from all the other units; or the
            target's in the source's lasso, if that is larger.
        per: Whether a row of the lasso was a ``"position"`` or an ``"example"``.
        layers, order: Each fit's layer by name, and the fits' indices in the order in which they run.
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    per: str
    n_rows: int
    layers: Sequence[str]
    order: Sequence[int]
    _fits: Sequence[Fit] = field(kw_only=True)

    def _read(self, layers: Iterable[int], step: Any) -> dict[int, Tensor]:
        layers = sorted(set(layers))
        codes = _codes([self._fits[layer] for layer in layers], step)
        return {layer: _lasso_rows(rows, self.per) for layer, rows in zip(layers, codes, strict=True)}

    @torch.no_grad()
    def check(
        self,
        data: Any,
        edges: int | pd.DataFrame = 20,
        *,
        batch_size: int = 32,
        additional_forward_args: Any = None,
        show_progress: bool | None = None,
    ) -> pd.DataFrame:
        """Remove each edge's source from the examples in which it fires, and watch the target's code.

        Args:
            data: Examples, best not those that the flow was learned on. They run once for each source.
            edges: How many of the strongest, or some rows of :attr:`edges`.

        Returns:
            The edges with ``weight``, the mean drop in the target's code where the source fires; ``share``,
            that drop over the larger of the target's mean codes there with and without the source; and
            ``count``, the rows on which it fired. A tie that has only a common cause has a share near 0.
        """
        if not isinstance(edges, pd.DataFrame) and edges < 1:
            raise ValueError(f"edges must be at least 1, or some rows of .edges, not {edges}.")
        chosen = (edges if isinstance(edges, pd.DataFrame) else self.edges[:edges]).copy()
        targets, sums = self.nodes.loc[chosen.target], np.zeros((len(chosen), 3))
        feed = self._fits[0].feed(data, None, batch_size, additional_forward_args, show_progress)
        for step in feed.batches():
            intact = self._read(range(len(self._fits)), step)
            for label, rows in chosen.groupby("source").indices.items():
                source = self.nodes.loc[label]
                fit, fires = self._fits[source.layer], intact[source.layer][:, source.unit] > 0
                if not fires.any():
                    continue
                removed = torch.arange(len(fit.units)) == source.unit
                with editing({fit.hook_point: partial(fit.units.dictionary.without, removed=removed)}):
                    changed = self._read(targets.layer.iloc[rows], step)
                for row, target in zip(rows, targets.iloc[rows].itertuples(), strict=True):
                    totals = [
                        float(codes[target.layer][fires, target.unit].sum()) for codes in (intact, changed)
                    ]
                    sums[row] += [*totals, int(fires.sum())]
        before, after, count = (pd.Series(column, chosen.index) for column in sums.T)
        share = ((before - after) / np.maximum(before, after)).fillna(0).where(count > 0)
        return chosen.assign(weight=(before - after) / count, share=share, count=count.astype(int))

    def to_networkx(self) -> nx.DiGraph:
        """The nodes and edges, with their columns as attributes."""
        return as_digraph(self.nodes, self.edges)

    def __repr__(self) -> str:
        lines = [
            f"{len(self.edges):,} edges between {len(self.nodes):,} units, from {self.n_rows:,} {self.per}s"
        ]
        for edge in self.edges[:N_PRINTED].itertuples():
            source, target = f"{edge.source} ({edge.source_name})", f"{edge.target} ({edge.target_name})"
            lines.append(f"{edge.coefficient:+.2f}  {source} -> {target}")
        return "\n  ".join(lines)


def _moments(fits: Sequence[Fit], feed: Feed, per: str | None) -> tuple[Moments, str]:
    """By position if all the layers have the same positions, which only the last batch can settle."""
    moments = {grain: Moments() for grain in ("position", "example") if per in (None, grain)}
    for step in feed.batches():
        layers = _codes(fits, step)
        if not (layers[0].grid and all(np.array_equal(layers[0].mask, codes.mask) for codes in layers)):
            if per == "position":
                shapes = ", ".join(str(codes.grid) for codes in layers)
                raise ValueError(f'The layers do not share their positions: {shapes}. Pass per="example".')
            moments.pop("position", None)
        for grain, running in moments.items():
            running.update(torch.cat([_lasso_rows(codes, grain) for codes in layers], 1))
    per = next(iter(moments))
    return moments[per], per


def unit_flow(
    fits: Sequence[LayerConceptGraph],
    data: Any,
    *,
    per: str | None = None,
    alpha: float = 0.05,
    min_penalty: float = 0.05,
    batch_size: int = 32,
    additional_forward_args: Any = None,
    show_progress: bool | None = None,
) -> Flow:
    """Which units feed which in general: the neighbourhood lasso on the codes of all the layers together.

    Args:
        fits: What :func:`fit_layers` returns, or a list of at least two fits of one model, in any order.
        per: ``"position"`` ties codes at the same position, and is the default where the layers share their
            positions. ``"example"`` ties each unit's largest code, and so also sees what moves between them.
        alpha, min_penalty: The lasso's error level and least penalty, as in :class:`GraphCommunities`.

    Returns:
        A :class:`~netinterp_captum.analysis.circuits.flow.Flow`, whose ``check`` tests edges by removal.

    Example:
        >>> layers = ["bert.encoder.layer.0", "bert.encoder.layer.1"]
        >>> flow = unit_flow(fit_layers(model, layers, texts, modality=Text(tokenizer)), texts)
        >>> flow.check(texts[:8], 3).columns[-4:].tolist()
        ['coefficient', 'weight', 'share', 'count']
    """
    require_choice("per", per, (None, "position", "example"))
    fitted = fits_of(fits)
    if sum(len(fit.units) > 0 for fit in fitted) < 2:
        raise ValueError("A flow runs between layers, so it needs at least two fits that have units.")
    require_width(sum(len(fit.units) for fit in fitted))
    feed = fitted[0].feed(data, None, batch_size, additional_forward_args, show_progress)
    order = running_order(fitted, next(iter(feed.examples)), feed.first(1))
    moments, per = _moments(fitted, feed, per)
    coefficients = learn_graph(moments, alpha=alpha, min_penalty=min_penalty).coefficients

    units = [(layer, unit.index, unit.name) for layer, fit in enumerate(fitted) for unit in fit.units]
    labels = pd.Index([f"layer {layer} unit {unit}" for layer, unit, _ in units], name="node")
    nodes = pd.DataFrame(units, labels, ["layer", "unit", "name"]).assign(code=moments.mean)
    depths, ties = np.argsort(order)[nodes.layer], coefficients.tocoo()
    is_up = depths[ties.col] < depths[ties.row]
    sources, targets = np.where(is_up, ties.col, ties.row), np.where(is_up, ties.row, ties.col)
    names = nodes["name"].to_numpy()
    columns = {"source": labels[sources], "target": labels[targets]}
    columns |= {"source_name": names[sources], "target_name": names[targets], "coefficient": ties.data}
    edges = (
        pd.DataFrame(columns)[(depths[sources] != depths[targets]) & (ties.data != 0)]
        .sort_values("coefficient", key=abs, ascending=False, kind="stable")
        .drop_duplicates(["source", "target"], ignore_index=True)
    )
    return Flow(nodes, edges, per, moments.count, [layer_name(fit) for fit in fitted], order, _fits=fitted)
