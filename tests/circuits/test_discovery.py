"""Circuits against networks built by hand, whose wiring is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, fit_layers, trace
from netinterp_captum.dictionary import Dictionary
from netinterp_captum.dictionary.offsets import Offsets
from netinterp_captum.dictionary.pursuit import PursuitCoder
from tests.circuits.planted import (
    BY_NEURONS,
    CONCEPTS,
    EDGES,
    EXAMPLE,
    named_edges,
    planted_data,
)
from tests.zoo import Net


def with_true_directions(fit):
    count = len(fit.units)
    directions = torch.eye(count).repeat_interleave(4, 1) / 2
    coder = PursuitCoder(directions, Offsets.single(torch.zeros(4 * count)), directions[:0], 1e-3, count)
    units = replace(fit.units, dictionary=Dictionary(coder, range(count), count), directions=directions)
    return fit._holding(replace(fit.fitted, units=units))


@pytest.mark.parametrize("has_directions", [False, True])
def test_exactly_the_planted_circuit_is_found(planted, has_directions):
    circuit = trace([with_true_directions(fit) if has_directions else fit for fit in planted], EXAMPLE)
    effects = circuit.nodes[circuit.nodes.kind == "unit"].set_index("name").effect.to_dict()
    assert effects == pytest.approx({"a": 6, "b": 6, "c": 2, "a and b": 6, "verdict": 8}, abs=1e-4)
    weights = named_edges(circuit)
    assert set(weights) == EDGES
    # Without directions a code is the sum of four neurons, each of which holds half of the concept.
    expected = [3, 1] if has_directions else [6, 2]
    assert [weights["a", "a and b"], weights["c", "verdict"]] == pytest.approx(expected, abs=1e-4)
    assert (circuit.nodes.kind == "remainder").sum() == 3 and circuit.nodes.position["layer 0 unit 0"] is None
    table = circuit.faithfulness.set_index("nodes")
    assert table.loc["circuit", ["survives", "lost", "keeps_decision"]].to_numpy() == pytest.approx(
        1, abs=1e-4
    )
    assert table.loc["random"].survives.max() < 0.7 and (circuit.output, circuit.base) == pytest.approx(
        (7, -1)
    )
    assert "+7 instead of +7. The circuit keeps the decision.\n" in repr(circuit)


def test_the_circuit_is_found_among_learned_directions():
    """Concepts 0 and 1 add up to concept 0 of the next layer, which alone reaches the output."""
    torch.manual_seed(0)
    directions = nn.functional.normalize(torch.block_diag(*(torch.rand(12, 1, 8) + 0.5)))

    def run(m, x):
        x = m.first(x @ directions) @ directions.T
        x = m.second(torch.cat([x[:, :1] + x[:, 1:2], x[:, 2:]], 1) @ directions[1:]) @ directions[1:].T
        return 3 * x[:, :1]

    data = (torch.rand(3000, 12) < 0.15) * (1 + torch.rand(3000, 12))
    fits = fit_layers(Net(run, first=nn.Identity(), second=nn.Identity()), ["first", "second"], data)
    for fit, planted_directions in zip(fits, (directions, directions[1:]), strict=True):
        nearest = (fit.units.directions @ planted_directions.T).argmax(1).tolist()
        fit.rename({unit: f"{'ab'[fit is fits[1]]}{concept}" for unit, concept in enumerate(nearest)})
    edges = named_edges(trace(fits, 1.5 * (torch.arange(12) < 5)))
    assert set(edges) == {("0", "a0"), ("1", "a1"), ("a0", "b0"), ("a1", "b0"), ("b0", "output")}


def test_layers_index_the_fits_in_any_order(planted):
    circuit = trace([planted[2], planted[0], planted[1]], EXAMPLE)
    assert list(circuit.order) == [1, 2, 0] and set(named_edges(circuit)) == EDGES
    assert circuit.nodes.set_index("name").layer[["a", "a and b", "verdict"]].tolist() == [1, 2, 0]


def test_a_node_that_is_only_a_gate_is_found():
    """The balanced gradient gives a gate nothing, and here 20 nodes that it prefers compete for 6 removals."""

    def run(m, x):
        units = m.hidden(x.repeat_interleave(2, 1))[:, ::2]
        return (units[:, :1] - 1).sigmoid() * units[:, 1:].sum(1, keepdim=True)

    torch.manual_seed(0)
    fits = fit_layers(Net(run, hidden=nn.Identity()), ["hidden"], torch.rand(500, 21), discovery=BY_NEURONS)
    nodes = trace(fits, torch.ones(21), max_nodes=3).nodes
    assert nodes.effect["layer 0 unit 0"] == pytest.approx(20 * (0.5 - 1 / (1 + np.e)))


def test_without_a_gradient_the_removals_still_count(planted):
    blind = {"input_gradient": False, "layer_gradient": False}
    fits = fit_layers(
        planted[0].forward_func, list(CONCEPTS), planted_data(), discovery=BY_NEURONS, facts=blind
    )
    circuit = trace(fits, EXAMPLE)
    assert circuit.nodes.estimate.isna().all()
    assert circuit.edges.equals(trace(planted, EXAMPLE).edges)
    effects, few = circuit.nodes.query("kind == 'unit'").effect.abs(), trace(fits, EXAMPLE, max_nodes=1)
    assert few.n_measured < few.n_firing
    assert few.nodes.query("kind == 'unit'").effect.abs().max() == pytest.approx(effects.max())


def test_a_fit_without_units_leaves_its_remainder():
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="no units"):
        fits = fit_layers(
            nn.Sequential(nn.Identity()), ["0"], torch.randn(50, 4), discovery=GraphCommunities.paper()
        )
    circuit = trace(fits, torch.tensor([3.0, 1, 0, 0]))
    assert circuit.nodes.effect["layer 0 remainder"] == 2 and "unit" not in set(circuit.nodes.kind)
    assert "So does an empty circuit" in circuit.verdict and "<svg" in circuit._repr_html_()
