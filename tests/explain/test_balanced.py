"""The balanced gradient: it adds up where there is no bias, and changes nothing but its own backward pass."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN

from netinterp_captum import GraphCommunities, LayerConceptGraph, compare
from netinterp_captum.explain.balanced import InPlaceInSight, balanced
from tests.zoo import Net

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SIZES | {"vocab_size": 40, "pad_token_id": 0, "initializer_range": 0.4}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 40}
HUB = {
    "bert": ("BertForSequenceClassification", TEXT),
    "roberta": ("RobertaForSequenceClassification", TEXT),
    "gpt2": ("GPT2LMHeadModel", TEXT),
    "llama": ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 1}),
    "qwen3": ("Qwen3ForCausalLM", TEXT | {"num_key_value_heads": 1, "head_dim": 8}),
    "gemma": ("GemmaForCausalLM", TEXT | {"num_key_value_heads": 1, "head_dim": 8}),
    "phi3": ("Phi3ForCausalLM", TEXT | {"bos_token_id": 1, "eos_token_id": 2}),
    "olmo2": ("Olmo2ForCausalLM", TEXT | {"eos_token_id": 2}),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_key_value_heads": 1, "num_local_experts": 4}),
    "t5": ("T5ForConditionalGeneration", T5),
    "gated t5": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}),
    "vit": (
        "ViTForImageClassification",
        SIZES | {"image_size": 8, "patch_size": 4, "initializer_range": 0.4},
    ),
}


def without_biases(model):
    """Position vectors, token types and a class token are added to the signal, as a bias is."""
    for name, weight in model.named_parameters():
        is_added = any(part in name for part in ("bias", "position_emb", "wpe", "token_type", "cls_token"))
        if is_added and "relative" not in name:
            nn.init.zeros_(weight)
        elif weight.ndim == 1:
            nn.init.uniform_(weight, 0.5, 1.5)
    return model.eval()


def scores_and_output(run, inputs):
    inputs = inputs.clone().requires_grad_()
    with InPlaceInSight():
        output = run(inputs)
    with balanced(output, inputs) as unknown:
        return torch.autograd.grad(output, inputs)[0] * inputs.detach(), output.detach(), unknown


def hub_model(name, attention):
    torch.manual_seed(0)
    kind = getattr(transformers, HUB[name][0])
    return kind(kind.config_class(**HUB[name][1], attn_implementation=attention)).eval()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", HUB)
def test_without_biases_a_transformers_scores_sum_to_its_output(name, attention):
    model = without_biases(hub_model(name, attention))

    def run(x):
        if name == "vit":
            return model(x).logits[0, 1]
        decoder = {"decoder_inputs_embeds": x[:, :3]} if "t5" in name else {}
        mask = torch.tensor([[1] * 6 + [0]])
        return model(inputs_embeds=x, attention_mask=mask, **decoder).logits[..., 1].flatten()[:6].sum()

    inputs = torch.randn(1, 3, 8, 8) if name == "vit" else torch.randn(1, 7, 16)
    scores, output, unknown = scores_and_output(run, inputs)
    assert unknown == [] and scores.sum().item() == pytest.approx(output.item(), rel=1e-3, abs=1e-4)
    plain = (torch.autograd.grad(run(inputs.requires_grad_()), inputs)[0] * inputs).sum()
    assert plain.item() != pytest.approx(output.item(), rel=0.02)


LAYERS = {
    **{
        name: lambda name=name: ACT2FN[name]
        for name in ("gelu_new", "gelu_fast", "gelu_python", "quick_gelu", "relu2")
    },
    **{
        kind.__name__: kind
        for kind in (nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.ELU, nn.SELU, nn.Hardswish, nn.PReLU)
    },
    **{
        f"{kind.__name__} in place": lambda kind=kind: kind(inplace=True)
        for kind in (nn.SiLU, nn.ELU, nn.ReLU6)
    },
    "tanh gelu": lambda: nn.GELU("tanh"),
    "layer norm": lambda: nn.LayerNorm((6, 8)),
    "rms norm": lambda: nn.RMSNorm(8),
    "group norm": lambda: nn.GroupNorm(2, 6),
    "instance norm": lambda: nn.InstanceNorm1d(6, affine=True),
    "batch norm": lambda: nn.BatchNorm1d(6),
    "norm by hand": lambda: Net(
        lambda _, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()
    ),
    "unit length": lambda: Net(lambda _, x: functional.normalize(x, dim=-1)),
    "glu": lambda: Net(lambda _, x: functional.glu(torch.cat([x, x.flip(1)], -1))),
    "excitation": lambda: Net(lambda m, x: x * m.gate(x.mean(1)).sigmoid()[:, None], gate=nn.Linear(8, 8)),
    "pooling": lambda: nn.Sequential(nn.MaxPool1d(2), nn.Upsample(scale_factor=2)),
    "gru": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 8, batch_first=True)),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True),
    "attention": lambda: Net(lambda m, x: m.heads(x, x, x)[0], heads=nn.MultiheadAttention(8, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_passes_on_what_it_receives(name):
    torch.manual_seed(0)
    model = without_biases(nn.Sequential(nn.Linear(8, 8), LAYERS[name](), nn.Flatten(), nn.Linear(48, 1)))
    scores, output, unknown = scores_and_output(lambda x: model(x).sum(), 2 * torch.randn(3, 6, 8))
    assert unknown == [] and scores.sum().item() == pytest.approx(output.item(), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_on_llama_it_is_the_gradient_with_divisors_gates_and_attention_weights_detached(attention):
    """The sum alone would not show a score that has gone to the wrong token."""
    model, inputs = without_biases(hub_model("llama", attention)), torch.randn(1, 7, 16)
    scores = scores_and_output(lambda x: model(inputs_embeds=x).logits[0, -1, 1], inputs)[0]
    model.set_attn_implementation("eager")
    all_weights = model(inputs_embeds=inputs, output_attentions=True).attentions

    def normed(norm, x):
        return norm.weight * x / (x.square().mean(-1, keepdim=True) + norm.variance_epsilon).sqrt().detach()

    x = inputs.requires_grad_()
    for block, weights in zip(model.model.layers, all_weights, strict=True):
        values = block.self_attn.v_proj(normed(block.input_layernorm, x))
        x = x + block.self_attn.o_proj((weights.detach() @ values[:, None]).transpose(1, 2).flatten(2))
        rows = normed(block.post_attention_layernorm, x)
        gate = block.mlp.gate_proj(rows)
        product = gate * gate.sigmoid().detach() * block.mlp.up_proj(rows)
        x = x + block.mlp.down_proj((product + product.detach()) / 2)
    (gradient,) = torch.autograd.grad(model.lm_head(normed(model.model.norm, x))[0, -1, 1], inputs)
    torch.testing.assert_close(scores, gradient * inputs.detach(), atol=1e-4, rtol=1e-3)


def test_attention_passes_gradient_through_its_values_alone():
    x, weights = torch.randn(1, 1, 5, 4), torch.randn(4)
    scores, _, _ = scores_and_output(
        lambda x: functional.scaled_dot_product_attention(x, x, x)[0, 0, 0] @ weights, x
    )
    attention = (x[0, 0] @ x[0, 0, 0] / 2).softmax(0)
    torch.testing.assert_close(scores[0, 0], attention[:, None] * x[0, 0] * weights)


def fitted(model, layer, inputs):
    return LayerConceptGraph(model, layer, discovery=GraphCommunities.paper()).fit(inputs)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_the_model_gives_its_own_output_and_keeps_its_own_gradient(name):
    model, ids, seen = hub_model(name, "sdpa"), torch.randint(3, 40, (30, 9)), []
    concepts = LayerConceptGraph(model).fit(ids)

    def gradient():
        return torch.autograd.grad(model(ids[:1]).logits.sum(), model.get_input_embeddings().weight)[0]

    last_only = {"logits_to_keep": 1} if name in ("gpt2", "llama") else {}
    before, expected = gradient(), model(ids[:1], **last_only).logits
    with model.register_forward_hook(
        lambda _, __, output: seen.append(output.logits) if torch.is_grad_enabled() else None
    ):
        result = compare(concepts, ids[:1], methods="balanced")[0]
    assert (
        len(seen) == 1 and torch.equal(seen[0], expected) and "rule" not in result.flags.get("balanced", "")
    )
    assert torch.equal(gradient(), before) and all(weight.grad is None for weight in model.parameters())


def test_the_ranking_follows_the_weights():
    model, ids = hub_model("bert", "sdpa"), torch.randint(3, 40, (30, 20))
    shuffled = copy.deepcopy(model)
    for weight in shuffled.bert.encoder.parameters():
        nn.init.normal_(weight, std=0.4)
    scores = [
        np.concatenate(
            [
                each.scores["balanced"]
                for each in compare(LayerConceptGraph(net).fit(ids), ids[:5], 0, methods="balanced")
            ]
        )
        for net in (model, shuffled)
    ]
    assert abs(np.corrcoef(scores)[0, 1]) < 0.5


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("function", "name"),
    [(torch.sin, "Sin"), (Doubled.apply, "Doubled"), (lambda x: x.softmax(1), "Softmax")],
)
def test_an_operation_without_a_rule_is_named(function, name):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(function(m.first(x))), first=nn.Linear(4, 16), head=nn.Linear(16, 2))
    inputs = torch.randn(300, 4)
    flags = compare(
        LayerConceptGraph(model, "first").fit(inputs), inputs[:1], methods=["balanced", "concepts"]
    )[0].flags
    assert f"no rule for {name}" in flags["balanced"] and f"no rule for {name}" in flags["concepts"]


@pytest.mark.parametrize("n_samples", [1, 8, 40])
def test_on_a_linear_model_any_number_of_copies_gives_weight_times_input(n_samples):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 2), nn.Softmax(1)), torch.randn(300, 8)
    with torch.inference_mode():
        result = compare(
            fitted(model[:2], "0", inputs), inputs[:1], 1, methods=("balanced", {"n_samples": n_samples})
        )[0]
    expected = ((model[1].weight @ model[0].weight)[1] * inputs[0]).detach()
    np.testing.assert_allclose(result.scores["balanced"], expected, atol=1e-5)
    assert result.calls == result.backward_passes == {"balanced": n_samples}
    assert not compare(fitted(model, "0", inputs), inputs[:1], methods="balanced")[0].flags
