"""Which layer a fit chooses when none is named."""

import pytest
import torch
import transformers
from torch import nn

from netinterp_captum import LayerConceptGraph
from tests.zoo import Net

SIZES = {"hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 32}
TEXT, PICTURES = SIZES | {"vocab_size": 50, "pad_token_id": 0}, SIZES | {"image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 2, 2]}
HUB = {
    "bert.encoder.layer.3": ("BertForSequenceClassification", TEXT),
    "roberta.encoder.layer.3": ("RobertaForTokenClassification", TEXT),
    "transformer.h.3": ("GPT2LMHeadModel", TEXT),
    "model.layers.3": ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 2}),
    "vit.layers.3": ("ViTForImageClassification", PICTURES),
    "resnet.encoder.stages.3": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}),
}


def chosen(model, inputs):
    concepts = LayerConceptGraph(model)
    assert concepts.layer is None
    layer = concepts.fit(inputs).fitted.hook_point.layer
    assert concepts.layer is layer.module
    return concepts, layer.module, layer.site.use_input


@pytest.mark.parametrize("expected", HUB)
def test_a_residual_stream_past_the_middle_or_the_last_stage(expected):
    torch.manual_seed(0)
    name, sizes = HUB[expected]
    kind = getattr(transformers, name)
    model, side = kind(kind.config_class(**sizes)), sizes.get("image_size", 64)
    inputs = torch.randint(3, 50, (24, 9)) if "vocab_size" in sizes else torch.randn(24, 3, side, side)
    concepts, module, _ = chosen(model, inputs)
    assert concepts.codes(inputs[:2], per="position").ndim > 2
    assert module in (model.get_submodule(expected), model.get_submodule(expected.removesuffix(".stages.3")))


def test_the_last_hidden_layer_is_named_with_its_reason_and_saved(network, caplog, tmp_path):
    model, inputs, _ = network
    concepts, module, _ = chosen(model, inputs)
    assert module is model[3] and "last hidden layer" in caplog.text
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", model)
    assert repr(loaded) == repr(concepts) and "last hidden layer" in repr(loaded)
    assert torch.equal(loaded.codes(inputs), concepts.codes(inputs))


def test_an_activation_that_is_no_module_is_read_at_the_heads_input():
    model = Net(lambda m, x: m.head(m.first(x).relu()), first=nn.Linear(4, 16), head=nn.Linear(16, 2))
    assert chosen(model, torch.randn(200, 4))[1:] == (model.head, True)


def test_a_plain_convolutional_network_is_read_before_it_loses_its_positions():
    layers = [
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 12, 3),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(12, 2))
    assert chosen(model, torch.randn(40, 1, 8, 8))[1] is model[3]


def test_a_model_with_nothing_to_choose_says_what_to_do():
    with pytest.raises(ValueError, match="No hidden layer"):
        LayerConceptGraph(nn.Sequential(nn.Linear(4, 2))).fit(torch.randn(50, 4))
    with pytest.raises(ValueError, match="Pass layer=module"):
        LayerConceptGraph(lambda x: x)
