import copy

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import SVD, GraphCommunities, LayerConceptGraph, find_units, match_units


def test_planted_factors_are_paired_across_widths():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(1500, 4))
    layers = [factors.repeat(sizes, axis=1) for sizes in ([6, 5, 4, 3], [4, 0, 9, 7])]
    layers = tuple(rows + 0.3 * rng.normal(size=rows.shape) for rows in layers)
    first, second = (find_units(rows, GraphCommunities.paper()) for rows in layers)
    pairs = match_units(first, second, layers)
    assert pairs.partner.tolist() == [2, -1, 0, 1]
    expected = np.corrcoef(first.transform(layers[0]).T, second.transform(layers[1]).T)[:4, 4:]
    np.testing.assert_allclose(pairs.correlation, [expected[0, 2], 0, expected[2, 0], expected[3, 1]], 1e-5)
    assert pairs.runner_up[1] == pytest.approx(abs(expected[1]).max(), abs=1e-5)
    with pytest.raises(ValueError, match="same rows"):
        match_units(first, second, (layers[0], layers[1][:9]))


def test_renumbered_neurons_give_the_same_units(network):
    model, inputs, _ = network
    twin, order = copy.deepcopy(model), torch.randperm(24)
    twin[0].load_state_dict({name: value[order] for name, value in model[0].state_dict().items()})
    first, second = (LayerConceptGraph(module, "1", discovery=SVD(4)).fit(inputs) for module in (model, twin))
    np.testing.assert_allclose(match_units(first, second, (row for row in inputs)).correlation, 1, 1e-4)


def test_layers_with_other_positions_are_matched_by_example():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Conv2d(3, 8, 1), nn.AvgPool2d(2)), torch.randn(40, 3, 4, 4)
    first, second = (LayerConceptGraph(model, name, discovery=SVD(2)).fit(images) for name in "01")
    with pytest.raises(ValueError, match="per='example'"):
        match_units(first, second, images)
    pairs = match_units(first, second, images, per="example")
    scores = first.transform(images)[:, 0], second.transform(images)[:, pairs.partner[0]]
    assert pairs.correlation[0] == pytest.approx(np.corrcoef(*scores)[0, 1], abs=1e-5)


def test_a_model_trained_since_its_fit_is_pointed_out(concepts, network):
    network[0][0].bias.data += 1
    with pytest.warns(UserWarning, match="deepcopy"):
        match_units(concepts, concepts, network[1])
    with pytest.raises(ValueError, match="earlier weights are gone"):
        match_units(concepts, LayerConceptGraph(network[0], "1").fit(network[1]), network[1])
    with pytest.raises(TypeError, match="two LayerConceptGraphs"):
        match_units(concepts, concepts.units, network[1])
