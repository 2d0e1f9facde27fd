"""The flow between units, on a network whose wiring is known."""

import pytest
import torch
from torch import nn

from netinterp_captum import Text, fit_layers, intervene, unit_flow
from tests.circuits.planted import BY_NEURONS, planted_data, planted_fits

DIRECT = {
    *[("a", "a and b"), ("b", "a and b"), ("a and b", "verdict"), ("c", "verdict")],
    *[("loud", "loud again"), ("even", "even again"), ("silent", "silent again")],
}
ONWARD = {
    *[("loud again", "dead end"), ("even again", "both classes"), ("silent again", "verdict")],
    *[
        ("a", "verdict"),
        ("b", "verdict"),
        ("loud", "dead end"),
        ("even", "both classes"),
        ("silent", "verdict"),
    ],
}


def test_the_wiring_is_found_and_removal_exposes_the_other_ties():
    first, second, third = planted_fits(BY_NEURONS)
    flow, data = unit_flow([third, first, second], planted_data(seed=1)), planted_data(200, 2)
    checked = flow.check(data, flow.edges, batch_size=64).set_index(["source_name", "target_name"])
    assert flow.per == "example" and list(flow.order) == [1, 2, 0]
    assert DIRECT <= set(checked.index[checked.share > 0.5]) <= DIRECT | ONWARD
    # Both feed the verdict, which ties them once it is known.
    assert checked.coefficient["c", "a and b"] < 0 and checked.share["c", "a and b"] == 0
    loud = data[:, 3][data[:, 3] > 0]
    # The code is the sum of four neurons, each of which holds half of three times "loud".
    assert checked.weight["loud", "loud again"] == pytest.approx(6 * float(loud.mean()), rel=1e-5)
    assert checked["count"]["loud", "loud again"] == len(loud)
    assert flow.to_networkx().number_of_edges() == len(flow.edges) and "verdict" in repr(flow)


@pytest.mark.parametrize("per", [None, "example"])
def test_a_check_on_padded_texts_is_what_intervene_does_to_each_alone(example_names, per):
    texts, modality = example_names["texts"], Text(example_names["tokenizer"])
    fits = fit_layers(example_names["model"], None, texts, modality=modality)
    flow = unit_flow(fits, texts, per=per)
    (edge,) = flow.check(texts[::8], 1).itertuples()
    source, target, drops = flow.nodes.unit[edge.source], flow.nodes.unit[edge.target], []
    for text in texts[::8]:
        fires, before = (fit.codes([text], per=flow.per) for fit in fits)
        with intervene(fits[0], remove=[source]):
            drops.append((before - fits[1].codes([text], per=flow.per))[..., target][fires[..., source] > 0])
    assert flow.n_rows == (len(texts) if per else sum(len(text.split()) for text in texts))
    assert edge.weight == pytest.approx(float(torch.cat(drops).mean()), abs=1e-4)


def test_layers_with_other_positions_are_tied_by_example():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(2, 12, 1), nn.ReLU(), nn.Conv1d(12, 12, 2, 2), nn.Flatten(), nn.Linear(24, 2)
    )
    signals = torch.randn(200, 2, 4)
    fits = fit_layers(model, ["1", "2"], signals)
    assert unit_flow(fits, signals).per == "example"
    with pytest.raises(ValueError, match="do not share their positions"):
        unit_flow(fits, signals, per="position")
    with pytest.raises(ValueError, match="at least two fits"):
        unit_flow(fits[:1], signals)
