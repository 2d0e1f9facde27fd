"""The dictionary in which a unit is a family of an autoencoder's latents, and its part is what they decode to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from ..base.tensors import in_full_precision, on_device_of
from .autoencoder import Active, Autoencoder, Placed
from .offsets import Offsets


@dataclass(frozen=True, eq=False, repr=False)
class Census:
    """What became of every latent. ``dead``, ``rare``, ``alone`` and ``grouped`` are indices, and cover them all.

    Attributes:
        firings: ``(latents,)``: on how many of the ``n_rows`` rows each fired.
        totals: ``(latents,)``: the sum of its values there.
        min_firings: A latent that fired less often is ``rare``, and has no place in the graph.
        explained: The share of the layer's variance that the whole autoencoder explains, on a sample.
        grouped: The latents that are in a family. The others' parts count as remainder.
    """

    firings: np.ndarray
    totals: np.ndarray
    n_rows: int
    min_firings: int
    explained: float
    grouped: np.ndarray

    @property
    def dead(self) -> np.ndarray:
        """The latents that never fired on this data."""
        return np.flatnonzero(self.firings == 0)

    @property
    def rare(self) -> np.ndarray:
        return np.flatnonzero((self.firings > 0) & (self.firings < self.min_firings))

    @property
    def alone(self) -> np.ndarray:
        """The latents that fired often enough, but with no family more than by chance."""
        return np.setdiff1d(np.flatnonzero(self.firings >= self.min_firings), self.grouped)

    def __repr__(self) -> str:
        return (
            f"{len(self.firings):,} latents ({len(self.grouped):,} in families, {len(self.alone):,} alone, "
            f"{len(self.rare):,} rare, {len(self.dead):,} dead)"
        )


class Sinks(Offsets):
    """Kinds beyond the first are attention sinks, so far from ordinary rows that the nearest mean tells them."""

    @classmethod
    def of(cls, means: Tensor) -> "Sinks":
        apart = means - means[0]
        return cls(means, means, apart, -apart.square().sum(1) / 2)

    def kinds(self, rows: Tensor) -> Tensor:
        apart = rows.detach() - self.means[0].to(rows)
        with in_full_precision(rows):
            return functional.linear(apart, self.weights.to(rows), self.bias.to(rows)).argmax(-1)


@dataclass(frozen=True, eq=False)
class Families(Placed):
    """A family's code, which is also its score, is the sum of its latents.

    At an attention sink, which autoencoders are seldom trained on, nothing fires and the offset is the sink's mean.

    Attributes:
        membership: ``(latents,)``: each latent's unit, or -1.
    """

    autoencoder: Autoencoder
    membership: np.ndarray
    n_units: int
    offsets: Sinks
    census: Census

    def __len__(self) -> int:
        return self.n_units

    def members(self) -> list[np.ndarray]:
        """Each unit's latents, ascending."""
        order = self.membership.argsort(kind="stable")
        return np.split(order, self.membership[order].searchsorted(np.arange(len(self))))[1:]

    def regrouped(self, membership: np.ndarray) -> "Families":
        return replace(self, membership=membership, n_units=int(membership.max()) + 1)

    def select(self, units: Sequence[int]) -> "Families":
        numbers = np.full(len(self) + 1, -1)
        numbers[list(units)] = np.arange(len(units))
        return replace(self, membership=numbers[self.membership], n_units=len(units))

    def shuffled(self, rng: np.random.Generator) -> "Families":
        """Random families of the same sizes, from the latents that are in one."""
        membership, pool = np.full_like(self.membership, -1), self.census.grouped
        membership[pool] = rng.permutation(self.membership[pool])
        return replace(self, membership=membership)

    @cached_property
    def directions(self) -> Tensor:
        """``(units, neurons)``: what a family adds for each 1 of its code, on average over the fitted rows."""
        members = np.flatnonzero(self.membership >= 0)
        units, totals = self.membership[members], self.census.totals[members]
        shares = (totals / np.bincount(units, totals)[units]).astype(np.float32)
        mixture = csr_array((shares, (units, members)), shape=(len(self), len(self.membership)))
        with torch.inference_mode(False):
            return torch.from_numpy(mixture @ self.autoencoder.decoder.numpy())

    def sums(self, latents: csr_array, rows: Tensor) -> Tensor:
        """The codes of ``rows`` whose ``latents`` are known already."""
        fired = latents.tocoo()
        sums = np.zeros((len(rows), len(self) + 1), np.float32)  # The last is for latents in no family.
        np.add.at(sums, (fired.row, self.membership[fired.col]), fired.data)
        return on_device_of(rows, sums[:, :-1]) * (self.offsets.kinds(rows) == 0)[:, None]

    def _blocks(self, flat: Tensor) -> Iterator[tuple[slice, Active, Tensor]]:
        """Each block's place, the firings of its families, and each firing's unit."""
        membership = self.on(flat, "membership")
        for place, active in self.autoencoder.active(flat):
            is_ordinary = self.offsets.kinds(flat[place]) == 0
            active = active.where((membership[active.latents] >= 0) & is_ordinary[active.rows])
            yield place, active, membership[active.latents]

    def _by_unit(self, rows: Tensor, gradient: Tensor | None) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1])
        slopes = None if gradient is None else gradient.expand_as(rows).reshape(flat.shape)
        cells, amounts = [], []
        for place, active, units in self._blocks(flat):
            cells.append((place.start + active.rows) * len(self) + units)
            amounts.append(
                active.values
                if slopes is None
                else self.autoencoder.shares(flat[place], active, slopes[place])
            )
        sums = flat.new_zeros(len(flat) * len(self)).index_add_(0, torch.cat(cells), torch.cat(amounts))
        return sums.view(*rows.shape[:-1], len(self))

    def codes(self, rows: Tensor) -> Tensor:
        return self._by_unit(rows, None)

    __call__ = codes

    def shares(self, rows: Tensor, gradient: Tensor) -> Tensor:
        return self._by_unit(rows, gradient)

    def offset(self, rows: Tensor) -> Tensor:
        is_ordinary = self.offsets.kinds(rows)[..., None] == 0
        return self.autoencoder.offset(rows).where(is_ordinary, self.offsets.origin_of(rows))

    def part(self, rows: Tensor, weights: Tensor) -> Tensor:
        rows = rows.expand(*torch.broadcast_shapes(rows.shape[:-1], weights.shape[:-1]), -1)
        flat = rows.reshape(-1, rows.shape[-1])
        factors = weights.to(rows).expand(*rows.shape[:-1], len(self)).reshape(len(flat), len(self))
        parts = []
        for place, active, units in self._blocks(flat):
            weighted = active._replace(values=active.values * factors[place][active.rows, units])
            parts.append(self.autoencoder.part(flat[place], weighted))
        return torch.cat(parts).view(rows.shape)
