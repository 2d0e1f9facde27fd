"""Where a circuit's boxes and arrows go. The figure and the page draw the same :class:`Diagram`.

Lengths are pixels, and y runs down: from the input at the top, through the layers, to the output.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..analysis.circuits.result import OUTPUT, Circuit
from .circuit_boxes import Box, Painter, cut
from .labels import AGAINST, FOR
from .pages import number

WIDE, NARROW = 900, 360
GAP, RISE = 14, 62
BOX, LEAST_BOX, REMAINDER = 168, 104, 74
MINOR, LEADING, N_LEADING = 0.1, 0.4, 3  # Shares of the largest effect of all, and of that in the layer.
N_IN = 3  # arrows into a box
CLEAR, CLEAR_IF_LONG = 0.25, 0.8  # of the strongest of them

Point = tuple[float, float]


@dataclass(frozen=True)
class Arrow:
    """``points`` are a start, and then three for each cubic Bézier curve. ``head`` is a triangle."""

    points: Sequence[Point]
    head: Sequence[Point]
    width: float
    opacity: float
    raises: bool
    tip: str

    @property
    def colour(self) -> str:
        return FOR if self.raises else AGAINST


@dataclass(frozen=True)
class Diagram:
    """``headings`` are the y of the rule above each row, its name and an aside. ``n_drawn`` counts the unit boxes."""

    width: float
    height: float
    boxes: Sequence[Box]
    arrows: Sequence[Arrow]
    headings: Sequence[tuple[float, str, str]]
    n_drawn: int


def _leading(nodes: pd.DataFrame, count: int, largest: float) -> pd.DataFrame:
    """Up to ``count``, in their own order: those that matter beside the ``largest`` effect, and the layer's best."""
    sizes = nodes.effect.abs()
    rank = sizes.rank(method="first", ascending=False)
    leads = (rank <= N_LEADING) & (sizes >= LEADING * sizes.max())
    return nodes[(rank <= count) & (leads | (sizes >= MINOR * largest))]


def _spread(boxes: Sequence[Box], left: float, right: float, y: float) -> list[Box]:
    space = (right - left - sum(box.width for box in boxes)) / max(len(boxes), 1)
    starts = itertools.accumulate((box.width + space for box in boxes), initial=left + space / 2)
    return [replace(box, x=x, y=y) for box, x in zip(boxes, starts, strict=False)]


def _drawn_edges(circuit: Circuit, depths: Mapping[str, int]) -> pd.DataFrame:
    """The strongest into each box, and one out of each. ``force``, up to 1, is how much of an effect each makes."""
    nodes = circuit.nodes
    edges = circuit.edges[circuit.edges.source.isin(depths) & circuit.edges.target.isin(depths)]
    size = edges[["weight", "direct"]].abs().min(axis=1)
    carried = (
        (size / edges.target.map(nodes.code)).clip(upper=1) * edges.target.map(nodes.effect).abs()
    ).fillna(size)
    edges = edges.assign(
        size=size,
        force=(carried / (carried.max() or 1)) ** 0.4,
        skips=edges.target.map(depths).astype(int) - edges.source.map(depths).astype(int) > 1,
        is_rest=edges.source.map(nodes.kind) == "remainder",
    ).sort_values("size", ascending=False)
    # A remainder says nothing that a reader can follow, so it is drawn only where it leads.
    edges = edges[~edges.is_rest | ((edges.groupby("target").cumcount() == 0) & ~edges.skips)]
    into = edges.groupby("target")
    is_clear = edges["size"] >= into["size"].transform("max") * np.where(edges.skips, CLEAR_IF_LONG, CLEAR)
    kept = (into.cumcount() < N_IN) & is_clear
    stranded = edges[~edges.source.isin(edges.source[kept])].sort_values(
        ["skips", "force"], ascending=[True, False]
    )
    stranded = stranded[~stranded.skips | (stranded.source.map(nodes.kind) == "unit")]
    return pd.concat([edges[kept], stranded.drop_duplicates("source")]).sort_values("force")


def _route(start: Point, end: Point, rows: Sequence[Sequence[Box]], width: float, lane: float) -> list[Point]:
    """Down through the gaps of the ``rows`` after its own, so that it never seems to come from a box there."""
    own, *between = rows
    points = [start, (start[0], own[0].y + max(box.height for box in own))]
    for step, row in enumerate(between, 1):
        wanted = start[0] + (end[0] - start[0]) * step / (len(between) + 1)
        sides = [-GAP / 2, *(side for box in row for side in (box.x, box.x + box.width)), width + GAP / 2]
        gaps = zip(sides[::2], sides[1::2], strict=True)
        passes = [min(max(wanted, a + min(GAP, b - a) / 2), b - min(GAP, b - a) / 2) for a, b in gaps]
        x = min(passes, key=lambda each: abs(each - wanted)) + lane
        points += [(x, row[0].y), (x, row[0].y + max(box.height for box in row))]
    curve = [start]
    for (x0, y0), (x1, y1) in itertools.pairwise([*points, end]):
        curve += [(x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1)]
    return curve


def _arrows(circuit: Circuit, rows: Sequence[Sequence[Box]], width: float) -> list[Arrow]:
    boxes = {box.label: (depth, box) for depth, row in enumerate(rows) for box in row}
    edges, arrows = _drawn_edges(circuit, {label: depth for label, (depth, _) in boxes.items()}), []

    def port(label: str, other: str, others: pd.Series) -> float:
        """Arrows meet a box side by side, in the order of their other ends."""
        box, order = boxes[label][1], sorted(others, key=lambda each: boxes[each][1].centre)
        return box.centre + (order.index(other) - (len(order) - 1) / 2) * min(
            18, 0.7 * box.width / len(order)
        )

    for count, edge in enumerate(edges.itertuples()):
        (top, source), (bottom, target) = boxes[edge.source], boxes[edge.target]
        start = (
            port(edge.source, edge.target, edges.target[edges.source == edge.source]),
            source.y + source.height,
        )
        x, line = (
            port(edge.target, edge.source, edges.source[edges.target == edge.target]),
            0.5 + 4.5 * edge.force,
        )
        half = 2.5 + line / 1.5
        points = _route(start, (x, target.y - 7), rows[top:bottom], width, 3.0 * (count % 3 - 1))
        tip = f"Without {circuit.describe(edge.source)}, {circuit.describe(edge.target)} drops by {number(edge.weight)}"
        head = [(x - half, target.y - 8), (x + half, target.y - 8), (x, target.y)]
        arrows.append(Arrow(points, head, line, 0.35 + 0.65 * edge.force, edge.weight > 0, tip))
    return arrows


def diagram(circuit: Circuit, width: float = WIDE, per_layer: int | None = None) -> Diagram:
    """The leading nodes of each layer, as many as fit the width. With ``per_layer`` it grows to hold that many."""
    nodes, painter = circuit.nodes, Painter(circuit)
    width = width if per_layer is None else max(NARROW, per_layer * (BOX + GAP) + REMAINDER + 2 * GAP)
    is_narrow = width <= NARROW and per_layer is None  # Remainders then go in the headings.
    room = width - (0 if is_narrow else REMAINDER + GAP)
    count = per_layer or int(room // ((LEAST_BOX if is_narrow else 140) + GAP))
    units = nodes[nodes.kind == "unit"]
    largest, rows, names = units.effect.abs().max(), [], []
    for layer in circuit.order:
        own = units[units.layer == layer]
        own = _leading(own, count, largest if per_layer is None else 0)
        size = min(BOX, room / max(len(own), 1) - GAP)
        (rest,) = nodes[(nodes.kind == "remainder") & (nodes.layer == layer)].itertuples()
        rows.append([painter.box(node, size, largest) for node in own.itertuples()])
        rows[-1] += [painter.box(rest, REMAINDER, largest)] * (not is_narrow or own.empty)
        aside = f"remainder {number(rest.effect, '+')}" if is_narrow else circuit.layers[layer]
        names.append((f"layer {layer}", cut(aside, width / 2, 10.5)))

    inputs, image = nodes[nodes.kind == "input"], painter.backdrop.image
    feeds = circuit.edges.source[circuit.edges.target.isin([box.label for row in rows for box in row])]
    words = {
        node.Index: painter.box(node, BOX, inputs.effect.abs().max(), image) for node in inputs.itertuples()
    }
    ranked = inputs.assign(feeds=inputs.index.isin(feeds), size=inputs.effect.abs())
    ranked = ranked.sort_values(["feeds", "size"], ascending=False).index[: 2 * count]
    fitting = ranked[np.cumsum([words[label].width + GAP for label in ranked]) <= width]
    (last,) = nodes[nodes.kind == OUTPUT].itertuples()
    rows = [[box for label, box in words.items() if label in fitting], *rows]
    rows.append([painter.box(last, min(300, width - 2 * GAP), abs(last.effect))])

    placed, headings, y = [], [], 22.0
    for name, row in zip([("input", ""), *names, (OUTPUT, "")], rows, strict=True):
        if row:
            last_box = row[-1:] if len(row) > 1 and nodes.kind[row[-1].label] == "remainder" else []
            main = row[: len(row) - len(last_box)]
            placed.append(
                _spread(main, 0, room if last_box else width, y) + _spread(last_box, room, width, y)
            )
            headings.append((y - 22, *name))
            y += max(box.height for box in row) + RISE
    boxes = [box for row in placed for box in row]
    n_drawn = sum(box.label in units.index for box in boxes)
    return Diagram(width, y - RISE + 6, boxes, _arrows(circuit, placed, width), headings, n_drawn)
