"""Work stays on the model's device. The meta device holds no data, so any look at a result would raise."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import backend_registration

from netinterp_captum import GraphCommunities, LayerConceptGraph
from netinterp_captum.base.rows import Rows
from netinterp_captum.dictionary.pursuit import pursuit_in_torch
from netinterp_captum.discovery.activations import Activations
from tests.zoo import build

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_work_on_each_batch_never_reads_from_the_device(network):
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


@pytest.mark.parametrize("device", ["simulated", "cuda", "mps"])
def test_a_default_fit_and_its_codes_ledgers_edits_and_erasure_on_a_device(device):
    is_available = {
        "simulated": hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
    }
    if not is_available[device]:
        pytest.skip(f"this PyTorch has no {device} device")
    command = [sys.executable, "-m", "tests.devices_worker", device]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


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
