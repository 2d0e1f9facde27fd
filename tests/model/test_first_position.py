"""Positions that the output does not read are left out of the last linear layers, and results stay the same."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from netinterp_captum import GraphCommunities, LayerConceptGraph
from netinterp_captum.data.batch import Batch
from netinterp_captum.model.replay import Replayer

READOUTS = {
    "first": lambda rows, _: rows[:, 0],
    "mean": lambda rows, _: rows.mean(1),
    "largest": lambda rows, _: (rows + 100 * (torch.arange(rows.shape[1]) == 0)[:, None]).amax(1),
    "marked": lambda rows, inputs: rows[torch.arange(len(rows)), inputs[..., 0].argmax(1)],
}


class Encoder(nn.Module):
    """Positions mix once above the layer. Then ``wide`` and ``narrow`` work on each alone."""

    def __init__(self, readout):
        super().__init__()
        self.low, self.mix, self.head = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 2)
        self.wide, self.narrow, self.readout = nn.Linear(16, 256), nn.Linear(256, 16), READOUTS[readout]

    def forward(self, inputs):
        rows = self.low(inputs)
        rows = rows + self.mix(rows).tanh().mean(1, keepdim=True)
        return self.head(self.readout(rows + self.narrow(self.wide(rows).relu_()), inputs))


def fitted(readout, monkeypatch):
    monkeypatch.setattr("netinterp_captum.model.model.TINY_MODEL", 0)
    torch.manual_seed(0)
    model, data = Encoder(readout).eval(), torch.randn(80, 10, 4)
    data[:, 0, 0] = 9  # Here the marked position is always the first.
    return model, data, LayerConceptGraph(model, "low", discovery=GraphCommunities(n_latents=0)).fit(data)


def value_and_gradient(run, rows):
    rows = rows.clone().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        output = run(rows)
    return output, torch.autograd.grad(output[:, 0].sum(), rows)[0], counter.get_total_flops()


@pytest.mark.parametrize(
    ("readout", "moves_mark", "saves"),
    [("first", False, True), ("mean", False, False), ("largest", False, False), ("marked", True, False)],
)
def test_outputs_and_gradients_are_those_of_a_plain_hook(readout, moves_mark, saves, monkeypatch):
    model, data, concepts = fitted(readout, monkeypatch)
    inputs = data[:3].clone()
    inputs[2, 5, 0] = 20 * moves_mark
    _, rows, _, replay = Replayer(concepts.fitted.hook_point).start(Batch.of(inputs))
    rows = rows / 2 + 200 * (readout == "largest") * torch.randn_like(rows)

    def plain(rows):
        with model.low.register_forward_hook(lambda *_: rows):
            return model(inputs)

    replay(lambda values: values)  # The first call tries the model out.
    *ours, our_cost = value_and_gradient(lambda rows: replay(lambda _: rows), rows)
    *theirs, their_cost = value_and_gradient(plain, rows)
    torch.testing.assert_close(ours, theirs)
    with torch.no_grad():
        torch.testing.assert_close(replay(lambda _: rows), theirs[0])
    assert (our_cost < their_cost / 3) == saves


def test_a_users_hook_sees_every_position(monkeypatch):
    model, data, concepts = fitted("first", monkeypatch)
    seen = []
    with model.narrow.register_forward_hook(lambda _, __, output: seen.append(output.detach())):
        (watched,) = concepts.explain(data[:1])
    assert all(output.isfinite().all() for output in seen)
    assert not any(torch.equal(output[:, 1], output[:, 0]) for output in seen if output.std(1).any())
    torch.testing.assert_close(concepts.explain(data[:1])[0].shares, watched.shares, atol=1e-5, rtol=1e-4)
