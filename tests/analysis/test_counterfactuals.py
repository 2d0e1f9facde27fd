import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

from netinterp_captum import BagOfWords, Images, LayerConceptGraph, Substitutes, Tabular, minimal_flip
from tests.zoo import Net


def linear(n_inputs, run=lambda m, x: m.head(m.first(x)), **options):
    torch.manual_seed(0)
    model, inputs = Net(run, first=nn.Linear(n_inputs, 16), head=nn.Linear(16, 2)), torch.randn(400, n_inputs)
    return LayerConceptGraph(model, "first", **options).fit(inputs), model, inputs


def decision(model, batch):
    output = model(*batch.args, **batch.kwargs)
    return getattr(output, "logits", output).argmax(-1).flatten().tolist()


@pytest.mark.parametrize("has_gradient", [True, False])
def test_on_a_linear_model_it_finds_the_smallest_set(has_gradient):
    run = lambda m, x: m.head(m.first(x if has_gradient else x.detach()))  # noqa: E731
    concepts, model, inputs = linear(9, run, modality=Tabular(list("abcdefghi"), baseline=0))
    keep = torch.tensor(list(itertools.product([0, 1], repeat=9)))
    for row, flip in zip(inputs, minimal_flip(concepts, inputs[:15]), strict=False):
        flips = model(row * keep).argmax(1) != model(row[None]).argmax()
        assert flip.flipped == flips.any() and flip.features == list("abcdefghi")
        assert len(flip.removed) == min((1 - keep[flips]).sum(1).tolist(), default=0)
        assert torch.equal(flip.changed, row.index_fill(0, torch.tensor(flip.removed, dtype=int), 0))


def test_the_flip_is_real_and_needs_every_feature():
    concepts, model, inputs = linear(60, lambda m, x: m.head(m.first(3 * x).tanh()))
    flips = minimal_flip(concepts, inputs[:15])
    assert max(len(flip.removed) for flip in flips) > 3
    for row, flip in zip(inputs, flips, strict=False):
        intact = model(row[None]).argmax()
        assert (model(flip.changed[None]).argmax() != intact) == flip.flipped == (flip.changed_output < 0)
        for back in flip.removed:
            assert model(torch.where(torch.arange(60) == back, row, flip.changed)[None]).argmax() == intact


@pytest.mark.parametrize("max_calls", [5, 12, 500])
def test_calls_are_counted_and_limited(max_calls):
    concepts, model, inputs = linear(40)
    model.head.bias.data[0] += 50
    rows = []
    with model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        (flip,) = minimal_flip(concepts, inputs[:1], max_calls=max_calls)
    assert flip.calls == sum(rows) - 1 <= max_calls
    assert not flip.flipped and flip.removed == [] and "No removal was found" in repr(flip)


def test_one_output_flips_from_either_side_of_its_threshold():
    concepts, model, inputs = linear(9, lambda m, x: m.head(m.first(x))[:, 0].sigmoid())
    flips = [flip for flip in minimal_flip(concepts, inputs[:20], threshold=0.5) if flip.flipped]
    assert {flip.output > 0.5 for flip in flips} == {True, False}
    assert all((model(flip.changed[None]) > 0.5) != (flip.output > 0.5) for flip in flips)


@pytest.mark.parametrize("name", ["concepts", "tagger_concepts", "language_concepts"])
def test_the_changed_text_gives_the_changed_input(name, example_names):
    concepts, texts = example_names[name], example_names["texts"][::9]
    flips = [
        flip for flip in minimal_flip(concepts, [*texts, ("the film", "was never good"), ""]) if flip.flipped
    ]
    assert flips
    for flip in flips:
        assert torch.equal(
            concepts.encode([flip.changed]).kwargs["input_ids"], flip.inputs.kwargs["input_ids"]
        )
        assert decision(concepts.forward_func, flip.inputs) != decision(
            concepts.forward_func, concepts.encode([flip.example])
        )
        assert "[MASK]" in repr(flip) and flip._repr_html_().count("<mark") >= 1


def test_substitutes_stand_in_the_changed_text(example_names):
    removal = Substitutes(example_names["masked_language_model"])
    flips = minimal_flip(example_names["language_concepts"], example_names["texts"][:4], removal=removal)
    assert any(flip.flipped for flip in flips)
    assert all(
        "[MASK]" not in flip.changed and (flip.changed != flip.example) == flip.flipped for flip in flips
    )


def test_a_planted_word_and_a_planted_region_are_all_that_must_go(example_names):
    texts = example_names["texts"]
    vectorizer = CountVectorizer().fit(texts)
    column, size = vectorizer.vocabulary_["dull"], len(vectorizer.vocabulary_)
    run = lambda m, x: 1e-3 * m.first(x).sum(1) + x[:, column] - 0.5  # noqa: E731
    words = LayerConceptGraph(
        Net(run, first=nn.Linear(size, 16)), "first", modality=BagOfWords(vectorizer)
    ).fit(texts)
    (flip,) = minimal_flip(words, ["the plot is dull"])
    assert [flip.features[i] for i in flip.removed] == ["dull"]

    pictures = [Image.effect_noise((12, 12), 20 + i) for i in range(30)]
    run = lambda m, x: 1e-5 * m.first(x).sum((1, 2, 3)) + x[:, 0, 4:8, 8:].mean((1, 2)) - 0.2  # noqa: E731
    modality = Images(lambda picture: torch.tensor(np.array(picture)) / 255, mode="L", regions=3)
    (flip,) = minimal_flip(
        LayerConceptGraph(Net(run, first=nn.Conv2d(1, 8, 2)), "first", modality=modality).fit(pictures),
        pictures[:1],
    )
    assert [flip.features[i] for i in flip.removed] == ["row 1, column 2"]
    assert not flip.changed[0, 4:8, 8:].any() and "The changed input" in flip._repr_html_()


def test_the_margin_is_over_whichever_class_wins(concepts, network):
    flips = [flip for flip in minimal_flip(concepts, 5 * network[1][:40]) if flip.flipped]
    for flip in flips:
        logits, top = network[0](flip.changed[None])[0], network[0](flip.example[None]).argmax()
        assert flip.changed_output == pytest.approx((logits[top] - logits.max()).item(), abs=1e-5)
    assert flips and "over the rest" in repr(flips[0])
