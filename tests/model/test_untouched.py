"""The model and the data come back as they were given, and results hold on to nothing."""

import copy
import gc
from contextlib import suppress

import pytest
import torch
from torch import nn

from netinterp_captum import LayerConceptGraph, list_layers


def snapshot(model):
    modules = [
        (
            module.training,
            sorted(vars(module)),
            {key: len(x) for key, x in vars(module).items() if "hooks" in key},
        )
        for module in model.modules()
    ]
    weights = {key: value.tolist() for key, value in model.state_dict().items()}
    gradients = [(weight.requires_grad, weight.grad is None) for weight in model.parameters()]
    switches = (
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.cudnn.enabled,
        torch.is_grad_enabled(),
    )
    everywhere = len(nn.modules.module._global_forward_pre_hooks)
    return copy.deepcopy((modules, weights, gradients, switches, everywhere, torch.get_rng_state().tolist()))


class Fuse(nn.Module):
    calls_left = -1

    def forward(self, x):
        Fuse.calls_left -= 1
        if Fuse.calls_left == 0:
            raise KeyboardInterrupt
        return x


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("fails_at", [-1, 1, 2, 3])
def test_model_is_as_it_was(as_function, fails_at):
    torch.manual_seed(0)
    layers = [nn.ReLU(inplace=True), Fuse(), nn.Linear(3, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.ReLU()]
    model, inputs = nn.Sequential(*layers, nn.Linear(12, 2)), torch.randn(80, 3)
    model[2].eval().bias.requires_grad_(False)
    before, original = snapshot(model), inputs.clone()
    Fuse.calls_left = -1
    concepts = LayerConceptGraph((lambda x: model(x)) if as_function else model, model[5]).fit(inputs)
    calls = [lambda use=use: use(inputs) for use in (concepts.fit, concepts.transform, concepts.prototypes)]
    calls += [
        lambda m=m: concepts.attribute(inputs, target=0, method=m)
        for m in ("code", "gradient", "conductance", "ablation")
    ]
    for call in [*calls, lambda: list_layers(model, inputs)]:
        Fuse.calls_left = fails_at
        with suppress(KeyboardInterrupt):
            call()
        assert snapshot(model) == before
        assert torch.equal(inputs, original) and not inputs.requires_grad


@pytest.mark.parametrize("method", ["gradient", "conductance", "ablation"])
def test_repeated_attributions_keep_only_their_results(concepts, network, method):
    inputs = network[1][:2].clone().requires_grad_()

    def live_tensors():
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    concepts.attribute(inputs, target=0, method=method, n_steps=2)
    gc.collect()
    before = live_tensors()
    results = [concepts.attribute(inputs, target=0, method=method, n_steps=2) for _ in range(300)]
    assert not any(result.requires_grad for result in results)
    del results
    assert live_tensors() <= before


def test_frozen_model_under_inference_mode(concepts, network):
    model, inputs, _ = network
    expected = [concepts.attribute(inputs, target=0, method=method) for method in ("gradient", "conductance")]
    model.requires_grad_(False)
    with torch.inference_mode():
        actual = [
            concepts.attribute(inputs + 0, target=0, method=method) for method in ("gradient", "conductance")
        ]
    torch.testing.assert_close(actual, expected)
