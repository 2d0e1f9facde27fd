"""Names, what units promote, ``search``, ``define`` and steering, on a model whose concepts are known."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import netinterp_captum as nc
from netinterp_captum.units.excerpts import Excerpt
from netinterp_captum.units.naming import unique_names
from netinterp_captum.units.phrases import Corpus
from tests.words import random_texts, word_tokenizer

TOPICS = [["cat", "dog", "bird"], ["soup", "rice", "bread"], ["moon", "star", "comet"]]
WORDS = [*(word for topic in TOPICS for word in topic), *(f"w{i}" for i in range(30))]
pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")


class Topics(nn.Module):
    """Each topic has eight neurons of its own, which vote for its class."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(0.3 * torch.randn(len(WORDS) + 2, 24))
        self.table.weight[2:11] += 2 * torch.eye(3).repeat_interleave(3, 0).repeat_interleave(8, 1)
        self.table.weight[0] = 0

    def forward(self, ids):
        return self.table(ids).sum(1).view(-1, 3, 8).mean(2)


@pytest.fixture(scope="module")
def topics():
    torch.manual_seed(0)
    texts = random_texts(600, WORDS, 3)
    modality, discovery = nc.Text(word_tokenizer(WORDS)), nc.GraphCommunities(3)
    return nc.LayerConceptGraph(Topics(), "table", modality=modality, discovery=discovery).fit(texts), texts


def test_units_are_found_by_their_words_and_promote_their_class(topics):
    for number, words in enumerate(TOPICS):
        for query in (words[0], words, f"w1 {words[1]} w2 w3 w4"):
            unit = topics[0].search(query)[0]
            assert set(unit.name.split(" / ")) <= set(words) and unit.promotes == (f"class {number}",)
    with pytest.raises(ValueError, match="empty"):
        topics[0].search(" ")


def test_a_unit_that_peaks_alike_in_every_example_does_not_let_a_mention_outweigh_the_response(topics):
    concepts = copy.deepcopy(topics[0])
    animals, food, sky = (concepts.search(words)[0] for words in TOPICS)
    vars(animals).update(name="animals", top_words=())
    vars(food).update(top_words=("cat",))
    vars(sky).update(histogram=(np.array([600]), np.array([50.0, 50.1])), prototypes=())
    assert concepts.search("cat")[0].name == "animals"


def test_picture_units_are_named_by_their_classes_and_found_by_a_picture():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 12, 1, groups=3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 3)
    )
    model[0].weight.data.fill_(1), model[3].weight.data.copy_(torch.eye(3).repeat_interleave(4, 1))
    model.config = type("Config", (), {"id2label": dict(enumerate(["red", "green", "blue"]))})
    model[0].bias.data.zero_(), model[3].bias.data.zero_()
    # One colour leads in each picture, so that a unit's prototypes are of its class.
    brightness = 0.3 + 0.7 * torch.eye(3)[torch.arange(200) % 3]
    concepts = nc.LayerConceptGraph(model, "0").fit(
        torch.rand(200, 3, 4, 4) ** 8 * brightness[..., None, None]
    )
    assert sorted(unit.name for unit in concepts.units) == ["blue", "green", "red"]
    green = torch.tensor([0.0, 1, 0])[:, None, None].expand(3, 4, 4)
    assert concepts.search(green)[0].name == "green" and [x.name for x in concepts.search("Blue")] == ["blue"]


@pytest.mark.parametrize("seed", range(20))
def test_names_are_unique(seed):
    draw = random.Random(seed)
    terms = ["a", "b", "c", "a #2", "unit 3", "x" * 60]
    names = unique_names([draw.sample(terms, draw.randrange(5)) for _ in range(40)])
    assert len(set(names)) == 40 and not any("…" in name for name in names)


def test_a_phrase_stands_where_the_context_makes_the_unit_fire():
    texts = [text + " ." for text in random_texts(2000, ["not", "good", "dull", "with", *WORDS[9:21]], 4)]
    marks = {"not good": "good", "good": "good", "dull": ".", "with w": "w"}
    usage = Corpus(texts, np.array([[float(mark in text) for mark in marks] for text in texts]))

    def peak(text, mark):
        start = text.index(marks[mark], text.index(mark) + (mark == "with w"))
        word = text[start:].split()[0]
        return Excerpt(text, word, (start, start + len(word)))

    peaks = [[peak(text, mark) for text in texts if mark in text][:60] for mark in marks]
    assert [usage.terms(unit, excerpts)[0] for unit, excerpts in enumerate(peaks)] == [
        "not good",
        "good",
        "full stop in texts with dull",
        "with …",
    ]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_defined_unit_works_wherever_a_unit_does(topics, tmp_path, is_loaded):
    concepts, texts = topics
    model, path = concepts.forward_func, tmp_path / "fit"

    def reloaded(fit):
        fit.save(path)
        return nc.LayerConceptGraph.load(path, model, modality=fit.modality)

    plain = [text for text in texts if "w7" not in text.split()]
    mine = (reloaded(concepts) if is_loaded else concepts).define(
        "seven", [f"{x} w7" for x in plain[:80]], plain[80:160]
    )
    mine, probe = reloaded(mine), ["w1 w7 cat", "w1 w2 cat"]
    unit = mine.units[-1]
    assert (unit.index, unit.name, len(concepts.units)) == (3, "seven", 3) and unit.accuracy > 0.95
    assert {best.excerpt.word for best in unit.prototypes} == {"w7"} and mine.search("w7")[0].index == 3
    assert (mine.codes(probe, per="position")[..., 3] > 0).tolist() == [[False, True, False], [False] * 3]
    ledgers, ids = mine.explain(probe, 1), mine.encode(probe).args[0]
    with nc.intervene(mine, remove=[3]):
        without = model(ids)[:, 1]
        assert not mine.codes(probe)[:, 3].any()
    np.testing.assert_allclose(
        [ledger.shares[3] for ledger in ledgers], model(ids)[:, 1] - without, atol=1e-4
    )
    assert mine.units.directions.shape == (4, 24) and mine.attribute(probe, target=0)[0, 3] != 0
    assert len(nc.evaluate(mine, texts[:100], resamples=1)) == len(nc.class_importance(mine, texts[:20])) == 4
    assert "seven" in nc.write_report(mine, tmp_path / "page", comparisons=nc.compare(mine, probe)).read_text(
        "utf-8"
    )


def test_a_concept_that_the_layer_lacks_is_flagged(topics):
    concepts, texts = topics
    with pytest.warns(UserWarning, match="held-out accuracy"):
        assert concepts.define("nothing", texts[:100], texts[100:200]).units[-1].accuracy < 0.6
    with pytest.raises(ValueError, match="at least 3"):
        concepts.define("few", texts[:2], texts[2:])


def test_the_steering_curve_is_what_intervene_does(topics):
    concepts, texts = topics
    unit, ids = concepts.search("soup")[0].index, concepts.encode(texts[:40:4]).args[0]
    curve = nc.steering_curve(concepts, unit, texts[:40:4], max_kl=0.1)
    best, intact = curve.attrs["best"], concepts.forward_func(ids).softmax(1)
    with nc.intervene(concepts, steer={unit: best}):
        steered = concepts.forward_func(ids).softmax(1)
    kl = (intact * (intact / steered).log()).sum(1).mean()
    np.testing.assert_allclose(curve.loc[best, ["effect", "kl"]], [steered[:, 1].mean(), kl], atol=1e-5)
    assert curve.attrs["target"] == [1] and best == curve.index[curve.kl <= 0.1].max() > 0
