"""What a row would be if it held no unit. Special positions, such as ``[CLS]``, each have their own."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .scores import unit_length


@dataclass(frozen=True, eq=False)
class Offsets:
    """One offset for each kind of row. Kind 0 is the ordinary one.

    A row's kind is read off the row itself, since an edit inside ``generate`` sees no tokens.

    Attributes:
        means: ``(kinds, neurons)``: each kind's mean row.
        origins: ``(kinds, neurons)``: the offsets. They are the means, unless another point serves far better.
        weights: ``(kinds, neurons)``, and
        bias: ``(kinds,)``: a linear classifier of a row's direction from the ordinary mean.
    """

    means: Tensor
    origins: Tensor
    weights: Tensor
    bias: Tensor

    @classmethod
    def single(cls, mean: Tensor) -> "Offsets":
        return cls(mean[None], mean[None], torch.zeros(1, len(mean)), torch.zeros(1))

    def kinds(self, rows: Tensor) -> Tensor:
        if len(self.means) == 1:
            return rows.new_zeros(rows.shape[:-1], dtype=torch.long)
        heading = unit_length(rows.detach() - self.means[0].to(rows))
        return functional.linear(heading, self.weights.to(rows), self.bias.to(rows)).argmax(-1)

    def origin_of(self, rows: Tensor) -> Tensor:
        return self.origins.to(rows)[self.kinds(rows)]

    def mean_of(self, rows: Tensor) -> Tensor:
        return self.means.to(rows)[self.kinds(rows)]
