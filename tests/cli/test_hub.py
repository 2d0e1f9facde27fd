"""The model that the command line loads is the one in the folder, or it says in one line why not."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from netinterp_captum.cli import main
from netinterp_captum.cli.hub import HubModel


@pytest.fixture
def folder(example_names, tmp_path):
    for name in ("model", "tokenizer"):
        example_names[name].save_pretrained(tmp_path)
    return tmp_path


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, without=(), added=()):
    path = folder / "model.safetensors"
    weights = {key: value for key, value in load_file(path).items() if not key.startswith(without)}
    save_file(weights | {key: torch.ones(2) for key in added}, path, {"format": "pt"})


def refusal(folder, capsys):
    capsys.readouterr()
    assert main(["layers", str(folder)]) == 1
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1
    return printed.err


@pytest.mark.parametrize("part", ["classifier.", "bert.pooler.", "bert.encoder.layer.1.output.LayerNorm."])
def test_missing_weights_that_the_output_needs(folder, capsys, part):
    change_weights(folder, without=part)
    assert f"lacks {part}" in refusal(folder, capsys)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id2label": dict(enumerate("abc"))}, "shapes of classifier.bias"),
        ({"architectures": ["BertWithMyHead"]}, "BertWithMyHead"),
        ({"architectures": ["BertModel"]}, "holds classifier.bias"),
        ({"architectures": None}, "holds classifier.bias"),
        ({"num_hidden_layers": 1}, "layer.1."),
        ({"vocab_size": 8}, "another model's"),
        ({"num_attention_heads": 5}, "attention heads"),
    ],
)
def test_a_configuration_that_does_not_describe_the_weights(folder, capsys, changes, message):
    configure(folder, **changes)
    assert message in refusal(folder, capsys)


@pytest.mark.parametrize("damage", [lambda content: content[: len(content) // 2], lambda _: b"[]"])
@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "config.json"),
        ("model.safetensors", "the weights"),
        ("tokenizer.json", "the tokenizer"),
    ],
)
def test_a_damaged_file(folder, capsys, damage, file, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert message in refusal(folder, capsys)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("BertConfig", "tokenizer"),
        ("GPT2Config", "tokenizer"),
        ("T5Config", "tokenizer"),
        ("ViTConfig", "image processor"),
    ],
)
def test_a_folder_without_its_preprocessing(tmp_path, capsys, config, message):
    getattr(transformers, config)().save_pretrained(tmp_path)
    assert message in refusal(tmp_path, capsys)


def test_a_full_memory_is_not_taken_for_damage(folder, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", fail)
    with pytest.raises(RuntimeError, match="allocate"):
        main(["layers", str(folder)])


def test_weights_that_the_output_does_not_need(folder, example_names):
    model, ids = example_names["model"], torch.tensor([[3, 4, 5]])
    change_weights(folder, added=["cls.predictions.bias", "loss.weight", "bert.embeddings.position_ids"])
    loaded, _ = HubModel.find(str(folder)).load("cpu")
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)

    configure(folder, architectures=["BertModel"])
    change_weights(folder, without=("bert.pooler.", "classifier.", "loss."))
    loaded, _ = HubModel.find(str(folder)).load("cpu")
    torch.testing.assert_close(loaded(ids).last_hidden_state, model.bert(ids).last_hidden_state)
    assert loaded.pooler is None


def test_a_missing_pooler_whose_result_is_not_used(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.LayoutLMForTokenClassification(transformers.LayoutLMConfig(vocab_size=30, **sizes))
    model.eval().save_pretrained(folder)
    change_weights(folder, without="layoutlm.pooler.")
    (first, _), (second, _) = (HubModel.find(str(folder)).load("cpu") for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    torch.testing.assert_close(first(torch.tensor([[3, 4]])).logits, model(torch.tensor([[3, 4]])).logits)


def test_a_target_is_a_class_by_name_or_number_or_its_margin_over_another(
    folder, example_names, monkeypatch, capsys
):
    monkeypatch.chdir(folder)
    configure(folder, id2label={0: "Bad", 1: "7"})
    (folder / "data.txt").write_text("\n".join(example_names["texts"][::2]))
    assert main(["fit", ".", "data.txt", "--save", "fit"]) == 0
    inputs = example_names["tokenizer"](["bad film"], return_tensors="pt")
    bad, seven = example_names["model"](**inputs).logits[0].tolist()
    explain = ["explain", ".", "fit", "bad film", "--methods", "omission", "--json"]
    for flags, output in [
        (["--target", "bad"], bad),
        (["--target", "7"], seven),
        (["--target", "1"], seven),
        (["--target", "7", "--versus", "0"], seven - bad),
    ]:
        capsys.readouterr()
        assert main([*explain, *flags]) == 0
        result = json.loads(capsys.readouterr().out)
        assert [result["output"], result["comparison"]["output"]] == pytest.approx([output] * 2, abs=1e-4)
    monkeypatch.setattr(HubModel, "load", lambda *_: pytest.fail("loaded"))
    for flags, message in [
        (["--target", "baad"], "Did you mean 'bad'"),
        (["--versus", "bad"], "with --target"),
    ]:
        assert main([*explain, *flags]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("saves", "readers"),
    [
        (
            ["fit"],
            [["explain", "bad film", "--methods", "omission"], ["search", "bad"], ["diagnose", "data.csv"]],
        ),
        (["trace", "bad film", "--layers", "bert.encoder.layer.0"], [["trace", "bad film"]]),
    ],
)
def test_the_flags_for_saving_and_loading(folder, example_names, monkeypatch, capsys, saves, readers):
    def run(command, source, *flags):
        return main([command[0], ".", source, *command[1:], *flags])

    monkeypatch.chdir(folder)
    texts = example_names["texts"][::2]
    (folder / "data.csv").write_text(
        "text,label\n" + "".join(f"{text},{int('bad' in text)}\n" for text in texts)
    )
    for flags, holds_texts in (([], True), (["--no-examples"], False)):
        assert run(saves, "data.csv", "--save", "fit", *flags) == 0
        assert any(text.encode() in (folder / "fit").read_bytes() for text in texts) == holds_texts

    assert [run(command, "fit") for command in readers] == [0] * len(readers)
    torch.manual_seed(1)
    transformers.BertForSequenceClassification(example_names["model"].config).save_pretrained(folder)
    for command in readers:
        capsys.readouterr()
        assert run(command, "fit") == 1 and "--no-strict" in capsys.readouterr().err
        assert run(command, "fit", "--no-strict") == 0
