"""Discovery on an array of activations, with no model."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.labels import Labels, listed
from ..base.rows import Rows
from ..graph import require_width
from ..units.collection import ConceptUnits
from ..units.excerpts import Excerpt, Prototype
from ..units.prototypes import DEPTH, describe
from ..units.top_examples import TopExamples
from .activations import Activations, Discovery
from .communities import GraphCommunities

BLOCK = 4096


@dataclass(frozen=True)
class _RowCatalog:
    rows: Any
    labels: Labels

    def holds(self, example: int) -> bool:
        return True

    def prototype(self, score: float, example: int, position: int) -> Prototype:
        return Prototype(example, score, _floats(self.rows[example]).clone(), label=self.label(example, 0))

    def label(self, example: int, position: int) -> Hashable:
        return self.labels.get(example)

    def place(self, example: int, position: int) -> Excerpt:
        return Excerpt()

    def words(self, example: int) -> Iterable[str]:
        return ()

    def fingerprint(self, example: int) -> frozenset[Any]:
        return frozenset([_floats(self.rows[example]).cpu().numpy().tobytes()])


def _floats(rows: Any) -> Tensor:
    return rows.detach().float() if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows, np.float32))


def find_units(activations: Any, discovery: Discovery | None = None, *, labels: Any = None) -> ConceptUnits:
    """Find concept units in an array of activations.

    Args:
        activations: An array or tensor ``(rows, neurons)``. It is read in blocks, so a memory map works.
        discovery: How to find them. The default is ``GraphCommunities()``.
        labels: One label a row, for the units' label counts.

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
    blocks = [np.arange(start, min(start + BLOCK, len(rows))) for start in range(0, len(rows), BLOCK)]

    summary = Activations(discovery)
    for index in blocks:
        block = _floats(rows[index[0] : index[-1] + 1])
        if not (finite := block.isfinite().all(1)).all():
            row = index[int(finite.int().argmin())]
            raise ValueError(f"Row {row} of the activations holds NaN or infinity. Remove or repair it.")
        summary.add(Rows.one_each(index, block))
    units = summary.units(discovery)

    found = TopExamples(DEPTH)
    for index in blocks:
        block = _floats(rows[index[0] : index[-1] + 1])
        scores, firing = units.transform(block), units.codes(block) > 0
        found.add(
            index, summary.examples.order(index), scores, torch.zeros_like(scores, dtype=torch.long), firing
        )
    return describe(units, found, _RowCatalog(rows, typed))
