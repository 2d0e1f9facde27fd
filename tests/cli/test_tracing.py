"""``netinterp trace`` on a tiny model in a folder."""

import json

import pytest

from netinterp_captum.cli import main


def run(*arguments):
    assert main(["trace", *arguments]) == 0


@pytest.fixture
def folder(example_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "language_model"):
        example_names[name].save_pretrained(name)
        example_names["tokenizer"].save_pretrained(name)
    (tmp_path / "data.txt").write_text("\n".join(example_names["texts"]))
    return tmp_path


def test_fits_are_made_saved_and_used_again(folder, capsys):
    run("model", "data.txt", "the film is dull", "--save", "fits", "--max-nodes", "5", "--json")
    first = json.loads(capsys.readouterr().out)
    assert len(first["layers"]) == 2 and sum(node["kind"] == "unit" for node in first["nodes"]) <= 5
    run(
        "model",
        "fits",
        "the film is dull",
        "--max-nodes",
        "5",
        "--report",
        "c.html",
        "--neuronpedia",
        "c.json",
    )
    assert first["target"] in capsys.readouterr().out and "<svg" in (folder / "c.html").read_text("utf-8")
    links = json.loads((folder / "c.json").read_text())["links"]
    assert [link["weight"] for link in links] == pytest.approx([edge["weight"] for edge in first["edges"]])


@pytest.mark.parametrize(
    ("flags", "target"), [([], "token 'dull'"), (["--versus", "good"], "token 'dull' over token 'good'")]
)
def test_a_language_models_target_is_a_token(folder, capsys, flags, target):
    layers = "--layers", "transformer.h.0"
    run("language_model", "data.txt", "the film is", *layers, "--target", "dull", *flags, "--json")
    assert json.loads(capsys.readouterr().out)["target"] == target


def test_mistakes_are_named_before_the_model_is_looked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fits.safetensors").touch()
    for message, *arguments in [
        ("does not exist", "missing.csv", "text"),
        ("INPUT is empty", "fits.safetensors", " "),
        ("holds fits already", "fits.safetensors", "text", "--save", "other"),
        ("would be overwritten", "fits.safetensors", "text", "--report", "fits.safetensors"),
    ]:
        assert main(["trace", str(tmp_path / "no model"), *arguments]) == 1
        assert message in capsys.readouterr().err
