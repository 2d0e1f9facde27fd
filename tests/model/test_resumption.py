"""The modules above a layer run on recorded rows where that gives the model's own output, and nowhere else."""

import numpy as np
import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph, Text
from netinterp_captum.base.rows import Rows, in_blocks
from netinterp_captum.fitting import pipeline
from netinterp_captum.fitting.recovery import n_affordable
from netinterp_captum.model.facts import ModelFacts
from netinterp_captum.model.outputs import output_tensor
from netinterp_captum.model.resumption import Resumer
from tests.words import word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")


class Pictures(nn.Module):
    """With a ``leak``, some of the stem's output passes the layer by."""

    def __init__(self, leak=0.0):
        super().__init__()
        self.stem, self.stage, self.head = nn.Conv2d(3, 12, 3), nn.Conv2d(12, 12, 1), nn.Linear(12, 3)
        self.leak = leak

    def forward(self, pixels):
        low = self.stem(pixels)
        return self.head((self.stage(low.relu()).relu() + self.leak * low).mean((2, 3)))


@pytest.fixture(autouse=True)
def _small_models_resume_too(monkeypatch):
    monkeypatch.setattr("netinterp_captum.model.model.TINY_MODEL", 0)
    torch.manual_seed(0)


@pytest.fixture
def edited_output(monkeypatch):
    """After a fit: the output with the layer halved, the same by a plain hook, and whether ``lowest`` computed."""
    resumers = []
    monkeypatch.setattr(pipeline, "Resumer", lambda *args: resumers.append(Resumer(*args)) or resumers[-1])

    @torch.no_grad()
    def measure(concepts, indices, lowest):
        indices, batch, _ = next(concepts.fitted.recording.feed.batches(np.array(indices)))
        calls, forward = [], lowest.forward
        lowest.forward = lambda *args: calls.append(1) or forward(*args)
        ours = output_tensor(resumers[-1].start(indices, batch)[3](lambda values: values / 2))
        has_run = bool(calls)
        with concepts.layer.register_forward_hook(lambda _, __, output: output / 2):
            theirs = output_tensor(concepts.forward_func(*batch.args, **batch.kwargs))
        return ours, theirs, has_run

    return measure


# The layer's rows take 30,720 bytes, and so do the stem's.
@pytest.mark.parametrize(
    ("leak", "budget", "has_to_run"),
    [(0, 1e9, False), (0, 3e4, True), (1e-5, 1e9, False), (1, 7e4, False), (1, 5e4, True)],
)
def test_the_lower_modules_run_only_if_what_they_hand_up_was_dropped(edited_output, leak, budget, has_to_run):
    model = Pictures(leak).eval()
    concepts = LayerConceptGraph(model, "stage", discovery=GraphCommunities(n_latents=0))
    concepts.fit(torch.randn(40, 3, 6, 6), memory_budget=budget)
    ours, theirs, has_run = edited_output(concepts, range(8, 40), model.stem)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)
    assert has_run == has_to_run
    assert not model.stem._forward_hooks


def test_a_hook_of_the_users_on_a_bypassing_module_applies_once(edited_output):
    model = Pictures(leak=1).eval()
    model.stem.register_forward_hook(lambda _, __, output: output + 1)
    concepts = LayerConceptGraph(model, "stage", discovery=GraphCommunities(n_latents=0))
    ours, theirs, has_run = edited_output(concepts.fit(torch.randn(40, 3, 6, 6)), range(8, 40), model.stem)
    torch.testing.assert_close(ours, theirs)
    assert not has_run


@pytest.mark.parametrize(
    ("family", "layer", "lowest"),
    [
        ("Bert", None, "bert.encoder.layer.0.output.dense"),
        ("Bert", "bert.encoder.layer.1.intermediate", "bert.encoder.layer.1.attention.self.query"),
        ("GPT2", "transformer.h.1.mlp.act", "transformer.h.1.attn.c_attn"),
        ("Llama", "model.layers.1.mlp.act_fn", "model.layers.1.self_attn.q_proj"),
    ],
)
def test_texts_resume_from_rows_that_were_recorded_with_other_padding(edited_output, family, layer, lowest):
    import transformers

    words, rng = [f"w{number}" for number in range(20)], np.random.default_rng(0)
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 1}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=25, initializer_range=0.3, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    texts = [" ".join(rng.choice(words, 2 + number % 9)) for number in range(60)]
    modality = Text(transformers.BertTokenizer(vocab=vocabulary))
    concepts = LayerConceptGraph(
        model, layer, modality=modality, discovery=GraphCommunities(n_latents=0)
    ).fit(texts)
    ours, theirs, has_run = edited_output(concepts, [9, 13, 21], model.get_submodule(lowest))
    torch.testing.assert_close(ours, theirs)
    assert not has_run


@pytest.mark.parametrize("layer", ["transformer.h.1", "transformer.h.1.mlp.act"])
def test_a_language_model_resumes_though_its_texts_differ_in_length(edited_output, layer):
    import transformers

    words = [f"w{number}" for number in range(20)]
    tokenizer, rng = word_tokenizer(words), np.random.default_rng(0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=16, n_layer=3, n_head=1, initializer_range=0.3
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    concepts = LayerConceptGraph(
        model, layer, modality=Text(tokenizer), discovery=GraphCommunities(n_latents=0)
    )
    concepts.fit([" ".join(rng.choice(words, 2 + number % 9)) for number in range(60)])
    ours, theirs, has_run = edited_output(concepts, [13], model.transformer.h[0].attn.c_attn)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert not has_run


def test_a_cpu_takes_large_pictures_a_few_at_a_time(monkeypatch):
    model, pictures, sizes = Pictures().eval(), torch.randn(40, 3, 6, 6), []
    concepts = LayerConceptGraph(model, "stage", discovery=GraphCommunities(n_latents=0)).fit(pictures)
    whole = concepts.prototypes(pictures, labels=range(40))
    monkeypatch.setattr("netinterp_captum.model.model.CPU_PIXELS", 3 * pictures[0].numel())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        in_pieces = concepts.prototypes(pictures, labels=range(40))
    assert max(sizes) == 3
    assert [(best.index, best.label) for best in in_pieces[0]] == [
        (best.index, best.index) for best in whole[0]
    ]


def test_a_wide_layer_holds_out_fewer_examples_and_works_on_fewer_rows_at_once():
    facts = ModelFacts(task="classes")
    assert [n_affordable(facts, 64, width) for width in (768, 16_384)] == [128, 32]
    batches = [
        Rows(np.array([index]), np.ones((1, 512), bool), torch.zeros(512, 16_384)) for index in range(4)
    ]
    assert [len(rows.values) for rows in in_blocks(batches)] == [1024, 1024]
