"""Steering a small language model that has learnt to keep to a topic."""

import random

import numpy as np
import pytest
import torch
import transformers

import netinterp_captum as nc
from netinterp_captum.analysis import fluency
from tests.examples import example_names

TOPICS = [[f"{letter}{number}" for number in range(8)] for letter in "pqrs"]
PROMPTS = ["the", "the q1 was the", "the r2 was the", "the s3 was the"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(scope="module")
def tokenizer():
    return example_names(np.ravel(TOPICS).tolist())["tokenizer"]


@pytest.fixture(scope="module")
def texts():
    draw = random.Random(0)
    return [" was ".join(f"the {word}" for word in draw.sample(topic, 4)) for topic in TOPICS * 60]


@pytest.fixture(scope="module")
def writer(tokenizer, texts):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, **SIZES)
    model, ids = transformers.LlamaForCausalLM(config), torch.tensor(tokenizer(texts).input_ids)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        batch = ids[torch.randint(len(ids), (48,))]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    options = {"modality": nc.Text(tokenizer), "discovery": nc.GraphCommunities(4, n_latents=48)}
    return nc.LayerConceptGraph(model.eval(), "model.layers.0", **options).fit(texts)


def test_a_latent_raises_the_rest_of_its_topic_as_intervene_does(writer, tokenizer, tmp_path):
    latent, words = writer.search(TOPICS[0][:2], of="latents")[0], TOPICS[0][2:]
    curve = nc.steering_curve(writer, latent, PROMPTS[1:], words, strengths=[1.0])
    writer.save(tmp_path / "fit", examples=False)
    bare = nc.LayerConceptGraph.load(tmp_path / "fit", writer.forward_func, modality=writer.modality)

    @torch.inference_mode()
    def effect(concepts):
        with nc.intervene(concepts, steer={concepts.latents[latent.index]: 1.0}):
            logits = writer.forward_func(**writer.encode(PROMPTS[1:]).kwargs).logits
        return float(logits.softmax(-1)[..., tokenizer.convert_tokens_to_ids(words)].sum(-1).mean())

    assert curve.effect[1.0] == pytest.approx(effect(writer), abs=1e-5)
    assert curve.ratio[1.0] > 2 and effect(bare) > 2 * curve.effect[0]


def test_a_vector_is_added_as_it_is(writer):
    latent, rows = writer.latents[3], []
    with writer.forward_func.model.layers[1].register_forward_pre_hook(lambda _, args: rows.append(args[0])):
        for steer in ({}, {latent.direction: 0.5}):
            with nc.intervene(writer, steer=steer):
                writer.forward_func(**writer.encode(PROMPTS[1:2]).kwargs)
    assert torch.cosine_similarity((rows[1] - rows[0])[0, -1], latent.direction, 0) > 0.9999
    with pytest.raises(ValueError, match="32 finite numbers"), nc.intervene(writer, steer={torch.ones(3): 1}):
        pass
    with pytest.raises(ValueError, match="no words of its own"):
        nc.steering_curve(writer, latent.direction, PROMPTS)


def test_a_strength_that_garbles_the_text_is_not_recommended(writer):
    latent, state = writer.search("p0", of="latents")[0], torch.get_rng_state()
    curve = nc.steering_curve(writer, latent, PROMPTS, TOPICS[0], strengths=[0.05, 30], max_kl=np.inf)
    assert curve.effect.idxmax() == 30 and curve.attrs["best"] == 0.05
    assert curve.text[0.05].count("was the") > 6 > 2 * curve.text[30].count("was the")
    assert torch.equal(state, torch.get_rng_state())


@torch.no_grad()
def test_perplexity_and_repetition_are_those_of_the_text(writer, tokenizer, monkeypatch):
    monkeypatch.setattr(fluency, "N_TEXTS", 1)
    row = nc.steering_curve(writer, 0, ["the q1"], ["q2"], strengths=[]).loc[0]
    ids = torch.tensor([tokenizer(f"the q1 {row.text}").input_ids])
    loss = writer.forward_func(ids, labels=ids.index_fill(1, torch.arange(2), -100)).loss
    assert row.perplexity == pytest.approx(float(loss.exp()), rel=1e-3)
    assert row.repetition == pytest.approx(1 - len(set(row.text.split())) / len(row.text.split()))


def test_a_loop_is_not_fluent_however_likely_it_is():
    plain = fluency.Fluency(10, 0.2, "")
    verdicts = [fluency.Fluency(*pair, "").is_near(plain) for pair in ((12, 0.2), (2, 0.9), (90, 0.0))]
    assert verdicts == [True, False, False]


def test_an_encoder_decoder_model_is_judged_too(tokenizer, texts):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    model, pairs = transformers.T5ForConditionalGeneration(config), [(text, text) for text in texts[:40]]
    concepts = nc.LayerConceptGraph(model, "decoder.block.0", modality=nc.Text(tokenizer)).fit(pairs)
    curve = nc.steering_curve(concepts, concepts.latents[0], pairs[:3], ["p1"], strengths=[0.1])
    assert curve.perplexity[0] > 1 and 0 <= curve.repetition[0] < 1


def test_a_latent_is_printed_with_the_tokens_that_follow_it(writer):
    latent = writer.search("p0", of="latents")[0]
    assert latent.promotes[0].strip() == "was" and f"{latent.name} → was" in repr(latent)
