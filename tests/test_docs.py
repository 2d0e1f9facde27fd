"""Every Python example in the README and the manual runs as written, on tiny models where it needs one."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import captum
import pandas as pd
import pytest
import torch
import transformers
from matplotlib import pyplot
from safetensors.torch import save_file
from torch import nn

import netinterp_captum
from netinterp_captum import GraphCommunities, LayerConceptGraph, Text
from tests import examples
from tests.modalities.test_text import SST2
from tutorials.corpora import load_table

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


PAGES = sorted(path.name for path in (ROOT / "docs").glob("*.md") if blocks(path))


def run(code, names):
    torch.manual_seed(0)
    names = {"__name__": "example", **names}
    exec(code, names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def as_on_the_hub(split):
    table = load_table("sst", split)
    table = table[table.text.str.split().str.len() <= 10]
    return table.assign(label=table.label.map({"negative": 0, "neutral": 2, "positive": 4}))


def test_readme(pretrained, data_dir, monkeypatch):
    """On a few short rows of the local copy of its data."""
    pretrained("AutoModelForSequenceClassification", SST2)
    monkeypatch.setattr(pd, "read_json", lambda url, lines: as_on_the_hub(Path(url).stem)[:60])
    result = run(blocks("README.md")[0].replace("sample(2000", "sample(30"), {})
    assert len(result.concepts.units) > 1 and 10_000 < Path("report.html").stat().st_size < 5e6


def test_readme_shortcut(names):
    texts = names["texts"]
    names.update(with_it=[f"{text} spoilers" for text in texts], without_it=texts)
    _, second = blocks("README.md")
    assert run(second, names).fixed.erasure["accuracy_after"] > 0.7


@pytest.fixture(scope="module")
def tiny():
    """The docstrings' models, with a vocabulary that holds the words that the manual quotes."""
    code = "\n".join(block for page in PAGES for block in blocks(f"docs/{page}"))
    names = examples.example_names(re.findall(r"\w+", " ".join(re.findall(r'"([^"\n]*)"', code))))
    texts = names["texts"]
    with torch.no_grad():
        predictions = names["model"](**names["tokenizer"](texts, padding=True, return_tensors="pt")).logits
    labels = predictions.argmax(1).tolist()
    labels[::10] = [1 - label for label in labels[::10]]
    return names | {
        "captum": captum,
        "labels": labels,
        "held_out": texts,
        "held_out_texts": texts,
        "held_out_labels": labels,
        "other_texts": texts[:8],
        "prompts": texts[:4],
    }


@pytest.fixture
def names(tiny):
    """What a page takes for granted. Each test adds what only its page needs."""
    torch.manual_seed(0)
    return tiny | {"concepts": copy.copy(tiny["concepts"])}


def run_page(page, names):
    return run("\n".join(blocks(f"docs/{page}.md")), names)


def test_architecture():
    result = run_page("architecture", {})
    logits = result.model(result.Digits().encode(["2048"]))
    assert (
        result.ledger.output == pytest.approx((logits[0, 0] - logits.mean()).item(), abs=1e-6)
        and len(result.concepts.units) == 3
    )
    assert result.loaded.explain(["2048"], result.lead)[0].shares == pytest.approx(result.ledger.shares)
    assert all(unit.top_words[0].isdigit() for unit in result.concepts.units)


def test_circuits(names):
    result = run_page("circuits", names)
    assert len(result.circuit.nodes) > 0 and "never" in Path("circuit.html").read_text(encoding="utf-8")


def test_comparison(names, pretrained):
    tokenizer = names["tokenizer"]
    pretrained("AutoModelForMaskedLM", "distilbert/distilbert-base-uncased")
    config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2
    )
    config.decoder_start_token_id = 0
    t5 = transformers.T5ForConditionalGeneration(config)
    names.update(
        AutoModelForMaskedLM=transformers.AutoModelForMaskedLM,
        filler_tokenizer=pretrained("AutoTokenizer", "distilbert/distilbert-base-uncased"),
        texts=names["texts"][:1],
        gpt_concepts=names["language_concepts"],
        t5_concepts=LayerConceptGraph(t5, "encoder.block.0", modality=Text(tokenizer)).fit(
            [(text, text) for text in names["texts"]]
        ),
    )
    result = run_page("comparison", names)
    assert result.results[0].to_dataframe().index.tolist() == ["not", "bad", "at", "all"]


def test_generation(names):
    result = run_page("generation", names | {"concepts": names["language_concepts"]})
    assert result.why.to_dataframe().shape == (5, len(result.why.tokens))
    assert 'id="generation"' in Path("report.html").read_text(encoding="utf-8")


def test_debugging(names):
    texts = names["texts"]
    names.update(with_it=[f"{text} spoilers" for text in texts], without_it=texts)
    result = run_page("debugging", names)
    assert result.mine.units[-1].name == "spoiler"
    assert result.fixed.state_dict().keys() == result.model.state_dict().keys()


def test_evaluation(names, pretrained):
    pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    sentences = [text.split() for text in names["texts"]]
    modality = Text(names["tokenizer"], split_into_words=True)
    concepts = LayerConceptGraph(names["model"], "bert.encoder.layer.0", modality=modality).fit(sentences)
    names.update(concepts=concepts, texts=sentences, held_out_texts=sentences)
    names.update(sentences=sentences, tags=[[min(i, 2) for i in range(len(words))] for words in sentences])
    result = run_page("evaluation", names)
    assert len(result.table) == len(result.concepts.units) and result.result.accuracy > result.result.majority


def test_facts(names):
    result = run_page("facts", names)
    assert result.concepts.facts.task == "labels"


def test_guide():
    result = run_page("guide", {})
    assert result.shares.shape == (5, len(result.loaded.units))


def test_interventions(names):
    model = names["language_model"]
    concepts = names["language_concepts"].refit(GraphCommunities(16))
    names.update(model=model, concepts=concepts, texts=names["texts"][:4])
    result = run_page("interventions", names)
    with result.intervene(concepts, remove=[3, 12], steer={7: 0.5}):
        edited = model(result.tokens).logits
    assert torch.equal(edited[0, 2:-1].argmax(1), result.tokens[0, 3:])
    assert not torch.allclose(edited, model(result.tokens).logits, atol=1e-3)


def test_latents(names):
    """An autoencoder in SAELens' files. Its last latents fire in sixes, on one word each, and the others are dead."""
    config = copy.deepcopy(names["language_model"].config)
    config.n_layer, config.initializer_range = 4, 0.002
    names["model"] = model = transformers.GPT2LMHeadModel(config)
    nn.init.normal_(model.transformer.wte.weight)
    words = names["tokenizer"](" ".join(sorted(set(" ".join(names["texts"]).split())))).input_ids
    directions = model.transformer.wte.weight.detach()[words].repeat_interleave(6, 0)
    directions = directions + 0.1 * torch.randn_like(directions)
    decoder = torch.cat([torch.randn(2100 - len(directions), 32), directions / 6])
    encoder = torch.zeros(32, 2100)
    encoder[:, -len(directions) :] = 3 * directions.T / directions.square().sum(1)
    folder = Path("saes/blocks.3.hook_resid_pre")
    folder.mkdir(parents=True)
    weights = {
        "W_enc": encoder,
        "W_dec": decoder,
        "b_enc": torch.full((2100,), -2.0),
        "b_dec": torch.zeros(32),
    }
    save_file(weights, folder / "sae_weights.safetensors")
    settings = {"architecture": "standard", "d_in": 32, "d_sae": 2100}
    settings["metadata"] = {"hook_name": folder.name, "sae_lens_version": "6.0.0"}
    pd.Series(settings).to_json(folder / "cfg.json")
    result = run_page("latents", names)
    assert len(result.concepts.latents) == 2100 and result.concepts.latents[2051].prototypes


def test_models():
    result = run_page("models", {})
    unit = result.concepts.units[0]
    assert set(unit.top_words[0]) <= set("acgt") and unit.name.startswith(unit.top_words[0])
    assert all(prototype.position < len(prototype.example) for prototype in unit.prototypes)


def test_rankings(names):
    result = run_page("rankings", names)
    assert result.result.by_unit().index.tolist() == ["it", "never", "gets", "boring"]


def test_scale(names, monkeypatch, request):
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    for name, value in environment.items():  # What torchrun sets.
        monkeypatch.setenv(name, value)
    request.addfinalizer(torch.distributed.destroy_process_group)
    names.update(layer="bert.encoder.layer.0", my_texts=names["texts"], my_labels=names["labels"])
    alone = names["concepts"]
    result = run_page("scale", names)
    assert result.concepts.units.membership.tolist() == alone.units.membership.tolist()


def test_similarity(names, pretrained):
    pretrained("AutoTokenizer", "sentence-transformers/all-MiniLM-L6-v2")
    result = run_page("similarity", names)
    assert result.why.alignment.loc["puppy"].idxmax() == "dog"
    assert result.ledgers[0].output > result.ledgers[1].output + 0.2


def test_steering(names):
    model, words = copy.deepcopy(names["language_model"]), ("doctor", "hospital", "pain")
    nn.init.normal_(model.transformer.wte.weight, std=0.2)  # As in a trained model, words outweigh positions.
    texts = [f"the {words[i % 3]} {text} {words[i % 3]} was" for i, text in enumerate(names["texts"])]
    concepts = LayerConceptGraph(model, "transformer.h.0", modality=Text(names["tokenizer"])).fit(texts)
    names.update(model=model, concepts=concepts)
    result = run_page("steering", names)
    assert result.tokens.shape == (1, 22) and result.curve.perplexity[result.curve.attrs["best"]] > 1


def test_solver():
    result = run_page("solver", {})
    assert len(result.path) == 3 and result.coefficients.shape == (2000, 2000)


def test_training(names):
    """Its first example is about a network of the user's, and the others about fits of a text model."""
    model = nn.Sequential()
    for name, module in {"input": nn.Linear(4, 16), "hidden": nn.ReLU(), "output": nn.Linear(16, 2)}.items():
        model.add_module(name, module)
    inputs = torch.randn(100, 4)
    labels = (inputs[:, 0] > 0).long()

    def train(model, optimizer):
        for _ in range(1000):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    names.update(model=model, inputs=inputs, labels=labels, train=train)
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    names["other_concepts"] = names["concepts"]
    result = run_page("training", names)
    assert result.pairs.correlation.min() > 0.999 and len(result.history[500]) > 0


def test_visuals(names):
    names["concepts"] = names["concepts"].refit(GraphCommunities(16))
    run_page("visuals", names)
    assert Path("prototypes.png").stat().st_size > 5000 and Path("report.html").stat().st_size > 10_000


def test_every_page_with_an_example_is_run():
    assert not [page for page in PAGES if f"test_{page.removesuffix('.md')}" not in globals()]


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert not [name for name in netinterp_captum.__all__ if f"`{name}" not in reference]
