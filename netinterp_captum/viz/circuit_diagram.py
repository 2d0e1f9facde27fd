"""A circuit as boxes and arrows. The figure and the page draw the same :class:`Diagram`.

Lengths are pixels, and y runs down: from the input at the top, through the layers, to the output.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from ..analysis.circuits.circuit import N_DRAWN, OUTPUT, Circuit
from ..units.naming import SLASH, placeholder_name
from .examples import ImageCache, latent_prototypes, pictures_in, unit_prototypes
from .inputs import InputView
from .legend import Legend
from .pictures import cut_out
from .style import AGAINST, FOR, GREY, LETTER_WIDTH, number, shorten, text_length

WIDE, NARROW = 900, 360
GAP, ROW_GAP, PADDING, LINE_HEIGHT, THUMBNAIL = 14, 62, 7, 15, 40
BOX_WIDTH, REMAINDER_WIDTH = 168, 74
MINOR, LEADING, N_LEADING = 0.1, 0.4, 3  # Shares of the largest effect of all, and of that in the layer.
MAX_INCOMING = 3
CLEAR, CLEAR_IF_LONG = 0.25, 0.8  # Shares of the strongest edge into the same node.

Point = tuple[float, float]


class Line(NamedTuple):
    text: str
    size: float = 11
    is_bold: bool = False
    is_muted: bool = False


@dataclass(eq=False)
class Box:
    """A node. Its ``images`` stand in a row below its ``lines``."""

    label: str
    lines: Sequence[Line]
    images: Sequence[Image.Image]
    width: float
    colour: str
    opacity: float
    x: float = 0
    y: float = 0
    thumbnail: ClassVar[int] = THUMBNAIL

    @property
    def height(self) -> float:
        return 2 * PADDING + LINE_HEIGHT * len(self.lines) + (THUMBNAIL + 3 if self.images else 0)

    @property
    def centre(self) -> float:
        return self.x + self.width / 2

    def placed_lines(self) -> list[tuple[float, Line]]:
        """Each line with its baseline, from the box's top."""
        return [(PADDING + LINE_HEIGHT * (row + 0.75), line) for row, line in enumerate(self.lines)]

    def placed_images(self) -> list[tuple[float, float, Image.Image]]:
        """Each image with its corner, from the box's."""
        left, top = (
            (self.width - (THUMBNAIL + 2) * len(self.images) + 2) / 2,
            self.height - PADDING - THUMBNAIL,
        )
        return [(left + (THUMBNAIL + 2) * place, top, image) for place, image in enumerate(self.images)]


class Arrow(NamedTuple):
    """``edge`` is a row of the circuit's edges. ``points`` are a start, and three for each cubic Bézier curve."""

    edge: Any
    points: Sequence[Point]
    head: Sequence[Point]
    colour: str
    width: float
    opacity: float


class Diagram(NamedTuple):
    """``headings`` are the y of the rule above each row, its name and an aside."""

    width: float
    height: float
    boxes: Sequence[Box]
    arrows: Sequence[Arrow]
    headings: Sequence[tuple[float, str, str]]


def input_view(circuit: Circuit) -> InputView:
    context = circuit.context
    return InputView(circuit.example, context.excerpt, context.features, context.feature_index)


def illustrated_nodes(circuit: Circuit) -> pd.DataFrame:
    """The nodes, with the names to show and each unit's ``prototypes``: those of its leading latent if it has any."""
    if not isinstance(circuit, Circuit):
        raise TypeError(f"Pass what trace(fits, example) returns, not a {type(circuit).__name__}.")
    context, legend = circuit.context, Legend(circuit.context.class_names)
    caches: dict[int, ImageCache] = defaultdict(dict)  # Examples are numbered within a fit.
    nodes = circuit.nodes.assign(prototypes=None, shows_latent=False)
    for node in nodes[nodes.kind == "unit"].itertuples():
        unit = context.units[node.layer][int(node.unit)]
        of_latent = [] if pd.isna(node.latent) else context.latents[node.layer][node.latent].prototypes
        prototypes = latent_prototypes(of_latent, node.latent_name)
        nodes.at[node.Index, "prototypes"] = prototypes or unit_prototypes(
            unit, unit.prototypes[:N_DRAWN], caches[node.layer]
        )
        nodes.at[node.Index, "shows_latent"] = bool(prototypes)
        nodes.at[node.Index, "name"] = legend.unit_name(unit)
    return nodes


def _line(text: str, width: float, size: float = 11, **style: bool) -> Line:
    """Cut to fit into a box of this width."""
    return Line(shorten(text, (width - 2 * PADDING) / (LETTER_WIDTH * size)), size, **style)


def _title_lines(name: str, width: float) -> list[Line]:
    """Up to two lines, broken between the parts of the name."""
    joint = SLASH if SLASH in name else " "
    parts = name.split(joint)
    count = len(parts)
    while count > 1 and LETTER_WIDTH * 13 * text_length(joint.join(parts[:count])) > width - 2 * PADDING:
        count -= 1
    return [
        _line(joint.join(half), width, 12, is_bold=True) for half in (parts[:count], parts[count:]) if half
    ]


def _cell_name(where: str) -> str:
    return where.replace("row ", "").replace(" column", "")


def _box(
    node: Any, lines: list[Line], width: float, largest: float, images: Sequence[Image.Image] = ()
) -> Box:
    """The colour is deeper, the nearer the node's effect is to the ``largest``."""
    effect = number(node.effect, "+")
    if node.kind == "unit" and node.name != placeholder_name(node.unit):
        effect = f"unit {node.unit}: {effect}"
    colour = FOR if node.effect >= 0 else AGAINST
    opacity = 0.06 + 0.36 * min(1, abs(node.effect) / (largest or 1)) ** 0.5
    return Box(
        node.Index,
        [*lines, Line(effect)],
        images,
        width,
        GREY if node.kind == "remainder" else colour,
        opacity,
    )


def _unit_box(node: Any, width: float, largest: float, legend: Legend) -> Box:
    lines = _title_lines(node.name, width)
    if node.latent_name:  # The more specific name stands out, below its unit's.
        lines = [_line(node.name, width), *_title_lines(legend.latent_name(node.latent_name), width)]
    pictures = pictures_in(node.prototypes)[: int((width - 2 * PADDING) // (THUMBNAIL + 2))]
    if node.prototypes and node.prototypes[0][0].excerpt.span is not None:
        text, (start, end) = node.prototypes[0][0].excerpt.text, node.prototypes[0][0].excerpt.span
        words = [*text[:start].split()[-1:], text[start:end], *text[end:].split()[:3]]
        is_peak_cut = LETTER_WIDTH * 10.5 * text_length(" ".join(words[:2])) > 0.7 * width
        lines.append(
            _line(f"…{' '.join(words[1:] if is_peak_cut and start else words)}…", width, 10.5, is_muted=True)
        )
    if node.where:
        lines.append(_line(f"at {_cell_name(node.where)}" if pictures else f"at “{node.where}”", width, 11.5))
    return _box(node, lines, width, largest, [picture.close_up().image for picture in pictures])


def _input_box(node: Any, largest: float, view: InputView) -> Box:
    """A word, a column or a picture's region, which takes only the width that it needs."""
    line, images, index = _line(node.name, BOX_WIDTH, 13, is_bold=True), [], view.feature_index.squeeze()
    if view.picture is not None and index.ndim == 2:
        cells = np.argwhere(index == node.position)
        (top, left), (bottom, right) = cells.min(0) / index.shape, (cells.max(0) + 1) / index.shape
        line, images = Line(_cell_name(node.name)), [cut_out(view.picture.image, (left, top, right, bottom))]
    box = _box(node, [line], 0, largest, images)
    widths = [LETTER_WIDTH * line.size * text_length(line.text) for line in box.lines]
    box.width = 2 * PADDING + max(THUMBNAIL * len(images), *widths)
    return box


def _input_boxes(circuit: Circuit, targets: Sequence[str], count: int, width: float) -> list[Box]:
    """As many as fit, in their own order. Those that feed one of the ``targets`` are chosen first."""
    inputs, view = circuit.nodes[circuit.nodes.kind == "input"], input_view(circuit)
    boxes = [_input_box(node, inputs.effect.abs().max(), view) for node in inputs.itertuples()]
    feeding = set(circuit.edges.source[circuit.edges.target.isin(targets)])
    ranked = sorted(boxes, key=lambda box: (box.label not in feeding, -abs(inputs.effect[box.label])))[:count]
    n_fitting = sum(np.cumsum([box.width + GAP for box in ranked]) <= width)
    return [box for box in boxes if box in ranked[:n_fitting]]


def _leading(nodes: pd.DataFrame, count: int, largest: float) -> pd.DataFrame:
    """Up to ``count``, in their own order: those that matter beside the ``largest`` effect, and the layer's best."""
    sizes = nodes.effect.abs()
    rank = sizes.rank(method="first", ascending=False)
    leads = (rank <= N_LEADING) & (sizes >= LEADING * sizes.max())
    return nodes[(rank <= count) & (leads | (sizes >= MINOR * largest))]


def _spread(boxes: list[Box], left: float, right: float) -> list[Box]:
    space = (right - left - sum(box.width for box in boxes)) / max(len(boxes), 1)
    for box in boxes:
        box.x = left + space / 2
        left += box.width + space
    return boxes


def _drawn_edges(circuit: Circuit, depths: Mapping[str, int]) -> pd.DataFrame:
    """The strongest into each box, and one out of each. ``force``, up to 1, is how much of an effect each makes."""
    nodes = circuit.nodes
    edges = circuit.edges[circuit.edges.source.isin(depths) & circuit.edges.target.isin(depths)]
    strength = edges[["weight", "direct"]].abs().min(axis=1)
    share_of_code = (strength / edges.target.map(nodes.code)).clip(upper=1)
    carried = (share_of_code * edges.target.map(nodes.effect).abs()).fillna(strength)
    edges = edges.assign(
        strength=strength,
        force=(carried / (carried.max() or 1)) ** 0.4,
        is_long=edges.target.map(depths).astype(int) - edges.source.map(depths).astype(int) > 1,
        kind=edges.source.map(nodes.kind),
    ).sort_values("strength", ascending=False)
    # A remainder says nothing that a reader can follow, so it is drawn only where it leads.
    edges = edges[(edges.kind != "remainder") | ((edges.groupby("target").cumcount() == 0) & ~edges.is_long)]
    incoming = edges.groupby("target").strength
    is_clear = edges.strength >= incoming.transform("max") * np.where(edges.is_long, CLEAR_IF_LONG, CLEAR)
    kept = edges[(incoming.cumcount() < MAX_INCOMING) & is_clear]
    stranded = edges[~edges.source.isin(kept.source) & (~edges.is_long | (edges.kind == "unit"))]
    stranded = stranded.sort_values(["is_long", "force"], ascending=[True, False]).drop_duplicates("source")
    return pd.concat([kept, stranded]).sort_values("force")


def _bottom(row: Sequence[Box]) -> float:
    return max(box.y + box.height for box in row)


def _route(start: Point, end: Point, rows: Sequence[Sequence[Box]], width: float, lane: float) -> list[Point]:
    """Down through the gaps of the ``rows`` after the first, so that it never seems to come from a box there."""
    points = [start, (start[0], _bottom(rows[0]))]
    for row, wanted in zip(rows[1:], np.linspace(start[0], end[0], len(rows) + 1)[1:], strict=False):
        sides = [-GAP / 2, *(side for box in row for side in (box.x, box.x + box.width)), width + GAP / 2]
        lefts, rights = np.reshape(sides, (-1, 2)).T
        margins = np.minimum(GAP, rights - lefts) / 2
        passes = np.clip(wanted, lefts + margins, rights - margins)
        x = passes[abs(passes - wanted).argmin()] + lane
        points += [(x, row[0].y), (x, _bottom(row))]
    curve = [start]
    for (x0, y0), (x1, y1) in itertools.pairwise([*points, end]):
        curve += [(x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1)]
    return curve


def _arrows(circuit: Circuit, rows: Sequence[Sequence[Box]], width: float) -> list[Arrow]:
    boxes = {box.label: box for row in rows for box in row}
    depths = {box.label: depth for depth, row in enumerate(rows) for box in row}
    edges, arrows = _drawn_edges(circuit, depths), []

    def port(box: Box, other: str, others: pd.Series) -> float:
        """Arrows meet a box side by side, in the order of their other ends."""
        order = sorted(others, key=lambda label: boxes[label].centre)
        spacing = min(18, 0.7 * box.width / len(order))
        return box.centre + (order.index(other) - (len(order) - 1) / 2) * spacing

    for count, edge in enumerate(edges.itertuples()):
        source, target, thickness = boxes[edge.source], boxes[edge.target], 0.5 + 4.5 * edge.force
        start = port(source, edge.target, edges.target[edges.source == edge.source]), _bottom([source])
        x, y = port(target, edge.source, edges.source[edges.target == edge.target]), target.y
        crossed = rows[depths[edge.source] : depths[edge.target]]
        points = _route(start, (x, y - 7), crossed, width, lane=3.0 * (count % 3 - 1))
        half = 2.5 + thickness / 1.5
        head, colour = [(x - half, y - 8), (x + half, y - 8), (x, y)], FOR if edge.weight > 0 else AGAINST
        arrows.append(Arrow(edge, points, head, colour, thickness, 0.35 + 0.65 * edge.force))
    return arrows


def lay_out_circuit(
    circuit: Circuit, nodes: pd.DataFrame, width: float = WIDE, per_layer: int | None = None
) -> Diagram:
    """The leading ``illustrated_nodes`` that fit the width. With ``per_layer`` it grows to hold that many."""
    is_narrow = width <= NARROW  # The remainders then go into the headings.
    if per_layer is not None:
        width = max(NARROW, per_layer * (BOX_WIDTH + GAP) + REMAINDER_WIDTH + 2 * GAP)
    room = width if is_narrow else width - REMAINDER_WIDTH - GAP
    count = per_layer or (3 if is_narrow else 5)
    units, legend = nodes[nodes.kind == "unit"], Legend(circuit.context.class_names)
    largest, rows = units.effect.abs().max(), {}
    for layer in circuit.order:
        leading = _leading(units[units.layer == layer], count, largest if per_layer is None else 0)
        box_width = min(BOX_WIDTH, room / max(len(leading), 1) - GAP)
        row = _spread([_unit_box(node, box_width, largest, legend) for node in leading.itertuples()], 0, room)
        (remainder,) = nodes[(nodes.kind == "remainder") & (nodes.layer == layer)].itertuples()
        if not is_narrow or not row:
            box = _box(remainder, [Line("remainder", 10.5, is_muted=True)], REMAINDER_WIDTH, largest)
            row += _spread([box], room if row else 0, width)
        aside = f"remainder {number(remainder.effect, '+')}" if is_narrow else circuit.layers[layer]
        rows[f"layer {layer}", _line(aside, width / 2).text] = row
    inputs = _input_boxes(circuit, [box.label for row in rows.values() for box in row], 2 * count, width)
    if inputs:
        rows = {("input", ""): _spread(inputs, 0, width)} | rows
    (output,) = nodes[nodes.kind == OUTPUT].itertuples()
    box = _box(output, _title_lines(output.name, 300), 300, abs(output.effect))
    rows[OUTPUT, ""] = _spread([box], 0, width)

    headings, y = [], 22.0
    for (name, aside), row in rows.items():
        headings.append((y - 22, name, aside))
        for box in row:
            box.y = y
        y = _bottom(row) + ROW_GAP
    boxes = [box for row in rows.values() for box in row]
    return Diagram(width, y - ROW_GAP + 6, boxes, _arrows(circuit, list(rows.values()), width), headings)
