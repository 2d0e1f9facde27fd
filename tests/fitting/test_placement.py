"""An autoencoder is fitted where it was trained, and nowhere else."""

import pytest
import torch
import transformers

from netinterp_captum import GraphCommunities, Latents, LayerConceptGraph, Site, Text, fit_layers
from netinterp_captum.model.hook_names import site_of_hook_name
from tests.words import random_texts, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The graph has no family")
SIZES = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
TEXTS, TEXT = random_texts(24), Text(word_tokenizer())


def build(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def model():
    return build("gpt2")


def exact(place, **options):
    """It rebuilds any layer of its width, so that only its place can tell against a layer."""
    directions = torch.cat([torch.eye(8), -torch.eye(8)])
    return Latents.from_weights(directions.T, directions, place=place, **options)


def fit(model, layer, discovery):
    return LayerConceptGraph(model, layer, modality=TEXT, discovery=discovery).fit(TEXTS)


@pytest.mark.parametrize(
    ("place", "name", "use_input"),
    [
        ("blocks.1.hook_resid_pre", "h.0", False),
        ("blocks.0.hook_resid_pre", "h.0", True),
        ("blocks.2.attn.hook_z", "h.2.attn.c_proj", True),
        ("h.1.mlp", "h.1.mlp", False),
    ],
)
def test_a_fit_without_a_layer_takes_the_place(model, place, name, use_input):
    concepts = fit(model, None, exact(place))
    assert concepts.layer is model.transformer.get_submodule(name)
    assert concepts.fitted.hook_point.layer.site.use_input == use_input and place in repr(concepts)


def test_another_name_of_the_same_tensor_is_accepted_and_another_tensor_refused(model):
    latents = exact("blocks.1.hook_resid_pre")
    assert fit(model, Site("transformer.h.1.ln_1", use_input=True), latents).units.census.explained > 0.99
    for layer in ("transformer.h.1", Site("transformer.h.0", use_input=True), "transformer.h.0.mlp"):
        with pytest.raises(ValueError, match=r"in this model is 'transformer\.h\.0'"):
            fit(model, layer, latents)
    with pytest.raises(ValueError, match="in this model is"):
        fit_layers(model, ["transformer.h.0", "transformer.h.1"], TEXTS, modality=TEXT, discovery=latents)
    assert fit(model, "transformer.h.1", exact(latents.place, strict=False)).layer is model.transformer.h[1]


def test_refit(model):
    concepts = fit(model, "transformer.h.1", GraphCommunities.paper())
    assert concepts.refit(exact("blocks.1.hook_resid_post")).units.census.explained > 0.99
    with pytest.raises(ValueError, match=r"in this model is 'transformer\.h\.2'"):
        concepts.refit(exact("blocks.2.hook_resid_post"))


def test_a_model_inside_a_function(model):
    def logits(input_ids, attention_mask):
        return model(input_ids, attention_mask=attention_mask).logits

    assert fit(logits, model.transformer.h[1], exact("h.1")).units.census.explained > 0.99
    with pytest.raises(ValueError, match=r"in this model is 'transformer\.h\.1'"):
        fit(logits, model.transformer.h[2], exact("h.1"))


@pytest.mark.parametrize(
    "place",
    [
        "blocks.3.hook_resid_post",
        "layers.1",
        "blocks.1.ln2.hook_normalized",
        "head 0 of blocks.1.attn.hook_z",
    ],
)
def test_a_place_that_the_model_lacks_is_refused(model, place):
    for layer in (None, "transformer.h.1"):
        with pytest.raises(ValueError, match="no layer of this model"):
            fit(model, layer, exact(place))


def test_a_place_that_gives_only_the_block(model):
    latents = exact("blocks.1.hook_resid_post or blocks.1.hook_mlp_out")
    assert fit(model, "transformer.h.1.mlp", latents).units.census.explained > 0.99
    for layer in (None, "transformer.h.2"):
        with pytest.raises(ValueError, match=r"'transformer\.h\.1' or 'transformer\.h\.1\.mlp'"):
            fit(model, layer, latents)


def test_centring_is_refused_with_rms_norm():
    with pytest.raises(ValueError, match="RMSNorm"):
        fit(build("llama", intermediate_size=8), None, exact("blocks.1.hook_resid_pre", normalize="center"))


def test_a_model_of_pictures_and_text_is_searched_in_its_text_tower():
    text = SIZES | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4}
    vision = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    for place in ("model.layers.1.self_attn.o_proj.input", "blocks.1.attn.hook_z"):
        site = site_of_hook_name(model, place)
        assert (
            site.use_input
            and "language_model" in site.layer
            and site.layer.endswith("layers.1.self_attn.o_proj")
        )
