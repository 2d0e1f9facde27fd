"""Every way to name a target gives the model's own number, in every call."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from captum.attr import LayerGradientXActivation
from torch import nn

from netinterp_captum import LayerConceptGraph, Target, Versus, compare, minimal_flip, trace
from netinterp_captum.base.classes import class_index

LABELS = ["Walker hound, Walker foxhound", "English foxhound", "Cardigan, Welsh corgi", "cardigan"]
CONFIG = SimpleNamespace(id2label=dict(enumerate(LABELS)))


@pytest.fixture(scope="module")
def dogs():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, 4)), 3 * torch.randn(300, 4)
    model.config = CONFIG
    return LayerConceptGraph(model, "1").fit(inputs), model, inputs[:3]


class Weakest:
    """A user's target that depends on the example."""

    def resolve(self, forward_pass):
        index = int(forward_pass.logits.argmin())
        return Target("the weakest class", lambda output, batch: output[:, index])


def margin(logits):
    return -logits.topk(2).values.diff()[:, 0]


@pytest.mark.parametrize(
    ("target", "value"),
    [
        (None, margin),
        ("walker FOXHOUND", lambda logits: logits[:, 0]),
        (["English foxhound", "cardigan", "Welsh corgi"], lambda logits: logits[[0, 1, 2], [1, 3, 2]]),
        (Versus("Walker hound", 1), lambda logits: logits[:, 0] - logits[:, 1]),
        (Target("the spread", lambda output, _: 10 * output.std(1)), lambda logits: 10 * logits.std(1)),
        (Weakest(), lambda logits: logits.amin(1)),
    ],
)
def test_a_target_means_the_same_in_every_call(dogs, target, value):
    concepts, model, inputs = dogs
    expected = value(model(inputs)).detach()
    for results in (
        concepts.explain(inputs, target),
        compare(concepts, inputs, target, methods="random"),
        minimal_flip(concepts, inputs, target),
    ):
        np.testing.assert_allclose([result.output for result in results], expected, atol=1e-5)
    first = target[0] if isinstance(target, list) else target
    assert trace([concepts], inputs[0], first).output == pytest.approx(expected[0].item(), abs=1e-5)
    cells = LayerGradientXActivation(lambda x: value(model(x)), model[1]).attribute(inputs).detach()
    torch.testing.assert_close(concepts.attribute(inputs, target=target, per="neuron"), cells)
    # The head is linear, so but for the spread an ablation takes away exactly the gradient's share.
    if not isinstance(target, Target):
        drops = concepts.ablation_effects(inputs, [[0, 5]], target, internal_batch_size=2)
        torch.testing.assert_close(drops[:, 0], cells[:, [0, 5]].sum(1))


def test_versus_flips_when_the_order_of_its_classes_does(dogs):
    concepts, model, inputs = dogs
    for flip, result, logits in zip(
        minimal_flip(concepts, inputs, Versus(2, 3)),
        compare(concepts, inputs, Versus(2, 3), methods="random"),
        model(inputs),
        strict=True,
    ):
        changed = model(flip.changed)
        assert flip.flipped == ((logits[2] > logits[3]) != (changed[2] > changed[3]))
        assert result.direction == (1 if logits[2] > logits[3] else -1)


def test_titles_are_in_words(dogs):
    concepts, _, inputs = dogs
    targets = [lambda output, _: output[:, 0], Versus(1, "cardigan"), Weakest()]
    assert [ledger.title for ledger in concepts.explain(inputs, targets)] == [
        "Why this output?",
        "Why English foxhound over cardigan?",
        "Why the weakest class?",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Cardigan", "names the classes 2 .* and 3"),
        ("Englsh foxhound", "Did you mean 'english foxhound'"),
        ("foxhound", "'english foxhound' or .*'walker foxhound'"),
        ("submarine", "Its classes are"),
    ],
)
def test_unknown_and_ambiguous_names_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        class_index(CONFIG.id2label, name)


def test_versus_needs_two_classes(dogs):
    concepts, _, inputs = dogs
    with pytest.raises(ValueError, match="Both sides"):
        concepts.explain(inputs, Versus("Walker hound", 0))
    with pytest.raises(ValueError, match="second=4 is out of range"):
        concepts.explain(inputs, Versus(0, 4))
