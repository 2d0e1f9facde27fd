"""Models with unusual outputs, decoders, caches, masks and arithmetic, against their own plain calls."""

import pytest
import torch
import transformers
from torch import nn

from netinterp_captum import LayerConceptGraph, Token

STACK = {"layers": 3, "attention_heads": 2, "ffn_dim": 48}
SPEECH = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in STACK.items()} | {
    **{
        "vocab_size": 20,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 3,
        "decoder_start_token_id": 2,
    },
    **{"d_model": 32, "init_std": 0.2},
}
SIZE = {
    "vocab_size": 20,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Several(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.hidden, self.pack = nn.Sequential(nn.Linear(6, 16), nn.Tanh()), pack
        self.last = nn.Linear(16, 12)

    def forward(self, frames):
        states = self.last(self.hidden(frames))
        return self.pack(frames, states, nn.functional.normalize(states.amax(1)))


@pytest.mark.parametrize(
    "pack",
    [
        lambda frames, states, pooled: {"frames": frames, "states": states, "embedding": pooled},
        lambda frames, states, pooled: {"length": torch.tensor([5] * len(frames)), "embedding": pooled},
        lambda frames, states, pooled: {"token_embeddings": states, "text_embeds": pooled},
        lambda frames, states, pooled: (frames, states, pooled),
    ],
)
def test_the_pooled_embedding_is_found_among_inputs_and_hidden_states(pack):
    model, frames = Several(pack), torch.randn(80, 5, 6)
    concepts = LayerConceptGraph(model, "hidden").fit(frames)
    first, second = nn.functional.normalize(model.last(model.hidden(frames[:2])).amax(1)).detach()
    assert concepts.explain(frames[:1], second)[0].output == pytest.approx(float(first @ second), abs=1e-5)


def whisper():
    config = transformers.WhisperConfig(**SPEECH, num_mel_bins=8, max_source_positions=10)
    return transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(60, 8, 20)


def speech_to_text():
    config = transformers.Speech2TextConfig(**SPEECH, input_feat_per_channel=8, conv_channels=16)
    return transformers.Speech2TextForConditionalGeneration(config).eval(), torch.randn(60, 20, 8)


@pytest.mark.parametrize("make", [whisper, speech_to_text])
def test_a_decoder_is_given_its_start(make):
    model, sounds = make()
    first, second = (
        model(sounds[:1], decoder_input_ids=torch.tensor([[2]])).logits[0, 0].topk(2).values.tolist()
    )
    (ledger,) = LayerConceptGraph(model).fit(sounds).explain(sounds[:1])
    assert ledger.output == pytest.approx(first - second, abs=1e-4)


@pytest.mark.parametrize(("layer", "n_real"), [("model.encoder.layers.1", 7), ("model.decoder.layers.1", 3)])
def test_labels_are_the_target_and_each_side_has_its_own_mask(layer, n_real):
    (model, sounds), labels = whisper(), torch.randint(4, 20, (60, 5))
    labels[:, 3:] = -100
    data = {
        "input_features": sounds,
        "attention_mask": (torch.arange(20) < 13).long().expand(60, -1),
        "labels": labels,
    }
    concepts, example = LayerConceptGraph(model, layer).fit(data), {key: data[key][:1] for key in data}
    assert concepts.fitted.n_rows == 60 * n_real
    expected = model(**example).logits[0].log_softmax(-1).detach()
    assert concepts.explain(example, Token(position=1))[0].output == pytest.approx(
        expected[1, labels[0, 1]].item(), abs=1e-4
    )
    assert concepts.explain(example, Token())[0].output == pytest.approx(expected[2].max().item(), abs=1e-4)
    assert concepts.explain(sounds[:1], Token())[0].output == pytest.approx(
        expected[0].max().item(), abs=1e-4
    )


@pytest.mark.parametrize("kind", ["wav2vec2", "hubert"])
def test_a_mask_of_samples_marks_the_frames_of_the_unpadded_sound(kind):
    convolutions = {
        "conv_dim": (16, 16),
        "conv_stride": (5, 2),
        "conv_kernel": (10, 3),
        "feat_extract_norm": "layer",
    }
    config = transformers.AutoConfig.for_model(
        kind,
        **SIZE,
        **convolutions,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.2,
    )
    model, lengths = transformers.AutoModelForCTC.from_config(config).eval(), torch.arange(61, 121, 2)
    mask = (torch.arange(120) < lengths[:, None]).long()
    data = {"input_values": torch.randn(30, 120) * mask, "attention_mask": mask}
    alone = [
        model(sound[None, :n]).logits[0].detach()
        for sound, n in zip(data["input_values"], lengths, strict=True)
    ]
    concepts = LayerConceptGraph(model).fit(data)
    assert concepts.fitted.n_rows == sum(map(len, alone))
    (ledger,) = concepts.explain({key: data[key][:1] for key in data})
    assert ledger.output == pytest.approx(-alone[0].topk(2).values.diff().sum().item(), abs=1e-3)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids).logits[:, -1]


def test_a_cache_that_is_updated_in_place_does_not_cut_the_gradient():
    inner = transformers.RwkvForCausalLM(
        transformers.RwkvConfig(vocab_size=20, hidden_size=16, num_hidden_layers=2)
    )
    ids = torch.randint(20, (80, 5))
    concepts = LayerConceptGraph(Wrapper(inner).eval(), "inner.rwkv.blocks.0.feed_forward.key").fit(ids)
    (ledger,) = concepts.explain(ids[:1], 3)
    assert ledger.adds_up and ledger.output == pytest.approx(inner(ids[:1]).logits[0, -1, 3].item(), abs=1e-5)
    assert inner(ids[:1]).state is not None


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_dynamically_quantised_model_gives_each_example_its_result_alone():
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**SIZE, initializer_range=0.2)
    ).eval()
    model, ids = torch.ao.quantization.quantize_dynamic(model, {nn.Linear}), torch.randint(1, 20, (60, 6))
    concepts = LayerConceptGraph(model).fit(ids)
    with torch.no_grad():
        alone = torch.cat([model(row[None], output_hidden_states=True).hidden_states[2] for row in ids[:8]])
    torch.testing.assert_close(
        concepts.codes(ids[:8], per="position"), concepts.units.codes(alone), atol=1e-3, rtol=0
    )
    with pytest.raises(ValueError, match="quantised"):
        concepts.explain(ids[:1])
    with pytest.raises(ValueError, match="quantised dynamically"):
        LayerConceptGraph(lambda rows: model(rows), model.bert.encoder.layer[1]).fit(ids)
