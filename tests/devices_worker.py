"""Compares the main calls on a device with the CPU: ``python -m tests.devices_worker cuda``, or mps or simulated."""

import copy
import sys
import tempfile
import warnings

import torch
from torch import nn

from netinterp_captum import LayerConceptGraph, erase, intervene

WIDTH = 40
MARK = torch.eye(5)[0]  # No ordinary example has it.


class Spread(nn.Module):
    """A classifier of sequences, each of whose parts may lie on a device of its own."""

    def __init__(self, threshold):
        super().__init__()
        self.stem, self.head = nn.Linear(5, 8), nn.Linear(WIDTH, 3)
        self.hidden = nn.Sequential(nn.Linear(8, WIDTH), nn.ReLU())
        nn.init.constant_(self.hidden[0].bias, -threshold)

    def forward(self, steps):
        rows = self.hidden(self.stem(steps).to(self.hidden[0].weight.device))
        return self.head(rows.mean(1).to(self.head.weight.device))


def outputs(model, inputs):
    with torch.no_grad():
        return model(inputs.to(model.stem.weight)).float().cpu()


def results(concepts, inputs):
    with intervene(concepts, remove=[0], steer={1: 0.5}):
        edited = outputs(concepts.forward_func, inputs)
    shares = [ledger.shares.tolist() for ledger in concepts.explain(inputs[:3], 0)]
    return {"codes": concepts.codes(inputs).float().cpu(), "ledgers": torch.tensor(shares), "edits": edited}


def check(device, parts, dtype, threshold, fetched):
    """With these parts on the device. A high ``threshold`` makes the layer sparse, and a low one linear."""
    torch.manual_seed(0)
    plain, inputs = Spread(threshold).eval(), torch.randn(200, 4, 5) * (1 - MARK)
    model = copy.deepcopy(plain).to(dtype)
    for part in parts:
        getattr(model, part).to(device)

    fetched.clear()
    concepts = LayerConceptGraph(model, "hidden").fit(inputs)
    assert not [shape for shape in fetched if shape[-1:] == (WIDTH,) and shape[0] > 4 * WIDTH], (
        "rows were fetched"
    )
    assert concepts.codes(inputs[:2]).device.type == torch.device(device).type
    assert (
        concepts.recovery.recovered > LayerConceptGraph(plain, "hidden").fit(inputs).recovery.recovered - 0.1
    )

    with tempfile.TemporaryDirectory() as folder:
        concepts.save(f"{folder}/fit")
        on_cpu = LayerConceptGraph.load(f"{folder}/fit", plain)
    expected, tolerance = results(on_cpu, inputs[:20]), 0.05 if dtype == torch.float32 else 0.25
    for name, found in results(concepts, inputs[:20]).items():
        assert (found - expected[name]).norm() <= tolerance * expected[name].norm(), name
    return concepts, inputs


def check_erasure(concepts, inputs):
    model = concepts.forward_func
    mine = concepts.define("marked", inputs[:60] + MARK, inputs[:60])
    erased = erase(mine, [len(concepts.units)], inputs)
    assert [(x.device, x.dtype) for x in erased.parameters()] == [
        (x.device, x.dtype) for x in model.parameters()
    ]
    before, after = ((outputs(x, inputs + MARK) - outputs(x, inputs)).mean(0) for x in (model, erased))
    assert (after - after.mean()).norm() < 0.5 * (before - before.mean()).norm(), "erasure"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    device, fetched = sys.argv[1], []
    if device == "simulated":
        from . import simulated_device

        device, fetched = simulated_device.start(), simulated_device.fetched
    check(device, ["stem", "hidden"], torch.bfloat16, 0.35, fetched)
    check_erasure(*check(device, ["hidden", "head"], torch.float32, -2.0, fetched))
