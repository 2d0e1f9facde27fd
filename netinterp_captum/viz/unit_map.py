"""Where each unit stands on the map: near its neighbours, in a cell of its own so that no name is covered."""

import math
import string
import textwrap
from dataclasses import dataclass

import networkx as nx
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from ..units.collection import ConceptUnit, ConceptUnits
from .labels import shorten

MAX_UNITS = 400
N_TIES = 2
CELLS_PER_UNIT = 1.35
ASPECT = 1.6
MAX_COLUMNS = 18
MAX_ROUNDS = 10


@dataclass(frozen=True, eq=False)
class UnitMap:
    """The largest units. ``points`` are in cells, ``radii`` in (0, 1], and ``ties`` hold two units and a share."""

    units: tuple[ConceptUnit, ...]
    points: np.ndarray
    radii: np.ndarray
    ties: list[tuple[int, int, float]]
    columns: float
    rows: float


def _closest(unit: ConceptUnit, units: tuple[ConceptUnit, ...]) -> list[int]:
    """Its neighbours on the map by edge weight a neuron, or else a large unit would be everyone's closest."""
    present = [other for other in unit.neighbors if other < len(units)]
    return sorted(present, key=lambda other: -unit.neighbors[other] / max(1, len(units[other].members)))


def _pull(units: tuple[ConceptUnit, ...]) -> np.ndarray:
    pull = np.zeros((len(units), len(units)))
    for unit in units:
        for rank, other in enumerate(_closest(unit, units)):
            pull[unit.index, other] = 1 / (1 + rank) ** 1.5
    return pull + pull.T


def _untangled(points: np.ndarray, pull: np.ndarray, scale: tuple[float, float]) -> np.ndarray:
    """Swap pairs of units for as long as that shortens their ties."""
    places, lengths = np.arange(len(points)), cdist(points * scale, points * scale) ** 1.5
    cost = pull @ lengths  # Of each unit's ties, if it stood at each place.
    for _ in range(MAX_ROUNDS):
        before = places.copy()
        for one in range(len(points)):
            own, here = cost[np.arange(len(points)), places], places[one]
            change = (
                cost[one, places] + cost[:, here] - own - own[one] + 2 * pull[one] * lengths[here, places]
            )
            if change[other := change.argmin()] < -1e-9:
                cost += np.outer(pull[one] - pull[other], lengths[places[other]] - lengths[here])
                places[[one, other]] = places[[other, one]]
        if (places == before).all():
            break
    return points[places]


def _relaxed(pull: np.ndarray) -> np.ndarray:
    """A force-directed layout in the unit square, with its crowded middle opened up."""
    n = len(pull)
    # A faint pull between all pairs keeps units without ties from flying off.
    graph = nx.from_numpy_array(pull + 0.02 / n)
    points = np.array(list(nx.spring_layout(graph, iterations=200, seed=0).values()))
    points -= points.mean(0)
    points = points @ np.linalg.svd(points)[2].T
    evenly = (rankdata(points, axis=0) - 0.5) / n
    return (evenly + (points - points.min(0)) / np.ptp(points, axis=0).clip(1e-9)) / 2


def lay_out(all_units: ConceptUnits, cell_aspect: float) -> UnitMap:
    """``cell_aspect`` is a cell's width over its height. Rows of cells are staggered like bricks."""
    units = all_units[:MAX_UNITS]
    n_cells = CELLS_PER_UNIT * len(units)
    columns = min(MAX_COLUMNS, math.ceil(math.sqrt(n_cells * ASPECT / cell_aspect)))
    rows = math.ceil(n_cells / columns)
    cells = np.array([(x + 0.5 + y % 2 / 2, y + 0.5) for y, x in np.ndindex(rows, columns)])
    scale, pull = (cell_aspect, 1), _pull(units)
    wanted = _relaxed(pull) * (columns + 0.5, rows)
    points = cells[linear_sum_assignment(cdist(wanted * scale, cells * scale, "sqeuclidean"))[1]]
    points = _untangled(points - points.min(0) + 0.5, pull, scale)
    ties: dict[tuple[int, int], float] = {}
    for unit in units:
        for other in _closest(unit, units)[:N_TIES]:
            pair = min(unit.index, other), max(unit.index, other)
            ties[pair] = max(unit.neighbors[other], ties.get(pair, 0))
    sizes = np.array([len(unit.members) for unit in units])
    radii = np.sqrt(sizes / max(1, np.quantile(sizes, 0.95))).clip(0.3, 1)
    return UnitMap(
        units, points, radii, [(*pair, share) for pair, share in ties.items()], *points.max(0) + 0.5
    )


def caption(name: str, n_lines: int, length: int) -> list[str]:
    """A unit's name in a few short lines: its leading words, or the user's own name wrapped."""
    lines = (
        name.split(" / ")
        if " / " in name or n_lines == 1
        else textwrap.wrap(name, 12, max_lines=n_lines, placeholder="…")
    )
    # A lone comma would pass for a speck.
    return [
        shorten(f"“{line}”" if line in set(string.punctuation) else line, length) for line in lines[:n_lines]
    ]
