"""What a drawing of a ledger needs beside its numbers."""

from typing import Any, Protocol

import numpy as np
import pandas as pd

from ..modalities import Features, Modality
from ..units.excerpts import Excerpt, Prototype

MAX_CONCEPTS = 10  # The most that a drawing shows.
LATENTS_PER_UNIT = 3


class Latents(Protocol):
    """The part of a fit's latents that a ledger needs."""

    def name(self, latent: int) -> str: ...
    def prototypes(self, latent: int) -> tuple[Prototype, ...]: ...
    def words(self, latent: int, example: Any) -> tuple[str, ...]: ...


def pushes_by_position(firings: pd.DataFrame, by: str) -> pd.Series:
    """What each unit or latent adds at each position, counted in the direction of its total. Largest first."""
    shares = firings.groupby([by, "position"]).share.sum()
    is_against = shares.groupby(level=by).transform("sum") < 0
    return shares.mask(is_against, -shares).sort_values(ascending=False, kind="stable")


def leading(firings: pd.DataFrame, by: str) -> dict[int, list[int]]:
    """The leading units or latents, largest absolute share first, each with the latents that push furthest its way."""
    totals = firings.groupby(by).share.sum().sort_values(key=abs, ascending=False, kind="stable")
    chosen = {}
    for index, total in totals[:MAX_CONCEPTS].items():
        pushes = firings[firings[by] == index].groupby("latent").share.sum() * np.sign(total)
        chosen[int(index)] = pushes[pushes >= pushes.max() / 2].nlargest(LATENTS_PER_UNIT).index.tolist()
    return chosen


class Illustrations:
    """Prototypes are looked up only for a drawing or a pickle, since that may open many files.

    Attributes:
        excerpt: The example as a whole, with its tokens' spans, its fields, or the box that the model saw.
        boxes: ``(positions, 4)``: each flat position's cell in a picture's own pixels. NaN for a class token.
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
        outline = modality.outline(example, features)
        self.excerpt: Excerpt = outline if outline.kind == "picture" else modality.show(example, None, grid)
        self.boxes = modality.boxes(example, grid)
        self._example, self._firings, self._latents = example, firings, latents
        self._known: dict[int, tuple[tuple[Prototype, ...], tuple[str, ...]]] = {}

    def of_latent(self, latent: int) -> tuple[tuple[Prototype, ...], tuple[str, ...]]:
        """Its prototypes, and the words or columns that this example has in common with them."""
        if latent not in self._known:
            self._known[latent] = self._latents.prototypes(latent), self._latents.words(latent, self._example)
        return self._known[latent]

    def with_boxes(self, table: pd.DataFrame) -> pd.DataFrame:
        """For a picture, a table of units or latents gains the ``box`` of the cell at which each added most."""
        if self.boxes is None:
            return table
        by, boxes = table.index.name, {}
        for index, position in pushes_by_position(self._firings, by).groupby(level=by).head(1).index:
            cell = self.boxes[position]
            boxes[index] = None if np.isnan(cell).any() else tuple(cell.round(1).tolist())
        return table.assign(box=[boxes.get(index) for index in table.index])

    def __getstate__(self) -> dict[str, Any]:
        """A pickled ledger still draws, and holds no model."""
        for by in ("unit", "latent"):
            for latents in leading(self._firings, by).values():
                for latent in latents:
                    self.of_latent(latent)
        return vars(self) | {"_latents": None}
