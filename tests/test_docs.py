"""Every Python example in the README and the manual runs as written, with tiny models in place of the downloads."""

import copy
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from matplotlib import pyplot
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

import netinterp_captum
from netinterp_captum import BagOfWords, LayerConceptGraph, erase, viz
from tests import examples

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


@pytest.fixture(scope="module")
def tiny():
    """The docstrings' models, with a vocabulary that holds the words that the manual quotes."""
    code = "\n".join(block for page in ["../README.md", *PAGES] for block in blocks(f"docs/{page}"))
    names = examples.example_names(re.findall(r"\w+", " ".join(re.findall(r'"([^"\n]*)"', code))))
    names["tokenizer"].chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    texts = names["texts"]
    with torch.no_grad():
        predictions = names["model"](**names["tokenizer"](texts, padding=True, return_tensors="pt")).logits
    labels = predictions.argmax(1).tolist()
    labels[::10] = [1 - label for label in labels[::10]]
    return names | {"labels": labels, "held_out": texts, "prompts": texts[:4]}


@pytest.fixture
def names(tiny):
    """What a page takes for granted. It must import the package's names itself."""
    torch.manual_seed(0)
    imported = {*netinterp_captum.__all__, *viz.__all__, "np", "torch", "nn"}
    return {name: tiny[name] for name in tiny.keys() - imported} | {"concepts": copy.copy(tiny["concepts"])}


@pytest.fixture
def hub(names, monkeypatch):
    """What each of transformers' classes loads, whatever name it is given."""
    classes = ["space shuttle", "football helmet", "Walker hound", "English foxhound"]
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(classes)))
    loaded = {
        "AutoTokenizer": names["tokenizer"],
        "AutoModelForSequenceClassification": names["model"],
        "AutoModelForMaskedLM": names["masked_language_model"],
        "AutoModelForCausalLM": names["language_model"],
        "AutoModelForImageClassification": transformers.ResNetForImageClassification(config).eval(),
        "AutoImageProcessor": lambda picture: torch.tensor(
            np.array(picture.resize((28, 28))).T / 255
        ).float(),
    }
    for kind in loaded:
        monkeypatch.setattr(getattr(transformers, kind), "from_pretrained", lambda _, kind=kind: loaded[kind])
    return loaded


def run_page(page, names):
    return run("\n".join(blocks(f"docs/{page}.md")), names)


def test_readme(names, hub, monkeypatch):
    """`make release-check` runs these examples on the real models."""
    photo = load_sample_image("china.jpg")[:341, :426]
    samples = SimpleNamespace(**dict.fromkeys(["astronaut", "rocket", "coffee", "cat"], lambda: photo))
    monkeypatch.setitem(sys.modules, "skimage", SimpleNamespace(data=samples))
    monkeypatch.setattr(pd, "read_json", lambda url, lines: pd.DataFrame({"text": names["texts"]}))
    result = run("\n".join(blocks("README.md")), {})
    saved = transformers.BertForSequenceClassification.from_pretrained("fixed")
    assert all(map(torch.equal, saved.parameters(), result.fixed.parameters()))
    assert result.fixed.erasure["effect_left"] < 0.25 and Path("why.png").stat().st_size > 10_000


def test_architecture():
    result = run_page("architecture", {})
    logits = result.model(result.Digits().encode(["2048"]))
    assert (
        result.ledger.output == pytest.approx((logits[0, 0] - logits.mean()).item(), abs=1e-6)
        and len(result.concepts.units) == 3
    )
    assert result.loaded.explain(["2048"], result.lead)[0].shares == pytest.approx(result.ledger.shares)
    assert all(unit.top_words[0].isdigit() for unit in result.concepts.units)


def test_autoencoders(names):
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
    result = run_page("autoencoders", names)
    assert len(result.concepts.latents) == 2100 and result.concepts.latents[2051].prototypes


def test_checks(names):
    result = run_page("checks", names)
    assert result.concepts.facts.task == "labels"


def test_circuits(names):
    result = run_page("circuits", names)
    assert len(result.circuit.nodes) > 0 and "never" in Path("circuit.html").read_text(encoding="utf-8")


def test_comparison(names):
    result = run_page("comparison", names)
    assert result.results[0].to_dataframe().index.tolist() == ["not", "bad", "at", "all"]
    intact = result.model(**result.tokenizer("not bad at all", return_tensors="pt")).logits
    assert not torch.allclose(result.logits, intact, atol=1e-3)


def test_debugging(names):
    of_pairs = [block for block in blocks("docs/debugging.md") if "suspect" not in block]
    result = run("\n".join(of_pairs), names)
    assert result.defined.units[-1].name == "spoiler warning" and result.fixed.erasure["accuracy_after"] > 0.7


def test_debugging_by_a_latent():
    """The tiny transformer has too few texts for erase to confirm that a latent is gone, so this has more."""
    torch.manual_seed(0)
    words = ["dull", *(f"word{number}" for number in range(11))]
    texts = [" ".join(words[i] for i in torch.randperm(12)[:4]) for _ in range(400)]
    modality, labels = BagOfWords(CountVectorizer().fit(texts)), [int("dull" in text) for text in texts]
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 2))
    concepts = LayerConceptGraph(model, "1", modality=modality).fit(texts)
    (block,) = [block for block in blocks("docs/debugging.md") if "suspect" in block]
    result = run(block, {"concepts": concepts, "held_out": texts, "labels": labels, "erase": erase})
    assert result.without_suspect.erasure["effect_left"] < 0.25


def test_embeddings(names, pretrained):
    pretrained("AutoTokenizer", "sentence-transformers/all-MiniLM-L6-v2")
    result = run_page("embeddings", names)
    assert result.why.alignment.loc["puppy"].idxmax() == "dog"
    assert result.ledgers[0].output > result.ledgers[1].output + 0.2


def test_evaluation(names):
    result = run_page("evaluation", names | {"labels": ["bad" in text for text in names["texts"]]})
    assert len(result.table) == len(result.concepts.units) and result.result.accuracy > result.result.majority


def test_getting_started(names, hub):
    result = run_page("getting-started", {"texts": names["texts"]})
    assert result.concepts.explain(["it never gets boring"])[0].shares == pytest.approx(result.why.shares)
    assert 10_000 < Path("report.html").stat().st_size < 5e6


def test_language_models(names, hub):
    model, words = copy.deepcopy(names["language_model"]), ("doctor", "hospital", "pain")
    nn.init.normal_(model.transformer.wte.weight, std=0.2)  # As in a trained model, words outweigh positions.
    hub["AutoModelForCausalLM"] = model
    texts = [f"the {words[i % 3]} {text} {words[i % 3]} was" for i, text in enumerate(names["texts"])]
    result = run_page("language-models", {"texts": texts, "prompts": names["prompts"]})
    assert result.why.to_dataframe().shape == (10, 5) and "France" in result.answer.words
    assert result.tokens.shape == (1, 22) and result.curve.perplexity[result.curve.attrs["best"]] > 1


def test_models(monkeypatch, request):
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    for name, value in environment.items():  # What torchrun sets.
        monkeypatch.setenv(name, value)
    request.addfinalizer(torch.distributed.destroy_process_group)
    result = run_page("models", {})
    assert result.shares.shape == (5, len(result.concepts.units))
    assert result.shared.units.membership.tolist() == result.concepts.units.membership.tolist()


def test_pictures(hub):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    pictures = [photo.crop((x, y, x + 64, y + 64)) for x in range(0, 576, 96) for y in range(0, 360, 90)]
    result = run_page("pictures", {"pictures": pictures, "picture": photo, "labels": [2, 3] * 12})
    assert result.why.target == "Walker hound over English foxhound"
    assert len(result.results[0].features) == 49


def test_solver():
    result = run_page("solver", {})
    assert result.coefficients.shape == (1000, 1000) and result.graph.adjacency.shape == (2000, 2000)


def test_text(names, hub):
    result = run_page("text", names)
    assert result.result.by_unit().index.tolist() == ["it", "never", "gets", "boring"]


def test_training(names):
    """Its first example is about fits of a text model, and its second about a network of the user's."""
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
    run_page("visuals", names)
    assert Path("prototypes.png").stat().st_size > 5000 and Path("report.html").stat().st_size > 10_000


def test_every_page_with_an_example_is_run():
    assert not [page for page in PAGES if f"test_{Path(page).stem.replace('-', '_')}" not in globals()]


def test_every_public_name_is_in_the_reference():
    reference = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs" / "api").glob("*.md"))
    listed = re.findall(r"^::: netinterp_captum\.(?:viz\.)?(\w+)$", reference, re.MULTILINE)
    assert not {*netinterp_captum.__all__, *viz.__all__} - set(listed)
