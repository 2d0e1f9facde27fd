"""Looking up the fitted examples through a user's modality."""

import pytest
import torch
from torch import nn

from netinterp_captum import SVD, Excerpt, LayerConceptGraph, Modality


class PadsWithoutMask(Modality):
    def encode(self, examples):
        return torch.tensor([[int(digit) for digit in number.ljust(4, "0")] for number in examples])

    def show(self, example, position, grid):
        return Excerpt(example, None if position is None else example[position])


def test_a_modality_that_pads_without_a_mask_is_told_so():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), nn.Flatten(), nn.Linear(32, 2))
    concepts = LayerConceptGraph(model, "0", modality=PadsWithoutMask(), discovery=SVD(4))
    with pytest.raises(ValueError, match=r"PadsWithoutMask.show has no position \d.*mask\(batch, grid\)"):
        concepts.fit([str(number) for number in range(11, 99)])
