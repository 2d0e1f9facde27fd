"""What a row would be if it held no latent. Special positions, such as ``[CLS]``, each have their own."""

import torch
from torch import Tensor
from torch.nn import functional

from ..base.tensors import in_full_precision, unit_length
from .tensor_module import TensorModule


class Offsets(TensorModule):
    """One offset for each kind of row. Kind 0 is the ordinary one.

    A row's kind is read off the row itself, since an edit inside ``generate`` sees no tokens.

    Attributes:
        means: ``(kinds, neurons)``: each kind's mean row.
        origins: ``(kinds, neurons)``: the offsets. They are the means, unless another point serves far better.
        weights: ``(kinds, neurons)``, and
        bias: ``(kinds,)``: a linear classifier of a row less the ordinary mean.
        by_direction: Whether that difference is scaled to length 1 first.
    """

    means: Tensor
    origins: Tensor
    weights: Tensor
    bias: Tensor

    def __init__(
        self, means: Tensor, origins: Tensor, weights: Tensor, bias: Tensor, by_direction: bool = True
    ) -> None:
        super().__init__()
        self.by_direction = by_direction
        self.hold(means=means, origins=origins, weights=weights, bias=bias)

    @staticmethod
    def single(mean: Tensor) -> "Offsets":
        return Offsets(mean[None], mean[None], torch.zeros_like(mean)[None], mean.new_zeros(1))

    @staticmethod
    def nearest(means: Tensor) -> "Offsets":
        """Each row is of the kind whose mean is nearest."""
        apart = means - means[0]
        return Offsets(means, means, apart, -apart.square().sum(1) / 2, by_direction=False)

    def with_origin(self, origin: Tensor) -> "Offsets":
        """With another offset for the ordinary rows."""
        origins = torch.cat([origin[None].to(self.origins), self.origins[1:]])
        return Offsets(self.means, origins, self.weights, self.bias, self.by_direction)

    def kinds(self, rows: Tensor) -> Tensor:
        self.follow(rows)
        if len(self.means) == 1:
            return rows.new_zeros(rows.shape[:-1], dtype=torch.long)
        with in_full_precision(rows):
            deviations = rows.detach().float() - self.means[0]
            features = unit_length(deviations) if self.by_direction else deviations
            return functional.linear(features, self.weights, self.bias).argmax(-1)

    def origin_of(self, rows: Tensor) -> Tensor:
        kinds = self.kinds(rows)
        return self.origins[kinds].to(rows.dtype)

    def mean_of(self, rows: Tensor) -> Tensor:
        kinds = self.kinds(rows)
        return self.means[kinds].to(rows.dtype)
