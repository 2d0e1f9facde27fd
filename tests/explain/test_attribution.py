"""Unit attributions against Captum's, and inside Captum's own classes."""

import pytest
import torch
from captum.attr import (
    LayerConductance,
    LayerFeatureAblation,
    LayerGradientXActivation,
    NeuronGradient,
    NoiseTunnel,
)
from captum.concept import TCAV
from captum.metrics import sensitivity_max
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph

METHODS = ["gradient", "conductance", "ablation"]


@pytest.fixture
def convolutional():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 10, 2), nn.Tanh(), nn.Flatten(), nn.Linear(60, 6), nn.Tanh())
    inputs = torch.randn(200, 1, 3, 4)
    concepts = LayerConceptGraph(model, "1", discovery=GraphCommunities.paper()).fit(inputs)
    assert len(concepts.units) > 1
    return model, inputs[:5], concepts


def close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), atol=1e-5, rtol=1e-4, check_dtype=False)


def by_unit(cells, concepts):
    return torch.stack([cells[:, unit.neurons.tolist()].sum(1) for unit in concepts.units], 1)


@pytest.mark.parametrize("target", [2, [0, 1, 2, 3, 4], torch.tensor([4, 4, 0, 1, 1]), torch.tensor(3)])
@pytest.mark.parametrize("method", ["gradient", "conductance"])
def test_gradient_methods_equal_captum(convolutional, method, target):
    model, x, concepts = convolutional
    options = {"target": target} | ({"baselines": x[:1] / 2} if method == "conductance" else {})
    oracle = LayerConductance if method == "conductance" else LayerGradientXActivation
    cells = oracle(model, model[1]).attribute(x, **options)
    expected = {
        "neuron": cells,
        "position": by_unit(cells, concepts),
        "example": by_unit(cells, concepts).sum((2, 3)),
    }
    for per, value in expected.items():
        close(concepts.attribute(x, method=method, per=per, **options), value)
        close(concepts.attribute(x, method=method, per=per, internal_batch_size=2, **options), value)


def test_convergence_delta_equals_captum(convolutional):
    model, x, concepts = convolutional
    options = {"target": 1, "n_steps": 7, "return_convergence_delta": True}
    close(
        concepts.attribute(x, method="conductance", **options)[1],
        LayerConductance(model, model[1]).attribute(x, **options)[1],
    )


@pytest.mark.parametrize("baselines", [None, 0.5, torch.linspace(-1, 1, 60).view(1, 10, 2, 3)])
def test_ablation_equals_captum_with_the_layer_mask(convolutional, baselines):
    model, x, concepts = convolutional
    oracle, mask = LayerFeatureAblation(model, model[1]), concepts.layer_mask()
    firsts = [int(unit.neurons[0]) for unit in concepts.units]

    def ours(per):
        return concepts.attribute(x, baselines, 1, method="ablation", per=per)

    close(ours("neuron"), oracle.attribute(x, baselines, target=1))
    close(ours("example"), oracle.attribute(x, baselines, target=1, layer_mask=mask)[:, firsts, 0, 0])
    by_position = mask * 6 + torch.arange(6).view(2, 3)
    close(ours("position"), oracle.attribute(x, baselines, target=1, layer_mask=by_position)[:, firsts])


@pytest.mark.parametrize("method", METHODS)
def test_target_forms(convolutional, method):
    model, x, concepts = convolutional
    expected = concepts.attribute(x, target=[5, 1, 5, 1, 3], method=method)
    same = concepts.attribute(x, target=5, method=method)

    def attribute(forward, target):
        other = LayerConceptGraph(forward, model[1], discovery=concepts.discovery)
        return other.fit(concepts.fitted.recording.feed.examples.items.columns).attribute(
            x, target=target, method=method
        )

    close(attribute(lambda x: model(x).view(-1, 2, 3), [(1, 2), (0, 1), (1, 2), (0, 1), (1, 0)]), expected)
    close(attribute(lambda x: model(x).view(-1, 2, 3), (1, 2)), same)
    close(attribute(lambda x: model(x)[:, 5], None), same)
    close(attribute(lambda x: {"logits": model(x)}, 5), same)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cat", "method": "gradient"}, "no config.id2label"),
        ({"target": 6}, "outside the output"),
        ({"target": [0, 1]}, "each of the 5"),
        ({"target": 0, "method": "lime"}, "method must be one of"),
        ({"target": 0, "per": "unit"}, "per must be one of"),
        ({"target": 0, "method": "gradient", "return_convergence_delta": True}, "conductance"),
        ({"target": 0, "baselines": 0}, "starts from the offset"),
        ({"target": 0, "method": "conductance", "baselines": torch.zeros(7)}, "does not fit"),
        ({"target": 0, "method": "ablation", "baselines": torch.zeros(5, 1, 3, 4)}, "layer's values"),
    ],
)
def test_bad_arguments(convolutional, options, message):
    _, x, concepts = convolutional
    with pytest.raises(ValueError, match=message):
        concepts.attribute(x, **options)


def test_conductance_of_token_ids_goes_through_the_embeddings():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 3), nn.Linear(3, 10), nn.Tanh(), nn.Flatten(), nn.Linear(40, 2))
    ids = torch.randint(30, (100, 4))
    concepts = LayerConceptGraph(model, "2").fit(ids)
    start = model[0](torch.full((1, 4), 7))
    expected = LayerConductance(model[1:], model[2]).attribute(model[0](ids[:3]), start, target=1)
    close(concepts.attribute(ids[:3], 7, 1, method="conductance", per="neuron"), expected)


@pytest.mark.parametrize("method", METHODS)
def test_noise_tunnel(convolutional, method):
    _, x, concepts = convolutional
    options = {"target": [0, 1, 2, 3, 4], "method": method}
    close(
        NoiseTunnel(concepts).attribute(x, stdevs=0.0, nt_samples=3, **options),
        concepts.attribute(x, **options),
    )
    assert NoiseTunnel(concepts).attribute(x, nt_type="vargrad", **options).min() > 0


def test_sensitivity_max(convolutional):
    _, x, concepts = convolutional
    small, large = (sensitivity_max(concepts.attribute, x, perturb_radius=r, target=0) for r in (1e-3, 0.5))
    assert (small < large).all()


def test_neuron_selector(convolutional):
    model, x, concepts = convolutional
    x = x.clone().requires_grad_()
    expected = torch.autograd.grad(model[:2](x)[:, concepts.units[1].neurons.tolist()].sum(), x)[0]
    close(NeuronGradient(model, model[1]).attribute(x, concepts.neuron_selector(1)), expected)


@pytest.mark.filterwarnings("ignore:Using default classifier")
def test_tcav_finds_that_a_unit_drives_the_output_built_from_it(concepts, network, tmp_path):
    model, inputs, _ = network
    pair = [concepts.concept(0), concepts.concept(1)]
    first, second = (model[:2](next(iter(each.data_iter))).mean(0).detach() for each in pair)
    head = nn.Linear(24, 1)
    head.weight.data = (first - second)[None]
    readout = nn.Sequential(model[0], model[1], head)
    scores = TCAV(readout, ["1"], save_path=str(tmp_path)).interpret(inputs[:20], [pair], target=0)
    assert scores["0-1"]["1"]["sign_count"].tolist() == [1, 0]

    tcav = TCAV(model, ["1"], "other", layer_attr_method=concepts, save_path=str(tmp_path))
    assert tcav.interpret(inputs[:20], [pair], target=0, per="neuron")["0-1"]["1"][
        "sign_count"
    ].sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="belong to layer '1'"):
        TCAV(model, ["3"], "third", layer_attr_method=concepts, save_path=str(tmp_path)).interpret(
            inputs, [pair], target=0
        )


def test_groups_are_indices_or_booleans(convolutional):
    _, x, concepts = convolutional
    effects = concepts.ablation_effects(x, [concepts.units.membership == 0, concepts.units[0].neurons], 1)
    close(effects, concepts.attribute(x, target=1, method="ablation")[:, [0, 0]])
