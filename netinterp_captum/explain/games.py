"""A target as a function of which players are kept: an example's features, or a layer's units."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch
from .goals import Goal


@dataclass
class Meter:
    """Rows that have gone through the model."""

    forward: int = 0
    backward: int = 0


@dataclass(frozen=True, eq=False)
class Game:
    """The goal as a function of which players are kept. No variant runs twice.

    ``run`` maps booleans ``(variants, players)`` to the model's output and the batch that gave it.
    """

    n_players: int
    run: Callable[[Tensor], tuple[Any, Batch]]
    goal: Goal
    decision: Tensor
    batch_size: int
    _known: dict[bytes, tuple[float, bool]] = field(default_factory=dict)

    @torch.no_grad()
    def play(self, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each variant, the target's value and whether the decision has flipped."""
        keys = [row.tobytes() for row in np.packbits(keep, axis=1)]
        new = list({key: row for row, key in enumerate(keys) if key not in self._known}.values())
        for start in range(0, len(new), self.batch_size):
            rows = new[start : start + self.batch_size]
            output, batch = self.run(torch.from_numpy(keep[rows]))
            values = self.goal.readout(output, batch).tolist()
            flipped = (self.goal.decide(output, batch) != self.decision).reshape(len(rows), -1).any(1)
            self._known.update(
                zip((keys[row] for row in rows), zip(values, flipped.tolist(), strict=True), strict=True)
            )
        outcomes = np.array([self._known[key] for key in keys], dtype=float).reshape(-1, 2)
        return outcomes[:, 0], outcomes[:, 1] > 0

    def __call__(self, keep: Any) -> Tensor:
        """The values alone, as a forward function for Captum's perturbation methods."""
        return torch.from_numpy(self.play(np.asarray(keep) != 0)[0])
