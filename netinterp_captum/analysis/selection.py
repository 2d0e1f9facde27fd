"""The units and latents that a caller names, as parts of the layer."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dictionary import Dictionary
from ..dictionary.definition import Definition
from ..fitting.latents import Latent
from ..units.concept_units import ConceptUnits

UnitOrLatent = int | Latent


def checked(units: ConceptUnits, item: Any) -> UnitOrLatent:
    """A unit's index, counted from the start, or a latent of these units."""
    if not isinstance(item, Latent):
        return units[item].index
    exists = item.index < units.dictionary.n_latents
    if not (exists and torch.equal(item.direction, units.dictionary.directions([item.index])[0])):
        raise ValueError(f"Latent {item.index} belongs to another fit. Take it from this fit's latents.")
    return item


@dataclass(frozen=True, eq=False)
class Selection:
    """Some units and latents, each named once, in the caller's order."""

    units: ConceptUnits
    items: tuple[UnitOrLatent, ...]

    @classmethod
    def of(cls, units: ConceptUnits, chosen: Any) -> "Selection":
        """From one unit's index or one latent, from several, or from one boolean for each unit."""
        chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
        chosen = list(chosen) if isinstance(chosen, Iterable) else [chosen]
        if any(isinstance(item, bool | np.bool_) for item in chosen):
            if len(chosen) != len(units):
                raise ValueError(
                    f"A mask needs one boolean for each of the {len(units)} units, not {len(chosen)}."
                )
            chosen = np.flatnonzero(chosen).tolist()
        return cls(units, tuple(dict.fromkeys(checked(units, item) for item in chosen)))

    def __len__(self) -> int:
        return len(self.items)

    def without_emptied_units(self) -> "Selection":
        """Without the units whose latents are all named too, which leaves nothing of them."""
        filled = set(self.dictionary.latent_units.tolist())
        return Selection(
            self.units, tuple(item for column, item in enumerate(self.items) if column in filled)
        )

    @property
    def labels(self) -> list[int | str]:
        """A unit goes by its number, and a latent as ``"latent 7"``."""
        return [f"latent {item.index}" if isinstance(item, Latent) else item for item in self.items]

    @property
    def latent_mask(self) -> Tensor:
        """One boolean for each of the fit's latents."""
        return self.dictionary.latent_units.cpu() >= 0

    @cached_property
    def dictionary(self) -> Dictionary:
        """With each item as a unit. A latent that is named beside its unit counts only as itself."""
        latent_units = torch.full((self.units.dictionary.n_latents,), -1)
        for number, item in sorted(enumerate(self.items), key=lambda pair: isinstance(pair[1], Latent)):
            latent_units[item.index if isinstance(item, Latent) else self.units[item].latents.tolist()] = (
                number
            )
        return self.units.dictionary.regrouped(latent_units, len(self))

    @property
    def definitions(self) -> list[Definition | None]:
        """For each item, the user's definition, if it has one."""
        owners = (item.unit if isinstance(item, Latent) else item for item in self.items)
        return [None if unit is None else self.units.definition(unit) for unit in owners]
