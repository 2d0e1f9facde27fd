"""Several layers, checkpoints and several ranks all give the plain fit."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from netinterp_captum import GraphCommunities, LayerConceptGraph, Site, fit_layers
from netinterp_captum.fitting import pipeline, placement
from tests.fitting.ranks_worker import problem
from tests.zoo import build


def assert_same(units, expected):
    np.testing.assert_allclose(units.graph.adjacency.toarray(), expected.graph.adjacency.toarray(), atol=1e-3)
    assert units.membership.tolist() == expected.membership.tolist()
    torch.testing.assert_close(units.directions, expected.directions, atol=5e-3, rtol=0)
    torch.testing.assert_close(
        units.dictionary.directions(), expected.dictionary.directions(), atol=5e-3, rtol=0
    )
    for latent in range(units.dictionary.n_latents):
        best = (
            fit.latent_examples.of(latent)[["example", "position"]][:1].tolist() for fit in (units, expected)
        )
        assert next(best) == next(best)
    for unit, other in zip(units, expected, strict=True):
        assert (unit.name, unit.label_counts) == (other.name, other.label_counts)
        assert unit.latents.tolist() == other.latents.tolist()
        for one, two in zip(unit.prototypes, other.prototypes, strict=True):
            assert (one.index, one.position, one.label) == (two.index, two.position, two.label)
            assert torch.equal(torch.as_tensor(one.example), torch.as_tensor(two.example))
            np.testing.assert_allclose(one.profile, two.profile, atol=1e-3)


def counting(module):
    rows = []
    module.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    return rows


def test_one_pass_serves_all_layers_and_stops_at_the_last(monkeypatch):
    # What units promote takes a few prototypes through the whole model, and fewer where units share them.
    monkeypatch.setattr(pipeline, "with_promotions", lambda units, *_: units)
    # So does the measure of recovery, with the held-out examples.
    monkeypatch.setattr(pipeline, "discover", lambda summary, *_: (summary.units(summary.discovery), None))
    # Pictures, as these inputs count, all go on to the output, since their latents are named by the predictions.
    monkeypatch.setattr(placement, "is_named_by_classes", lambda *_: False)
    case = build("residual-call0")
    sites, inputs = ["first", Site("relu", call=0), "second"], case.inputs[0]
    alone = [LayerConceptGraph(case.model, site).fit(inputs) for site in sites]
    started, finished = counting(case.model), counting(case.model.head)
    fit_layers(case.model, sites, inputs[:40])
    probes = sum(started) - 40  # Learning the layout costs the same whatever the data's size.
    started.clear()
    together = fit_layers(case.model, sites, inputs)
    assert sum(started) == probes + len(inputs)
    assert max(finished) <= 3  # Only probes reach the head.
    for one, other in zip(together, alone, strict=True):
        assert_same(one.units, other.units)


def test_an_interrupted_fit_resumes(tmp_path):
    model, inputs, labels = problem()
    expected, path = LayerConceptGraph(model, "1").fit(inputs, labels), tmp_path / "moments"
    rows = counting(model)

    def interrupt(*_):
        if sum(rows) > 100:
            raise KeyboardInterrupt

    with model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        LayerConceptGraph(model, "1").fit(inputs, labels, checkpoint=path, checkpoint_every=0)
    for layer, data, discovery in [
        ("0", inputs, None),
        ("1", -inputs, None),
        ("1", inputs, GraphCommunities.paper()),
    ]:
        with pytest.raises(ValueError, match="not a checkpoint of this fit"):
            LayerConceptGraph(model, layer, discovery=discovery).fit(data, checkpoint=path)
    assert 0 < len(load_file(path)["done"]) < len(inputs)

    resumed = LayerConceptGraph(model, "1").fit(inputs, labels, checkpoint=path, batch_size=7)
    assert resumed.fitted.n_rows == expected.fitted.n_rows
    assert_same(resumed.units, expected.units)
    assert not path.exists()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Three ranks over gloo on loopback go through every scenario of tests/fitting/ranks_worker.py."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    worker = Path(__file__).with_name("ranks_worker.py")
    ranks = [
        subprocess.Popen([sys.executable, worker, str(rank), folder], env=os.environ | loopback)
        for rank in range(3)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 9, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return lambda name: [pickle.loads(file.read_bytes()) for file in sorted(folder.glob(f"{name}-*"))]


@pytest.mark.parametrize("scenario", ["uneven", "empty", "sampler"])
def test_ranks_give_the_fit_of_one_process(outcomes, scenario):
    model, inputs, labels = problem()
    expected, results = LayerConceptGraph(model, "1").fit(inputs, labels).units, outcomes(scenario)
    assert len(results) == 3
    for units in results:
        assert_same(units, expected)
        assert torch.equal(units.scorer.weights, results[0].scorer.weights)


def test_an_error_on_one_rank_is_raised_on_all(outcomes):
    assert all("Example 150 gives NaN" in message for message in outcomes("broken"))
    assert ["Rank 2 failed" in message for message in outcomes("broken")] == [True, True, False]


def test_a_dead_rank_is_an_error_on_the_others(outcomes):
    assert ["lost another rank" in message for message in outcomes("killed")] == [True, True]


def test_distributed_needs_a_process_group(network):
    with pytest.raises(RuntimeError, match="init_process_group"):
        LayerConceptGraph(network[0], "1").fit(network[1], distributed=True)
