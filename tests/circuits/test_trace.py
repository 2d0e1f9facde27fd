"""Circuits against a network built by hand, and against removals by plain hooks."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, Site, Tag, Text, Token, fit_layers, trace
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
    planted_fits,
)
from tests.circuits.test_exports import assert_fits_neuronpedia
from tests.zoo import Net

TEXT = "the plot was never good"
BERT = ["bert.encoder.layer.0", "bert.encoder.layer.1"]


@pytest.fixture(scope="module")
def planted():
    return planted_fits(BY_NEURONS)


@pytest.fixture(scope="module")
def bert(example_names):
    names = example_names
    return fit_layers(names["model"], BERT, names["texts"], modality=Text(names["tokenizer"]))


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
    assert "+7, and keep the decision.\n" in repr(circuit)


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
    for fit, own in zip(fits, (directions, directions[1:]), strict=True):
        nearest = (fit.units.directions @ own.T).argmax(1).tolist()
        fit.rename({unit: f"{'ab'[fit is fits[1]]}{concept}" for unit, concept in enumerate(nearest)})
    edges = named_edges(trace(fits, 1.5 * (torch.arange(12) < 5)))
    assert set(edges) == {("0", "a0"), ("1", "a1"), ("a0", "b0"), ("a1", "b0"), ("b0", "output")}


def test_layers_index_the_fits_in_any_order(planted):
    circuit = trace([planted[2], planted[0], planted[1]], EXAMPLE)
    assert list(circuit.order) == [1, 2, 0] and set(named_edges(circuit)) == EDGES
    assert circuit.nodes.set_index("name").layer[["a", "a and b", "verdict"]].tolist() == [1, 2, 0]


def test_an_example_comes_bare_or_as_a_batch_of_one(planted):
    for given in (EXAMPLE[None], [EXAMPLE], EXAMPLE.numpy(), EXAMPLE.tolist(), (EXAMPLE[None],)):
        assert set(named_edges(trace(planted, given))) == EDGES


def test_a_node_that_is_only_a_gate_is_found():
    """The balanced gradient gives a gate nothing, and here 20 nodes that it prefers compete for 6 removals."""

    def run(m, x):
        units = m.hidden(x.repeat_interleave(2, 1))[:, ::2]
        return (units[:, :1] - 1).sigmoid() * units[:, 1:].sum(1, keepdim=True)

    torch.manual_seed(0)
    fits = fit_layers(Net(run, hidden=nn.Identity()), ["hidden"], torch.rand(500, 21), discovery=BY_NEURONS)
    nodes = trace(fits, torch.ones(21), max_nodes=3).nodes
    assert nodes.effect["layer 0 unit 0"] == pytest.approx(20 * (0.5 - 1 / (1 + np.e)))


@torch.no_grad()
def by_hooks(fits, inputs, readout, change):
    """The readout, and each layer's codes, with ``change(layer, rows, codes)`` at every layer."""
    codes = {}

    def hook(layer, module, args, output):
        rows = (output[0] if isinstance(output, tuple) else output).clone()
        view = rows[0].movedim(0, -1) if rows.ndim == 4 else rows[0]
        codes[layer] = fits[layer].units.codes(view)
        change(layer, view, codes[layer])
        return (rows, *output[1:]) if isinstance(output, tuple) else rows

    with ExitStack() as hooks:
        for layer, fit in enumerate(fits):
            hooks.enter_context(fit.layer.register_forward_hook(partial(hook, layer)))
        output = fits[0].forward_func(inputs)
    return float(readout(getattr(output, "logits", output)[0])), codes


def decomposed(fit, rows):
    """The rows' offsets, every latent's code, and each unit's part ``(..., units, neurons)``, from dense arrays."""
    encoded = fit.units.dictionary.encode(rows)
    codes = encoded.sparse(len(fit.latents)).to_dense()
    parts = [
        codes[..., unit.latents.tolist()] @ fit.latents.directions[unit.latents.tolist()]
        for unit in fit.units
    ]
    return encoded.offset, codes, torch.stack(parts, -2)


def assert_measured(circuit, fits, inputs, readout, blanked):
    def remove(node, layer, rows, codes):
        if node.kind == "input" or node.layer != layer:
            return
        offset, _, parts = decomposed(fits[layer], rows)
        at = ... if node.position is None else node.position
        if node.kind == "unit":
            rows[at] -= parts[..., node.unit, :][at]
        else:
            rows[:] = offset + parts.sum(-2)

    output, intact = by_hooks(fits, inputs, readout, lambda *_: None)
    assert circuit.output == pytest.approx(output, abs=1e-4) and len(circuit.edges) >= 5
    for node in circuit.nodes[:-1].itertuples():
        given = blanked(node.position) if node.kind == "input" else inputs
        changed, codes = by_hooks(fits, given, readout, partial(remove, node))
        assert node.effect == pytest.approx(output - changed, abs=1e-3)
        for edge in circuit.edges[circuit.edges.source == node.Index].itertuples():
            to, drop = circuit.nodes.loc[edge.target], output - changed
            if to.kind == "unit":
                at = ... if to.position is None else to.position
                drop = float(
                    intact[to.layer][at][..., to.unit].max() - codes[to.layer][at][..., to.unit].max()
                )
            assert edge.weight == pytest.approx(drop, abs=2e-3)


def masked(ids, fits, word):
    return ids.index_fill(1, torch.tensor([word]), fits[0].facts.blank_token)


@pytest.mark.parametrize("per", ["position", "example"])
def test_a_classifiers_figures_are_those_of_plain_hooks(bert, per):
    ids = bert[0].encode([TEXT]).inputs["input_ids"]
    circuit = trace(bert, TEXT, max_nodes=12, per=per, batch_size=5)
    sign = 1 - 2 * int(bert[0].forward_func(ids).logits.argmax())
    assert circuit.output == pytest.approx(bert[0].explain([TEXT])[0].output, abs=1e-5)
    assert 0 < (circuit.nodes.kind == "unit").sum() <= 12
    assert_measured(
        circuit, bert, ids, lambda logits: sign * (logits[0] - logits[1]), partial(masked, ids, bert)
    )


@pytest.mark.parametrize("per", ["position", "example"])
def test_a_node_names_its_units_largest_latent_at_its_place(example_names, per):
    modality, discovery = Text(example_names["tokenizer"]), GraphCommunities(n_latents=40)
    fits = fit_layers(
        example_names["model"], BERT, example_names["texts"], modality=modality, discovery=discovery
    )
    circuit = trace(fits, TEXT, max_nodes=12, per=per)
    codes = [fit.codes([TEXT], per="position", of="latents").to_dense()[0] for fit in fits]
    exported = dict(zip(circuit.nodes.index, circuit.to_neuronpedia()["nodes"], strict=True))
    assert (
        circuit.nodes.latent.notna().sum() > 3 and circuit.nodes.query("kind != 'unit'").latent.isna().all()
    )
    for node in circuit.nodes.query("kind == 'unit'").itertuples():
        members = fits[node.layer].units[node.unit].latents.tolist()
        if len(members) == 1:
            assert exported[node.Index]["latent"] is None and "latent" not in circuit.describe(node.Index)
            continue
        there = codes[node.layer].amax(0) if per == "example" else codes[node.layer][node.position]
        latent = fits[node.layer].latents[members[there[members].argmax()]]
        assert (node.latent, node.latent_name) == (latent.index, latent.name)
        assert (
            circuit.to_networkx().nodes[node.Index]["latent"]
            == exported[node.Index]["latent"]
            == latent.index
        )
        for text in (circuit.describe(node.Index), exported[node.Index]["clerp"]):
            assert f"latent {latent.index}" in text and latent.name in text


def test_the_circuits_test_is_that_of_plain_hooks(bert):
    circuit, ids = trace(bert, TEXT, 1, max_nodes=6), bert[0].encode([TEXT]).inputs["input_ids"]

    def keep(in_circuit, others, remainder, layer, rows, codes):
        marked = torch.zeros_like(codes, dtype=torch.bool)
        for node in circuit.nodes.query("kind == 'unit' and layer == @layer").itertuples():
            marked[node.position, node.unit] = True
        offset, _, parts = decomposed(bert[layer], rows)
        kept = (torch.where(marked, in_circuit, others)[..., None] * parts).sum(-2)
        rows[:] = offset + kept + remainder * (rows - offset - parts.sum(-2))

    for row in circuit.faithfulness.query("nodes == 'circuit'").itertuples():
        for found, kept in ((row.alone, (1, 0, row.remainders)), (row.without, (0, 1, not row.remainders))):
            assert found == pytest.approx(
                by_hooks(bert, ids, lambda x: x[1], partial(keep, *kept))[0], abs=1e-3
            )


def test_a_next_token_draws_on_no_later_word_and_a_tag_is_traced(example_names):
    modality, texts = Text(example_names["tokenizer"]), example_names["texts"]
    fits = fit_layers(example_names["language_model"], None, texts, modality=modality)
    ids, good = fits[0].encode([TEXT]).inputs["input_ids"], modality.tokenizer.vocab["good"]
    circuit = trace(fits, TEXT, Token("good"), max_nodes=10)
    assert_measured(
        circuit, fits, ids, lambda logits: logits[-1].log_softmax(0)[good], partial(masked, ids, fits)
    )
    early = trace(fits, TEXT, Token(position=2)).nodes
    assert set(early.position.dropna()) == {0, 1}
    tagged = trace(example_names["tagger_concepts"], TEXT, Tag(1), max_nodes=4)
    assert "word 1" in tagged.target and tagged.nodes.query("kind == 'unit'").effect.abs().max() > 0


def test_positions_may_differ_between_layers():
    torch.manual_seed(0)
    stages = [nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 16, 2, 2), nn.ReLU()]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(64, 24), nn.Tanh(), nn.Linear(24, 2))
    pictures = torch.randn(300, 1, 4, 4)
    fits = fit_layers(model, ["1", "3", "6"], pictures)
    circuit = trace(fits, pictures[0], 0, max_nodes=9)
    kinds = circuit.nodes.query("kind == 'unit'").groupby("layer").position.agg(lambda x: type(x.iloc[0]))
    assert kinds.tolist() == [tuple, tuple, type(None)]

    def blanked(cell):
        return pictures[:1] * (torch.arange(16) != cell).view(4, 4)

    assert_measured(circuit, fits, pictures[:1], lambda logits: logits[0], blanked)
    assert_fits_neuronpedia(circuit.to_neuronpedia(), circuit)


def test_padding_holds_no_node_and_changes_nothing(bert, example_names):
    model, ids = example_names["model"], bert[0].encode(example_names["texts"]).inputs
    fits = fit_layers(model, BERT, dict(ids))
    padded = {name: values[:1] for name, values in ids.items()}
    length = int(padded["attention_mask"].sum())
    assert length < padded["input_ids"].shape[1]
    one, other = (
        trace(fits, given, max_nodes=100)
        for given in (padded, {name: values[:, :length] for name, values in padded.items()})
    )
    assert one.nodes.index.tolist() == other.nodes.index.tolist() and one.n_firing == other.n_firing
    np.testing.assert_allclose(one.nodes.effect, other.nodes.effect, atol=1e-4)


def test_special_tokens_hold_nodes_but_are_no_inputs(pretrained):
    tokenizer = pretrained("AutoTokenizer", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        dim=16, hidden_dim=16, n_layers=2, n_heads=2, initializer_range=0.3
    )
    words = np.random.default_rng(0).choice(["good", "bad", "film", "not", "a", "the", "dull"], (100, 4))
    model = transformers.DistilBertForSequenceClassification(config)
    circuit = trace(
        fit_layers(model, None, list(map(" ".join, words)), modality=Text(tokenizer)), "unfunny film"
    )
    nodes = circuit.nodes
    assert set(nodes.query("kind == 'unit' and layer == 1")["where"]) == {"[CLS]"}
    assert nodes.query("kind == 'input'")["name"].tolist() == ["unfunny", "film"]
    graph = circuit.to_neuronpedia()
    tokens = graph["metadata"]["prompt_tokens"]
    assert (tokens[0], tokens[-2:]) == ("[CLS]", ["film", "[SEP]"])
    inputs = [node for node in graph["nodes"] if node["layer"] == "E"]
    assert [tokens[node["ctx_idx"]] for node in inputs] == ["unfunny", "film"]


def test_pooled_fits_are_traced_at_their_positions(example_names):
    modality = Text(example_names["tokenizer"])
    fits = fit_layers(example_names["model"], BERT, example_names["texts"], modality=modality, pool="mean")
    ids = fits[0].encode([TEXT]).inputs["input_ids"]
    assert_measured(trace(fits, TEXT, 0, max_nodes=8), fits, ids, lambda x: x[0], partial(masked, ids, fits))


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


def test_any_grad_mode_and_half_precision_serve_and_the_model_is_untouched(planted):
    with torch.inference_mode():
        assert set(named_edges(trace(planted, EXAMPLE.clone()))) == EDGES
    model = copy.deepcopy(planted[0].forward_func).bfloat16().train()
    circuit = trace(fit_layers(model, list(CONCEPTS), planted_data(), discovery=BY_NEURONS), EXAMPLE)
    assert circuit.nodes.index.tolist() == trace(planted, EXAMPLE).nodes.index.tolist()
    assert model.training and not any(each._forward_hooks for each in model.modules())


def test_mistakes_are_named(planted, bert):
    model = planted[0].forward_func
    twin = LayerConceptGraph(copy.deepcopy(model), "second", discovery=BY_NEURONS).fit(planted_data())
    again = LayerConceptGraph(model, Site(model.first, call=-1), discovery=BY_NEURONS).fit(planted_data())
    shorter = copy.copy(bert[1])._holding(
        replace(bert[1].fitted, modality=Text(bert[1].modality.tokenizer, max_length=2))
    )
    for error, message, call in [
        (ValueError, "different models", lambda: trace([planted[0], twin], EXAMPLE)),
        (ValueError, "both of layer 'first'", lambda: trace([planted[0], again], EXAMPLE)),
        (ValueError, "different inputs", lambda: trace([bert[0], shorter], TEXT)),
        (ValueError, "not fitted", lambda: trace([LayerConceptGraph(model, "first")], EXAMPLE)),
        (TypeError, "fit_layers returns", lambda: trace([], EXAMPLE)),
        (TypeError, "fit_layers returns", lambda: trace(model, EXAMPLE)),
        (ValueError, "one example, not 2", lambda: trace(bert, [TEXT, TEXT])),
        (ValueError, "one example, not 9", lambda: trace(planted, planted_data(9))),
        (ValueError, "max_nodes", lambda: trace(planted, EXAMPLE, max_nodes=0)),
        (ValueError, "per must be", lambda: trace(planted, EXAMPLE, per="unit")),
        (
            ValueError,
            "NaN or infinity without",
            lambda: trace(planted, EXAMPLE, lambda out, _: (out[:, 0] - 3).log()),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
