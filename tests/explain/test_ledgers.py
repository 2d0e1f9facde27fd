"""A ledger adds up, and each entry is what a closed form or Captum gives."""

import html

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, NoiseTunnel
from torch import nn

from netinterp_captum import (
    GraphCommunities,
    LayerConceptGraph,
    Text,
    class_importance,
    evaluate,
    intervene,
    unit_deletion,
    unit_importance,
)
from tests.examples import example_names
from tests.parts import owners, unit_parts
from tests.zoo import CASES, Net, build


@pytest.fixture
def coded(network):
    return LayerConceptGraph(network[0], "1").fit(network[1])


@pytest.fixture
def linear_head():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 3)), torch.randn(300, 4)
    concepts = LayerConceptGraph(model, "1").fit(inputs)
    shares = unit_parts(concepts, inputs[:5]) @ model[2].weight[1].detach()
    return concepts, inputs[:5], shares


def test_under_a_linear_head_every_measure_is_code_times_direction_times_weight(linear_head):
    concepts, inputs, shares = linear_head
    np.testing.assert_allclose([each.shares for each in concepts.explain(inputs, 1)], shares, atol=1e-5)
    torch.testing.assert_close(concepts.attribute(inputs, target=1, method="code"), shares)
    torch.testing.assert_close(unit_importance(concepts, inputs, 1, on="codes", n_samples=2), shares)
    by_class = class_importance(concepts, inputs, [1] * 5, method="code")
    np.testing.assert_allclose(by_class[1], shares.mean(0), atol=1e-5)
    first, second = concepts.forward_func[2].weight[concepts.forward_func(inputs[0]).topk(2).indices].detach()
    curve = unit_deletion(concepts, inputs[:1], on="codes", n_random=0, n_deleted=2)["drop"]
    best = np.sort(unit_parts(concepts, inputs[:1])[0] @ (first - second))[::-1]
    np.testing.assert_allclose(curve, [0, *best[:2].cumsum()], atol=1e-5)


def test_shares_are_integrated_gradients_over_the_codes(coded, network):
    model, inputs = network[0], network[1][:6]
    rows, codes = model[:2](inputs).detach(), coded.codes(inputs, of="latents").to_dense()
    offset, directions = coded.units.dictionary.encode(rows).offset[0], coded.latents.directions
    shares, rest = IntegratedGradients(lambda c, r: model[2:](offset + c @ directions + r)).attribute(
        (codes, rows - offset - codes @ directions), target=2, n_steps=200
    )
    for ledger, own, remainder, output in zip(
        coded.explain(inputs, 2), shares, rest.sum(1), model(inputs)[:, 2].tolist(), strict=True
    ):
        np.testing.assert_allclose(ledger.shares, own.detach().float() @ owners(coded), atol=1e-4)
        np.testing.assert_allclose(ledger.latent_shares, own.detach()[own != 0], atol=1e-4)
        expected = [output, model[2:](offset)[2].item(), remainder.item(), 0]
        assert [ledger.output, ledger.base, ledger.remainder, ledger.delta] == pytest.approx(
            expected, abs=1e-4
        )
    assert not shares[codes == 0].any() and (codes == 0).any()


def test_the_default_target_is_the_margin_and_a_silent_unit_gets_exactly_zero(coded, network):
    model, inputs = network[0], network[1][:20]
    ledgers, leaders = coded.explain(inputs), model(inputs).detach().topk(2).values
    np.testing.assert_allclose([each.output for each in ledgers], leaders[:, 0] - leaders[:, 1], atol=1e-6)
    shares = np.stack([each.shares for each in ledgers])
    assert np.array_equal(shares == 0, coded.codes(inputs) == 0)
    np.testing.assert_allclose(coded.attribute(inputs, method="code"), shares, atol=1e-6)
    with torch.inference_mode():
        np.testing.assert_allclose(coded.explain(inputs[:1])[0].shares, shares[0], atol=1e-6)
    noisy = NoiseTunnel(coded).attribute(inputs, target=0, method="code", stdevs=0.0)
    torch.testing.assert_close(noisy, coded.attribute(inputs, target=0, method="code"))


@pytest.mark.parametrize("name", CASES)
def test_it_adds_up_on_every_awkward_layer(name):
    case = build(name)
    concepts = LayerConceptGraph(case.model, case.layer).fit(case.inputs)
    inputs = tuple(each[:3] for each in case.inputs)
    with torch.no_grad():
        rows = case.lower(*inputs).float()
        outputs = case.upper(case.lower(*inputs), *inputs)[:, 1].tolist()
    live = torch.ones(rows.shape[:-1], dtype=bool) if case.real is None else case.real[:3]
    codes = concepts.codes(inputs, per="position")
    live, rows = (each[:, : codes.shape[1]] if rows.ndim == 3 else each for each in (live, rows))
    torch.testing.assert_close(codes, concepts.units.codes(rows) * live[..., None], atol=2e-3, rtol=2e-3)
    for ledger, output in zip(concepts.explain(inputs, 1), outputs, strict=True):
        size = np.abs(ledger.shares).sum() + abs(ledger.remainder)
        total = ledger.base + ledger.shares.sum() + ledger.remainder
        assert total == pytest.approx(output, abs=0.03 * size + case.tolerance)


def test_without_directions_the_shares_are_the_neurons_from_zero(concepts, network):
    model, inputs = network[0], network[1][:1]
    cells = IntegratedGradients(model[2:]).attribute(model[:2](inputs), target=0)[0].detach().numpy()
    expected = [cells[unit.neurons].sum() for unit in concepts.units]
    np.testing.assert_allclose(concepts.explain(inputs, 0)[0].shares, expected, atol=1e-4)


def test_a_jump_in_the_output_is_reported(network):
    hidden, inputs = network[0][:2], network[1]
    run = lambda m, x: (h := m.hidden(x)).sum(1) * 1e-3 + (10 * h).floor().sum(1)  # noqa: E731
    concepts = LayerConceptGraph(Net(run, hidden=hidden), "hidden").fit(inputs)
    with pytest.warns(UserWarning, match="does not add up"):
        (ledger,) = concepts.explain(inputs[:1])
    assert not ledger.adds_up and "too large to trust" in repr(ledger)


def test_the_table_adds_up_and_keeps_names_as_text(coded, network):
    (ledger,) = coded.rename(lambda unit: "<b>&").explain(network[1][:1])
    *entries, total = (float(line.split()[0]) for line in repr(ledger).splitlines()[1:])
    assert sum(entries) == pytest.approx(total, abs=0.02) and "remainder" in repr(ledger)
    assert html.escape("<b>&") in ledger._repr_html_() and "<b>&" not in ledger._repr_html_()


def test_recovered_is_the_share_of_the_margins_variation_that_survives(coded, network):
    model, inputs = network[0], torch.randn(100, 4)
    with torch.no_grad():
        intact, at_mean = model(inputs), model[2:](model[:2](network[1]).mean(0))
        with intervene(coded, only=range(len(coded.units))):
            rebuilt = model(inputs)
    errors = [
        (each - intact).gather(1, intact.topk(2).indices).diff().square().sum() for each in (rebuilt, at_mean)
    ]
    found = evaluate(coded, inputs, resamples=0).attrs
    assert found["recovered"] == pytest.approx(float(1 - errors[0] / errors[1]), abs=1e-3)
    assert found["active"] == pytest.approx(len(coded.codes(inputs, of="latents").values()) / len(inputs))
    assert f"recovered {coded.recovery.recovered:.2f}" in repr(coded)


def test_units_that_miss_the_decision_say_so():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(30, 64), nn.Linear(64, 200)), torch.randn(2000, 30)
    with pytest.warns(UserWarning, match="recover only"):
        LayerConceptGraph(model, "0", discovery=GraphCommunities(2, n_latents=0)).fit(inputs)


def test_a_ledger_that_is_mostly_remainder_says_so_first():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(5, 24), nn.Linear(24, 1)), torch.randn(400, 5)
    unseen = torch.eye(5)[4]
    concepts = LayerConceptGraph(model, "0").fit(inputs * (1 - unseen))
    with torch.no_grad():  # The output now reads what no fitted example held, and so no latent does.
        model[1].weight += 10 * torch.linalg.pinv(model[0].weight)[4]
    usual, strange = concepts.explain(torch.stack([inputs[0] * (1 - unseen), inputs[0] + 5 * unseen]), 0)
    assert strange.remainder > 0.9 * (strange.output - strange.base)
    assert "mostly remainder" in repr(strange).splitlines()[1] and "mostly remainder" in strange._repr_html_()
    assert "mostly remainder" not in repr(usual) + usual._repr_html_()


def test_a_drawn_ledger_says_when_the_base_decides_the_margin():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(5, 24), nn.Linear(24, 2)), torch.randn(400, 5)
    model[1].bias.data = torch.tensor([50.0, 0])
    order = model(inputs).diff()[:, 0].argsort()
    usual, contrary = LayerConceptGraph(model, "0").fit(inputs).explain(inputs[order[[0, -1]]])
    assert "due to the base: this example moves it towards class 1" in contrary._repr_html_()
    assert "due to the base" not in usual._repr_html_()


def test_on_distilbert_the_deciding_word_leads_the_ledger(pretrained, data_dir):
    from tutorials.corpora import load_table

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, text = (
        pretrained("AutoModelForSequenceClassification", name),
        Text(pretrained("AutoTokenizer", name)),
    )
    concepts = LayerConceptGraph(model, modality=text).fit(
        load_table("sst", "train").text.sample(300, random_state=0)
    )
    assert concepts.layer is model.distilbert.transformer.layer[3] and concepts.recovery.recovered > 0.85
    (ledger,) = concepts.explain(["the film is a terrible one"])
    leader = ledger.to_dataframe().iloc[0]
    assert "terrible" in leader["where"] and leader.share > 0.3 * (ledger.output - ledger.base)
    assert ledger.target == "NEGATIVE over POSITIVE" and abs(ledger.delta) < 0.02 * ledger.output


def test_a_defined_concept_is_listed_however_small_its_share(coded, network, monkeypatch):
    monkeypatch.setattr("netinterp_captum.explain.ledgers.N_SHOWN", 0)
    inputs = network[1]
    marked = inputs + torch.tensor([0.0, 0.0, 0.0, 3.0])
    defined = coded.define("a high last column", marked, inputs)
    (ledger,) = defined.explain(marked[marked[:, 3].argmax()][None])
    line = ledger.entries()[0]
    assert line.name == "a high last column" and line.amount == pytest.approx(ledger.shares[-1])
    assert sum(entry.amount for entry in ledger.entries()[:-1]) == pytest.approx(ledger.output, abs=0.02)


def test_a_word_that_both_texts_of_a_pair_have_is_given_with_its_text():
    names = example_names()
    pairs = list(zip(names["texts"], names["texts"][::-1], strict=True))
    concepts = LayerConceptGraph(names["model"], modality=names["Text"](names["tokenizer"])).fit(pairs)
    (why,) = concepts.explain([("the film", "this film")])
    expected = ["the", "film (text 1)", "this", "film (text 2)"]
    for latent, firings in why.firings.groupby("latent"):
        assert set(why.latent_places[latent]) <= {expected[position] for position in firings.position}
    assert {place for places in why.latent_places.values() for place in places} == set(expected)
