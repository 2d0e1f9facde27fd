"""A stranger's discovery, in a few lines, gets all that the built-in ones have."""

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import LayerConceptGraph, find_units
from netinterp_captum.discovery import Discovery, units_from_directions, units_from_neurons


class Directions(Discovery):
    def __init__(self, directions):
        self.directions = directions

    def discover(self, activations):
        return units_from_directions(activations, self.directions)


class Groups(Discovery):
    def __init__(self, groups):
        self.groups = groups

    def discover(self, activations):
        return units_from_neurons(activations, self.groups)


GROUPS = [[5], [0, 1, 2], [3, 4]]  # Not by size, and neurons 6 and 7 are in none.
AXES = np.array([np.isin(np.arange(8), group) / len(group) ** 0.5 for group in GROUPS], np.float32)


@pytest.mark.parametrize("discovery", [Directions(3 * AXES), Groups(GROUPS)], ids=["directions", "groups"])
def test_a_toy_discovery_has_codes_ledgers_prototypes_and_files(discovery, tmp_path):
    torch.manual_seed(0)
    amounts = (1 + torch.rand(600, 3)) * (torch.rand(600, 3) < 0.1)
    inputs = amounts @ torch.from_numpy(AXES) + 0.001 * torch.randn(600, 8)
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 2)).requires_grad_(False)
    concepts = LayerConceptGraph(model, "0", discovery=discovery).fit(inputs)
    concepts.save(tmp_path / "fit")

    for fit in (concepts, LayerConceptGraph.load(tmp_path / "fit", model)):
        assert [
            unit.neurons.tolist()[: len(group)] for unit, group in zip(fit.units, GROUPS, strict=True)
        ] == GROUPS
        assert np.corrcoef(fit.codes(inputs).T, amounts.T).diagonal(3).min() > 0.99
        for unit in fit.units:
            assert len(unit.prototypes) == 10
            assert all(amounts[prototype.index, unit.index] > 1 for prototype in unit.prototypes)
        (ledger,) = fit.explain(torch.from_numpy(2 * AXES[1:2]), target=0)
        slope = float(model[1].weight[0] @ torch.from_numpy(AXES[1]))
        assert ledger.shares[1] == pytest.approx(2 * slope, rel=0.1)  # Directions start from the mean row.


@pytest.mark.parametrize(
    ("discovery", "message"),
    [
        (Directions(AXES.T), r"shape \(units, 8\)"),
        (Directions(AXES[0]), r"shape \(units, 8\)"),
        (Directions(0 * AXES), "not all zeros"),
        (Directions(np.nan * AXES), "finite"),
        (Groups([[0, 1], [1, 2]]), "Group 1"),
        (Groups([[0], []]), "Group 1"),
        (Groups([[8]]), "Group 0"),
        (Groups([[-1]]), "Group 0"),
        (Groups([[True, False] * 4]), "Group 0"),
    ],
)
def test_impossible_directions_and_groups_are_refused(discovery, message):
    with pytest.raises(ValueError, match=message):
        find_units(np.random.default_rng(0).normal(size=(50, 8)), discovery)


def test_groups_have_a_direction_and_controls_of_their_sizes_among_their_neurons():
    units = find_units(np.random.default_rng(0).normal(size=(50, 8)), Groups(GROUPS))
    np.testing.assert_allclose(units.direction(0), np.where(np.arange(8) == 5, 7, -1) / 56**0.5, rtol=1e-5)
    controls = units.random_groups(np.random.default_rng(0), among_members=True).codes(torch.eye(8))
    assert controls.sum(0).tolist() == [1, 3, 2] and controls.sum(1).tolist() == [1] * 6 + [0] * 2
    assert controls[:6].argmax(1).tolist() != [1, 1, 1, 2, 2, 0]
