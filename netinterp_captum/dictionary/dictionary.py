"""Units and latents as parts of a row: ``row = offset + the sum of code x direction + remainder``.

Shares, ablations, interventions and games are written against :class:`Dictionary` alone.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base.tensors import at_least_float32, in_full_precision
from .codes import BLOCK_CELLS, Coder, Codes
from .definition import Definition
from .neurons import NeuronCoder
from .offsets import Offsets
from .tensor_module import TensorModule


def _flat(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """``(rows, last axis)``, after broadcasting the other axes to ``shape``."""
    return tensor.expand(*shape, -1).reshape(math.prod(shape), tensor.shape[-1])


class Dictionary(TensorModule):
    """A coder's latents, and the table that maps them to units. It moves to the device of the rows that it is given.

    Each method is a differentiable function of each row alone, and ``rows`` are ``(..., neurons)``.

    Args:
        latent_units: ``(latents,)``: each latent's unit. With -1 it has none, and its part counts as remainder.
        definitions: Concepts that a user defined, each one more latent after the coder's. They take their parts of
            a row first, the last one first of all, and the coder gets what is left, so nothing counts twice.

    Example:
        >>> dictionary = Dictionary.of_neurons([[0, 2], [1]], width=3)
        >>> codes = dictionary.encode(torch.tensor([[1.0, -2.0, 3.0]]))
        >>> dictionary.by_unit(codes).tolist(), dictionary.decode(codes).tolist()
        ([[4.0, 2.0]], [[1.0, -2.0, 3.0]])
    """

    latent_units: Tensor

    def __init__(
        self, coder: Coder, latent_units: Any, n_units: int, definitions: Sequence[Definition] = ()
    ) -> None:
        super().__init__()
        self.coder, self.n_units, self.definitions = coder, n_units, tuple(definitions)
        device = next(coder.buffers()).device
        self.hold(latent_units=torch.as_tensor(latent_units, dtype=torch.long, device=device))

    @classmethod
    def of_neurons(cls, groups: Sequence[Any], width: int) -> "Dictionary":
        """Each group's part is its neurons. A group is a list of them or a mask, and groups may overlap."""
        is_member = np.zeros((len(groups), width), bool)
        for unit, group in enumerate(groups):
            chosen = np.asarray(group.cpu() if isinstance(group, Tensor) else group)
            is_member[unit, chosen if chosen.dtype == bool else chosen.astype(int)] = True
        units, neurons = is_member.nonzero()
        return cls(NeuronCoder(neurons.copy(), width), np.tile(units, 2), len(groups))

    @classmethod
    def of_membership(cls, membership: np.ndarray, n_units: int, signed: bool = True) -> "Dictionary":
        """Every neuron is a latent, in the unit that ``membership`` gives. See :class:`NeuronCoder` for ``signed``."""
        coder = NeuronCoder(np.arange(len(membership)), len(membership), signed)
        return cls(coder, np.tile(membership, 2 if signed else 1), n_units)

    def __len__(self) -> int:
        return self.n_units

    @property
    def n_latents(self) -> int:
        return len(self.latent_units)

    @property
    def offsets(self) -> Offsets | None:
        """The layer's mean rows. None if the latents are the neurons, which rebuild a row from zero."""
        return self.coder.offsets

    def regrouped(self, latent_units: Any, n_units: int) -> "Dictionary":
        """The same latents in other units."""
        return Dictionary(self.coder, latent_units, n_units, self.definitions)

    def select(self, units: Sequence[int]) -> "Dictionary":
        """Only these units, in this order."""
        numbers = torch.full((len(self) + 1,), -1)
        numbers[list(units)] = torch.arange(len(units))
        return self.regrouped(numbers[self.latent_units.cpu()], len(units))

    def per_latent(self) -> "Dictionary":
        """Every latent as a unit of its own."""
        return self.regrouped(torch.arange(self.n_latents), self.n_latents)

    def shuffled(self, rng: np.random.Generator) -> "Dictionary":
        """Random units with the same numbers of latents, drawn from those in a unit. Defined ones stay."""
        latent_units = self.latent_units.cpu().numpy().copy()
        drawn = np.flatnonzero(latent_units[: self.coder.n_latents] >= 0)
        latent_units[drawn] = rng.permutation(latent_units[drawn])
        return self.regrouped(latent_units, len(self))

    def with_definitions(self, definitions: Sequence[Definition]) -> "Dictionary":
        """With these in the place of its definitions. Each further one becomes a new last unit."""
        new_units = range(len(self), len(self) + len(definitions) - len(self.definitions))
        latent_units = [*self.latent_units.tolist(), *new_units]
        return Dictionary(self.coder, latent_units, new_units.stop, definitions)

    def directions(self, latents: Sequence[int] | Tensor | None = None) -> Tensor:
        """``(latents, neurons)`` on the CPU, of these latents or of all."""
        chosen = torch.as_tensor(range(self.n_latents) if latents is None else latents, dtype=torch.long)
        is_coded = chosen < self.coder.n_latents
        directions = torch.empty(len(chosen), self.coder.width, dtype=torch.float32)
        directions[is_coded] = self.coder.directions_of(chosen[is_coded]).cpu()
        for latent, definition in enumerate(self.definitions, self.coder.n_latents):
            directions[chosen == latent] = definition.direction
        return directions

    def mean_directions(self, use: Tensor) -> Tensor:
        """``(units, neurons)`` on the CPU: the mean of each unit's latents' directions, weighted by their ``use``."""
        latent_units, use = self.latent_units.cpu(), use.float()
        means = use.new_zeros(len(self), self.coder.width)
        totals = use.new_zeros(len(self) + 1).index_add_(0, latent_units % (len(self) + 1), use)
        for latents in (latent_units >= 0).nonzero()[:, 0].split(BLOCK_CELLS // self.coder.width):
            shares = use[latents] / totals[latent_units[latents]]
            means.index_add_(0, latent_units[latents], self.directions(latents) * shares[:, None])
        return means

    def encode(self, rows: Tensor) -> Codes:
        """The latents that fire on each row, as indices and values. Defined ones have the last slots."""
        self.follow(rows)
        rest = at_least_float32(rows).reshape(-1, rows.shape[-1])
        defined_values: list[Tensor] = []
        for definition in reversed(self.definitions):
            defined_values.insert(0, definition.code(rest))
            rest = rest - defined_values[0] * definition.direction.to(rest)
        with in_full_precision(rows):
            codes = self.coder.encode(rest)
        indices, values = codes.indices, codes.values
        if self.definitions:
            defined_latents = torch.arange(self.coder.n_latents, self.n_latents, device=rows.device)
            indices = torch.cat([indices, defined_latents.expand(len(rest), -1)], 1)
            values = torch.cat([values, *defined_values], 1)
        parts = indices, values, codes.offset, codes.scale
        return Codes(*(part.reshape(*rows.shape[:-1], part.shape[1]) for part in parts))

    def codes_from(self, rows: Tensor, indices: Tensor, values: Tensor) -> Codes:
        """As :meth:`encode`, for ``(rows, neurons)`` on which the coder is known to give these latents."""
        self.follow(rows)
        return self.encode(rows) if self.definitions else self.coder.codes_from(rows, indices, values)

    def _combine(self, codes: Codes) -> Tensor:
        shape, n_coded = codes.values.shape[:-1], codes.values.shape[-1] - len(self.definitions)
        indices, values = _flat(codes.indices, shape), _flat(codes.values, shape)
        with in_full_precision(values):
            parts = self.coder.combine(indices[:, :n_coded], values[:, :n_coded]) * _flat(codes.scale, shape)
        for slot, definition in enumerate(self.definitions, n_coded):
            parts = parts + values[:, slot, None] * definition.direction.to(parts)
        return parts.reshape(*shape, self.coder.width)

    def decode(self, codes: Codes) -> Tensor:
        """The rows that the codes stand for, without the remainder."""
        return codes.offset + self._combine(codes)

    def latent_shares(self, codes: Codes, gradient: Tensor) -> Tensor:
        """``(..., slots)``: each slot's part of its row, dotted with the gradient at that row."""
        shape, n_coded = codes.values.shape[:-1], codes.values.shape[-1] - len(self.definitions)
        gradient = _flat(gradient.to(codes.values).expand_as(codes.offset), shape)
        with in_full_precision(gradient):
            indices, scale = _flat(codes.indices, shape), _flat(codes.scale, shape)
            slopes = [self.coder.slopes(indices[:, :n_coded], gradient) * scale]
            for definition in self.definitions:
                slopes.append(gradient @ definition.direction.to(gradient)[:, None])
        return codes.values * torch.cat(slopes, 1).view_as(codes.values)

    def _slot_units(self, codes: Codes) -> Tensor:
        """Latents without a unit get the number after the last unit's."""
        return self.latent_units[codes.indices] % (len(self) + 1)

    def by_unit(self, codes: Codes, amounts: Tensor | None = None) -> Tensor:
        """``(..., units)``: the sums of ``amounts``, which have a number for each slot, or else of the values."""
        amounts = codes.values if amounts is None else amounts
        sums = amounts.new_zeros(*amounts.shape[:-1], len(self) + 1)
        return sums.scatter_add(-1, self._slot_units(codes), amounts)[..., :-1]

    def codes(self, rows: Tensor) -> Tensor:
        """``(..., units)``: each unit's code, which is the sum of its latents'."""
        return self.by_unit(self.encode(rows))

    forward = codes

    def part(self, codes: Codes, weights: Tensor) -> Tensor:
        """The sum of the units' parts, each times its weight. ``weights`` broadcast against ``(..., units)``."""
        weights = weights.to(codes.values).expand(*weights.shape[:-1], len(self))
        weights = functional.pad(weights, (0, 1))  # For the latents without a unit.
        shape = torch.broadcast_shapes(weights.shape[:-1], codes.values.shape[:-1])
        factors = weights.expand(*shape, -1).gather(-1, self._slot_units(codes).expand(*shape, -1))
        return self._combine(replace(codes, values=codes.values * factors))

    def without(self, rows: Tensor, removed: Tensor, baseline: Tensor | None = None) -> Tensor:
        """The rows less the parts of the ``removed`` units, or with the baseline's parts in their place.

        ``removed`` holds booleans, or the share of each part to take away. A negative share adds more of it.
        """
        rest = at_least_float32(rows) - self.part(self.encode(rows), removed)
        if baseline is not None:
            rest = rest + self.part(self.encode(baseline.to(rest)), removed)
        return rest.to(rows.dtype)

    def reconstruction(self, rows: Tensor, kept: Tensor | None = None) -> Tensor:
        """The offset and the parts of the ``kept`` units, or of all, without the remainder."""
        codes = self.encode(rows)
        rebuilt = codes.offset + self.part(codes, torch.ones(len(self)) if kept is None else kept)
        return rebuilt.to(rows.dtype)
