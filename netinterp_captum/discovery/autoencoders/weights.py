"""An autoencoder's matrices as its library names them, and their way into a checked :class:`Autoencoder`."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ...dictionary.autoencoder import Autoencoder, Encoder


def checked(name: str, values: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    """Finite float32 on the CPU, in memory of its own. A single number fills a vector."""
    tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    if shape and len(shape) == 1 and not tensor.ndim:
        tensor = tensor.expand(shape)
    fits = tensor.shape == shape if shape else tensor.ndim == 2 and tensor.numel() > 0
    if not fits:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, where {shape or 'a matrix'} is needed.")
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity. Use weights from before the training diverged.")
    return tensor.contiguous()


@dataclass(frozen=True, eq=False)
class Weights:
    """``W_enc`` is ``(neurons, latents)`` and ``W_dec`` ``(latents, neurons)``. :class:`Encoder` explains the rest.

    With ``subtract_bias``, a row loses ``b_dec`` before it is encoded.
    """

    W_enc: Any
    W_dec: Any
    b_enc: Any
    b_dec: Any
    subtract_bias: bool
    k: int | None = None
    threshold: Any = 0.0
    gain: Any = 1.0
    lift: Any = 0.0
    grouped: bool = False
    normalize: str | None = None

    def scaled(self, factor: Any) -> "Weights":
        """The weights for plain rows, if these were trained on ``factor * row``."""
        if not (isinstance(factor, Real) and 0 < float(factor) < math.inf):
            raise ValueError(f"The scaling factor must be a positive number, not {factor!r}.")
        return replace(self, W_enc=self.W_enc * factor, W_dec=self.W_dec / factor, b_dec=self.b_dec / factor)

    def whitened(self, mean: Tensor, matrix: Tensor, inverse: Tensor) -> "Weights":
        """The weights for plain rows, if these were trained on ``(row - mean) @ matrix``."""
        W_enc = matrix @ self.W_enc
        b_enc = self.b_enc if self.subtract_bias else self.b_enc - mean @ W_enc
        return replace(
            self, W_enc=W_enc, W_dec=self.W_dec @ inverse, b_enc=b_enc, b_dec=self.b_dec @ inverse + mean
        )

    def autoencoder(self) -> Autoencoder:
        decoder, k = checked("W_dec", self.W_dec), self.k
        count, width = decoder.shape
        if k is not None and not (isinstance(k, Integral) and 1 <= k <= count):
            raise ValueError(f"k must be a whole number from 1 to the {count} latents, not {k!r}.")
        if k and self.grouped and count % k:
            raise ValueError(
                f"k must be a whole number from 1 to the {count} latents, and divide them, not {k!r}."
            )
        bias = checked("b_dec", self.b_dec, (width,))
        encoder = Encoder(
            checked("W_enc", self.W_enc, (width, count)).T.contiguous(),
            checked("b_enc", self.b_enc, (count,)),
            bias.clone() if self.subtract_bias else torch.zeros_like(bias),
            checked("threshold", self.threshold, (count,)),
            checked("r_mag", self.gain, (count,)),
            checked("b_mag", self.lift, (count,)),
            k and int(k),
            self.grouped,
        )
        return Autoencoder(encoder, decoder, bias, self.normalize)
