import pytest
import torch
from torch import nn

from netinterp_captum import LayerConceptGraph, intervene
from tests.parts import unit_parts


def test_ablating_and_amplifying_scale_the_units_neurons(concepts, network):
    model, inputs, _ = network
    hidden, membership = model[:2](inputs), torch.from_numpy(concepts.units.membership)
    with intervene(concepts, ablate=torch.tensor([0]), amplify={1: 3.0}):
        changed = model(inputs)
    torch.testing.assert_close(changed, model[2:](hidden * (membership != 0) * (1 + 2 * (membership == 1))))


def test_channels_of_a_convolution_are_ablated():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Conv2d(2, 12, 1), nn.ReLU(inplace=True)), torch.randn(20, 2, 12, 12)
    concepts = LayerConceptGraph(model, "1").fit(images)
    expected = model(images).detach().index_fill(1, torch.tensor(concepts.units[0].neurons), 0)
    with intervene(concepts, ablate=0):
        assert torch.equal(model(images), expected)


def test_steering_wakes_a_silent_unit_and_survives_saving(network, tmp_path):
    model, inputs, _ = network
    concepts = LayerConceptGraph(model, "1").fit(inputs)
    concepts.save(tmp_path / "fit")
    for unit in concepts.units:
        with intervene(concepts, amplify={unit.index: 100.0}):
            assert not model[1](torch.zeros(1, 24)).any()
        with intervene(concepts, steer={unit.index: 1.0}):
            woken = model[1](torch.zeros(1, 24))
        assert concepts.units.transform(woken).argmax() == unit.index
        lengths = model[:2](inputs).norm(dim=1)
        assert lengths.min() < woken.norm() < lengths.max()
    with intervene(LayerConceptGraph.load(tmp_path / "fit", model), steer={unit.index: 1.0}):
        assert torch.equal(model[1](torch.zeros(1, 24)), woken)


def test_no_hook_stays_behind_after_an_error(concepts, network):
    model, inputs, _ = network
    before = model(inputs)
    with pytest.raises(RuntimeError), intervene(concepts, ablate=[0], steer={1: 1.0}):
        model(inputs[:, :2])
    assert torch.equal(model(inputs), before)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ablate": [99]}, IndexError, "no unit 99"),
        ({"amplify": [1]}, TypeError, "maps units to amounts"),
        ({"steer": {0: float("nan")}}, ValueError, "finite"),
    ],
)
def test_bad_units_and_amounts_are_named(options, error, message, concepts):
    with pytest.raises(error, match=message), intervene(concepts, **options):
        pass


def test_remove_subtracts_parts_and_only_keeps_them(network):
    model, inputs, _ = network
    concepts = LayerConceptGraph(model, "1").fit(inputs)
    hidden, parts = model[:2](inputs), unit_parts(concepts, inputs)
    with intervene(concepts, remove=[0, 2]):
        torch.testing.assert_close(model(inputs), model[2:](hidden - parts[:, [0, 2]].sum(1)))
    with intervene(concepts, only=1):
        torch.testing.assert_close(
            model[:2](inputs), concepts.units.dictionary.encode(hidden).offset + parts[:, 1]
        )
    with intervene(concepts, only=[]):
        assert model(inputs)[0, 0].item() == pytest.approx(concepts.explain(inputs[:1], 0)[0].base, abs=1e-6)


def test_a_removed_unit_is_gone_from_its_prototypes(network):
    concepts = LayerConceptGraph(network[0], "1").fit(network[1])
    left = []
    for unit in concepts.units:
        examples = [prototype.example for prototype in unit.prototypes]
        before = concepts.codes(examples)[:, unit.index].sum()
        with intervene(concepts, remove=unit.index):
            left.append(float(concepts.codes(examples)[:, unit.index].sum() / before))
    # The edited rows are coded anew, and another of the unit's latents may take a little of what is left.
    assert sum(left) / len(left) < 0.1 and max(left) < 0.2


@pytest.mark.parametrize("edit", [{"remove": [0, 1, 2]}, {"only": [0, 1]}])
def test_generation_is_edited_alike_with_and_without_a_cache(edit, example_names):
    model, concepts = example_names["language_model"], example_names["language_concepts"]
    prompt = example_names["tokenizer"]("the film was", return_tensors="pt").input_ids

    def logits(**options):
        options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(prompt, **options).logits)

    plain = logits()
    with intervene(concepts, **edit):
        cached, uncached = logits(), logits(use_cache=False)
    torch.testing.assert_close(cached, uncached, atol=1e-4, rtol=1e-4)
    assert (cached - plain).abs().max() > 1e-3


def test_booleans_are_a_mask_and_not_the_units_0_and_1(concepts, network):
    model, inputs, _ = network
    with intervene(concepts, remove=2):
        expected = model(inputs)
    with intervene(concepts, remove=torch.arange(len(concepts.units)) == 2):
        assert torch.equal(model(inputs), expected)
    with pytest.raises(ValueError, match="one boolean for each"), intervene(concepts, ablate=[True]):
        pass
