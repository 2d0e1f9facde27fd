"""Which nodes are measured, which of those make the circuit, and which edges join them."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from .estimates import Estimates
from .removals import Bench, Cut
from .stages import Node

MEASURED_PER_NODE, EDGES_PER_NODE = 2, 3
NEGLIGIBLE, MINOR = 0.01, 0.03  # of the largest effect
WEAK = 0.05  # of the target's code, or of the strongest edge into the output

Scores = Mapping[Node, float]


def _best_first(scores: Scores) -> list[Node]:
    return sorted(scores, key=lambda node: -scores[node])


def _sizes(values: Scores | Estimates, nodes: Sequence[Node]) -> dict[Node, float]:
    return dict(zip(nodes, np.nan_to_num(np.abs([values[node] for node in nodes])).tolist(), strict=True))


def _within_layers(sizes: Scores) -> dict[Node, float]:
    """As shares of each layer's total, so that a layer with a few large effects does not crowd out the others."""
    totals: dict[int, float] = defaultdict(float)
    for node, size in sizes.items():
        totals[node.depth] += size
    return {node: size / (totals[node.depth] or 1) for node, size in sizes.items()}


def _in_turns(rankings: Sequence[Sequence[Node]], count: int) -> list[Node]:
    merged = dict.fromkeys(itertools.chain.from_iterable(zip(*rankings, strict=True)))
    return list(merged)[:count]


def candidate_units(
    firing: Sequence[Node], balanced: Estimates, plain: Estimates, max_nodes: int
) -> list[Node]:
    """Those with the largest estimates."""
    sizes = _sizes(balanced, firing)
    rankings = sizes, _within_layers(sizes), _sizes(plain, firing)
    return _in_turns(list(map(_best_first, rankings)), MEASURED_PER_NODE * max_nodes)


def candidate_inputs(balanced: Estimates, plain: Estimates, max_nodes: int) -> list[Node]:
    """Without a gradient, every feature."""
    nodes = [Node("input", -1, None, cell) for cell in range(len(balanced.features))]
    if np.isnan(balanced.features).any():
        return nodes
    return sorted(_in_turns([_best_first(_sizes(each, nodes)) for each in (balanced, plain)], max_nodes))


def _nearest(bench: Bench, circuits: Sequence[list[Node]], slack: float = 0) -> list[Node]:
    """The circuit that, run alone with and without the remainders, is nearest the model. The first has some slack."""
    depths = range(len(bench.stages))
    values, same = bench.outputs([Cut(each, True, gone) for each in circuits for gone in ((), depths)])
    errors = np.abs(values - bench.case.output).reshape(-1, 2).mean(1)
    errors[0] -= slack
    return circuits[np.lexsort((errors, -same.reshape(-1, 2).sum(1)))[0]]


def _filled(bench: Bench, effects: Scores, estimated: Scores, max_nodes: int) -> list[Node]:
    """A third of the places, and one in each layer, go by measured effect.

    Single removals miss nodes that stand in for each other, and estimates miss those that act together. So
    several rankings fill the other places, and the model says which did best.
    """
    measured = _sizes(effects, list(estimated))
    shares, ranked = (_within_layers(measured), _within_layers(estimated)), _best_first(measured)
    both = {node: shares[0][node] + shares[1][node] for node in ranked}
    upholding = {node: both[node] * (1 + (effects[node] * bench.case.goal.direction > 0)) for node in ranked}
    core = [*ranked[: -(-max_nodes // 3)], *{node.depth: node for node in reversed(ranked)}.values()]
    rankings = both, measured, estimated, *shares, upholding
    return _nearest(bench, [list(dict.fromkeys(core + _best_first(each)))[:max_nodes] for each in rankings])


def shown_units(
    bench: Bench, effects: Scores, estimates: Estimates, max_nodes: int, noise: float
) -> list[Node]:
    """Up to ``max_nodes`` of the measured units. Minor ones stay only if the circuit does worse without them."""
    measured, estimated = _sizes(effects, list(effects)), _sizes(estimates, list(effects))
    sizes = {node: max(measured[node], estimated[node]) for node in effects}
    largest = max(sizes.values(), default=0)
    nodes = [node for node in effects if sizes[node] > max(NEGLIGIBLE * largest, noise)]
    if len(nodes) > max_nodes:
        nodes = _filled(bench, effects, _sizes(estimates, nodes), max_nodes)
    major = [node for node in nodes if sizes[node] > MINOR * largest]
    if len(major) < len(nodes) and {node.depth for node in major} == {node.depth for node in nodes}:
        nodes = _nearest(bench, [major, nodes], MINOR * min(largest, abs(bench.case.output)))
    return sorted(nodes)


def strong_edges(
    total: np.ndarray,
    direct: np.ndarray,
    codes: np.ndarray,
    effects: np.ndarray,
    max_nodes: int,
    noise: float,
) -> list[tuple[int, int]]:
    """Rows and columns of ``(sources, units + 1)`` drops, given the units' ``codes`` and ``effects``.

    An edge must be there both with and without the circuit's units in between held, so that a chain is not
    also drawn as a short cut. Those that carry most of their target's effect come first. Beyond them, each node
    keeps its strongest edge in and, if it matters, its strongest edge out.
    """
    common = np.minimum(abs(total), abs(direct)) * (total * direct > 0)
    last = max(common[:, -1].max(), noise / WEAK, 1e-30)
    shares = (common / np.append(codes, last)).clip(max=1)
    carried = shares * np.append(abs(effects), last)
    kept = shares >= WEAK
    kept.flat[np.argsort(np.where(kept, -carried, 1), None, "stable")[EDGES_PER_NODE * max_nodes :]] = False
    for column in np.flatnonzero(shares.max(0) >= NEGLIGIBLE):
        kept[common[:, column].argmax(), column] = True
    largest = abs(effects).max(initial=0)
    least = max(abs(effects).min(initial=MINOR * largest), NEGLIGIBLE * largest, noise)
    matters = abs(total[:, -1]) >= least
    for row in np.flatnonzero(matters & ~kept.any(1) & carried.any(1)):
        kept[row, carried[row].argmax()] = True
    return [(int(row), int(column)) for row, column in np.argwhere(kept)]
