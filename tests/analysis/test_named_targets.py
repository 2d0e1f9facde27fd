"""Every analysis that takes a target takes a class's name and ``Versus``."""

import copy

import numpy as np
import pytest
import torch

import netinterp_captum as nc
from netinterp_captum.analysis.reporting.examples import ledgers_for
from netinterp_captum.analysis.reporting.measurements import measure_effects

TEXTS = ["the plot was never good", "her film is fine"]
CALLS = {
    "compare": lambda fit, target: nc.compare(fit, TEXTS, target, methods="omission")[0].scores["omission"],
    "minimal_flip": lambda fit, target: [flip.output for flip in nc.minimal_flip(fit, TEXTS, target)],
    "unit_features": lambda fit, target: nc.unit_features(fit, TEXTS, range(3), target, to="output")[0],
    "unit_importance": lambda fit, target: nc.unit_importance(fit, TEXTS, target, n_samples=2),
    "unit_deletion": lambda fit, target: nc.unit_deletion(fit, TEXTS, target, n_random=0)["drop"].abs().max(),
    "evaluate": lambda fit, target: (
        nc.evaluate(fit, ablate=TEXTS, target=target, n_random=1, resamples=0).ablation_effect
    ),
    "trace": lambda fit, target: nc.trace(fit, TEXTS[0], target, max_nodes=2).output,
    "report": lambda fit, target: measure_effects(fit.fitted, TEXTS, target, None, False).means[0],
}


@pytest.fixture(scope="module")
def named(example_names):
    model = copy.deepcopy(example_names["model"])
    model.config.id2label = {0: "pan", 1: "rave"}
    modality = nc.Text(example_names["tokenizer"])
    return nc.LayerConceptGraph(model, "bert.encoder.layer.0", modality=modality).fit(example_names["texts"])


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_name_is_its_class_and_versus_is_the_difference(named, call):
    assert np.abs(np.asarray(call(named, 1))).max() > 0
    np.testing.assert_allclose(call(named, "rave"), call(named, 1), atol=1e-5)
    by_hand = call(named, lambda output, _: output.logits[:, 1] - output.logits[:, 0])
    np.testing.assert_allclose(call(named, nc.Versus("rave", "pan")), by_hand, atol=1e-4)
    with pytest.raises(ValueError, match="rave"):
        call(named, "raves")


@pytest.mark.parametrize("target", [None, "pan", nc.Versus("pan", "rave")])
def test_a_reports_ledger_explains_what_was_compared(named, target):
    results = nc.compare(named, TEXTS, target, methods="omission")
    ledgers = ledgers_for(named, results, None)
    assert [ledger.output for ledger in ledgers] == pytest.approx(
        [result.output for result in results], abs=1e-5
    )


@pytest.mark.parametrize("target", [None, "pan", nc.Versus("rave", "pan")])
def test_a_circuit_knows_the_probability_of_its_class(named, target):
    chances = named.forward_func(**named.encode(TEXTS[:1]).kwargs).logits[0].softmax(0).tolist()
    expected = max(chances) if target is None else chances[target != "pan"]
    assert nc.trace(named, TEXTS[0], target, max_nodes=2).context.probability == pytest.approx(
        expected, abs=1e-5
    )


@torch.no_grad()
def test_steering_towards_a_class_or_a_token(named, example_names):
    with nc.intervene(named, steer={0: 0.5}):
        chance = float(named.forward_func(**named.encode(TEXTS).kwargs).logits.softmax(1)[:, 1].mean())
    for target in ("rave", nc.Versus("rave", "pan")):
        curve = nc.steering_curve(named, 0, TEXTS, target, strengths=[0.5])
        assert curve.effect[0.5] == pytest.approx(chance, abs=1e-5)
    language, vocabulary = example_names["language_concepts"], example_names["tokenizer"].vocab
    with nc.intervene(language, steer={0: 0.5}):
        chances = language.forward_func(**language.encode(TEXTS[:1]).kwargs).logits[0].softmax(1).mean(0)
    good, bad = chances[[vocabulary["good"], vocabulary["bad"]]].tolist()
    curve = nc.steering_curve(language, 0, TEXTS[:1], nc.Versus("good", "bad"), strengths=[0.5])
    assert curve.effect[0.5] == pytest.approx(good / (good + bad), abs=1e-5)
