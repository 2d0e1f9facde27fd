"""What a drawing of a ledger needs beside its numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ..modalities import Features, Modality
from ..modalities.excerpt_kinds import with_kind
from ..units.concept_units import ConceptUnits
from ..units.excerpts import Excerpt, Prototype

MAX_CONCEPTS = 10  # The most that a drawing shows.

# A concept's prototypes, and the words or extreme columns that they share.
Illustration = tuple[tuple[Prototype, ...], tuple[str, ...]]


class Latents(Protocol):
    """The part of a fit's latents that a ledger needs."""

    units: ConceptUnits

    def name(self, latent: int) -> str: ...
    def captions(self, latents: Sequence[int]) -> list[str]: ...
    def illustration(self, kind: str, index: int) -> Illustration: ...


def pushes_by_position(firings: pd.DataFrame, by: str) -> dict[int, dict[int, float]]:
    """What each unit or latent adds at each position, counted in the direction of its total. Largest first."""
    owners, positions, shares = (firings[column].to_numpy() for column in (by, "position", "share"))
    n_positions = positions.max(initial=0) + 1
    cells, slots = np.unique(owners * n_positions + positions, return_inverse=True)
    sums = np.bincount(slots, shares)
    sizes = np.where(np.bincount(owners, shares)[cells // n_positions] < 0, -sums, sums)
    order, pushes = np.argsort(-sizes, kind="stable"), dict[int, dict[int, float]]()
    for cell, size in zip(cells[order].tolist(), sizes[order].tolist(), strict=True):
        owner, position = divmod(cell, int(n_positions))
        pushes.setdefault(owner, {})[position] = size
    return pushes


def leading(firings: pd.DataFrame, by: str) -> dict[int, int]:
    """The leading units or latents, largest absolute share first, each with the latent that pushes furthest its way."""
    owners, latents, shares = (firings[column].to_numpy() for column in (by, "latent", "share"))
    totals, chosen = np.bincount(owners, shares), {}
    for index in sorted(np.unique(owners).tolist(), key=lambda index: -abs(totals[index]))[:MAX_CONCEPTS]:
        members, slots = np.unique(latents[owners == index], return_inverse=True)
        chosen[index] = int(
            members[(np.bincount(slots, shares[owners == index]) * np.sign(totals[index])).argmax()]
        )
    return chosen


class Illustrations:
    """Prototypes are looked up only for a drawing or a pickle, since that may open many files.

    Attributes:
        excerpt: The example as a whole, with its tokens' spans, its fields, or the box that the model saw.
        boxes: ``(positions, 4)``: each flat position's cell in a picture's own pixels. NaN for a class token.
        has_directions: False if the latents are only the neurons again.
    """

    def __init__(
        self,
        modality: Modality,
        example: Any,
        features: Features,
        grid: tuple[int, ...],
        firings: pd.DataFrame,
        latents: Latents,
    ) -> None:
        self.excerpt: Excerpt = with_kind(modality.show(example, None, grid), example, len(grid) == 1)
        if self.excerpt.kind == "picture":
            self.excerpt = replace(self.excerpt, box=modality.outline(example, features).box)
        self.boxes, self.has_directions = modality.boxes(example, grid), latents.units.has_directions
        self._firings, self._look_up = firings, latents.illustration
        self._known: dict[tuple[str, int], Illustration] = {}

    def of(self, kind: str, index: int) -> Illustration:
        """Of a ``"unit"`` or a ``"latent"``."""
        if (kind, index) not in self._known:
            self._known[kind, index] = self._look_up(kind, index)
        return self._known[kind, index]

    def map_prototypes(self, change: Callable[[Prototype], Prototype]) -> "Illustrations":
        def look_up(kind: str, index: int) -> Illustration:
            prototypes, words = self.of(kind, index)
            return tuple(map(change, prototypes)), words

        changed = Illustrations.__new__(Illustrations)
        vars(changed).update(vars(self), _look_up=look_up, _known={})
        return changed

    def with_boxes(self, table: pd.DataFrame) -> pd.DataFrame:
        """For a picture, a table of units or latents gains the ``box`` of the cell at which each added most."""
        if self.boxes is None:
            return table
        by, boxes = table.index.name, {}
        for index, sizes in pushes_by_position(self._firings, by).items():
            cell = self.boxes[next(iter(sizes))]
            boxes[index] = None if np.isnan(cell).any() else tuple(cell.round(1).tolist())
        return table.assign(box=[boxes.get(index) for index in table.index])

    def __getstate__(self) -> dict[str, Any]:
        """A pickled ledger still draws, and holds no model."""
        for kind in ("unit", "latent"):
            for index in leading(self._firings, kind):
                self.of(kind, index)
        return vars(self) | {"_look_up": None}
