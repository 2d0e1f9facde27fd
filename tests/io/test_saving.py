"""Saved fits come back whole, and bad files are refused by name."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.cluster import KMeans
from torch import nn

from netinterp_captum import SVD, Decomposition, LayerConceptGraph, Modality, evaluate, write_report
from netinterp_captum.io.container import Packer
from tests.zoo import build


@pytest.fixture
def saved(concepts, tmp_path):
    concepts.rename({0: "étoile ⭐"}).save(tmp_path / "fit.safetensors")
    return tmp_path / "fit.safetensors"


def assert_same(one, other, inputs):
    assert (one.graph.coefficients != other.graph.coefficients).nnz == 0
    assert one.graph.modularity == other.graph.modularity
    for a, b in zip(one.units, other.units, strict=True):
        assert a.prototypes == b.prototypes
        np.testing.assert_equal(
            dataclasses.asdict(a) | {"prototypes": 0, "quantiles": a.quantiles},
            dataclasses.asdict(b) | {"prototypes": 0, "quantiles": b.quantiles},
        )
        for x, y in zip(a.prototypes, b.prototypes, strict=True):
            torch.testing.assert_close(x.example, y.example, rtol=0, atol=0)
            np.testing.assert_equal(x.profile, y.profile)
    assert torch.equal(one.transform(inputs), other.transform(inputs))
    assert torch.equal(one.codes(inputs), other.codes(inputs))


@pytest.mark.parametrize(
    "name", ["conv2d", "LSTM-packed", "LSTM-final-state", "residual-call1", "bfloat16", "compiled"]
)
def test_round_trip(name, tmp_path, recwarn):
    case = build(name)
    concepts = LayerConceptGraph(case.model, case.layer).fit(case.inputs, torch.arange(96) % 3)
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", case.model)
    assert_same(concepts, loaded, case.inputs)
    assert loaded.discovery == concepts.discovery
    assert not [
        warning
        for warning in recwarn
        if "netinterp" in str(warning.message) or "weights" in str(warning.message)
    ]


def test_a_new_process_gets_the_same_results_and_the_same_fit(concepts, network, saved, tmp_path):
    model, inputs, _ = network
    torch.save((model, inputs), tmp_path / "model.pt")
    script = """
import torch, warnings
from netinterp_captum import LayerConceptGraph
warnings.simplefilter("error", UserWarning)
model, x = torch.load("model.pt", weights_only=False)
c = LayerConceptGraph.load("fit.safetensors", model)
fresh = LayerConceptGraph(model, "1").fit(x)
torch.save([c.transform(x), c.attribute(x, target=1), repr(c.units[0].prototypes), fresh.transform(x)], "out.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    scores, shares, prototypes, fresh = torch.load(tmp_path / "out.pt")
    assert torch.equal(scores, concepts.transform(inputs))
    assert torch.equal(shares, concepts.attribute(inputs, target=1))
    assert prototypes == repr(concepts.units[0].prototypes)
    assert torch.equal(fresh, LayerConceptGraph(model, "1").fit(inputs).transform(inputs))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and file size limits")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_save_killed_midway_leaves_the_earlier_file(concepts, saved):
    import os
    import resource
    import signal

    before = saved.read_bytes()
    child = os.fork()
    if child == 0:  # The kernel kills it when it has written half of the file.
        try:
            torch.set_num_threads(1)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
            concepts.rename({0: "other"}).save(saved)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert saved.read_bytes() == before


def test_refusals(network, saved, tmp_path):
    model, bad = network[0], tmp_path / "bad"
    with pytest.raises(ValueError, match=r"width of 24 neurons.*has 16"):
        LayerConceptGraph.load(saved, nn.Sequential(nn.Linear(4, 16), nn.ReLU()))
    with pytest.raises(ValueError, match="does not run on the inputs"):
        LayerConceptGraph.load(saved, nn.Sequential(nn.Linear(5, 24), nn.ReLU()))
    for length in (0, 100, saved.stat().st_size - 1):
        bad.write_bytes(saved.read_bytes()[:length])
        with pytest.raises(ValueError, match="bad is truncated"):
            LayerConceptGraph.load(bad, model)
    save_file(load_file(saved), bad, {"format": "netinterp_captum", "format_version": "99"})
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        LayerConceptGraph.load(bad, model)
    save_file(model.state_dict(), bad)
    with pytest.raises(ValueError, match="not a fit"):
        LayerConceptGraph.load(bad, model)


def test_code_is_passed_again(network, tmp_path):
    model, inputs, _ = network
    path, mask = tmp_path / "fit", lambda x: x[:, 0] > -1
    discovery = Decomposition(KMeans(3))
    concepts = LayerConceptGraph(lambda x: model(x), model[1], mask=mask, discovery=discovery).fit(inputs)
    concepts.save(path)
    with pytest.raises(ValueError, match="Pass layer="):
        LayerConceptGraph.load(path, model)
    with pytest.raises(ValueError, match="mask="):
        LayerConceptGraph.load(path, model, layer="1")
    loaded = LayerConceptGraph.load(path, model, layer="1", mask=mask)
    assert_same(concepts, loaded, inputs)
    with pytest.raises(RuntimeError, match=r"KMeans.*Set \.discovery"):
        loaded.fit(inputs)


@dataclasses.dataclass(frozen=True)
class LeadingDirections:
    count: int
    scales_rows: bool = False

    def prepare(self, rows):
        return SVD(self.count, self.scales_rows).prepare(rows)

    def discover(self, activations):
        return SVD(self.count, self.scales_rows).discover(activations)


def test_a_discovery_of_ones_own_comes_back_with_its_settings(network, tmp_path, monkeypatch):
    model, inputs, _ = network
    concepts = LayerConceptGraph(model, "1", discovery=LeadingDirections(3, True)).fit(inputs)
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model)
    assert loaded.discovery == LeadingDirections(3, True)
    assert_same(concepts, loaded.fit(inputs), inputs)

    monkeypatch.delattr(sys.modules[__name__], "LeadingDirections")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model)
    assert_same(concepts, loaded, inputs)
    with pytest.raises(RuntimeError, match=r"LeadingDirections\(count=3.*Set \.discovery"):
        loaded.fit(inputs)


def test_examples_that_need_pickle_are_left_out_with_a_warning(network, tmp_path):
    model, inputs, _ = network

    class ByComplexNumber(Modality):
        def encode(self, examples):
            return inputs[[int(example.real) for example in examples]]

    concepts = LayerConceptGraph(model, "1", modality=ByComplexNumber(), discovery=SVD(2))
    with pytest.warns(UserWarning, match="type complex"):
        concepts.fit([complex(i) for i in range(300)]).save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model, modality=ByComplexNumber())
    assert loaded.units[0].prototypes == concepts.units[0].prototypes


def test_packing_keeps_types():
    picture = Image.effect_mandelbrot((9, 7), (-2, -1, 1, 1), 20)
    value = {("a", 1): [None, True, float("inf"), Path("x/y.png"), picture], 0.5: {"tuple": ("\ud800", 2)}}
    packer = Packer()
    unpacked = packer.unpack(packer.pack(value))
    assert unpacked["a", 1].pop().tobytes() == value["a", 1].pop().tobytes()
    assert unpacked == value


def test_graphml(concepts, tmp_path):
    concepts.graph.to_graphml(tmp_path / "graph.graphml")
    graph = nx.read_graphml(tmp_path / "graph.graphml", node_type=int)
    assert [graph.nodes[neuron]["unit"] for neuron in range(24)] == concepts.units.membership.tolist()
    np.testing.assert_allclose(nx.to_numpy_array(graph, range(24)), concepts.graph.adjacency.toarray())


def test_a_fit_may_have_no_graph(network, tmp_path):
    model, inputs, labels = network
    with_one, concepts = (
        LayerConceptGraph(model, "1", discovery=SVD(3, graph=graph)).fit(inputs, labels)
        for graph in (True, False)
    )
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model)
    assert loaded.units.graph is None and with_one.graph.n_edges > 0
    assert torch.equal(loaded.attribute(inputs, target=0), with_one.attribute(inputs, target=0))
    assert "modularity" not in write_report(loaded, tmp_path / "report.html").read_text(encoding="utf-8")
    assert evaluate(concepts).attrs == evaluate(with_one).attrs
    with pytest.raises(ValueError, match="no graph"):
        _ = loaded.graph


@pytest.mark.parametrize("from_the_end", [1, 700, 5000])
def test_one_changed_bit_is_noticed(saved, network, from_the_end):
    content = bytearray(saved.read_bytes())
    content[-from_the_end] ^= 1
    saved.write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        LayerConceptGraph.load(saved, network[0])
