import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import (
    GraphCommunities,
    LayerConceptGraph,
    Site,
    class_importance,
    intervene,
    unit_deletion,
    unit_features,
    unit_importance,
)


class Planted(nn.Module):
    """Input i drives neurons 4i to 4i + 3, and those drive class i. A skip path reverses the inputs."""

    def __init__(self):
        super().__init__()
        self.layer = nn.ReLU()

    def forward(self, x):
        return self.layer(x.repeat_interleave(4, -1)).unflatten(-1, (3, 4)).sum(-1) + x.flip(-1) / 2


def planted(*positions):
    torch.manual_seed(0)
    inputs = torch.randn(600, *positions, 3)
    model = Planted()
    concepts = LayerConceptGraph(
        model, Site("layer", neuron_axis=-1), discovery=GraphCommunities.paper()
    ).fit(inputs)
    assert concepts.units.membership.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    return concepts, inputs


def test_a_route_through_a_unit_leaves_out_the_skip_path():
    concepts, _ = planted()
    table = unit_features(concepts, torch.tensor([[1.0, 2.0, 3.0]]), [0, 2], 0, to="output")[0]
    assert table.columns.tolist() == [0, 2]
    np.testing.assert_allclose(table, [[4, 0], [0, 0], [0, 0]])


def test_routes_through_all_units_add_up_to_the_change_in_the_output(concepts, network):
    model, row = network[0], network[1][:1]
    table = unit_features(concepts, row, range(len(concepts.units)), 1, to="output", n_steps=200)[0]
    assert table.sum().sum() == pytest.approx((model(row) - model(0 * row))[0, 1].item(), abs=2e-3)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_what_makes_a_unit_fire_is_the_drop_in_its_score(pool, network):
    model, inputs, _ = network
    concepts = LayerConceptGraph(model, "1", pool=pool).fit(inputs)
    drops = concepts.transform(inputs[:1]) - concepts.transform(inputs[:1] * (1 - torch.eye(4)))
    np.testing.assert_allclose(unit_features(concepts, inputs[:1], 1)[0][1], drops[:, 1], atol=1e-6)


def test_a_unit_is_traced_at_the_position_where_it_peaks():
    concepts, _ = planted(2)
    table = unit_features(concepts, torch.tensor([[[1.0, 5.0, 0.0], [3.0, 0.0, 0.0]]]), [0, 1])[0]
    np.testing.assert_allclose(table.T, [[0, 0, 0, 3, 0, 0], [-0.5, 5, 0, 0, 0, 0]], atol=1e-6)


def test_shapley_values_match_the_definition(concepts, network):
    model, row, n = network[0], network[1][:1], len(concepts.units)

    def value(kept):
        with intervene(concepts, ablate=set(range(n)) - set(kept)):
            return model(row)[0, 2].item()

    exact = np.zeros(n)
    for unit, size in itertools.product(range(n), range(n)):
        for others in itertools.combinations(set(range(n)) - {unit}, size):
            exact[unit] += (value((*others, unit)) - value(others)) / n / math.comb(n - 1, size)
    sampled = unit_importance(concepts, row, 2, n_samples=200)
    np.testing.assert_allclose(sampled[0], exact, atol=0.02 * abs(exact).max())
    assert sampled.sum().item() == pytest.approx(exact.sum(), abs=1e-5)
    assert torch.equal(sampled, unit_importance(concepts, row, 2, n_samples=200))


@pytest.mark.parametrize("method", ["lime", "shapley"])
def test_units_before_a_linear_head_get_their_own_terms(method):
    concepts, inputs = planted()
    first, second = torch.eye(3)[Planted()(inputs[:5]).topk(2).indices.T]
    expected = 4 * inputs[:5].relu() * (first - second)
    torch.testing.assert_close(
        unit_importance(concepts, inputs[:5], method=method), expected, atol=1e-4, rtol=0
    )


def test_deleting_units_beats_random_groups_where_units_are_real():
    concepts, inputs = planted()
    inputs = inputs[:20].abs()
    table = unit_deletion(concepts, inputs, Planted()(inputs).argmax(1), n_random=3)
    curves = table.pivot_table("drop", "deleted", "grouping")
    whole = 4 * inputs.gather(1, Planted()(inputs).argmax(1, keepdim=True)).mean().item()
    np.testing.assert_allclose(curves.units, [0, whole, whole, whole], rtol=1e-5)
    assert whole / 2 <= curves.random[1] + 1e-5 < whole and curves.random[3] == pytest.approx(whole)
    assert table[(table.grouping == "units") & (table.deleted == 1)].flipped.mean() > 0.8
    assert len(table) == 20 * 4 * 4


@pytest.mark.parametrize("method", ["firing", "gradient", "ablation"])
@pytest.mark.parametrize("positions", [(), (5,)])
def test_each_unit_matters_to_its_own_class(method, positions):
    concepts, inputs = planted(*positions)
    rows = inputs.reshape(-1, 3)
    classes = Planted()(rows).argmax(1)
    expected = np.diag([4 * rows[classes == c, c].relu().mean() for c in range(3)])
    np.testing.assert_allclose(
        class_importance(concepts, inputs, method=method, batch_size=200), expected, atol=1e-4
    )


def test_a_quiet_unit_does_not_count_for_the_class_that_it_opposes():
    """Input i drives two GELU neurons, which speak for class i and against the others."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 24, bias=False), nn.GELU(), nn.Linear(24, 12, bias=False))
    model[0].weight.data = torch.eye(12).repeat_interleave(2, 0)
    model[2].weight.data = 2 * model[0].weight.data.T - 1
    concepts = LayerConceptGraph(model, "1", discovery=GraphCommunities.paper()).fit(torch.randn(2000, 12))
    row = torch.tensor([[3.0, 0.0, 0.0, *[-0.75] * 9]])
    assert (class_importance(concepts, row, method="gradient")[0][3:] > 0.3).all()
    np.testing.assert_allclose(
        class_importance(concepts, row, method="firing")[0], [5.992, *[0] * 11], atol=1e-3
    )


def test_class_importance_follows_given_labels():
    concepts, inputs = planted()
    table = class_importance(concepts, inputs, [2] * len(inputs))
    assert table.columns.tolist() == [2]
    np.testing.assert_allclose(table[2], [0, 0, 4 * inputs[:, 2].relu().mean()], rtol=1e-5)
    with pytest.raises(ValueError, match="class index"):
        class_importance(concepts, inputs, ["cat"] * len(inputs))


def test_a_lone_logit_speaks_for_two_classes():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1)), 3 * torch.randn(300, 4)
    concepts = LayerConceptGraph(model, "0").fit(inputs)
    positive = model(inputs)[:, 0] > 0
    for method in ("code", "gradient"):
        shares = concepts.attribute(inputs, target=0, method=method)
        expected = torch.stack([-shares[~positive].mean(0), shares[positive].mean(0)], 1)
        np.testing.assert_allclose(class_importance(concepts, inputs, method=method), expected, atol=1e-5)
