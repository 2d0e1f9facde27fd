"""Dictionaries in which a unit's part of a row is its own neurons' activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class NeuronGroups:
    """``members`` is boolean ``(groups, neurons)``. A code is the length of the group's part."""

    members: Tensor

    @classmethod
    def of(cls, groups: Sequence[Any], width: int) -> "NeuronGroups":
        """From lists of neuron indices, or from booleans."""
        members = torch.zeros(len(groups), width, dtype=torch.bool)
        for mask, neurons in zip(members, groups, strict=True):
            chosen = neurons.cpu() if isinstance(neurons, Tensor) else torch.from_numpy(np.array(neurons))
            mask[chosen if chosen.dtype == torch.bool else chosen.long()] = True
        return cls(members)

    def shuffled(self, rng: np.random.Generator) -> "NeuronGroups":
        """Random groups of the same sizes."""
        return NeuronGroups(self.members[:, rng.permutation(self.members.shape[1])])

    def __len__(self) -> int:
        return len(self.members)

    def codes(self, rows: Tensor) -> Tensor:
        return self.shares(rows, rows).sqrt()

    def offset(self, rows: Tensor) -> Tensor:
        return torch.zeros_like(rows)

    def part(self, rows: Tensor, weights: Tensor) -> Tensor:
        return rows * (weights @ self.members.to(rows))

    def shares(self, rows: Tensor, gradient: Tensor) -> Tensor:
        return (rows * gradient) @ self.members.to(rows).T


@dataclass(frozen=True)
class SingleNeurons:
    """Every neuron as a group of its own, without the square matrix that would say so."""

    width: int

    def __len__(self) -> int:
        return self.width

    def codes(self, rows: Tensor) -> Tensor:
        return rows.abs()

    def offset(self, rows: Tensor) -> Tensor:
        return torch.zeros_like(rows)

    def part(self, rows: Tensor, weights: Tensor) -> Tensor:
        return rows * weights

    def shares(self, rows: Tensor, gradient: Tensor) -> Tensor:
        return rows * gradient
