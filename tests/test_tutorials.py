"""The notebooks at their small size, and the code that they share."""

import itertools
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import torch
from PIL import Image

from tutorials import corpora, league, run, sources
from tutorials.strategies import strategy_shares
from tutorials.tagger import TAGS, BiLSTM, Tagger, Window, Words

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "1_picture": ["microsoft/resnet-50"],
    "2_generation": ["distilbert/distilgpt2", "google-t5/t5-small"],
    "3_bias": [DISTILBERT],
    "4_text_classifier": [DISTILBERT],
    "6_circuits": [DISTILBERT],
    "7_autoencoder": ["distilbert/distilgpt2"],
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    output = tmp_path_factory.mktemp("tutorials")
    with run.kernel(output, small=True) as manager:
        yield manager, output


@pytest.mark.parametrize("path", run.NOTEBOOKS.values(), ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, request):
    if path.stem != "10_graph_recovery":
        request.getfixturevalue("data_dir")
    for name in MODELS.get(path.stem, []):
        request.getfixturevalue("pretrained")("AutoConfig", name)
    notebook = run.execute(path, *request.getfixturevalue("kernel"))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_notebooks_are_kept_without_outputs():
    assert list(run.NOTEBOOKS) == list(range(1, 13))
    for path in run.NOTEBOOKS.values():
        assert not any(cell.get("outputs") for cell in nbformat.read(path, as_version=4).cells), path.name


@pytest.fixture
def hub(monkeypatch):
    """No folder of data, and a stand-in for the Hub that serves ``hub[name, ..., split]``."""
    import datasets

    served = {}

    def load_dataset(*name, split, streaming=False):
        rows = served[(*name, split)]
        rows = datasets.Dataset.from_dict(rows) if isinstance(rows, dict) else rows
        return rows.to_iterable_dataset() if streaming else rows

    monkeypatch.delenv("NETINTERP_DATA", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return served


def test_downloaded_tables_have_the_folders_shape(hub, monkeypatch):
    hub["SetFit/sst5", "validation"] = {"text": list("abcde"), "label": range(5), "label_text": list("vwxyz")}
    sst = corpora.load_table("sst", "dev").sort_values("text")
    assert list(sst) == ["label", "text"]
    assert sst.label.tolist() == ["negative", "negative", "neutral", "positive", "positive"]

    hub["stanfordnlp/snli", "test"] = {"premise": ["p", "q"], "hypothesis": ["h", "i"], "label": [-1, 2]}
    assert corpora.load_table("snli", "test").to_numpy().tolist() == [["contradiction", "q", "i"]]

    hub["stanfordnlp/imdb", "train"] = {"text": ["t"] * 100, "label": [0] * 50 + [1] * 50}
    train, validation = corpora.load_sentiment("imdb")
    assert (len(train), set(validation.label)) == (70, {"negative", "positive"})

    words, tags = [["Go", "home"], ["Yes"]], [["VERB", "ADV"], ["INTJ"]]
    hub["universal-dependencies/universal_dependencies", "en_ewt", "dev"] = {"tokens": words, "upos": tags}
    assert corpora.load_tagged("dev") == (words, tags)

    posts = SimpleNamespace(data=["Lines: 1\n\nHello"], target=[1], target_names=sources.GROUPS)
    monkeypatch.setattr(sources, "fetch_20newsgroups", lambda subset, categories: posts)
    assert corpora.load_table("20news", "test").to_numpy().tolist() == [[sources.GROUPS[1], "Lines: 1 Hello"]]

    with pytest.raises(ValueError, match="NETINTERP_DATA"):
        corpora.load_table("tagging", "wnut17-dev")


def test_downloaded_pictures_are_rgb_with_names(hub):
    import datasets

    kinds = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["tench, Tinca tinca", "goldfish"]),
    }
    rows = {"image": [Image.new("L", (4, 4))] * 3, "label": [1, 0, 1]}
    hub["ILSVRC/imagenet-1k", "validation"] = datasets.Dataset.from_dict(rows, datasets.Features(kinds))
    pictures, table = corpora.load_images(2)
    assert [picture.mode for picture in pictures] == ["RGB"] * 2
    assert table.to_numpy().tolist() == [[1, "goldfish"], [0, "tench"]]


@pytest.mark.parametrize("encoder", [lambda: BiLSTM(8), lambda: Window(8, span=3)], ids=["lstm", "window"])
@torch.no_grad()
def test_the_crf_equals_a_sum_over_all_paths_whatever_the_padding(encoder):
    torch.manual_seed(0)
    sentences = [["a", "b", "c"], ["c", "a", "a", "b", "b"]]
    tagger = Tagger(Words(sentences * 3), TAGS[:3], encoder())
    tagger.transitions.normal_()
    ids, paths = tagger.words.encode(sentences), torch.tensor(list(itertools.product(range(3), repeat=3)))
    scores = tagger.emissions(ids[:1, :3])[0, range(3), paths].sum(1)
    chances = (scores + tagger.transitions[paths[:, :-1], paths[:, 1:]].sum(1)).softmax(0)
    marginals = (torch.eye(3)[paths] * chances[:, None, None]).sum(0)
    torch.testing.assert_close(tagger(ids)[0, :3].sigmoid(), marginals)
    torch.testing.assert_close(tagger.loss(ids[:1, :3], paths[5:6]), -chances[5].log())


def test_the_posteriors_true_graph_is_where_its_precision_is():
    precision = np.linalg.inv(league.posterior(n_teams=3, n_steps=3000).corr())
    partial = abs(precision) / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
    joined = league.true_graph(3) > 0
    assert partial[joined].mean() > 4 * partial[~joined & ~np.eye(9, dtype=bool)].mean()


def test_strategies_match_whole_words():
    shares = strategy_shares(["Nobody is sleeping.", "A notable catch", "Cats see something", "nothing"])
    assert shares[shares > 0].to_dict() == {
        "generic": 0.25,
        "negation": 0.5,
        "lack of action": 0.25,
        "cats": 0.25,
        "present participle": 0.25,
    }
