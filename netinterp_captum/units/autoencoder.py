"""A sparse autoencoder as arithmetic: rows to the few latents that fire, and those back to rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.tensors import in_full_precision

CELLS = 2**23  # The most (rows x latents) that are dense at a time.
NORMALIZATIONS = (None, "center", "length", "layer_norm")
LAYER_NORM_EPSILON = 1e-5


class Active(NamedTuple):
    """Which latent fires on which row, and how much: three ``(firings,)``, in the order of the rows."""

    rows: Tensor
    latents: Tensor
    values: Tensor

    def where(self, kept: Tensor) -> "Active":
        return Active(*(column[kept] for column in self))


@dataclass(frozen=True, eq=False)
class Placed:
    """Keeps a copy of large tensors on each device that asks, so that they travel once."""

    _copies: dict[Any, Tensor] = field(default_factory=dict, init=False, repr=False)

    def on(self, like: Tensor, name: str) -> Tensor:
        """The attribute ``name`` on that device and, if it holds floats, in that precision."""
        if (key := (name, like.device, like.dtype)) not in self._copies:
            with torch.inference_mode(False):  # Gradients may pass through it later.
                own = torch.as_tensor(getattr(self, name))
                own = own.to(like) if own.is_floating_point() else own.to(like.device)
                self._copies[key] = own.clone() if own.is_inference() else own
        return self._copies[key]


@dataclass(frozen=True, eq=False)
class Encoder(Placed):
    """A latent's *drive* is ``weights @ (row - shift) + bias``. Its value is ``relu(gain * drive + lift)`` if it fires.

    It fires if its drive is among the ``k`` largest or, without ``k``, above its ``threshold``. With ``grouped``
    the latents form ``k`` equal runs, and the largest of each fires. ``weights`` is ``(latents, neurons)``.
    """

    weights: Tensor
    bias: Tensor
    shift: Tensor
    threshold: Tensor
    gain: Tensor
    lift: Tensor
    k: int | None = None
    grouped: bool = False

    def _firing(self, drives: Tensor) -> tuple[Tensor, ...]:
        if self.k is None:
            return (drives > self.on(drives, "threshold")).nonzero(as_tuple=True)
        if self.grouped:
            runs = drives.unflatten(1, (self.k, -1))
            chosen = runs.argmax(-1) + torch.arange(self.k, device=drives.device) * runs.shape[-1]
        else:
            chosen = drives.topk(self.k, sorted=False).indices
        return torch.arange(len(drives), device=drives.device).repeat_interleave(self.k), chosen.flatten()

    def active(self, rows: Tensor) -> Active:
        shift, weights, bias, gain, lift = (
            self.on(rows, x) for x in ("shift", "weights", "bias", "gain", "lift")
        )
        drives = functional.linear(rows - shift, weights, bias)
        owners, latents = self._firing(drives.detach())
        values = drives[owners, latents] * gain[latents] + lift[latents]
        return Active(owners, latents, values).where(values > 0)


@dataclass(frozen=True, eq=False)
class Autoencoder(Placed):
    """``row ≈ centre + scale * (bias + latents @ decoder)``, where the encoder sees ``(row - centre) / scale``.

    ``decoder`` is ``(latents, neurons)``. Centre and scale are each row's own, as ``normalize`` says.
    """

    encoder: Encoder | Callable[[Tensor], Tensor]
    decoder: Tensor
    bias: Tensor
    normalize: str | None = None

    @property
    def n_latents(self) -> int:
        return len(self.decoder)

    @property
    def width(self) -> int:
        return self.decoder.shape[1]

    @cached_property
    def block(self) -> int:
        """How many rows are encoded at a time."""
        return max(1, CELLS // self.n_latents)

    def require_width(self, width: int) -> None:
        if width != self.width:
            raise ValueError(
                f"The autoencoder reads a width of {self.width} neurons, but this layer has {width}. Name the layer "
                "that it was trained on (list_layers shows each one's width), or load that layer's autoencoder."
            )

    def frame(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's centre and scale, ``(..., 1)``."""
        is_centred = self.normalize in ("center", "layer_norm")
        centre = rows.mean(-1, keepdim=True) if is_centred else torch.zeros_like(rows[..., :1])
        if self.normalize == "layer_norm":
            return centre, torch.linalg.vector_norm(rows - centre, dim=-1, keepdim=True) / (
                self.width - 1
            ) ** 0.5
        if self.normalize == "length":
            length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True) / self.width**0.5
            return centre, length.where(length > 0, 1.0)
        return centre, torch.ones_like(centre)

    def _call(self, encoder: Callable[[Tensor], Tensor], rows: Tensor) -> Active:
        """The user's own encoder."""
        like = next(encoder.parameters(), rows) if isinstance(encoder, nn.Module) else rows
        with torch.set_grad_enabled(rows.requires_grad):
            values = encoder(rows.to(like))
        if not isinstance(values, Tensor) or values.shape != (len(rows), self.n_latents):
            given = tuple(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ValueError(
                f"The encoder must return one tensor (rows, {self.n_latents}), a column for each row of the decoder, "
                f"but for {len(rows)} rows it returned {given}."
            )
        owners, latents = (values := values.to_dense().to(rows)).nonzero(as_tuple=True)
        if not ((values := values[owners, latents]) > 0).all():
            raise ValueError(
                "The encoder gave negative or NaN latents. Pass one that ends in its activation (ReLU, top-k, ...)."
            )
        return Active(owners, latents, values)

    def active(self, rows: Tensor) -> Iterator[tuple[slice, Active]]:
        """For each block of ``(rows, neurons)``: where it lies, and its firings, with rows counted from its start."""
        self.require_width(rows.shape[1])
        for start in range(0, max(1, len(rows)), self.block):
            with in_full_precision(rows):
                block = rows[start : start + self.block]
                if self.normalize is not None:
                    centre, scale = self.frame(block)
                    block = (block - centre) / (scale + LAYER_NORM_EPSILON * (self.normalize == "layer_norm"))
                own = self.encoder
                found = own.active(block) if isinstance(own, Encoder) else self._call(own, block)
            yield slice(start, start + self.block), found

    def offset(self, rows: Tensor) -> Tensor:
        """What the rows decode to when no latent fires."""
        centre, scale = self.frame(rows)
        return centre + scale * self.on(rows, "bias")

    def part(self, rows: Tensor, active: Active) -> Tensor:
        """What the firings add to a block of rows. Only the latents among them are multiplied."""
        used, columns = active.latents.unique(return_inverse=True)
        values = rows.new_zeros(len(rows), len(used)).index_put((active.rows, columns), active.values)
        with in_full_precision(rows):
            return values @ self.on(rows, "decoder")[used] * self.frame(rows)[1]

    def shares(self, rows: Tensor, active: Active, gradient: Tensor) -> Tensor:
        """``(firings,)``: each firing's part, dotted with the gradient at its row."""
        used, columns = active.latents.unique(return_inverse=True)
        with in_full_precision(rows):
            slopes = (gradient * self.frame(rows)[1]) @ self.on(rows, "decoder")[used].T
        return active.values * slopes[active.rows, columns]
