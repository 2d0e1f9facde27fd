"""A probability flips at 0.5 however the model writes it, and a logit at 0 wherever its values lie."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

import netinterp_captum as nc
from netinterp_captum.fitting.reference_output import ReferenceOutput
from netinterp_captum.model.facts import ModelFacts
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")

# From two logits to the model's output.
PROBABILITIES = {
    "sigmoid": lambda z: z[:, :1].sigmoid(),
    "in place and squeezed": lambda z: z[:, :1].clone().sigmoid_().squeeze(),
    "clamped": lambda z: z[:, 0].sigmoid().clamp(1e-6, 1 - 1e-6).float(),
    "by hand": lambda z: 1 / (1 + torch.exp(-z[:, 0])),
    "tanh": lambda z: (z[:, 0].tanh() + 1) / 2,
    "softmax": lambda z: z.softmax(1)[:, 1],
    "log-softmax": lambda z: functional.log_softmax(z, 1).exp()[:, 1:],
    "ensemble": lambda z: torch.stack([z[:, 0].sigmoid(), z[:, 1].sigmoid()]).mean(0),
    "complement": lambda z: 1 - functional.logsigmoid(z[:, 0]).exp(),
}
OTHERS = {
    "small logit": (lambda z: 0.5 + z[:, 0] / 100, "score", 0),
    "rating": (lambda z: 5 * (z[:, 0] - 6).sigmoid(), "score", 0),
    "gated logit": (lambda z: z[:, 0].sigmoid() * (z[:, 1] / 100 + 0.5), "score", 0),
    "two sigmoids": (lambda z: z.sigmoid().view(-1, 2), "labels", 0.5),
    "softmax": (lambda z: z.softmax(1), "classes", 0),
    "both sides": (lambda z: torch.cat([1 - z[:, :1].sigmoid(), z[:, :1].sigmoid()], 1), "classes", 0),
}


def fitted(last_step, **options):
    """A frozen model, which autograd says nothing about."""
    torch.manual_seed(0)
    model = Net(lambda m, x: last_step(m.head(m.first(x))), first=nn.Linear(4, 24), head=nn.Linear(24, 2))
    rows = torch.randn(200, 4)
    return nc.LayerConceptGraph(model.requires_grad_(False), "first", **options).fit(rows), model, rows


@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_lone_probability_is_decided_at_one_half(name):
    concepts, model, rows = fitted(PROBABILITIES[name])
    classes = (model(rows).flatten() > 0.5).long()
    assert (concepts.facts.task, concepts.facts.threshold) == ("score", 0.5) and len(classes.unique()) == 2
    pd.testing.assert_frame_equal(
        nc.class_importance(concepts, rows), nc.class_importance(concepts, rows, classes)
    )
    assert nc.diagnose(concepts, rows, classes).error_rate == 0


@pytest.mark.parametrize("name", OTHERS)
def test_other_outputs_between_0_and_1(name):
    last_step, task, threshold = OTHERS[name]
    concepts, model, rows = fitted(last_step)
    assert 0 <= model(rows).min() <= model(rows).max() <= 1
    assert (concepts.facts.task, concepts.facts.threshold) == (task, threshold)


def test_a_function_that_gives_a_probability_flips_at_one_half():
    concepts, _, rows = fitted(lambda z: z)
    flips = nc.minimal_flip(concepts, rows[:12], lambda output, _: output.softmax(1)[:, 1])
    flipped = [flip for flip in flips if flip.flipped]
    assert flipped and all((flip.output > 0.5) != (flip.changed_output > 0.5) for flip in flipped)


def test_an_output_of_unknown_kind_is_refused_where_it_decides_nothing():
    concepts, _, rows = fitted(lambda z: torch.from_numpy(z[:, 0].sigmoid().detach().numpy()))
    calls = partial(nc.class_importance, method="ablation"), partial(nc.compare, methods="omission")
    for call in (nc.minimal_flip, *calls):
        with pytest.raises(ValueError, match=r"threshold=0\.5"):
            call(concepts, rows[:4])
    assert any(flip.flipped for flip in nc.minimal_flip(concepts, rows[:12], threshold=0.5))
    assert not nc.minimal_flip(fitted(OTHERS["small logit"][0])[0], rows[:1])[0].flipped


def test_a_mask_of_probabilities_is_explained_on_its_own_cells():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 1, 1), nn.Sigmoid())
    pictures = torch.randn(40, 3, 4, 4)
    model[2].bias.data -= model[:3](pictures).median().item()
    (ledger,) = nc.LayerConceptGraph(model, "1").fit(pictures).explain(pictures[:1], 1)
    leads = model(pictures[:1]) - 0.5
    assert ledger.output == pytest.approx(leads[leads > 0].mean().item(), abs=1e-6)


def test_probabilities_at_each_position_get_their_true_divergence():
    first, second = torch.randn(2, 1, 5, 3, generator=torch.Generator().manual_seed(0)).softmax(-1)
    facts = ModelFacts(task="tags", gives_probabilities=True)
    error, _ = ReferenceOutput(first, torch.ones(5, dtype=torch.bool), facts).errors(second)
    np.testing.assert_allclose(error, (first * (first / second).log()).sum(), rtol=1e-5)


def test_a_model_that_could_not_be_tried_is_judged_by_its_scores():
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    for scores in (logits, logits.exp()):
        torch.testing.assert_close(ModelFacts(task="classes").logits(scores), logits)


def test_logits_that_add_up_to_1_are_no_probabilities():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(60, 3)
    model[2].weight.data[1], model[2].bias.data[:] = -model[2].weight.data[0], 0.5
    assert model(rows[:4]).min() > 0 and torch.allclose(model(rows).sum(1), torch.ones(60))
    for network, expected in ((model, False), (nn.Sequential(*model, nn.Softmax(1)), True)):
        assert nc.LayerConceptGraph(network, "1").fit(rows).facts.gives_probabilities is expected


@pytest.mark.parametrize(
    ("outputs", "explained"),
    [
        (lambda hidden, logits: (hidden, logits), 1),
        (lambda hidden, logits: (logits.square().mean(), logits), 1),
        (lambda hidden, logits: (logits, hidden), 0),
        (lambda hidden, logits: (logits, logits.softmax(1).amax(1)), 0),
    ],
)
def test_a_loss_or_a_hidden_state_is_not_taken_for_the_prediction(outputs, explained):
    torch.manual_seed(0)
    model = Net(
        lambda m, x: outputs(hidden := m.first(x), m.head(hidden.relu())),
        first=nn.Linear(4, 24),
        head=nn.Linear(24, 3),
    )
    rows = torch.randn(200, 4)
    (ledger,) = nc.LayerConceptGraph(model, "first").fit(rows).explain(rows[:1], 2)
    assert ledger.output == pytest.approx(model(rows[:1])[explained][0, 2].item())
