"""Files written by released versions open whole. Never regenerate a fixture: add one for each new version."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph


def problem():
    """Weights and inputs from integers alone, so that they are the same on every platform."""
    model = nn.Sequential(nn.Conv1d(2, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(24, 2))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 11 - 5).view_as(weight) / 8
    return model, (torch.arange(360) ** 2 % 101 - 50).view(60, 2, 3) / 32


@pytest.mark.filterwarnings("error")
def test_version_1():
    model, inputs = problem()
    concepts = LayerConceptGraph.load(Path(__file__).parent / "fixtures" / "version1.safetensors", model)
    assert concepts.discovery == GraphCommunities()
    assert concepts.units.membership.tolist() == [0, 1, 0, 2, 0, 1, 0, 2]
    assert concepts.graph.n_edges == 10
    assert concepts.units[0].name == "étoile"
    scores = concepts.transform(inputs, per="position")
    for unit in concepts.units:
        assert len(unit.prototypes) == 10 and sum(unit.label_counts.values()) == 10
        assert unit.histogram[0].sum() == 60 and set(unit.quantiles) == {0.9, 0.75, 0.5}
        for each in unit.prototypes:
            assert torch.equal(each.example, inputs[each.index]) and each.label == "abc"[each.index % 3]
            np.testing.assert_allclose(each.profile, scores[each.index, unit.index], atol=1e-5)
            assert each.score == each.profile[each.position]
