"""Recovery is measured, as by plain hooks, on examples that the dictionary has not seen. No order matters."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, Text
from tests.parts import unit_parts
from tests.words import random_texts, word_tokenizer
from tests.zoo import Net

FEW = GraphCommunities(n_latents=12, n_active=2)  # So few that they miss a good part.


def held_out(concepts):
    return concepts.fitted.activations.held_out_examples


@torch.no_grad()
def outputs(concepts, model, inputs):
    """The intact output, that with the layer rebuilt, and that with the layer at the other examples' mean."""
    chosen = held_out(concepts)
    mean = model[:2](inputs[np.setdiff1d(np.arange(len(inputs)), chosen)]).flatten(0, -2).mean(0)
    rows = model[:2](inputs[chosen])
    rebuilt = concepts.units.dictionary.encode(rows).offset + unit_parts(concepts, inputs[chosen]).sum(-2)
    return [model[2:](layer) for layer in (rows, rebuilt, mean.expand_as(rows))]


def network(n_outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, n_outputs))
    model[-1].bias.data.zero_()
    return model


def test_a_classifier_s_figures_are_those_of_its_margins():
    model, inputs = network(5), 3 * torch.randn(600, 6)
    concepts = LayerConceptGraph(model, "1", discovery=FEW).fit(inputs)
    intact, rebuilt, at_mean = outputs(concepts, model, inputs)
    errors = [
        (x - intact).gather(1, intact.topk(2).indices).diff().square().sum() for x in (rebuilt, at_mean)
    ]
    recovery = concepts.recovery
    assert recovery.n_examples == len(intact) == 60 and 0 < recovery.agreement < 1
    assert recovery.recovered == pytest.approx(float(1 - errors[0] / errors[1]), abs=1e-4)
    assert recovery.agreement == pytest.approx(float((rebuilt.argmax(1) == intact.argmax(1)).float().mean()))
    truth, *others = (scores.log_softmax(1) for scores in (intact, rebuilt, at_mean))
    divergences = [nn.functional.kl_div(x, truth, reduction="sum", log_target=True) for x in others]
    assert recovery.by_kl == pytest.approx(float(1 - divergences[0] / divergences[1]), abs=1e-3)
    n_fired = len(concepts.codes(inputs[held_out(concepts)], of="latents").values())
    assert recovery.active == pytest.approx(n_fired / 60)


def test_among_many_classes_recovered_is_by_kl():
    model, inputs = network(120), 3 * torch.randn(600, 6)
    concepts = LayerConceptGraph(model, "1", discovery=FEW).fit(inputs)
    intact, *others = (scores.log_softmax(1) for scores in outputs(concepts, model, inputs))
    divergences = [nn.functional.kl_div(x, intact, reduction="sum", log_target=True) for x in others]
    errors = [(x - intact).gather(1, intact.topk(2).indices).diff().square().sum() for x in others]
    assert concepts.recovery.recovered == pytest.approx(float(1 - divergences[0] / divergences[1]), abs=1e-3)
    assert concepts.recovery.by_margin == pytest.approx(float(1 - errors[0] / errors[1]), abs=1e-3)


def test_a_tagger_s_figures_are_those_of_its_distributions():
    model, inputs = network(5), 3 * torch.randn(200, 4, 6)
    concepts = LayerConceptGraph(model, "1", discovery=FEW).fit(inputs)
    intact, rebuilt, at_mean = (scores.log_softmax(-1) for scores in outputs(concepts, model, inputs))
    errors = [nn.functional.kl_div(x, intact, reduction="sum", log_target=True) for x in (rebuilt, at_mean)]
    assert concepts.recovery.recovered == pytest.approx(float(1 - errors[0] / errors[1]), abs=1e-3)
    kept = rebuilt.argmax(-1) == intact.argmax(-1)
    assert concepts.recovery.agreement == pytest.approx(float(kept.float().mean()))


def test_amounts_have_no_agreement():
    model, inputs = network(2), 3 * torch.randn(300, 6)
    concepts = LayerConceptGraph(model, "1", discovery=FEW, facts={"task": "regression"}).fit(inputs)
    intact, *others = outputs(concepts, model, inputs)
    errors = [(x - intact).square().sum() for x in others]
    assert concepts.recovery.recovered == pytest.approx(float(1 - errors[0] / errors[1]), abs=1e-4)
    assert math.isnan(concepts.recovery.agreement) and "predictions" not in repr(concepts)


@pytest.mark.parametrize("n_copies", [1, 5])
@pytest.mark.filterwarnings("ignore:The units of layer")
def test_no_latent_has_learned_a_held_out_example_or_its_copy(n_copies):
    """There is a latent for every row, so the rows that were learned are rebuilt exactly by one of them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Linear(64, 10))
    rows = (torch.randn(100, 8).repeat(1, 8) + torch.randn(100, 64)).repeat(n_copies, 1)
    discovery = GraphCommunities(n_latents=80 * n_copies, n_active=1)
    concepts = LayerConceptGraph(model, "0", discovery=discovery).fit(rows)
    deviations = nn.functional.normalize(rows[:100] - concepts.units.dictionary.encode(rows[:1]).offset)
    likeness = (deviations @ concepts.latents.directions.T).amax(1)
    chosen = held_out(concepts) % 100
    assert len(set(chosen)) == 20 and likeness[chosen].max() < 0.8 and likeness.median() > 0.99
    assert concepts.recovery.recovered < 0.8


def assert_same_fit(one, other, probe):
    assert one.units.membership.tolist() == other.units.membership.tolist()
    assert [latent.unit for latent in one.latents] == [latent.unit for latent in other.latents]
    torch.testing.assert_close(one.latents.directions, other.latents.directions, atol=2e-3, rtol=0)
    torch.testing.assert_close(one.codes(probe), other.codes(probe), atol=0.01, rtol=0.01)
    assert one.recovery.recovered == pytest.approx(other.recovery.recovered, abs=1e-3)


@pytest.mark.parametrize("n_distinct", [500, 150])
def test_the_order_of_tensors_does_not_matter(n_distinct):
    model = network(5)
    inputs = 3 * torch.randn(n_distinct, 6)[torch.arange(500) % n_distinct]
    fits = [LayerConceptGraph(model, "1").fit(rows) for rows in (inputs, inputs[torch.randperm(500)])]
    assert len(fits[0].latents) > len(fits[0].units)
    assert_same_fit(*fits, inputs[:10])


def test_the_order_of_texts_and_their_padding_do_not_matter():
    class Reader(Net):
        def forward(self, input_ids, attention_mask):
            words = self.embedding(input_ids) * attention_mask[..., None]
            context = (words * torch.arange(1, 1 + input_ids.shape[1])[:, None].sqrt()).sum(1, keepdim=True)
            return (self.body(2 * words + context / 3) * attention_mask[..., None]).sum(1)

    model, texts = Reader(None, body=network(5), embedding=nn.Embedding(12, 6)), random_texts(300)
    fits = [
        LayerConceptGraph(model, "body.1", modality=Text(word_tokenizer())).fit(some, batch_size=batch_size)
        for some, batch_size in [(texts, 32), (sorted(texts), 32), (texts[::-1], 300)]
    ]
    assert_same_fit(fits[0], fits[1], texts[:10])
    assert [latent.name for latent in fits[0].latents] == [latent.name for latent in fits[1].latents]
    assert {texts[index] for index in held_out(fits[0])} == {
        texts[::-1][index] for index in held_out(fits[2])
    }
