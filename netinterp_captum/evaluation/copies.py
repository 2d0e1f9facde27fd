"""Examples that stand in the data several times. A copy is no new evidence, and must not test its original."""

from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree, distance

WIDTH = 16
N_MEASURED = 500
NEIGHBOURHOOD = 0.05  # The share of the examples that count as an example's neighbours.
NEARNESS = 0.03  # A copy is this much nearer than the edge of a typical neighbourhood.
ROUNDING = 1e-9


@lru_cache(maxsize=8)
def _projection(part: int, size: int) -> np.ndarray:
    return np.random.default_rng(part).standard_normal((size, WIDTH))


def sketch(parts: list[np.ndarray]) -> np.ndarray:
    """``(examples, WIDTH)``: a random projection of a model's inputs, each of which has one example a row."""
    total = np.zeros((len(parts[0]), WIDTH))
    for number, part in enumerate(parts):
        values = np.nan_to_num(part.reshape(len(part), -1).astype(float))
        # Neighbouring ids are not alike, and a column of large amounts must not drown the others.
        values = np.arcsinh(values) if part.dtype.kind == "f" else np.sin(1 + values**2)
        total += values @ _projection(number, values.shape[1])
    return total


def copy_groups(sketches: np.ndarray) -> np.ndarray:
    """A number for each example, which it shares with its copies and near copies. They count up from 0."""
    measured = sketches[:: 1 + len(sketches) // N_MEASURED]
    radius = ROUNDING * abs(sketches).max()
    others = (row[row > radius] for row in distance.cdist(measured, measured))
    edges = [np.quantile(row, NEIGHBOURHOOD) for row in others if len(row)]
    if edges:
        radius = max(radius, NEARNESS * np.median(edges))
    tree, firsts = KDTree(sketches), np.full(len(sketches), -1)
    for row, point in enumerate(sketches):
        if (
            firsts[row] < 0
        ):  # Only a group's first example draws others in, so that no chain joins unlike ones.
            near = np.array(tree.query_ball_point(point, radius))
            firsts[near[firsts[near] < 0]] = row
    return np.unique(firsts, return_inverse=True)[1]


def one_of_each(groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """A mask with one example of each group. It is a random one, since the data may be sorted by label."""
    order = np.random.default_rng(seed).permutation(len(groups))
    chosen = np.zeros(len(groups), bool)
    chosen[order[np.unique(groups[order], return_index=True)[1]]] = True
    return chosen
