"""The split by unit, baselines for pairs, and the flags that say when not to trust a method."""

import numpy as np
import pytest
import torch
from captum import attr
from torch import nn

from netinterp_captum import LayerConceptGraph, Text, compare, unit_features
from tests.parts import unit_parts
from tests.zoo import Net


def fit(run, n_inputs=8):
    torch.manual_seed(0)
    model, inputs = Net(run, first=nn.Linear(n_inputs, 24), head=nn.Linear(24, 2)), torch.randn(600, n_inputs)
    return LayerConceptGraph(model, "first").fit(inputs), model, inputs


def test_a_units_scores_are_the_features_part_in_its_code_times_what_the_code_is_worth():
    concepts, model, inputs = fit(lambda m, x: m.head(m.first(x)))
    row, worth = inputs[:1], model.head.weight[1].detach()
    result = compare(concepts, row, 1, methods=[("concepts", {"n_samples": 1}), "balanced"])[0]
    ahead, behind = (unit_parts(concepts, row + size * row[0].diag()) @ worth for size in (1e-3, -1e-3))
    slopes = (ahead - behind) / 2e-3
    assert sorted(unit.index for unit in result.units) == concepts.codes(row)[0].nonzero()[:, 0].tolist()
    for unit in result.units:
        np.testing.assert_allclose(unit.scores, slopes[:, unit.index], atol=2e-3)
        assert unit.contribution == pytest.approx(concepts.explain(row, 1)[0].shares[unit.index], abs=1e-5)
    table = result.by_unit()
    np.testing.assert_allclose(table.drop(columns="remainder").sum(axis=1), result.scores["concepts"])
    np.testing.assert_allclose(table.sum(axis=1), result.scores["balanced"], atol=1e-6)


def test_what_goes_round_the_layer_is_remainder_and_in_no_ranking():
    plain = fit(lambda m, x: m.head(m.first(x)))
    concepts, _, inputs = fit(lambda m, x: m.head(m.first(x)) + 50 * x[:, 3:4] * torch.tensor([0.0, 1.0]))
    without, result = (compare(each, inputs[:1], 1, methods="concepts")[0] for each in (plain[0], concepts))
    assert (
        result.remainder[3] == pytest.approx(50 * inputs[0, 3], abs=1)
        and abs(result.scores["concepts"]).max() < 1
    )
    assert "mostly outside the units" in result.flags["concepts"]
    assert "mostly outside" not in without.flags.get("concepts", "")


def test_a_ranking_behind_chance_is_flagged():
    concepts, _, inputs = fit(lambda m, x: m.head(m.first(x)))
    methods = {
        "omission": "omission",
        "random": "random",
        "reversed": lambda predict, _: predict(1 - np.eye(8)),
    }
    results = compare(concepts, inputs[:10], methods=methods)
    assert all(each.flags == {"reversed": "no better than random"} for each in results)
    assert results.summary().flagged.tolist() == [0, 0, 10] and not results.summary().degenerate.any()
    assert all("do not trust this ranking" in shown for shown in (results._repr_html_(), repr(results[0])))


def test_scores_that_miss_a_jump_do_not_add_up():
    concepts, _, inputs = fit(lambda m, x: m.head(m.first(x)) + 9 * (x[:, :1] != 0))
    flags = compare(concepts, inputs[:1], 0, methods=["integrated_gradients", attr.ShapleyValueSampling])[
        0
    ].flags
    assert list(flags) == ["integrated_gradients"] and "does not add up" in flags["integrated_gradients"]


@pytest.mark.parametrize("form", ["strings", "token ids"])
def test_no_baseline_blanks_both_sides_of_a_pair(form, pretrained):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model, tokenizer = (
        pretrained("AutoModelForSequenceClassification", name),
        pretrained("AutoTokenizer", name),
    )
    scenes = [
        (who, verb, place)
        for who in ("fox", "boy", "horse")
        for verb in ("sleep", "eat")
        for place in ("hill", "farm")
    ]
    pairs = [
        (f"where does the {who} {verb}", f"One old {who} {verb}s at the {place} today.")
        for who, verb, place in scenes
    ]
    concepts = LayerConceptGraph(model, modality=Text(tokenizer)).fit(pairs)
    pair = pairs[:1] if form == "strings" else [dict(tokenizer(*pairs[0]))]
    methods = [
        "integrated_gradients",
        "lime",
        ("balanced", {"n_samples": 8}),
        "concepts",
        attr.ShapleyValueSampling,
    ]
    result = compare(concepts, pair, methods=methods)[0]
    assert (result.to_dataframe().loc["fox"] > 0).all(axis=None)
    assert unit_features(concepts, pair, result.units[0].index, to="output")[0].shape == (
        len(result.features),
        1,
    )

    def score(*texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits.item()

    one_sided = np.array([score("[MASK]" * 5, pairs[0][1]), score(pairs[0][0], "[MASK]" * 9)])
    shapley = result.scores["ShapleyValueSampling"]
    np.testing.assert_allclose([shapley[:5].sum(), shapley[5:].sum()], result.output - one_sided, atol=1e-3)
    cells, delta = concepts.attribute(pair, method="conductance", per="neuron", return_convergence_delta=True)
    assert (cells.sum() - delta).item() == pytest.approx(result.output - one_sided.mean(), abs=1e-2)


def test_a_fit_made_in_inference_mode_passes_gradients_later():
    concepts, model, inputs = fit(lambda m, x: m.head(m.first(x)))
    with torch.inference_mode():
        other = LayerConceptGraph(model, "first").fit(inputs)
    one, two = (
        compare(each, inputs[:1], methods="concepts")[0].scores["concepts"] for each in (concepts, other)
    )
    np.testing.assert_allclose(one, two, atol=1e-5)
    with pytest.raises(ValueError, match="one in each row"):
        other.explain(inputs[0])
