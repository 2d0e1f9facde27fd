import copy

import matplotlib
import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from netinterp_captum import GraphCommunities, GraphHistory, LayerConceptGraph, match_units
from netinterp_captum.viz import plot_adjacency_grid

matplotlib.use("Agg")


def paper(model):
    return LayerConceptGraph(model, "1", discovery=GraphCommunities.paper())


def train(model, optimizer, inputs, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        batch = inputs[torch.randint(len(inputs), (32,))]
        nn.functional.cross_entropy(model(batch), (batch[:, 0] > 0).long()).backward()
        optimizer.step()


@pytest.fixture
def run(network):
    """A history of steps 0, 5 and 20, and copies of the model at those steps."""
    model, inputs, labels = network
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    history, copies = GraphHistory(paper(model), inputs, labels), {0: copy.deepcopy(model)}
    with history.watch(optimizer, np.array([20, 0, 5, 99])):
        for step, more in ((5, 5), (20, 15)):
            train(model, optimizer, inputs, more)
            copies[step] = copy.deepcopy(model)
    train(model, optimizer, inputs, 80)
    return history, copies


def test_snapshots_equal_fits_of_the_checkpoints(run, network):
    history, copies = run
    fits, table = (
        {step: paper(model).fit(network[1]) for step, model in copies.items()},
        history.to_dataframe(),
    )
    assert list(history) == table.index.tolist() == [0, 5, 20]
    for step, fit in fits.items():
        graph, row = fit.graph.to_networkx(), table.loc[step]
        assert (history[step].graph.adjacency != fit.graph.adjacency).nnz == 0
        assert row.density == pytest.approx(nx.density(graph))
        groups = [unit.neurons.tolist() for unit in fit.units]
        groups += [[neuron] for neuron in np.flatnonzero(fit.units.membership < 0)]
        assert row.modularity == pytest.approx(nx.community.modularity(graph, groups), abs=1e-6)
        pairs = match_units(fits[20], fit, network[1])
        assert row.same_scores == pytest.approx(pairs.correlation.abs().mean(), abs=1e-5)
    assert (history[0].membership >= 0).all()
    assert table.same_neurons[0] == pytest.approx(
        adjusted_rand_score(history[0].membership, history[20].membership)
    )
    assert table.same_scores[0] < table.same_scores[20] == pytest.approx(1)


def test_watching_does_not_change_training(network):
    inputs, weights = network[1], []
    for steps in ([], range(0, 7, 2)):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Dropout(), nn.BatchNorm1d(12), nn.Linear(12, 2))
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(TensorDataset(inputs, torch.zeros(len(inputs))), 64, shuffle=True)
        history = GraphHistory(paper(model), loader)
        with history.watch(optimizer, steps):
            train(model, optimizer, inputs, 6)
        assert list(history) == list(steps)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_misuse_is_refused_and_nothing_is_lost(network):
    model, inputs, _ = network
    with pytest.raises(TypeError, match="generator"):
        GraphHistory(paper(model), iter(inputs))
    with pytest.raises(TypeError, match="LayerConceptGraph"):
        GraphHistory(model, inputs)
    history = GraphHistory(paper(model), inputs)
    assert history.to_dataframe().empty
    units = history.record(0.5)
    with pytest.raises(ValueError, match="recorded already"):
        history.record(0.5)
    with pytest.raises(KeyError, match=r"\[0.5\]"):
        history[1]
    assert history[0.5] is units


def test_the_grid_has_a_panel_a_fit_on_one_scale(run):
    history, _ = run
    axes = plot_adjacency_grid({"$run": history, "other": {"last": history[20]}})
    axes[0, 0].figure.canvas.draw()
    assert [ax.get_title() for ax in axes.flat] == ["step 0", "step 5", "step 20", "last", "", ""]
    assert len({id(ax.images[0].norm) for ax in axes.flat[:4]}) == 1
    assert len(axes[0, 1].patches) == len(history[5])
    assert axes[0, 2].images[0].get_array().sum() == pytest.approx(history[20].graph.adjacency.sum())
    assert plot_adjacency_grid(history).shape == (1, 3)
    with pytest.raises(ValueError, match="not 0"):
        plot_adjacency_grid({})
    with pytest.raises(ValueError, match="not 121"):
        plot_adjacency_grid(dict.fromkeys(range(121), history[0]))
    matplotlib.pyplot.close("all")
