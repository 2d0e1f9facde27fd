"""How many latents a dictionary gets, on problems whose needs are known."""

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, find_units, intervene


def many_classes(n_rows, seed=0):
    """Each of 120 classes has a direction among 48 neurons, in six groups, and the head looks for all of them."""
    torch.manual_seed(0)
    directions = nn.functional.normalize(torch.randn(6, 48).repeat(20, 1) + torch.randn(120, 48))
    model = nn.Sequential(nn.Identity(), nn.Linear(48, 120, bias=False)).requires_grad_(False)
    model[1].weight.copy_(directions)
    torch.manual_seed(seed + 1)
    rows = directions[torch.randint(120, (n_rows,))] * (1 + torch.rand(n_rows, 1))
    return model, rows + 0.01 * torch.randn(n_rows, 48), directions


def agreement(concepts, inputs):
    model = concepts.forward_func
    with intervene(concepts, only=range(len(concepts.units))):
        rebuilt = model(inputs)
    return float((rebuilt.argmax(1) == model(inputs).argmax(1)).float().mean())


def n_active(concepts, inputs):
    return int(concepts.codes(inputs, of="latents").indices()[0].bincount().max())


@pytest.fixture(scope="module")
def grown():
    model, rows, _ = many_classes(3000)
    return LayerConceptGraph(model, "0").fit(rows)


def test_a_small_network_keeps_a_small_dictionary(network):
    concepts = LayerConceptGraph(network[0], "1").fit(torch.randn(5000, 4))
    assert len(concepts.latents) <= 16 * len(concepts.units) and concepts.recovery.recovered > 0.95


def test_many_classes_get_their_own_latents(grown):
    _, unseen, directions = many_classes(300, seed=1)
    assert len(grown.latents) > 4 * len(grown.units) and agreement(grown, unseen) > 0.97
    assert (directions @ grown.latents.directions.T).amax(1).median() > 0.9
    assert n_active(grown, unseen) <= 12  # A quarter of the neurons.


def test_the_size_changes_no_unit_and_no_score(grown):
    rows = many_classes(3000)[1]
    single = grown.refit(GraphCommunities(n_latents=0))
    assert [unit.latents.size for unit in single.units] == [1] * len(grown.units)
    assert single.units.membership.tolist() == grown.units.membership.tolist()
    assert torch.equal(single.transform(rows[:20]), grown.transform(rows[:20]))
    assert agreement(single, rows[:300]) < 0.6


def test_a_refit_of_the_same_discovery_gives_the_same_dictionary(grown):
    again = grown.refit(GraphCommunities(n_latents=0)).refit(GraphCommunities())
    assert torch.equal(again.latents.directions, grown.latents.directions)


@pytest.mark.parametrize(("n_latents", "most_active"), [(50, 3), (None, 2), (0, 1), (200, 20)])
def test_the_user_s_numbers_are_obeyed(grown, n_latents, most_active):
    concepts = grown.refit(GraphCommunities(n_latents=n_latents, n_active=most_active))
    expected = {None: len(grown.latents), 0: len(grown.units)}.get(n_latents, n_latents)
    assert len(concepts.latents) == expected and n_active(concepts, torch.randn(50, 48)) == most_active


@pytest.mark.parametrize(
    "options",
    [
        {"n_latents": -1},
        {"n_latents": 2.5},
        {"n_latents": True},
        {"n_latents": 10**6},
        {"n_active": 0},
        {"n_active": "8"},
        {"n_latents": 10, "directions": False},
    ],
    ids=str,
)
def test_impossible_numbers_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GraphCommunities(**options)


def test_the_rows_limit_the_number_of_latents():
    rows = many_classes(300)[1]
    units = find_units(rows, GraphCommunities(n_latents=500))
    assert 250 < sum(len(unit.latents) for unit in units) <= 300 and units.codes(rows).isfinite().all()


@pytest.mark.parametrize("memory_budget", [0, np.inf])
def test_the_budget_for_activations_does_not_change_a_small_dictionary(grown, memory_budget):
    model, rows, _ = many_classes(3000)
    concepts = LayerConceptGraph(model, "0").fit(rows, memory_budget=memory_budget)
    assert torch.equal(concepts.latents.directions, grown.latents.directions)


@pytest.mark.parametrize("n_rows", [150, 3000])
def test_a_sparse_layer_s_neurons_are_latents_and_carry_what_the_data_never_showed(n_rows):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Linear(64, 64, bias=False)).requires_grad_(False)
    model[1].weight.copy_(torch.eye(64))
    group = torch.randint(16, (n_rows, 1)) == torch.arange(64) // 4
    concepts = LayerConceptGraph(model, "0").fit(group * torch.rand(n_rows, 64).square())
    assert concepts.latents.directions[-64:].equal(torch.eye(64))
    for unit in concepts.units:
        assert {concepts.latents[neuron - 64].unit for neuron in unit.neurons} == {unit.index}
    unseen = torch.rand(100, 64) * (torch.rand(100, 64).argsort(1) < 5)
    assert agreement(concepts, unseen) > 0.95


def test_one_long_example_sizes_the_dictionary_by_its_own_rows_and_reports_no_recovery(network):
    model, inputs, _ = network
    concepts, rows = LayerConceptGraph(model, "1").fit(inputs[None]), model[:2](inputs).detach()
    assert concepts.recovery is None
    assert (concepts.units.dictionary.reconstruction(rows) - rows).square().mean() < 0.1 * rows.var(0).mean()


def test_the_default_dtype_changes_nothing(network):
    model, inputs, _ = network
    expected = LayerConceptGraph(model, "1").fit(inputs)
    torch.set_default_dtype(torch.float64)
    try:
        concepts = LayerConceptGraph(model, "1").fit(inputs)
        directions, (ledger,) = concepts.latents.directions, concepts.explain(inputs[:1])
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(directions, expected.latents.directions, atol=0.01, rtol=0)
    np.testing.assert_allclose(ledger.shares, expected.explain(inputs[:1])[0].shares, atol=0.01)
