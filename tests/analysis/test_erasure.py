"""``erase`` is least-squares erasure, in a plain model that gives what the edit by hooks gives."""

import copy
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

import netinterp_captum as nc
from benchmarks.debugging import planted
from tests.words import random_texts

pytestmark = pytest.mark.filterwarnings(
    "ignore:The units of layer", "ignore:The units' codes", "ignore:The site has no"
)


def leace(rows, concept):
    """Belrose et al.'s formula."""
    x, z = (each.double().numpy() for each in (rows, concept))
    values, vectors = np.linalg.eigh(np.cov(x.T))
    white = vectors / np.sqrt(values) @ vectors.T
    slope = np.cov(x.T, z)[:-1, -1] / z.var(ddof=1)
    axis = white @ slope / np.linalg.norm(white @ slope)
    removed = np.linalg.inv(white) @ np.outer(axis, axis) @ white
    return torch.from_numpy(x - (x - x.mean(0)) @ removed.T).float()


@pytest.mark.parametrize(("layer", "where"), [("2", "'2'"), ("3", "'5'")])
def test_it_is_the_closed_form_folded_into_the_weights(tmp_path, layer, where):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 12), nn.Tanh(), nn.Dropout(), nn.Linear(12, 3))
    )
    rows, before = torch.randn(3000, 24), copy.deepcopy(model.eval().state_dict())
    concepts, cut = nc.LayerConceptGraph(model, layer, discovery=nc.SVD(4)).fit(rows), int(layer) + 1
    erased = nc.erase(concepts, [1], rows, labels=None)
    with torch.no_grad():
        expected = model[cut:](leace(model[:cut](rows), concepts.codes(rows)[:, 1]))
        assert (erased(rows) - expected).norm() < 0.01 * (model(rows) - expected).norm()
        assert erased.erasure["changed"] == pytest.approx(
            (erased(rows).argmax(1) != model(rows).argmax(1)).float().mean()
        )
    assert erased.erasure["where"].endswith(where) and erased.state_dict().keys() == before.keys()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "layer", "where"),
    [
        ("model", "bert.encoder.layer.0.intermediate.intermediate_act_fn", "folded"),
        ("model", "bert.encoder.layer.0", "after"),
        ("language_model", "transformer.h.0.mlp.c_proj", "folded"),
        ("language_model", "transformer.h.0", "new module"),
        ("language_model", "transformer.h.1", "new module"),
    ],
)
def test_transformers_keep_it_when_saved(example_names, tmp_path, name, layer, where):
    model, texts = example_names[name], example_names["texts"]
    concepts = nc.LayerConceptGraph(model, layer, modality=nc.Text(example_names["tokenizer"])).fit(texts)
    erased, inputs = nc.erase(concepts, [0], texts), concepts.encode(texts[:8]).kwargs
    assert where in erased.erasure["where"] and erased.erasure["kl"] > 0
    assert all(type(x).__module__.startswith(("torch.", "transformers.")) for x in erased.modules())
    if erased.erasure["folded"]:
        erased.save_pretrained(tmp_path)
        loaded = type(model).from_pretrained(tmp_path)
    else:
        torch.save(erased, tmp_path / "model")
        assert b"netinterp" not in (tmp_path / "model").read_bytes()
        loaded = copy.deepcopy(torch.load(tmp_path / "model", weights_only=False)).double().float()
    torch.testing.assert_close(loaded(**inputs).logits, erased(**inputs).logits)
    assert not torch.allclose(loaded(**inputs).logits, model(**inputs).logits)


def test_a_picture_model_loads_without_this_package(tmp_path):
    torch.manual_seed(0)
    model, pictures = planted.cnn(), torch.rand(60, 1, 12, 12)
    with pytest.warns(UserWarning, match="torch.save"):
        erased = nc.erase(nc.LayerConceptGraph(model, "1", discovery=nc.SVD(3)).fit(pictures), 0, pictures)
    torch.save((erased, pictures, erased(pictures)), tmp_path / "model")
    script = (
        "import sys, torch; sys.modules['netinterp_captum'] = None;"
        "model, x, y = torch.load('model', weights_only=False); assert torch.allclose(model(x), y, atol=1e-5)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("layer", "01")
def test_a_planted_word_stops_mattering(tmp_path, layer):
    planted.seed_all(0)
    texts = random_texts(1200, [f"w{i}" for i in range(60)], shortest=8)
    labels = [
        int(sum(int(word[1:]) - 29.5 for word in text.split()) + random.gauss(0, 30) > 0) for text in texts
    ]
    modality = nc.BagOfWords(CountVectorizer().fit([*texts, planted.WORD]))
    task = planted.Task(
        (texts[:800], labels[:800]), (texts[800:], labels[800:]), modality, None, planted.with_word
    )
    spoilt, reverse = task.marked(task.training, 0.9), task.marked(task.test, 0.1)
    model = planted.train(planted.mlp(61), modality.encode, spoilt, labels[:800], 8)
    concepts = nc.LayerConceptGraph(model, layer, modality=modality).fit(spoilt)
    concepts.define("mark", list(map(task.mark, texts[:100])), texts[100:200]).save(tmp_path / "fit")
    loaded = nc.LayerConceptGraph.load(tmp_path / "fit", model, modality=modality)
    erased, clean = nc.erase(loaded, [-1], reverse, labels=labels[800:]), task.accuracy(model, texts[800:])
    assert (
        erased.erasure["accuracy_before"] == pytest.approx(task.accuracy(model, reverse))
        and task.accuracy(model, reverse) < 0.6
    )
    assert erased.erasure["accuracy_after"] == pytest.approx(task.accuracy(erased, reverse))
    assert min(task.accuracy(erased, each) for each in (texts[800:], reverse)) > clean - 0.01


def test_refusals(concepts, network):
    model, inputs, _ = network
    with pytest.raises(ValueError, match="no unit"):
        nc.erase(concepts, [], inputs)
    with pytest.raises(ValueError, match="never fires"):
        nc.erase(concepts, [0], inputs[:1].repeat(9, 1))
    with pytest.raises(ValueError, match="not a function"):
        nc.erase(nc.LayerConceptGraph(lambda x: model(x), model[1]).fit(inputs), [0], inputs)


def test_a_column_whose_absence_is_evidence_too():
    """It is +1 or -1 with the label. Held at either, it would decide every example."""
    torch.manual_seed(0)
    rows = torch.randn(3000, 6)
    labels = (rows[:, 0] + rows[:, 1] > 0).long()
    rows[:, 5] = torch.where(torch.rand(3000) < 0.95, 1, -1) * (2 * labels - 1)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), *planted.mlp(32))
    planted.train(model, torch.stack, list(rows), labels, 3).append(nn.Softmax(1))
    rows[:, 5] = rows[torch.randperm(3000), 5]
    pair = (rows[:100].index_fill(1, torch.tensor(5), value) for value in (1, -1))
    concepts = nc.LayerConceptGraph(model, "3").fit(rows).define("column", *pair)
    cost = (erased := nc.erase(concepts, [-1], torch.utils.data.TensorDataset(rows, labels))).erasure
    assert cost["accuracy_before"] < 0.92 < 0.96 < cost["accuracy_after"] and cost["effect_left"] < 0.01
    assert cost["kl"] == pytest.approx(
        (model(rows) * (model(rows) / erased(rows)).log()).sum(1).mean().item(), rel=1e-3
    )


def test_a_definition_from_unmatched_examples_is_flagged_when_it_is_erased():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(600, 4)
    rows[:, 3] = (rows[:, 0] > 0) * 4.0
    concepts = nc.LayerConceptGraph(model, "1").fit(rows)
    with_it, others = rows[rows[:, 3] > 0][:100], rows[rows[:, 3] == 0][:100]
    twins = with_it * torch.tensor([1, 1, 1, 0])
    assert nc.erase(concepts.define("mark", with_it, twins), [-1], rows).erasure["paired"]
    with pytest.warns(UserWarning, match="do not look like pairs"):
        assert not nc.erase(concepts.define("mark", with_it, others), [-1], rows).erasure["paired"]
