"""The coder of a sparse autoencoder, whose encoder someone else trained."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .codes import BLOCK_CELLS, Coder, Codes
from .offsets import Offsets
from .tensor_module import TensorModule

NORMALIZATIONS = (None, "center", "length", "layer_norm")
LAYER_NORM_EPSILON = 1e-5


def _nonzero_slots(values: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, from ``(rows, latents)`` that are never negative."""
    n_slots = int(values.count_nonzero(1).max()) if len(values) else 0
    largest = values.topk(n_slots, sorted=False)
    return largest.indices, largest.values


def _join_slots(blocks: Sequence[Tensor]) -> Tensor:
    """Stack blocks ``(rows, slots)`` whose numbers of slots differ. The added slots are empty."""
    n_slots = max(block.shape[1] for block in blocks)
    return torch.cat([functional.pad(block, (0, n_slots - block.shape[1])) for block in blocks])


class Encoder(TensorModule):
    """ReLU, JumpReLU, gated and top-k encoders, with pre-activations ``z = weights @ (row - shift) + bias``.

    A latent fires if its ``z`` is among the ``k`` largest or, without ``k``, above its ``threshold``. Its value is
    then ``relu(gain * z + lift)``. With ``grouped`` the latents form ``k`` equal runs, and the largest of each
    fires. ``weights`` is ``(latents, neurons)``.
    """

    weights: Tensor
    bias: Tensor
    shift: Tensor
    threshold: Tensor
    gain: Tensor
    lift: Tensor

    def __init__(
        self,
        weights: Tensor,
        bias: Tensor,
        shift: Tensor,
        threshold: Tensor,
        gain: Tensor,
        lift: Tensor,
        k: int | None = None,
        grouped: bool = False,
    ) -> None:
        super().__init__()
        self.hold(weights=weights, bias=bias, shift=shift, threshold=threshold, gain=gain, lift=lift)
        self.k, self.grouped = k, grouped

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Indices and values ``(rows, slots)``."""
        self.follow(rows)
        z = functional.linear(rows - self.shift, self.weights, self.bias)
        if self.k is None:
            fires = z > self.threshold
            indices = _nonzero_slots(fires.float())[0]
        elif self.grouped:
            runs = z.unflatten(1, (self.k, -1))
            indices = runs.argmax(-1) + torch.arange(self.k, device=z.device) * runs.shape[-1]
        else:
            indices = z.topk(self.k, sorted=False).indices
        values = (z.gather(1, indices) * self.gain[indices] + self.lift[indices]).relu()
        return indices, values if self.k else values.where(fires.gather(1, indices), 0)


class Autoencoder(Coder):
    """``row ≈ centre + scale * (bias + latents @ decoder)``, where the encoder sees ``(row - centre) / scale``.

    ``decoder`` is ``(latents, neurons)``. Centre and scale are each row's own, as ``normalize`` says. Autoencoders
    are seldom trained on attention sinks, so nothing fires at the special kinds of row in ``offsets``.
    """

    bias: Tensor

    def __init__(
        self,
        encoder: Encoder | Callable[[Tensor], Tensor],
        decoder: Tensor,
        bias: Tensor,
        normalize: str | None = None,
        offsets: Offsets | None = None,
    ) -> None:
        super().__init__()
        self.hold(directions=decoder, bias=bias)
        self.normalize, self.offsets = normalize, offsets
        self.encoder: Encoder | Callable[[Tensor], Tensor]
        if isinstance(encoder, Encoder):
            self.encoder = encoder
        else:  # The user's own module is not registered, so it is never moved.
            vars(self)["encoder"] = encoder

    @property
    def decoder(self) -> Tensor:
        return self.directions

    def with_sinks(self, sinks: Offsets) -> "Autoencoder":
        return Autoencoder(self.encoder, self.directions, self.bias, self.normalize, sinks)

    def require_width(self, width: int) -> None:
        if width != self.width:
            raise ValueError(
                f"The autoencoder reads a width of {self.width} neurons, but this layer has {width}. Name the layer "
                "that it was trained on (list_layers shows each one's width), or load that layer's autoencoder."
            )

    def centre_and_scale(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's centre and scale, ``(..., 1)``."""
        is_centred = self.normalize in ("center", "layer_norm")
        centre = rows.mean(-1, keepdim=True) if is_centred else torch.zeros_like(rows[..., :1])
        if self.normalize == "layer_norm":
            length = torch.linalg.vector_norm(rows - centre, dim=-1, keepdim=True)
            return centre, length / (self.width - 1) ** 0.5
        if self.normalize == "length":
            length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True) / self.width**0.5
            return centre, length.where(length > 0, 1.0)
        return centre, torch.ones_like(centre)

    def _encode_block(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.encoder, Encoder):
            return self.encoder(rows.float())
        like = next(self.encoder.parameters(), rows) if isinstance(self.encoder, nn.Module) else rows
        with torch.set_grad_enabled(rows.requires_grad):
            values = self.encoder(rows.to(like))
        if not isinstance(values, Tensor) or values.shape != (len(rows), self.n_latents):
            given = tuple(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ValueError(
                f"The encoder must return one tensor (rows, {self.n_latents}), a column for each row of the decoder, "
                f"but for {len(rows)} rows it returned {given}."
            )
        values = values.to_dense().to(rows)
        if not (values >= 0).all():
            raise ValueError(
                "The encoder gave negative or NaN latents. Pass one that ends in its activation (ReLU, top-k, ...)."
            )
        return _nonzero_slots(values)

    def encode(self, rows: Tensor) -> Codes:
        self.require_width(rows.shape[1])
        self.follow(rows)
        centre, scale = self.centre_and_scale(rows)
        if self.normalize == "layer_norm":
            scale = scale + LAYER_NORM_EPSILON
        blocks = ((rows - centre) / scale).split(max(1, 2 * BLOCK_CELLS // self.n_latents))
        indices, values = zip(*map(self._encode_block, blocks), strict=True)
        return self.codes_from(rows, _join_slots(indices), _join_slots(values))

    def codes_from(self, rows: Tensor, indices: Tensor, values: Tensor) -> Codes:
        self.follow(rows)
        centre, scale = self.centre_and_scale(rows)
        offset, values = centre + scale * self.bias, values.to(rows)
        if self.offsets is not None and len(self.offsets.means) > 1:
            is_ordinary = self.offsets.kinds(rows)[:, None] == 0
            offset = offset.where(is_ordinary, self.offsets.origin_of(rows))
            values = values.where(is_ordinary, 0)
        return Codes(indices, values, offset, scale)
