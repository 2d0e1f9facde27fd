"""A circuit's figures against removals by plain hooks."""

from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, Tag, Text, Token, Versus, fit_layers, trace
from tests.circuits.plain_hooks import BERT, TEXT, assert_measured, by_hooks, decomposed, masked
from tests.circuits.test_exports import assert_fits_neuronpedia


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
        for value, kept in ((row.alone, (1, 0, row.remainders)), (row.without, (0, 1, not row.remainders))):
            assert value == pytest.approx(
                by_hooks(bert, ids, lambda x: x[1], partial(keep, *kept))[0], abs=1e-3
            )


@pytest.fixture(scope="module")
def language_fits(example_names):
    names = example_names
    return fit_layers(names["language_model"], None, names["texts"], modality=Text(names["tokenizer"]))


def test_a_next_token_draws_on_no_later_word_and_a_tag_is_traced(example_names, language_fits):
    fits, modality = language_fits, language_fits[0].modality
    ids, good = fits[0].encode([TEXT]).inputs["input_ids"], modality.tokenizer.vocab["good"]
    circuit = trace(fits, TEXT, Token("good"), max_nodes=10)
    assert_measured(
        circuit, fits, ids, lambda logits: logits[-1].log_softmax(0)[good], partial(masked, ids, fits)
    )
    early = trace(fits, TEXT, Token(position=2)).nodes
    assert set(early.position.dropna()) == {0, 1}
    tagged = trace(example_names["tagger_concepts"], TEXT, Tag(1), max_nodes=4)
    assert "word 1" in tagged.target and tagged.nodes.query("kind == 'unit'").effect.abs().max() > 0


@pytest.mark.parametrize("per", ["position", "example"])
def test_skipping_earlier_tokens_and_layers_changes_no_figure(example_names, language_fits, per):
    model, text, n_tokens = example_names["language_model"], f"this film is bad {TEXT}", []

    def whole_output(output, batch):
        """It reads every position, so every token must run."""
        return output.logits[:, -1, 5] - output.logits[:, -1, 6] + 0 * output.logits.sum((1, 2))

    circuits = []
    for target in (Versus(5, 6), whole_output):
        n_tokens.append([])
        with model.transformer.ln_f.register_forward_hook(
            lambda *call: n_tokens[-1].append(call[2][..., 0].numel())
        ):
            circuits.append(trace(language_fits, text, target, max_nodes=6, per=per))
    assert sum(n_tokens[0]) < sum(n_tokens[1])
    for table in ("nodes", "edges"):
        skipping, whole = (getattr(circuit, table).select_dtypes(float) for circuit in circuits)
        pd.testing.assert_frame_equal(skipping, whole, atol=1e-4)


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


def test_pooled_fits_are_traced_at_their_positions(example_names):
    modality = Text(example_names["tokenizer"])
    fits = fit_layers(example_names["model"], BERT, example_names["texts"], modality=modality, pool="mean")
    ids = fits[0].encode([TEXT]).inputs["input_ids"]
    assert_measured(trace(fits, TEXT, 0, max_nodes=8), fits, ids, lambda x: x[0], partial(masked, ids, fits))
