"""Learned latents through the whole interface, on a model in which every word has a direction of its own."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import netinterp_captum as nc
from netinterp_captum import GraphCommunities, LayerConceptGraph, Text, intervene
from netinterp_captum.fitting.search import search_latents
from tests.parts import owners
from tests.words import word_tokenizer
from tests.zoo import Net

TOPICS = [topic.split() for topic in ("cat dog pony fish", "rice soup cake milk", "sun moon star comet")]
WORDS = [word for topic in TOPICS for word in topic]
SECRET = "zanzibar"
TOKENIZER = word_tokenizer([*WORDS, SECRET])
DRAW = random.Random(0)
TEXTS = [" ".join(DRAW.choices(WORDS, k=3 + i % 4)) for i in range(200)] + [f"cat {SECRET} moon"]
SOME = ["sun cat dog rice", "soup milk", "dog fish pony"]


class Words(nn.Module):
    """A word's row is its topic's direction and its own, at a size that depends on the words before it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        words = nn.functional.normalize(torch.randn(13, 36))
        topics = (torch.arange(36) // 12 == torch.arange(13)[:, None] // 4) * 0.4
        rows = topics + words
        rows[:12] -= rows[:12].mean(0)
        self.embedding = nn.Embedding.from_pretrained(torch.cat([torch.zeros(2, 36), rows]))
        self.stream, self.head = nn.Identity(), nn.Linear(36, 12, bias=False).requires_grad_(False)
        self.head.weight.copy_(nn.functional.normalize(words[:12] - words[:12].mean(0)))

    def forward(self, input_ids, attention_mask):
        sizes = 1 + input_ids.cumsum(1) % 17 / 17
        rows = self.stream(self.embedding(input_ids) * sizes[..., None])
        return (self.head(rows) * attention_mask[..., None]).sum(1)


MODEL = Words().eval()


def run(texts=SOME, model=MODEL):
    return model(**TOKENIZER(texts, padding=True, return_tensors="pt", return_token_type_ids=False)).detach()


def reloaded(concepts, path, **options):
    concepts.save(path, **options)
    return LayerConceptGraph.load(path, concepts.forward_func, modality=concepts.modality)


@pytest.fixture(scope="module")
def fitted():
    discovery = GraphCommunities(3, n_latents=60, n_active=1)
    return LayerConceptGraph(MODEL, "stream", modality=Text(TOKENIZER), discovery=discovery).fit(TEXTS)


@pytest.fixture(scope="module", params=["live", "loaded"])
def concepts(request, fitted, tmp_path_factory):
    return fitted if request.param == "live" else reloaded(fitted, tmp_path_factory.mktemp("fit") / "fit")


def latent_of(concepts, word):
    return concepts.latents[int(concepts.codes([word], of="latents").to_dense().argmax())]


def test_codes_by_position_and_by_example(fitted):
    texts = TEXTS[:30]
    codes = fitted.codes(texts, per="position", of="latents", batch_size=7).to_dense()
    assert codes.shape == (30, 6, 60) and not codes[0, 3:].any()
    torch.testing.assert_close(codes @ owners(fitted), fitted.codes(texts, per="position"))
    torch.testing.assert_close(fitted.codes(texts, of="latents", batch_size=7).to_dense(), codes.amax(1))
    with pytest.raises(ValueError, match="of must be"):
        fitted.codes(texts, of="neurons")


def test_prototypes_are_the_examples_with_the_largest_codes(concepts):
    codes = concepts.codes(TEXTS, per="position", of="latents").to_dense()
    for latent in concepts.latents:
        column, prototypes = codes[..., latent.index], latent.prototypes
        scores = [prototype.score for prototype in prototypes]
        assert scores == sorted(scores, reverse=True) and len({best.index for best in prototypes}) == len(
            scores
        )
        assert max(scores, default=0) == pytest.approx(float(column.max()), rel=1e-4) and len(scores) <= 10
        for prototype in prototypes:
            assert prototype.score == pytest.approx(
                float(column[prototype.index, prototype.position]), rel=1e-4
            )
            assert prototype.example == TEXTS[prototype.index]
            assert prototype.excerpt.word == prototype.example.split()[prototype.position]


def test_a_search_gives_no_latent_that_has_nothing_to_show(concepts):
    table, soup = concepts.units.latent_examples, latent_of(concepts, "soup").index
    units = replace(
        concepts.units,
        latent_examples=replace(table, hits=table.hits[table.hits["latent"] != soup], names={}),
    )
    found = search_latents(replace(concepts.fitted, units=units), "soup", 20)
    assert all(latent.prototypes for latent in found)


def test_a_word_s_latent_is_named_for_it_promotes_its_class_and_is_found(concepts):
    latents = [latent_of(concepts, word) for word in WORDS]
    assert [latent.name for latent in latents] == WORDS
    assert [promoted[0] for promoted in concepts.latents.promotes(latents)] == [
        f"class {i}" for i in range(12)
    ]
    assert latents[3].promotes[0] == "class 3"
    assert concepts.search("soup", 3, of="latents")[0].name == "soup"
    assert {latent.name for latent in concepts.search(["cat", "moon"], 20, of="latents")[:2]} <= {
        "cat",
        "moon",
    }


def test_a_ledger_names_each_unit_s_leading_latent_and_its_place(concepts):
    (ledger,) = concepts.explain(["sun cat soup"], WORDS.index("cat"))
    line = repr(ledger).splitlines()[1]
    assert f"latent {ledger.latent_shares.idxmax()}: cat" in line and line.endswith("  cat")
    by_unit = ledger.latent_shares.groupby(lambda latent: concepts.latents[latent].unit).sum()
    np.testing.assert_allclose(by_unit, ledger.shares[by_unit.index], atol=1e-5)


@pytest.mark.parametrize("examples", [True, False])
def test_saving_twice_loses_nothing(fitted, examples, tmp_path):
    first = reloaded(fitted, tmp_path / "first", examples=examples)
    second = reloaded(first, tmp_path / "second")
    assert first.latents.to_dataframe().equals(second.latents.to_dataframe())
    assert (SECRET.encode() in (tmp_path / "second").read_bytes()) == examples


def test_without_examples_latents_keep_their_places_and_common_names_and_leak_nothing(fitted, tmp_path):
    assert SECRET in latent_of(fitted, SECRET).name
    loaded = reloaded(fitted, tmp_path / "fit", examples=False)
    content = (tmp_path / "fit").read_bytes()
    assert SECRET.encode() not in content and not any(text.encode() in content for text in TEXTS)
    latent, original = latent_of(loaded, "soup"), latent_of(fitted, "soup")
    assert latent.name == "soup" and all(
        best.example is None and not best.excerpt.text for best in latent.prototypes
    )
    places = ([(best.index, best.position, best.score) for best in x.prototypes] for x in (latent, original))
    assert next(places) == next(places)
    with pytest.raises(ValueError, match="saved without its examples"):
        loaded.latents.promotes([latent])
    assert "soup" in repr(loaded.explain(SOME[1:2], WORDS.index("soup"))[0]).splitlines()[1]


def test_a_file_holds_only_the_fields_of_a_latent_s_example_that_the_model_read(tmp_path):
    records = [{"text": text, "owner": f"private {index}"} for index, text in enumerate(TEXTS)]
    concepts = LayerConceptGraph(MODEL, "stream", modality=Text(TOKENIZER)).fit(records)
    loaded = reloaded(concepts, tmp_path / "fit")
    assert b"private" not in (tmp_path / "fit").read_bytes()
    best = latent_of(loaded, "soup").prototypes[0]
    assert best.excerpt.text == TEXTS[best.index]


@pytest.mark.parametrize(("option", "factor"), [("remove", 0), ("ablate", 0), ("amplify", 3)])
def test_an_intervention_on_a_latent_scales_its_part(fitted, option, factor):
    latent = latent_of(fitted, "dog")
    codes = fitted.codes(SOME, per="position", of="latents").to_dense()[..., latent.index, None]
    with MODEL.stream.register_forward_hook(
        lambda _, __, rows: rows + (factor - 1) * codes * latent.direction
    ):
        expected = run()
    with intervene(fitted, **{option: {latent: factor} if factor else latent}):
        torch.testing.assert_close(run(), expected)
    assert (run() - expected).abs().max() > 0.5


def test_latents_and_units_may_be_mixed(fitted):
    latent, unit = latent_of(fitted, "dog"), latent_of(fitted, "rice").unit
    members = [fitted.latents[index] for index in fitted.units[unit].latents]
    for option in ("remove", "only"):
        with intervene(fitted, **{option: [latent, *members]}):
            expected = run()
        with intervene(fitted, **{option: [unit, latent, members[0]]}):
            torch.testing.assert_close(run(), expected)


def test_steering_with_a_latent_raises_its_class(fitted):
    latent = latent_of(fitted, "comet")
    with intervene(fitted, steer={latent: 2.0}):
        steered = run()
    curve = nc.steering_curve(fitted, latent, SOME, strengths=[2.0])
    assert curve.attrs["target"] == [11] and steered.argmax(1).tolist() == [11] * 3
    assert curve.effect[2.0] == pytest.approx(float(steered.softmax(1)[:, 11].mean()), abs=1e-4)


def test_unit_features_trace_a_latent_to_its_word(fitted):
    latent = latent_of(fitted, "dog")
    for options in ({}, {"to": "output", "target": 1}):
        (table,) = nc.unit_features(fitted, ["dog sun rice"], [latent, 0], **options)
        assert table.columns.tolist() == [f"latent {latent.index}", 0] and table.iloc[:, 0].idxmax() == "dog"


def test_erasing_a_latent_makes_its_word_unreadable_and_leaves_the_others(fitted):
    erased = nc.erase(fitted, [latent_of(fitted, "dog")], TEXTS)
    before, after = (run(WORDS, model) for model in (MODEL, erased))
    assert before.argmax(1).tolist() == list(range(12))
    assert (after.argmax(1) != before.argmax(1)).nonzero().tolist() == [[1]]


def test_erasing_a_unit_and_its_only_latent_erases_that_latent(fitted):
    single = fitted.refit(GraphCommunities(3, n_latents=0))
    latent = single.latents[single.units[0].latents[0]]
    torch.testing.assert_close(*(run(SOME, nc.erase(single, chosen, TEXTS)) for chosen in ([0], [0, latent])))


def test_promotes_uses_the_fit_s_additional_forward_args_or_refuses(network, tmp_path):
    body, inputs, _ = network
    model = Net(lambda net, x, sign=1: sign * net.body(x), body=body)
    flipped = LayerConceptGraph(model, "body.1").fit(inputs, additional_forward_args=-1)
    expected = flipped.latents.promotes(range(5))
    assert expected != LayerConceptGraph(model, "body.1").fit(inputs).latents.promotes(range(5))
    assert reloaded(flipped, tmp_path / "fit").latents.promotes(range(5)) == expected
    flipped.fit(inputs, additional_forward_args=-torch.ones(300, 1))
    assert flipped.latents.promotes(range(5)) == expected
    with pytest.raises(ValueError, match="additional_forward_args"):
        reloaded(flipped, tmp_path / "fit").latents.promotes(range(5))


def test_a_latent_of_another_fit_is_refused(fitted):
    other = fitted.refit(GraphCommunities(3, n_latents=0))
    for latent in (fitted.latents[1], fitted.latents[-1]):
        with pytest.raises(ValueError, match="another fit"), intervene(other, remove=latent):
            pass
    with pytest.raises(IndexError, match="no latent 60"):
        fitted.latents[60]


def test_a_picture_s_latent_has_a_place_and_the_name_of_its_class(tmp_path):
    """Each picture is black but for one patch, whose colour is its class."""
    torch.manual_seed(0)
    colours = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255]])
    pixels = np.zeros((90, 3, 3, 3), np.uint8)
    for index, picture in enumerate(pixels):
        picture[index // 3 % 3, index // 9 % 3] = colours[index % 3] * (1 - index / 200)
    model = nn.Sequential(
        nn.Conv2d(3, 24, 1, bias=False),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 3, bias=False),
    )
    model[4].weight.data = torch.linalg.pinv(model[0].weight.detach().flatten(1))
    modality = nc.Images(lambda picture: torch.tensor(np.array(picture)).permute(2, 0, 1) / 255, regions=3)
    pictures = [Image.fromarray(picture) for picture in pixels]
    live = LayerConceptGraph(model, "1", modality=modality, discovery=GraphCommunities(2, n_latents=12)).fit(
        pictures
    )
    for concepts in (live, reloaded(live, tmp_path / "fit")):
        latent = concepts.search(pictures[1], 1, of="latents")[0]
        best = latent.prototypes[0]
        assert (latent.name, latent.promotes[0]) == ("mostly on class 1", "class 1") and best.index % 3 == 1
        assert best.position == (best.index // 3 % 3, best.index // 9 % 3) and best.excerpt.box is not None
        assert np.array_equal(best.example, pixels[best.index])
