import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image

from netinterp_captum.cli import main
from netinterp_captum.io.container import read_fit
from tests.modalities.test_text import SST2, TEXTS
from tests.words import random_texts, word_tokenizer

LAYER = "distilbert.transformer.layer.0.output_layer_norm"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f'"{text}";{"dull" in text}' for text in TEXTS]
    (tmp_path / "data.csv").write_text("\n".join(["Text;Label", *rows]), encoding="utf-8")
    return "data.csv"


def test_help_and_data_mistakes_come_without_pytorch(table):
    script = f"""
import sys
from netinterp_captum.cli import main
assert main(["fit", "model", "{table}", "--layer", "x", "--save", "f", "--label-column", "stars"]) == 1
try:
    main(["fit", "--help"])
finally:
    assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--text-column" in result.stdout
    assert result.stderr.count("\n") == 1 and "--label-column" in result.stderr


def test_demo(tmp_path, capsys):
    assert main(["demo", "--folder", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    before, after = map(int, re.search(r"stamped digits: (\d+)% before, (\d+)% after", printed).groups())
    assert before < 80 < 90 < after and "the stamp" in printed and "taken for digit 7" in printed
    assert min(Image.open(tmp_path / name).width for name in ("graph.png", "prototypes.png")) > 500
    assert "Handwritten digits" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_layers_fit_and_explain_on_text(pretrained, table, tmp_path, capsys):
    model = pretrained("AutoModelForSequenceClassification", SST2)
    assert main(["layers", SST2]) == 0
    assert any(
        line.split()[0] == LAYER and line.split()[-2:] == ["768", "1"]
        for line in capsys.readouterr().out.splitlines()
    )

    assert main(["fit", SST2, table, "--report", "report.html", "--save", "fit"]) == 0
    printed = capsys.readouterr()
    assert "concept units" in printed.out and "16/16" in printed.err
    saved = read_fit("fit")
    for prototype in saved.record["units"][0]["prototypes"]:
        text = TEXTS[prototype["index"]]
        assert (saved.examples[prototype["index"]], prototype["label"]) == (text, str("dull" in text))
    assert "cinematography" in (tmp_path / "report.html").read_text(encoding="utf-8")

    assert main(["explain", SST2, "fit", "a dreadful film", "--methods", "concepts", "omission"]) == 0
    printed = capsys.readouterr().out
    assert "NEGATIVE" in printed and "dreadful" in printed and "remainder" in printed

    def as_json(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    ledger = as_json("explain", SST2, "fit", "a dreadful film")
    assert "comparison" not in ledger
    inputs = pretrained("AutoTokenizer", SST2)("a dreadful film", return_tensors="pt")
    negative, positive = model(**inputs).logits[0].tolist()
    total = ledger["base"] + sum(unit["share"] for unit in ledger["units"]) + ledger["remainder"]
    assert ledger["output"] == pytest.approx(negative - positive, abs=1e-3)
    assert total == pytest.approx(negative - positive, rel=0.05)
    for unit in ledger["units"]:
        shares = [latent["share"] for latent in ledger["latents"] if latent["unit"] == unit["unit"]]
        assert sum(shares) == pytest.approx(unit["share"], abs=1e-4)
    assert len(as_json("search", SST2, "fit", "dull", "-k", "2")) == 2
    (latent,) = as_json("search", SST2, "fit", "dull", "-k", "1", "--of", "latents")
    assert (
        saved.record["dictionary"]["latent_units"][latent["latent"]] == latent["unit"]
        and latent["prototypes"]
    )
    (tmp_path / "test.csv").write_text("text,label\n" + "a lovely film,up\n" * 30 + "awful,up\n" * 10)
    diagnosis = as_json("diagnose", SST2, "fit", "test.csv", "--class-names", "down", "up")
    assert diagnosis["classes"] == [{"class": "up", "size": 40, "error_rate": 0.25}]
    assert diagnosis["confusions"] == [{"label": "up", "prediction": "down", "count": 10}]
    assert diagnosis["error_rate"] == 0.25 and "<NA>" not in str(diagnosis["causes"])
    assert main(["diagnose", SST2, "fit", "test.csv"]) == 1 and "--class-names" in capsys.readouterr().err
    assert (
        as_json("fit", SST2, table, "--layer", LAYER, "--max-length", "4", "--save", "fit")["layer"] == LAYER
    )
    assert as_json("explain", SST2, "fit", "a b c d", "--methods", "random")["comparison"]["features"] == [
        "a",
        "b",
    ]


def test_fit_sizes_a_language_models_dictionary_as_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=12, n_positions=16, n_embd=32, n_layer=3, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    word_tokenizer().save_pretrained("model")
    (tmp_path / "texts.txt").write_text("\n".join(random_texts(300, shortest=6)))
    command = ["fit", "model", "texts.txt", "--n-units", "4", "--json"]
    assert main([*command, "--latents", "20", "--active", "3"]) == 0
    printed = capsys.readouterr()
    fit = json.loads(printed.out)
    assert fit["n_latents"] == sum(len(unit["latents"]) for unit in fit["units"]) == 20
    assert 1 < fit["active"] <= 3 and 0 < fit["agreement"] <= 1 and 0 < fit["n_held_out"] < 300
    assert "20 latents" in printed.err and f"kept {fit['agreement']:.0%} of the predictions" in printed.err
    assert main([*command, "--latents", "0"]) == 0
    assert json.loads(capsys.readouterr().out)["n_latents"] == len(fit["units"])


def test_explain_generates_and_draws(example_names, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = example_names["language_model"], example_names["tokenizer"]
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    example_names["language_concepts"].save("fit")
    command = ["explain", "model", "fit", "the film is"]
    assert main([*command, "--generate", "3", "--json", "--plot", "a.png", "--report", "a.html"]) == 0
    result = json.loads(capsys.readouterr().out)
    ids = model.generate(torch.tensor([tokenizer.encode("the film is")]), max_new_tokens=3, do_sample=False)
    assert [token.strip() for token in result["tokens"]] == tokenizer.convert_ids_to_tokens(ids[0, 3:])
    assert result["words"] == ["the", "film", "is"] and torch.tensor(result["scores"]).shape == (3, 3)
    assert Image.open("a.png").width > 300 and "Generation" in (tmp_path / "a.html").read_text(
        encoding="utf-8"
    )

    assert main([*command, "--methods", "random", "--plot", "b.SVG"]) == 0
    assert "<svg" in (tmp_path / "b.SVG").read_text(encoding="utf-8")
    capsys.readouterr()
    assert main([*command, "--plot", "c.txt"]) == 1 and ".png" in capsys.readouterr().err
    assert main(["explain", "model", "fit", "a.png", "--plot", "a.png"]) == 1
    assert "overwritten" in capsys.readouterr().err


def test_fit_and_explain_on_images_with_a_model_folder(pretrained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    config.id2label = {0: "tench, Tinca tinca", 1: "goldfish"}
    model = transformers.ResNetForImageClassification(config)
    model.save_pretrained("model")
    pretrained("AutoImageProcessor", "microsoft/resnet-50").save_pretrained("model")
    (tmp_path / "pictures" / "sets").mkdir(parents=True)
    for index in range(40):
        Image.effect_mandelbrot((90, 60), (-2, -1, index / 16, 1), 30).save(f"pictures/sets/{index}.png")
    assert main(["fit", "model", "pictures", "--layer", "resnet.encoder.stages.1", "--save", "fit"]) == 0
    assert (
        main(
            ["explain", "model", "fit", "pictures/sets/0.png", "--methods", "saliency", "--report", "r.html"]
        )
        == 0
    )
    assert re.search(r"saliency .* (left|right|top|bottom|centre)", capsys.readouterr().out)
    assert "data:image" in (tmp_path / "r.html").read_text(encoding="utf-8")

    diagnose = ["diagnose", "model", "fit", "pictures", "--json"]
    assert main(diagnose) == 1 and "--classes" in capsys.readouterr().err
    pictures = [Image.open(path).convert("RGB") for path in (tmp_path / "pictures" / "sets").iterdir()]
    pixels = transformers.AutoImageProcessor.from_pretrained("model")(pictures, return_tensors="pt")
    predictions = model.eval()(**pixels).logits.argmax(1)
    for index, name in config.id2label.items():
        (tmp_path / "classes.csv").write_text(f"sets,{name}")
        assert main([*diagnose, "--classes", "classes.csv"]) == 0
        error_rate = json.loads(capsys.readouterr().out)["error_rate"]
        assert error_rate == pytest.approx(float((predictions != index).float().mean()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", SST2, "data.csv", "--layer", LAYER], "--report"),
        (["fit", SST2, "data.csv", "--report", "r.html", "--no-examples"], "Add --save"),
        (["fit", SST2, "data.csv", "--save", "f", "--paper", "--latents", "9"], "Drop --paper"),
        (["fit", SST2, "data.csv", "--save", "f", "--active", "9999"], "--active must be a whole number"),
        (["fit", SST2, "gone.csv", "--layer", LAYER, "--save", "f"], "does not exist"),
        (["fit", SST2, "data.csv", "--layer", LAYER, "--save", "data.csv"], "overwritten"),
        (["fit", SST2, "data.csv", "--layer", LAYER, "--report", "no/such/r.html"], "Cannot write"),
        (
            ["fit", SST2, "data.csv", "--layer", "distilbert.embedings", "--save", "f"],
            "'distilbert.embeddings'",
        ),
        (["fit", "microsoft/resnet-50", "data.csv", "--layer", "x", "--save", "f"], "folder of images"),
        (["fit", "./nowhere", "data.csv", "--layer", "x", "--save", "f"], "not a Hugging Face model"),
        (["explain", SST2, "data.csv", "text"], "not a saved fit"),
    ],
)
def test_mistakes_give_one_line_before_the_model_is_loaded(
    pretrained, table, monkeypatch, capsys, arguments, message
):
    for name in (SST2, "microsoft/resnet-50"):
        pretrained("AutoConfig", name)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *_: pytest.fail("loaded"))
    assert main(arguments) == 1
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1 and message in printed.err
