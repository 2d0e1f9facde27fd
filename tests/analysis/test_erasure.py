"""``erase`` gives a model of the same architecture on which the concept has no effect, or it refuses."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

import netinterp_captum as nc
from benchmarks.debugging import planted
from netinterp_captum.analysis.erasure import checks, search, tuning
from netinterp_captum.analysis.erasure.outputs import OutputSpace
from netinterp_captum.analysis.erasure.pairs import Pairs
from tests.words import random_texts, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer", "ignore:Accuracy on this data")

WORDS = [f"w{number}" for number in range(20)]
TOKENIZER = word_tokenizer([*WORDS, "iraq", "france"])
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.15}


def leace(rows, concept):
    """Belrose et al.'s formula."""
    x, z = rows.double().numpy(), concept.double().numpy()
    values, vectors = np.linalg.eigh(np.cov(x.T))
    white = vectors / np.sqrt(values) @ vectors.T
    slope = np.cov(x.T, z)[:-1, -1] / z.var(ddof=1)
    axis = white @ slope / np.linalg.norm(white @ slope)
    removed = np.linalg.inv(white) @ np.outer(axis, axis) @ white
    return torch.from_numpy(x - (x - x.mean(0)) @ removed.T).float()


@pytest.mark.parametrize(("layer", "where"), [("2", "'2'"), ("3", "'5'")])
def test_it_is_the_closed_form_folded_into_the_weights(layer, where):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 12), nn.Tanh(), nn.Dropout(), nn.Linear(12, 3)
    )
    rows, before = torch.randn(3000, 24), copy.deepcopy(model.eval().state_dict())
    concepts, cut = nc.LayerConceptGraph(model, layer, discovery=nc.SVD(4)).fit(rows), int(layer) + 1
    erased = nc.erase(concepts, [1], rows)
    with torch.no_grad():
        expected = model[cut:](leace(model[:cut](rows), concepts.codes(rows)[:, 1]))
        # The edit is made from three quarters of the rows.
        assert (erased(rows) - expected).norm() < 0.06 * (model(rows) - expected).norm()
        changed = (erased(rows).argmax(1) != model(rows).argmax(1)).float().mean()
    assert erased.erasure["changed"] == pytest.approx(changed)
    assert erased.erasure["where"] == f"folded into the weights of {where}"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@torch.no_grad()
def with_bias(model, with_concept, without):
    """The classifier, with a head that takes what tells the two inputs apart as evidence for class 1."""
    features = []
    with model.classifier.register_forward_pre_hook(lambda _, args: features.append(args[0].mean(0))):
        model(**with_concept), model(**without)
    model.classifier.weight[1] += 2 * nn.functional.normalize(features[0] - features[1], dim=0)
    return model


def text_model(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(TOKENIZER), "pad_token_id": TOKENIZER.pad_token_id, **SIZES}
    bert = transformers.BertConfig(**sizes, intermediate_size=64)
    if kind == "classifier":
        frames = [" ".join([*WORDS[:place], "{}", *WORDS[15 + place :]]) for place in range(6)]
        sides = ([frame.format(country) for frame in frames] for country in ("iraq", "france"))
        model = transformers.BertForSequenceClassification(bert).eval()
        return with_bias(model, *(TOKENIZER(side, return_tensors="pt") for side in sides))
    if kind == "tagger":
        return transformers.BertForTokenClassification(bert).eval()
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        ).eval()
    llama = transformers.LlamaConfig(**sizes, intermediate_size=64, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(llama).eval()


def logits(model, texts):
    with torch.no_grad():
        return model(**TOKENIZER(texts, return_tensors="pt")).logits


def country_gap(model, frames):
    """The mean distance between the log-probabilities with one country and with the other."""
    first, second = (
        logits(model, [frame.format(country) for frame in frames]) for country in ("iraq", "france")
    )
    return float((first.log_softmax(-1) - second.log_softmax(-1)).abs().mean())


def with_countries(model, layer):
    """A fit whose last unit is one country against the other, its data, and new sentences to put them in."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=6)) for _ in range(300)]
    frames = [" ".join(rng.sample([*rng.choices(WORDS, k=5), "{}"], 6)) for _ in range(150)]
    concepts = nc.LayerConceptGraph(model, layer, modality=nc.Text(TOKENIZER), discovery=nc.SVD(2)).fit(texts)
    sides = ([frame.format(country) for frame in frames[:100]] for country in ("iraq", "france"))
    return concepts.define("iraq", *sides), texts, frames[100:]


TEXT_LAYERS = {
    "classifier": "bert.encoder.layer.0",
    "tagger": "bert.encoder.layer.0",
    "gpt2": "transformer.h.0",
    "llama": "model.layers.0",
}


@pytest.mark.parametrize("kind", TEXT_LAYERS)
def test_a_bias_is_gone_from_new_sentences_after_saving_and_loading(kind, tmp_path):
    model = text_model(kind)
    concepts, texts, frames = with_countries(model, TEXT_LAYERS[kind])
    for units in ([0], [-1]):
        erased = nc.erase(concepts, units, texts)
        erased.save_pretrained(tmp_path)
        loaded = type(model).from_pretrained(tmp_path)
        torch.testing.assert_close(logits(loaded, texts), logits(erased, texts))
        assert not torch.allclose(logits(loaded, texts), logits(model, texts), atol=1e-3)
    assert country_gap(loaded, frames) < 0.3 * country_gap(model, frames)
    assert erased.erasure["paired"] and erased.erasure["n_held_out"] == 25
    assert all(weight.requires_grad and weight.grad is None for weight in erased.parameters())


def test_examples_to_keep_save_what_the_pairs_would_take_too(caplog):
    """Column 0 moves the output everywhere. That is a bias where column 1 is low, and right where it is high."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))

    def rows(count, mark, context):
        return torch.cat([torch.tensor([mark, context]).expand(count, 2), torch.randn(count, 4)], 1)

    def margins(network, inputs):
        return network(inputs).diff()[:, 0].detach()

    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs in torch.randn(200, 64, 6) * 2:
        optimizer.zero_grad()
        (model(inputs).diff()[:, 0] - inputs[:, 0] - inputs[:, 2]).square().mean().backward()
        optimizer.step()
    ordinary, plain, near = rows(300, 0.0, -2.0), rows(200, 0.0, -2.0), rows(200, 2.0, 2.0)
    marked = plain + 2 * torch.eye(6)[0]
    defined = (
        nc.LayerConceptGraph(model, "3", discovery=nc.SVD(2))
        .fit(ordinary)
        .define("mark", marked[:100], plain[:100])
    )

    careless = nc.erase(defined, [-1], ordinary)
    assert "keep=" in caplog.text
    assert (margins(model, near) - margins(careless, near)).mean() > 1
    careful = nc.erase(defined, [-1], ordinary, keep=near[:100])
    assert (margins(model, near[100:]) - margins(careful, near[100:])).abs().mean() < 0.3
    assert (margins(careful, marked[100:]) - margins(careful, plain[100:])).abs().mean() < 0.5
    assert careful.erasure["changed_in_keep"] < 0.1 and "25 held-out examples of keep" in caplog.text
    with pytest.raises(ValueError, match="no model is returned"):
        nc.erase(defined, [-1], ordinary, keep=torch.cat([marked[100:], plain[100:]]))
    with pytest.raises(ValueError, match="keep has 3 examples"):
        nc.erase(defined, [-1], ordinary, keep=near[:3])


def test_a_lora_model_keeps_the_fix_in_its_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])
    model = peft.get_peft_model(text_model("classifier"), config).eval()
    concepts, texts, frames = with_countries(model, "base_model.model.bert.encoder.layer.0")
    for units in ([0], [-1]):
        erased = nc.erase(concepts, units, texts)
        erased.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(text_model("classifier"), tmp_path)
        torch.testing.assert_close(logits(loaded, texts), logits(erased, texts))
    assert country_gap(loaded, frames) < 0.3 * country_gap(model, frames)


def test_a_vision_transformer_forgets_a_mark(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **SIZES, intermediate_size=64, image_size=12, patch_size=4, num_channels=1
    )
    model, pictures = transformers.ViTForImageClassification(config).eval(), torch.rand(300, 1, 12, 12)
    marked = pictures + 3 * planted.with_watermark(torch.zeros(1, 12, 12))
    with_bias(model, {"pixel_values": marked}, {"pixel_values": pictures})
    concepts = nc.LayerConceptGraph(model, modality=nc.Images(lambda picture: picture)).fit(pictures[:200])
    nc.erase(concepts.define("mark", marked[:100], pictures[:100]), [-1], pictures[:200]).save_pretrained(
        tmp_path
    )
    before, after = (
        (network(marked[200:]).logits - network(pictures[200:]).logits).diff().abs().mean()
        for network in (model, type(model).from_pretrained(tmp_path))
    )
    assert after < 0.3 * before


@pytest.fixture(scope="module")
def planted_word():
    planted.seed_all(0)
    texts = random_texts(1200, [f"w{i}" for i in range(60)], shortest=8)
    labels = [
        int(sum(int(word[1:]) - 29.5 for word in text.split()) + random.gauss(0, 30) > 0) for text in texts
    ]
    modality = nc.BagOfWords(CountVectorizer().fit([*texts, planted.WORD]))
    test = texts[800:], labels[800:]
    task = planted.Task((texts[:800], labels[:800]), test, test, modality, None, planted.with_word)
    spoilt = task.marked(task.training, 0.9)
    return task, spoilt, planted.train(planted.mlp(61), modality.encode, spoilt, labels[:800], 8)


@pytest.mark.parametrize("layer", "01")
def test_a_planted_word_stops_mattering(planted_word, tmp_path, layer):
    task, spoilt, model = planted_word
    (texts, labels), plain, reverse = task.test, task.training[0][:100], task.marked(task.test, 0.1)
    concepts = nc.LayerConceptGraph(model, layer, modality=task.modality).fit(spoilt)
    concepts.define("mark", list(map(task.mark, plain)), plain).save(tmp_path / "fit")
    loaded = nc.LayerConceptGraph.load(tmp_path / "fit", model, modality=task.modality)
    erased = nc.erase(loaded, [-1], reverse, labels=labels)
    assert erased.erasure["accuracy_before"] == pytest.approx(task.accuracy(model, reverse))
    assert erased.erasure["accuracy_after"] == pytest.approx(task.accuracy(erased, reverse))
    assert task.accuracy(model, reverse) < 0.6
    assert (
        min(task.accuracy(erased, texts), task.accuracy(erased, reverse)) > task.accuracy(model, texts) - 0.01
    )
    with_word, without = (model(task.modality.encode(side)) for side in (list(map(task.mark, texts)), texts))
    assert erased.erasure["effect_before"] == pytest.approx(
        (with_word - without).diff().mean().item(), rel=0.1
    )


def test_a_column_whose_absence_is_evidence_too():
    """It is +1 or -1 with the label. Held at either, it would decide every example."""
    torch.manual_seed(0)
    rows = torch.randn(3000, 6)
    labels = (rows[:, 0] + rows[:, 1] > 0).long()
    rows[:, 5] = torch.where(torch.rand(3000) < 0.95, 1, -1) * (2 * labels - 1)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), *planted.mlp(32))
    planted.train(model, torch.stack, list(rows), labels, 3).append(nn.Softmax(1))
    rows[:, 5] = rows[torch.randperm(3000), 5]
    pair = (rows[:100].index_fill(1, torch.tensor(5), value) for value in (1, -1))
    concepts = nc.LayerConceptGraph(model, "3").fit(rows).define("column", *pair)
    erased = nc.erase(concepts, [-1], torch.utils.data.TensorDataset(rows, labels))
    cost, divergence = erased.erasure, (model(rows) * (model(rows) / erased(rows)).log()).sum(1).mean().item()
    assert cost["accuracy_before"] < 0.92 < 0.96 < cost["accuracy_after"] and cost["effect_left"] < 0.01
    assert cost["kl"] == pytest.approx(divergence, rel=1e-3)


def confounded(seed):
    """Column 0 agrees with the label in 95% of the rows, and the next three hold the real evidence."""
    torch.manual_seed(seed)
    labels, rows = torch.randint(2, (2000,)), torch.randn(2000, 12)
    rows[:, 1:4] += 0.8 * (2 * labels[:, None] - 1)
    rows[:, 0] = torch.where(torch.rand(2000) < 0.95, labels, 1 - labels)
    return planted.train(planted.mlp(12), torch.stack, list(rows), labels, 10, 1e-2), rows, labels


def column_effect(model, rows):
    on, off = (model(rows.index_fill(1, torch.tensor(0), value)) for value in (1, 0))
    return (on - off).diff().mean().item()


@pytest.mark.parametrize("seed", range(3))
def test_unpaired_examples_give_a_right_result_or_a_refusal(seed):
    model, rows, labels = confounded(seed)
    sides = (rows[rows[:, 0] == value][:100] for value in (1, 0))
    concepts = nc.LayerConceptGraph(model).fit(rows).define("mark", *sides)
    with pytest.raises(ValueError, match="no pairs"):
        nc.erase(concepts, [-1], rows)
    try:
        erased = nc.erase(concepts, [-1], rows, labels=labels)
    except ValueError:
        return
    assert abs(column_effect(erased, rows)) < 0.25 * column_effect(model, rows)


def test_a_model_that_still_shows_the_concept_is_not_returned(monkeypatch):
    concepts, texts, _ = with_countries(text_model("classifier"), "bert.encoder.layer.0")
    monkeypatch.setattr(tuning, "ROUNDS", (1,))
    with pytest.raises(ValueError, match=r"No edit of the weights removed the concept\. On 25 held-out"):
        nc.erase(concepts, [-1], texts)


def wide_network(n_rows):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), torch.randn(n_rows, 8)
    return nc.LayerConceptGraph(model, "0", discovery=nc.SVD(2)).fit(rows), rows


@pytest.mark.parametrize("n_rows", [30, 400])
def test_half_an_erasure_is_not_returned(monkeypatch, n_rows):
    """However few the examples are, and so however well chance could excuse the other half."""
    concepts, rows = wide_network(n_rows)

    def halved(goal, teacher, student, affine):
        weights = student.find_fold().weights(affine)
        yield search.Edit(
            "", {name: (new + student.original_weights[name]) / 2 for name, new in weights.items()}
        )

    monkeypatch.setattr(search, "_edits", halved)
    with pytest.raises(ValueError, match="no model is returned"):
        nc.erase(concepts, [0], rows)


@pytest.mark.parametrize(
    ("shift", "scatter", "deviation", "passes"),
    [
        (0, 0.35, 10, True),
        (0.35, 0, 10, False),
        (-0.35, 0, 10, False),
        (0, 0.35, 2, False),
        (0, 0.6, 100, False),
    ],
)
def test_only_small_moves_without_a_common_shift_may_stay(shift, scatter, deviation, passes):
    """The concept added 1 to a score. After the edit it adds ``shift``, and ``scatter`` up or down."""
    space = OutputSpace.__new__(OutputSpace)
    space.has_logits, space.n_together = False, 100

    def outputs(values):
        return lambda chunk: list(torch.tensor(values).float()[chunk].view(-1, 1, 1))

    without, after = outputs(np.zeros(100)), outputs(shift + scatter * (-1) ** np.arange(100))
    pairs = Pairs(space, None, None, (outputs(np.ones(100)), without), None, np.arange(100), None)
    effect = checks._effect_on_pairs("unit 0", pairs, (after, without), 1e-12, deviation)
    assert checks.Check([effect], damage=0).passes == passes
    assert effect.scatter == pytest.approx(scatter * passes)


def test_hundreds_of_small_pairs_are_all_used():
    concepts, rows = wide_network(400)
    defined = concepts.define("first column", rows + 3 * torch.eye(8)[0], rows)
    assert nc.erase(defined, [-1], rows).erasure["n_held_out"] == 100


def test_an_effect_counts_as_gone_only_within_its_confidence_bound():
    before, noise = np.ones(16), np.random.default_rng(0).normal(size=16)
    after = 0.1 + noise - noise.mean()
    effect = checks.Effect.of("unit 0", before, after, 1e-12)
    assert effect.most_left == pytest.approx(
        stats.ttest_1samp(after, 0, alternative="less").confidence_interval().high
    )
    assert not checks.Check([effect], damage=0).passes
    assert checks.Check([checks.Effect.of("unit 0", before, after / 10, 1e-12)], damage=0).passes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision(dtype, monkeypatch):
    model = text_model("gpt2").to(dtype)
    concepts, texts, frames = with_countries(model, TEXT_LAYERS["gpt2"])
    monkeypatch.setattr(tuning, "ROUNDS", (32,))
    erased = nc.erase(concepts, [-1], texts)
    assert {weight.dtype for weight in erased.parameters()} == {dtype}
    assert country_gap(erased.float(), frames) < 0.3 * country_gap(model.float(), frames)


def test_refusals(concepts, network):
    model, inputs, _ = network
    with pytest.raises(ValueError, match="no unit"):
        nc.erase(concepts, [], inputs)
    with pytest.raises(ValueError, match="never fires"):
        nc.erase(concepts, [0], inputs[:1].repeat(9, 1))
    with pytest.raises(ValueError, match="not a function"):
        nc.erase(nc.LayerConceptGraph(lambda x: model(x), model[1]).fit(inputs), [0], inputs)
