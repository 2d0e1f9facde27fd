"""Work stays on the model's device. The meta device holds no data, so any look at a result would raise."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from netinterp_captum import GraphCommunities, LayerConceptGraph
from netinterp_captum.base.rows import Rows
from netinterp_captum.dictionary.pursuit import pursuit_in_torch
from netinterp_captum.discovery.activations import Activations
from netinterp_captum.discovery.dictionary_learning.growth import learn_dictionary
from tests.zoo import build

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_work_on_each_batch_never_reads_from_the_device(network, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # The meta device has none.
    units = LayerConceptGraph(network[0], "1").fit(network[1]).units
    summary = Activations(GraphCommunities())
    for examples in np.arange(5000).reshape(-1, 100):
        rows = Rows.gather(
            examples, torch.empty(100, 3, 24, device="meta"), np.tile([True, True, False], (100, 1))
        )
        summary.add(rows)
        rows.map(units.transform).peaks()
    assert summary.moments.count == 10_000 and summary.sample(5).is_meta


def test_the_pursuit_never_reads_from_the_device():
    chosen = pursuit_in_torch(torch.empty(50, 50, device="meta"), torch.empty(7, 50, device="meta"), 4)
    assert chosen.is_meta and chosen.shape == (7, 4)


def test_a_dictionary_keeps_growing_after_a_smaller_one_has_moved_to_the_model_s_device(network):
    fit = LayerConceptGraph(network[0], "1").fit(network[1]).fitted

    def recovered(dictionary):
        return dictionary.to("meta").n_latents / 100

    fit.activations.recovered, fit.activations.dictionary_size = recovered, None
    learned = learn_dictionary(fit.activations, fit.units.scorer, fit.units.membership, None, None)
    assert learned.dictionary.n_latents > len(fit.units) and learned.directions.isfinite().all()


@needs_cuda
def test_cuda_gives_the_cpu_s_codes_and_ledgers(network, tmp_path):
    model, inputs, _ = network
    on_gpu = LayerConceptGraph(model.cuda(), "1").fit(inputs)
    codes, shares = on_gpu.codes(inputs, of="latents"), on_gpu.explain(inputs[:1])[0].shares
    assert codes.is_cuda and on_gpu.recovery.recovered > 0.9
    on_gpu.save(tmp_path / "fit")
    on_cpu = LayerConceptGraph.load(tmp_path / "fit", model.cpu())
    differences = (codes.cpu() - on_cpu.codes(inputs, of="latents")).to_dense().abs().amax(1)
    assert (differences < 0.01).float().mean() > 0.95  # Rounding may tip a near tie between two latents.
    np.testing.assert_allclose(on_cpu.explain(inputs[:1])[0].shares, shares, atol=0.01)


@needs_cuda
@pytest.mark.parametrize("name", ["mlp", "conv2d", "LSTM-time-first", "encoder-batch-first"])
def test_cuda_agrees_with_the_cpu(name, tmp_path):
    case = build(name)
    options = {"discovery": GraphCommunities.paper()}
    on_cpu = LayerConceptGraph(case.model, case.layer, **options).fit(case.inputs)
    methods = ("gradient", "conductance", "ablation")
    expected = [on_cpu.attribute(case.inputs, target=1, method=method)[0] for method in methods]
    on_cpu.save(tmp_path / "fit")
    on_gpu = LayerConceptGraph(case.model.cuda(), case.layer, **options).fit(case.inputs)
    np.testing.assert_allclose(on_gpu.graph.adjacency.toarray(), on_cpu.graph.adjacency.toarray(), atol=0.02)
    loaded = LayerConceptGraph.load(tmp_path / "fit", case.model)
    assert loaded.transform(case.inputs).is_cuda
    actual = [loaded.attribute(case.inputs, target=1, method=method)[0].cpu() for method in methods]
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0.01)


@needs_cuda
def test_cuda_is_not_waited_for_at_each_batch(network):
    model, inputs, _ = network

    def waits(batch_size):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                LayerConceptGraph(model.cuda(), "1").fit(inputs, batch_size=batch_size)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert waits(2) - waits(300) < 30
