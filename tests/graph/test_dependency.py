from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.stats import norm
from sklearn.linear_model import Lasso

from netinterp_captum.graph import DependencyGraph, Moments, learn_graph, synthetic_graph


@pytest.mark.parametrize(("n_samples", "min_recall"), [(600, 0.85), (1600, 0.99)])
def test_recovers_the_papers_synthetic_graph(n_samples, min_recall):
    samples, truth = synthetic_graph(n_samples)
    found = learn_graph(Moments().update(samples)).adjacency
    hits = found.multiply(truth).nnz
    assert hits / found.nnz >= 0.995
    assert hits / truth.nnz >= min_recall


def test_synthetic_samples_have_the_stated_precision_matrix():
    samples, truth = synthetic_graph(100_000, 20, seed=1)
    precision = np.linalg.inv(np.cov(samples.T))
    scale = np.sqrt(np.diag(precision))
    np.testing.assert_allclose(precision / np.outer(scale, scale), np.eye(20) + 0.245 * truth, atol=0.015)
    np.testing.assert_allclose(samples.std(0), 1, atol=0.01)
    assert truth.sum(1).max() == 4


def test_alpha_bounds_false_joins_on_noise():
    trials = np.random.default_rng(0).normal(size=(200, 200, 30))
    assert np.mean([learn_graph(Moments().update(rows), alpha=0.05).n_edges > 0 for rows in trials]) <= 0.05


def test_unscaled_neurons_use_their_own_deviation():
    rows = synthetic_graph(2000, 12)[0] * np.linspace(1, 4, 12)
    graph = learn_graph(Moments().update(rows), standardize=False)
    np.testing.assert_allclose(graph.penalty, rows.std(0) * norm.isf(0.05 / 288) / 2000**0.5)
    for node in range(12):
        lasso = Lasso(alpha=graph.penalty[node], tol=1e-10).fit(np.delete(rows, node, 1), rows[:, node])
        np.testing.assert_allclose(
            graph.coefficients.toarray()[node], np.insert(lasso.coef_, node, 0), atol=1e-4
        )


@pytest.mark.parametrize("standardize", [True, False])
def test_dead_constant_and_duplicate_neurons_with_few_rows(standardize):
    rows = np.random.default_rng(0).normal(size=(40, 100))
    rows[:, 0], rows[:, 1], rows[:, 2] = 0, 7.1, rows[:, 3]
    graph = learn_graph(Moments().update(rows), standardize=standardize)
    assert graph.adjacency[[0, 1]].nnz == 0 and graph.adjacency[2, 3] > 0
    assert graph.residuals.max() <= 1e-5
    assert learn_graph(Moments().update(np.ones((5, 3))), standardize=standardize).n_edges == 0


def test_min_penalty_is_a_floor():
    moments = Moments().update(synthetic_graph(2000, 30)[0])
    plain, floored = learn_graph(moments), learn_graph(moments, min_penalty=0.25)
    assert (floored.penalty == 0.25).all() and floored.n_edges < plain.n_edges
    np.testing.assert_array_equal(learn_graph(moments, min_penalty=0.01).penalty, plain.penalty)
    with pytest.raises(ValueError, match="min_penalty"):
        learn_graph(moments, min_penalty=np.nan)


def test_rules():
    graph = DependencyGraph(csr_array([[0, -0.5, 0.2], [0.3, 0, 0], [0, 0, 0]]), np.ones(3), np.zeros(3))
    assert graph.adjacency.toarray().tolist() == [[0, 0.5, 0.2], [0.5, 0, 0], [0.2, 0, 0]]
    assert (graph.n_edges, graph.density) == (2, 2 / 3)
    both = replace(graph, rule="and")
    assert both.adjacency.toarray().tolist() == [[0, 0.3, 0], [0.3, 0, 0], [0, 0, 0]] and both.n_edges == 1
    with pytest.raises(ValueError, match="'or', 'and'"):
        replace(graph, rule="xor")


def test_modularity_and_export_agree_with_networkx(tmp_path):
    graph = learn_graph(Moments().update(synthetic_graph(2000, 30)[0]))
    with pytest.raises(ValueError, match="no communities"):
        _ = graph.modularity
    labels = np.arange(30) % 4 - 1
    graph = replace(graph, communities=labels)
    graph.to_graphml(tmp_path / "graph.graphml")
    read = nx.read_graphml(tmp_path / "graph.graphml", node_type=int)
    assert [read.nodes[node]["unit"] for node in range(30)] == labels.tolist()
    groups = [set(np.flatnonzero(labels == unit)) for unit in range(3)] + [{i} for i in range(0, 30, 4)]
    assert graph.modularity == pytest.approx(nx.community.modularity(read, groups))
    assert replace(graph, coefficients=csr_array((30, 30))).modularity == 0.0


@pytest.mark.parametrize("name", ["graph.graphml", "graph.graphml.gz", "graph.graphml.bz2"])
def test_graphml_replaces_a_file_only_when_it_is_whole(tmp_path, monkeypatch, name):
    graph = learn_graph(Moments().update(synthetic_graph(500, 10)[0]))
    graph.to_graphml(tmp_path / name)
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learn_graph(Moments().update(np.eye(3))).to_graphml(tmp_path / name)
    assert nx.read_graphml(tmp_path / name).number_of_edges() == graph.n_edges > 0
    assert [path.name for path in tmp_path.iterdir()] == [name]
