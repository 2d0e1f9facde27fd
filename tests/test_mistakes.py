"""A newcomer's slips get a message that names the cause."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import NMF

import netinterp_captum as nc
from netinterp_captum import LayerConceptGraph, Tag, evaluate, intervene

SLIPS = {
    "unit.index": lambda concepts, _: intervene(concepts, ablate=[concepts.units[0]]).__enter__(),
    "the word's place": lambda *_: Tag("went"),
    "number of bytes": lambda concepts, inputs: concepts.fit(inputs, memory_budget="1GB"),
    "not a column's name": lambda concepts, inputs: concepts.fit(inputs, "target"),
    "not units' numbers": lambda concepts, _: evaluate(concepts, ablate=[0, 1]),
    "the model itself": lambda concepts, _: LayerConceptGraph(concepts.forward_func.state_dict(), "1"),
}


@pytest.mark.parametrize("message", SLIPS)
def test_slips(concepts, network, message):
    with pytest.raises(TypeError, match=message):
        SLIPS[message](concepts, network[1])


@pytest.mark.filterwarnings("error")
def test_targets_from_a_table(concepts, network):
    expected, targets = concepts.attribute(network[1][:2], target=[2, 0]), pd.Series([2, 0], index=[7, 3])
    for form in (targets, targets.to_numpy()):
        assert torch.equal(concepts.attribute(network[1][:2], target=form), expected)


def test_an_example_that_gives_nan_is_named(concepts, network, tmp_path):
    inputs = network[1][:60].clone()
    inputs[41, 0] = torch.nan
    for call in (nc.class_importance, lambda fit, data: nc.write_report(fit, tmp_path / "page", data=data)):
        with pytest.raises(ValueError, match="Example 41"):
            call(concepts, inputs)
    with pytest.warns(UserWarning, match="first example 41"):
        concepts.attribute(inputs, target=0)


def test_classes_keep_what_follows_a_comma(concepts, network, tmp_path):
    network[0].config = SimpleNamespace(id2label={0: "Toxic, mild", 1: "Toxic, severe", 2: "Clean, surely"})
    page = nc.write_report(concepts.fit(network[1], torch.arange(300) % 3), tmp_path / "page").read_text(
        "utf-8"
    )
    assert all(name in page for name in network[0].config.id2label.values())
    assert "mathjax_ignore" in concepts._repr_html_().split(">")[0]


def test_a_length_past_the_models_and_half_a_surrogate_pair(example_names, tmp_path):
    modality = nc.Text(example_names["tokenizer"], max_length=10_000)
    concepts = nc.LayerConceptGraph(example_names["model"], "bert.encoder.layer.0", modality=modality)
    with pytest.warns(UserWarning, match="longer than 512"):
        concepts.fit([*example_names["texts"], "the film " * 300, "good \ud83d film"]).save(tmp_path / "fit")
    assert nc.compare(concepts, ["good \ud83d film"])[0].features == ["good", "\ufffd", "film"]


@pytest.mark.parametrize(("loss", "penalty"), [("kullback-leibler", 0), (1.5, 0), ("frobenius", 0.05)])
def test_nmf_scores_follow_its_loss(loss, penalty):
    rows = np.random.default_rng(0).gamma(0.4, size=(300, 12)).astype(np.float32)
    options = {"alpha_W": penalty, "alpha_H": penalty / 10, "l1_ratio": 0.5, "max_iter": 2000, "tol": 1e-6}
    estimator = NMF(4, beta_loss=loss, solver="mu", random_state=0, **options)
    units = nc.find_units(rows, nc.Decomposition(estimator))
    estimator.fit(rows).components_ = units.scorer.weights.numpy()
    assert np.linalg.norm(units.transform(rows) - (own := estimator.transform(rows))) < 0.02 * np.linalg.norm(
        own
    )
