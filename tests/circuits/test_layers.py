"""Layers that ``fit_layers`` chooses, and fits that are saved together."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from netinterp_captum import LayerConceptGraph, fit_layers, load_layers, trace
from netinterp_captum.data.batch import Batch
from netinterp_captum.model.layer_choice import choose_layers
from netinterp_captum.model.model import Model
from tests.model.test_layer_choice import HUB
from tests.zoo import Net


def chosen(model, inputs):
    return [
        (choice.site.layer, choice.site.use_input) for choice in choose_layers(Model(model), Batch.of(inputs))
    ]


@pytest.mark.parametrize("single", HUB)
def test_blocks_or_stages_through_which_everything_passes(single):
    name, sizes = HUB[single]
    kind, side = getattr(transformers, name), sizes.get("image_size", 64)
    inputs = torch.randint(3, 50, (2, 9)) if "vocab_size" in sizes else torch.randn(2, 3, side, side)
    names = [layer for layer, _ in chosen(kind(kind.config_class(**sizes)), inputs)]
    assert names == [f"{single[:-1]}{depth}" for depth in range(1, 4 if "resnet" in single else 5)]


def test_hidden_layers_of_plain_networks():
    deep = nn.Sequential(
        *(layer for _ in range(8) for layer in (nn.Linear(4, 4), nn.ReLU())), nn.Linear(4, 2)
    )
    assert chosen(deep, torch.randn(2, 4)) == [(name, False) for name in ("3", "7", "11", "15")]
    layers = {name: nn.Linear(4, 4) for name in "abc"}
    bare = Net(lambda m, x: m.c(m.b(m.a(x).relu()).relu()), **layers)
    assert chosen(bare, torch.randn(2, 4)) == [("b", True), ("c", True)]


def test_a_generator_loses_no_example_to_the_choice(network, caplog):
    model, inputs, _ = network
    fits = fit_layers(model, data=(row for row in inputs))
    assert isinstance(fits, list) and [fit.layer for fit in fits] == [model[1], model[3]]
    assert (
        fits[0].fitted.n_examples == len(inputs)
        and "that '2' reads" in repr(fits[0])
        and "'4' reads" in caplog.text
    )
    with pytest.raises(TypeError, match="needs data"):
        fit_layers(model, inputs)
    with pytest.raises(ValueError, match="not in a function"):
        fit_layers(lambda x: model(x), None, inputs)


def test_fits_save_and_load_together(network, tmp_path):
    model, inputs, labels = network
    fits, path = fit_layers(model, ["3", "1"], inputs, labels), tmp_path / "fits"
    fits[1].rename({0: "mine"})
    fits.save(path)
    loaded = load_layers(path, model)
    assert list(tmp_path.iterdir()) == [path] and loaded[1].units[0].name == "mine"
    assert trace(loaded, inputs[0]).nodes.equals(trace(fits, inputs[0]).nodes)
    through = load_layers(path, lambda x: model(x), layers=[model[3], model[1]])
    assert torch.equal(through[1].codes(inputs), fits[1].codes(inputs))
    with pytest.raises(ValueError, match="holds 2 fits"):
        load_layers(path, model, layers=["1"])
    with pytest.raises(ValueError, match=r"LayerConceptGraph\.save|load_layers"):
        LayerConceptGraph.load(path, model)
    fits[0].save(tmp_path / "one")
    assert [fit.layer for fit in load_layers(tmp_path / "one", model)] == [model[3]]


def test_a_damaged_or_newer_file_is_named(network, tmp_path):
    model, inputs, _ = network
    path = tmp_path / "fits"
    fit_layers(model, ["1", "3"], inputs).save(path)
    content = path.read_bytes()
    save_file(load_file(path), tmp_path / "new", {"format": "netinterp_captum.layers", "format_version": "2"})
    with pytest.raises(ValueError, match="Upgrade"):
        load_layers(tmp_path / "new", model)
    path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    with pytest.raises(ValueError, match=r"fits \(fit 1\) is damaged"):
        load_layers(path, model)
    path.write_bytes(content[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load_layers(path, model)
