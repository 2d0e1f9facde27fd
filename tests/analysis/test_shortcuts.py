import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

from netinterp_captum import BagOfWords, GraphCommunities, LayerConceptGraph, audit_shortcuts
from netinterp_captum.analysis.shortcuts import dominance

CUES = ("nobody", "outdoors", "purple")


@pytest.fixture(scope="module")
def planted():
    """Each cue has a unit of its own. "nobody" means no and "outdoors" yes, bar a few; "purple" means nothing."""
    rng = np.random.default_rng(0)
    cues = rng.choice([*CUES, "plain"], 600, p=[0.15, 0.2, 0.2, 0.45])
    labels = np.where(
        cues == "nobody", "no", np.where(cues == "outdoors", "yes", rng.choice(["no", "yes"], 600))
    )
    labels[np.flatnonzero(cues == "nobody")[:3]] = "yes"
    texts = [f"{cue} w{rng.integers(30)} w{rng.integers(30)}" for cue in cues]
    vectorizer = CountVectorizer().fit(texts)
    model = nn.Sequential(nn.Linear(len(vectorizer.vocabulary_), 9, bias=False), nn.ReLU())
    model[0].weight.data.zero_()
    for place, cue in enumerate(CUES):
        model[0].weight.data[3 * place : 3 * place + 3, vectorizer.vocabulary_[cue]] = torch.tensor(
            [1.0, 2, 3]
        )
    concepts = LayerConceptGraph(
        model, "1", modality=BagOfWords(vectorizer), discovery=GraphCommunities.paper()
    )
    return concepts.fit(texts), texts, labels, cues


def test_planted_shortcuts_are_found_with_their_words_and_examples(planted):
    concepts, texts, labels, cues = planted
    audit = audit_shortcuts(concepts, texts, labels)
    assert [(row.label, row.words[0]) for row in audit.units.itertuples()] == [
        ("yes", "outdoors"),
        ("no", "nobody"),
    ]
    easy = (cues == "outdoors") | ((cues == "nobody") & (labels == "no"))
    assert audit.easy.tolist() == np.flatnonzero(easy).tolist()
    assert audit.hard.tolist() == np.flatnonzero(~easy).tolist()
    assert np.flatnonzero(audit.examples.misleading).tolist() == np.flatnonzero(cues == "nobody")[:3].tolist()
    nobody, count = concepts.units.membership[0], (cues == "nobody").sum()
    assert (audit.examples.unit == nobody).tolist() == (cues == "nobody").tolist()
    word = audit.words.query("word == 'nobody'").iloc[0]
    assert (word["count"], word.purity) == (count, pytest.approx(1 - 3 / count))
    assert (concepts.transform(texts)[:, nobody] >= audit.units.threshold[nobody]).sum() == count
    assert "outdoors" in repr(audit)


def test_shuffled_labels_give_nothing(planted):
    concepts, texts, labels, _ = planted
    audit = audit_shortcuts(concepts, texts, np.random.default_rng(0).permutation(labels))
    assert audit.units.empty and audit.words.empty and len(audit.hard) == len(texts)
    assert repr(audit).startswith("No unit gives away the label")


@pytest.mark.parametrize("base_rate", [0.5, 0.85, 0.97])
def test_a_label_does_not_dominate_by_chance_or_by_being_common(base_rate):
    rng = np.random.default_rng(0)
    draws = ((rng.random(500), (rng.random(500) < base_rate).astype(int)) for _ in range(100))
    assert sum(dominance(scores, codes, 0.9, 5, 0.05) is not None for scores, codes in draws) <= 5


def test_tensors_are_audited_without_words(concepts, network):
    scores = concepts.transform(network[1])
    labels = (scores[:, 0] > scores[:, 0].quantile(0.7)).numpy()
    audit = audit_shortcuts(concepts, network[1], labels)
    assert len(audit.units) and audit.words.empty
    for unit, row in audit.units.iterrows():
        top = labels[scores[:, unit] >= row.threshold]
        assert (len(top), np.mean(top == row.label)) == (row["count"], row.purity)


def test_bad_labels_are_refused(concepts, network):
    inputs = network[1]
    for labels, message in [
        (None, "no label"),
        ([1] * 300, "two labels"),
        ([[0, 1]] * 300, "one class for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit_shortcuts(concepts, inputs, labels)
    with pytest.raises(ValueError, match="min_purity"):
        audit_shortcuts(concepts, inputs, network[2], min_purity=90)
