"""Discovery on an array of activations, with no model."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.labels import Labels, listed
from ..base.rows import Rows
from ..graph import require_width
from ..units.concept_units import ConceptUnits
from ..units.description import DEPTH, Catalog, describe
from ..units.excerpts import Prototype
from ..units.top_examples import UnitRanking
from .activations import Activations, Discovery
from .communities import GraphCommunities

BLOCK = 4096


class _RowCatalog(Catalog):
    def __init__(self, rows: Any, labels: Labels) -> None:
        self.rows, self._labels = rows, labels

    @property
    def labels(self) -> Labels:
        return self._labels

    def prototype(self, score: float, example: int, position: int) -> Prototype:
        return Prototype(example, score, _floats(self.rows[example]).clone(), label=self.label(example, 0))

    def label(self, example: int, position: int) -> Hashable:
        return self.labels.get(example)

    def fingerprint(self, example: int) -> frozenset[Any]:
        return frozenset([_floats(self.rows[example]).cpu().numpy().tobytes()])


def _floats(rows: Any) -> Tensor:
    return rows.detach().float() if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows, np.float32))


def find_units(activations: Any, discovery: Discovery | None = None, *, labels: Any = None) -> ConceptUnits:
    """Find concept units in an array of activations.

    Args:
        activations: An array or tensor ``(rows, neurons)``. It is read in blocks, so a memory map works.
        discovery: How to find them. The default is ``GraphCommunities()``.
        labels: One label for each row, for the units' label counts.

    Returns:
        The units. Their prototypes are rows, and their ``transform`` and ``codes`` give ``(rows, units)``.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> rows = rng.normal(size=(2000, 3)).repeat(4, axis=1) + 0.5 * rng.normal(size=(2000, 12))
        >>> find_units(rows, GraphCommunities.paper()).membership.tolist()
        [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
    """
    rows = activations if isinstance(activations, Tensor) else np.asarray(activations)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(
            f"Activations must have shape (rows, neurons), not {tuple(rows.shape)}. "
            "Move the neurons to the last axis and flatten the others."
        )
    require_width(rows.shape[1])
    typed = Labels.of(listed(labels, activations, len(rows), "row") or ())
    discovery = discovery or GraphCommunities()

    def blocks() -> Iterator[tuple[np.ndarray, Tensor]]:
        for start in range(0, len(rows), BLOCK):
            block = _floats(rows[start : start + BLOCK])
            yield start + np.arange(len(block)), block

    summary = Activations(discovery)
    for indices, block in blocks():
        broken = indices[~block.isfinite().all(1).cpu().numpy()]
        if len(broken):
            raise ValueError(
                f"Row {broken[0]} of the activations holds NaN or infinity. Remove or repair it."
            )
        summary.add(Rows.one_each(indices, block))
    units = summary.units(discovery)

    ranking = UnitRanking(DEPTH)
    for indices, block in blocks():
        codes = units.dictionary.encode(block)
        scores, fires = units.scores(block, codes), units.dictionary.by_unit(codes) > 0
        ranking.add(indices, summary.examples.keys(indices), scores, torch.zeros_like(fires).long(), fires)
    return describe(units, ranking, _RowCatalog(rows, typed))
