import subprocess
import sys
from dataclasses import replace
from statistics import NormalDist

import community as community_louvain
import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso
from sklearn.metrics import adjusted_rand_score

from netinterp_captum import SVD, GraphCommunities, find_units
from netinterp_captum.base.rows import Rows
from netinterp_captum.discovery.activations import Activations
from netinterp_captum.discovery.opening import OpenedCommunity
from netinterp_captum.evaluation.probing import probe_units
from netinterp_captum.evaluation.stability import unit_redundancy, unit_stability


def open_unit(units, index, activations, discovery, n_units=None):
    return OpenedCommunity.of(units, index, discovery, n_units).discover(activations)


def planted(sizes, n_rows=2000, noise=0.7, shared=0.0, sparse=False, seed=0):
    """Rows in which each group of neurons follows one signal, three in ten of them upside down."""
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.arange(len(sizes)), sizes)
    signals = rng.normal(size=(n_rows, len(sizes)))
    if sparse:
        signals = 2 * rng.exponential(size=signals.shape) * (rng.random(signals.shape) < 0.15)
    signals = np.sqrt(1 - shared) * signals + np.sqrt(shared) * rng.normal(size=(n_rows, 1))
    gains = rng.uniform(0.6, 1.4, len(truth)) * np.where(rng.random(len(truth)) < 0.3, -1, 1)
    return signals[:, truth] * gains + noise * rng.normal(size=(n_rows, len(truth))), truth, signals


def superposed(n_rows=4000, width=256, n_kinds=20, seed=0):
    """Rows of several kinds, where every neuron serves a few kinds, as in a real layer."""
    patterns = np.random.default_rng(0).normal(size=(n_kinds, width))
    rng = np.random.default_rng(seed + 1)
    kinds = rng.integers(n_kinds, size=n_rows)
    rows = (patterns[kinds] + rng.normal(size=(n_rows, width)) - 1).clip(min=0)
    return rows * np.exp(rng.normal(size=(n_rows, 1))), kinds


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([4, 4], {"n_rows": 200}),
        ([10] * 6, {}),
        ([100] * 3, {}),
        ([200, 40, 20, 10, 5, 5], {}),
        ([20] * 12, {"noise": 1.5}),
        ([20] * 12, {"shared": 0.5}),
        ([5] * 80, {"shared": 0.2}),
        ([30] * 10, {"n_rows": 150, "noise": 0.5}),
        ([12] * 8, {"sparse": True}),
    ],
)
def test_recovers_planted_groups_and_their_signals(sizes, options):
    rows, truth, signals = planted(sizes, **options)
    units = find_units(rows)
    assert adjusted_rand_score(truth, units.membership) >= 0.95
    assert unit_stability(signals, units.transform(rows)).mean() > 0.85


@pytest.mark.parametrize("size", [8, 64])
def test_ignores_the_scales_of_neurons_and_leaves_out_constant_ones(size):
    rows, truth, _ = planted([size] * 5)
    rows = np.c_[rows * np.geomspace(0.3, 3, len(truth)), np.full((len(rows), 3), [0.0, 2.0, -1.0])]
    membership = find_units(rows).membership
    assert adjusted_rand_score(truth, membership[:-3]) >= 0.95
    assert membership[-3:].tolist() == [-1, -1, -1]


def test_a_sparse_signal_scores_high_where_it_is_present():
    rows, truth, signals = planted([6] * 4, sparse=True)
    units = find_units(-rows)
    for unit, scores in zip(units, units.transform(-rows).T, strict=True):
        assert np.corrcoef(scores, signals[:, truth[unit.neurons[0]]])[0, 1] > 0.9


def test_separates_superposed_kinds_of_rows_far_better_than_svd():
    (rows, _), (other, _), (fresh, kinds) = (superposed(seed=seed) for seed in range(3))
    units = find_units(rows)
    scores = units.transform(fresh)
    rival = find_units(rows, SVD(len(units), unit_rows=True)).transform(fresh)
    assert probe_units(scores, kinds).f1.mean() > 0.95 > probe_units(rival, kinds).f1.mean() + 0.2
    assert unit_stability(scores, find_units(other).transform(fresh)).mean() > 0.8
    fitted = units.transform(rows)
    assert np.allclose(fitted.mean(axis=0), 0, atol=1e-3) and np.allclose(fitted.std(axis=0), 1, atol=1e-3)


def test_a_units_neurons_follow_its_score_and_share_edges():
    rows, _ = superposed()
    units = find_units(rows)
    scores, rows = units.transform(rows), rows / np.linalg.norm(rows, axis=1, keepdims=True)
    for unit in units:
        assert len(unit.neurons) >= 2
        assert abs(np.corrcoef(scores[:, unit.index], rows[:, unit.neurons].mean(axis=1))[0, 1]) > 0.4
    assert units.graph.modularity > 0.25


def test_many_copies_of_one_row_get_one_unit():
    rows, _ = superposed(3000)
    rows[::5] = 20 * rows[0]
    redundancy = {
        n: unit_redundancy(find_units(rows, GraphCommunities(n)).transform(rows)) for n in (None, 24)
    }
    assert redundancy[None].max() < 0.995 < redundancy[24].max()
    assert len(redundancy[None]) < len(redundancy[24]) == 24


@pytest.mark.parametrize("n_units", [1, 5, 17, 40])
@pytest.mark.parametrize("discovery", [GraphCommunities, GraphCommunities.paper])
def test_n_units_is_met(discovery, n_units):
    assert len(find_units(superposed(1000, 128)[0], discovery(n_units=n_units))) == n_units


def test_too_many_units_warns_and_gives_what_there_is():
    with pytest.warns(UserWarning, match="only [3-6] units, not 500"):
        assert 3 <= len(find_units(planted([4] * 3)[0], GraphCommunities(500))) <= 6


def test_the_papers_method_equals_its_statement():
    rows, _, _ = planted([5, 4, 3], n_rows=500, shared=0.4)
    n, p = rows.shape
    penalty = -NormalDist().inv_cdf(0.05 / (2 * p**2)) / np.sqrt(n)
    scaled = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    fits = [Lasso(penalty, tol=1e-10).fit(np.delete(scaled, i, 1), scaled[:, i]) for i in range(p)]
    sizes = np.abs([np.insert(fit.coef_, i, 0) for i, fit in enumerate(fits)])
    network = nx.from_numpy_array(np.maximum(sizes, sizes.T))
    expected = community_louvain.best_partition(network, random_state=0)

    units = find_units(rows, GraphCommunities.paper())
    assert np.allclose(units.graph.adjacency.toarray(), np.maximum(sizes, sizes.T), atol=1e-3)
    assert adjusted_rand_score([expected[i] for i in range(p)], units.membership) == 1
    for unit, scores in zip(units, units.transform(rows).T, strict=True):
        contrast = rows[:, unit.neurons].mean(axis=1) - np.delete(rows, unit.neurons, 1).mean(axis=1)
        assert np.allclose(scores, contrast, atol=1e-5)

    both = find_units(rows, GraphCommunities.paper(rule="and", partition="components"))
    assert np.allclose(both.graph.adjacency.toarray(), np.minimum(sizes, sizes.T), atol=1e-3)
    components = nx.connected_components(nx.from_numpy_array(np.minimum(sizes, sizes.T)))
    assert {frozenset(unit.neurons.tolist()) for unit in both} == set(map(frozenset, components))


@pytest.mark.parametrize("discovery", [GraphCommunities(), GraphCommunities(4), GraphCommunities.paper()])
@pytest.mark.parametrize("width", [1, 8, 300])
def test_independent_neurons_give_a_warning_and_a_usable_empty_result(discovery, width):
    rows = np.random.default_rng(0).normal(3, size=(400, width))
    with pytest.warns(UserWarning, match="no edges.*choose another layer"):
        units = find_units(rows, discovery)
    assert units.transform(rows).shape == (400, 0)
    assert (units.membership == -1).all()


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("width", [48, 256])
def test_the_scale_of_the_activations_does_not_matter(width, scale):
    rows, _ = superposed(1000, width, 8)
    expected = find_units(rows).transform(rows)
    assert unit_stability(expected, find_units(rows * scale).transform(rows * scale)).min() > 0.99
    errors = []
    for factor in (1, scale):
        dictionary = find_units(rows * factor, GraphCommunities(n_latents=0)).dictionary
        rebuilt = dictionary.reconstruction(torch.tensor(rows * factor).float()).double().numpy() / factor
        errors.append(np.square(rebuilt - rows).mean() / rows.var(0).mean())
    assert errors[1] == pytest.approx(errors[0], abs=0.1)


@pytest.mark.parametrize("n_rows", [30, 60])
def test_tens_of_rows_with_duplicate_neurons(n_rows):
    rows = np.random.default_rng(0).normal(size=(n_rows, 100)).repeat(3, axis=1)
    units = find_units(rows)
    assert adjusted_rand_score(np.arange(300) // 3, units.membership) > 0.9
    assert np.isfinite(units.transform(rows)).all()


def test_another_process_finds_the_same_units(tmp_path):
    rows, _ = superposed(1500)
    np.save(tmp_path / "rows.npy", rows)
    code = (
        "import sys, numpy as np; from netinterp_captum import find_units; "
        "units = find_units(np.load(sys.argv[1] + '/rows.npy')); "
        "np.savez(sys.argv[1] + '/units.npz', units.membership, units.scorer.weights)"
    )
    subprocess.run([sys.executable, "-c", code, str(tmp_path)], check=True)
    units, there = find_units(rows), np.load(tmp_path / "units.npz")
    assert np.array_equal(units.membership, there["arr_0"])
    assert np.array_equal(units.scorer.weights, there["arr_1"])


@pytest.mark.parametrize(
    "options",
    [
        {"n_units": 0},
        {"n_units": 2.5},
        {"alpha": 1.5},
        {"min_penalty": -1},
        {"rule": "xor"},
        {"partition": "spectral"},
        {"resolution": 0},
        {"n_units": 3, "resolution": 2},
        {"seed": -1},
    ],
)
def test_bad_settings_are_refused_before_any_work(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GraphCommunities(**options)


def summarised(rows, discovery):
    activations = Activations(discovery)
    activations.add(Rows.one_each(np.arange(len(rows)), torch.tensor(rows, dtype=torch.float32)))
    return activations, activations.units(discovery)


@pytest.mark.parametrize("discovery", [GraphCommunities(2), GraphCommunities.paper(n_units=2)])
def test_a_coarse_unit_opens_into_its_planted_parts(discovery):
    halves = [planted([8] * 3, shared=0.6, seed=seed) for seed in range(2)]
    activations, coarse = summarised(np.hstack([rows for rows, _, _ in halves]), discovery)
    assert coarse[1].neurons.tolist() == list(range(24, 48))
    finer = open_unit(coarse, 1, activations, discovery, 3)
    assert (finer.membership[:24] == -1).all()
    assert adjusted_rand_score(halves[1][1], finer.membership[24:]) == 1


def test_the_parts_of_a_unit_tell_its_rows_apart():
    rng = np.random.default_rng(0)
    patterns = rng.normal(size=(4, 256)).repeat(3, axis=0) + 0.8 * rng.normal(size=(12, 256))
    kinds = rng.integers(12, size=6000)
    rows = (patterns[kinds] + rng.normal(size=(6000, 256)) - 1).clip(min=0)
    discovery = GraphCommunities(4)
    activations, coarse = summarised(rows, discovery)
    finer = open_unit(coarse, 0, activations, discovery, 3)
    family = np.bincount(kinds[coarse.transform(rows)[:, 0].argsort()[-100:]] // 3).argmax()
    found = probe_units(finer.transform(rows), kinds).f1.loc[3 * family : 3 * family + 2]
    assert found.min() > 0.9
    assert set(np.flatnonzero(finer.membership >= 0)) <= set(coarse[0].neurons)


def test_what_cannot_be_opened_says_why():
    activations, units = summarised(planted([2, 2])[0], GraphCommunities())
    with pytest.raises(ValueError, match="too few to divide"):
        open_unit(units, 0, activations, GraphCommunities())
    with pytest.raises(TypeError, match="refit"):
        open_unit(replace(units, graph=None), 0, activations, SVD(2))


def test_the_callers_autocast_does_not_change_the_units():
    rows, _ = superposed()
    plain = find_units(rows, GraphCommunities())
    with torch.autocast("cpu"):
        cast = find_units(rows, GraphCommunities())
    assert np.array_equal(cast.membership, plain.membership)
    torch.testing.assert_close(cast.scorer.weights, plain.scorer.weights)
