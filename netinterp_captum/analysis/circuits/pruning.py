"""Which nodes are measured, which of those make the circuit, and which edges join them.

``nodes`` are rows of the table of all nodes, with their ``estimate`` by the balanced gradient, their
``plain_estimate`` and, once they are measured, their ``effect``.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from .ablation import NodeAblation

MEASURED_PER_NODE, EDGES_PER_NODE = 2, 3
NEGLIGIBLE, MINOR = 0.01, 0.03  # of the largest effect
WEAK = 0.05  # of the target's code, or of the strongest edge into the output


def _best_first(scores: pd.Series) -> list[int]:
    return scores.sort_values(ascending=False, kind="stable").index.tolist()


def _within_layers(sizes: pd.Series, depths: pd.Series) -> pd.Series:
    """As shares of each layer's total, so that a layer with a few large effects does not crowd out the others."""
    return (sizes / sizes.groupby(depths).transform("sum")).fillna(0)


def _in_turns(rankings: Sequence[pd.Series], count: int) -> list[int]:
    turns = zip(*map(_best_first, rankings), strict=True)
    return list(dict.fromkeys(itertools.chain.from_iterable(turns)))[:count]


def candidates(game: NodeAblation, nodes: pd.DataFrame, max_nodes: int) -> tuple[list[int], list[int]]:
    """The inputs and the units with the largest estimates. The plain gradient adds those that act only as gates.

    Without a gradient every input is a candidate, and a unit's effect stands in for its estimates.
    """
    sizes = nodes[["estimate", "plain_estimate"]].abs()
    inputs, units = sizes[nodes.kind == "input"], sizes[nodes.kind == "unit"].copy()
    unreached = units.index[units.isna().any(axis=1)]
    units.loc[unreached] = game.drops(unreached).abs().to_numpy().repeat(2, axis=1)
    rankings = units.estimate, _within_layers(units.estimate, nodes.depth), units.plain_estimate
    n_inputs = len(inputs) if inputs.estimate.isna().any() else max_nodes
    return (
        sorted(_in_turns([inputs.estimate, inputs.plain_estimate], n_inputs)),
        _in_turns(rankings, MEASURED_PER_NODE * max_nodes),
    )


def _most_faithful(game: NodeAblation, circuits: Sequence[list[int]], slack: float = 0) -> list[int]:
    """The circuit that, run alone with and without the remainders, is nearest the model. The first has some slack."""
    keep = [game.only(units + remainders) for units in circuits for remainders in (game.remainders, [])]
    values, flipped = game.play(keep)
    errors = np.abs(values - game.case.output).reshape(-1, 2).mean(1)
    errors[0] -= slack
    return circuits[np.lexsort((errors, flipped.reshape(-1, 2).sum(1)))[0]]


def _best_subset(game: NodeAblation, nodes: pd.DataFrame, max_nodes: int) -> list[int]:
    """A third of the places, and one in each layer, go by measured effect.

    Single removals miss nodes that stand in for each other, and estimates miss those that act together. So
    several rankings fill the other places, and the model says which did best.
    """
    measured, estimated = nodes.effect.abs(), nodes.estimate.abs().fillna(0)
    shares = _within_layers(measured, nodes.depth), _within_layers(estimated, nodes.depth)
    both = shares[0] + shares[1]
    upholding = both.mask(nodes.effect * game.case.target.direction > 0, 2 * both)
    core = [*_best_first(measured)[: math.ceil(max_nodes / 3)], *measured.groupby(nodes.depth).idxmax()[::-1]]
    rankings = map(_best_first, (both, measured, estimated, *shares, upholding))
    return _most_faithful(game, [list(dict.fromkeys(core + ranking))[:max_nodes] for ranking in rankings])


def circuit_units(game: NodeAblation, nodes: pd.DataFrame, max_nodes: int, noise: float) -> list[int]:
    """Up to ``max_nodes`` of the measured units. Minor ones stay only if the circuit does worse without them."""
    sizes = nodes[["effect", "estimate"]].abs().max(axis=1)
    largest = max(sizes, default=0)
    chosen = nodes.index[sizes > max(NEGLIGIBLE * largest, noise)].tolist()
    if len(chosen) > max_nodes:
        chosen = _best_subset(game, nodes.loc[chosen], max_nodes)
    major = [node for node in chosen if sizes[node] > MINOR * largest]
    if len(major) < len(chosen) and set(nodes.depth[major]) == set(nodes.depth[chosen]):
        chosen = _most_faithful(game, [major, chosen], MINOR * min(largest, abs(game.case.output)))
    return sorted(chosen)


def strong_edges(
    total: np.ndarray, direct: np.ndarray, units: pd.DataFrame, max_nodes: int, noise: float
) -> np.ndarray:
    """Which of the drops ``(sources, units + 1)`` are edges. The last column is the output's.

    An edge must be there both with and without the circuit's units in between held, so that a chain is not
    also drawn as a short cut. Those that carry most of their target's effect come first. Beyond them, each node
    keeps its strongest edge in and, if it matters, its strongest edge out.
    """
    common = np.where(total * direct > 0, np.minimum(abs(total), abs(direct)), 0)
    effects, into_output = units.effect.abs().to_numpy(), max(common[:, -1].max(), noise / WEAK, 1e-30)
    shares = (common / np.append(units.code, into_output)).clip(max=1)
    carried = shares * np.append(effects, into_output)
    kept = shares >= WEAK
    kept.flat[np.argsort(np.where(kept, -carried, 1), None, "stable")[EDGES_PER_NODE * max_nodes :]] = False
    for column in np.flatnonzero(shares.max(0) >= NEGLIGIBLE):
        kept[common[:, column].argmax(), column] = True
    largest = effects.max(initial=0)
    matters = abs(total[:, -1]) >= max(effects.min(initial=MINOR * largest), NEGLIGIBLE * largest, noise)
    for row in np.flatnonzero(matters & ~kept.any(1) & carried.any(1)):
        kept[row, carried[row].argmax()] = True
    return kept
