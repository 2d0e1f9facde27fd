"""What trace accepts, and what it refuses."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from netinterp_captum import LayerConceptGraph, Site, Text, fit_layers, trace
from tests.circuits.plain_hooks import BERT, TEXT
from tests.circuits.planted import (
    BY_NEURONS,
    CONCEPTS,
    EDGES,
    EXAMPLE,
    named_edges,
    planted_data,
)


def test_an_example_comes_bare_or_as_a_batch_of_one(planted):
    for given in (EXAMPLE[None], [EXAMPLE], EXAMPLE.numpy(), EXAMPLE.tolist(), (EXAMPLE[None],)):
        assert set(named_edges(trace(planted, given))) == EDGES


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


def test_any_grad_mode_and_half_precision_serve_and_the_model_is_untouched(planted):
    with torch.inference_mode():
        assert set(named_edges(trace(planted, EXAMPLE.clone()))) == EDGES
    model = copy.deepcopy(planted[0].forward_func).bfloat16().train()
    circuit = trace(fit_layers(model, list(CONCEPTS), planted_data(), discovery=BY_NEURONS), EXAMPLE)
    assert circuit.nodes.index.tolist() == trace(planted, EXAMPLE).nodes.index.tolist()
    assert model.training and not any(module._forward_hooks for module in model.modules())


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
