"""A file is whole or refused, remembers its settings, and a checkpoint resumes only its own fit."""

import random
from contextlib import suppress

import pytest
import torch
from PIL import Image
from torch import nn

import netinterp_captum as nc
from tests.released.problems import PROBLEMS, description
from tests.words import random_texts, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer", "ignore:Some texts are longer")


def corrupted(whole, draw):
    start = draw.randrange(draw.choice([200, 8 + int.from_bytes(whole[:8], "little"), len(whole)]))
    size = draw.choice([1, 4, 64, 512])
    changes = [bytes(size), draw.randbytes(size), b"", b"2", bytes([whole[start] ^ 1 << draw.randrange(8)])]
    change = draw.choice(changes)
    return whole[:start] + change + whole[start + (len(change) or draw.choice([size, len(whole)])) :]


def test_a_thousand_corruptions_are_refused_or_change_nothing(tmp_path):
    problem, path, draw = PROBLEMS["text"](), tmp_path / "fit", random.Random(0)
    concepts = problem.fit()
    concepts.save(path)
    whole = path.read_bytes()
    older = [whole.replace(b'version":"4', b'version":"%d' % number) for number in (1, 2, 3)]
    for content in [*older, *(corrupted(whole, draw) for _ in range(1000))]:
        path.write_bytes(content)
        try:
            loaded = nc.LayerConceptGraph.load(path, problem.model, modality=problem.modality)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert description(loaded) == description(concepts) and content not in older
            assert torch.equal(loaded.codes(problem.data), concepts.codes(problem.data))


@pytest.fixture
def reader():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 32), nn.ReLU())


def test_a_checkpoint_resumes_only_the_same_reading(reader, tmp_path, monkeypatch):
    texts, path = [*random_texts(299), "a b c d e f g h i j"], tmp_path / "checkpoint"

    def fit(data=texts, words="abcdefghij", **options):
        modality = nc.Text(word_tokenizer(words), **options)
        return nc.LayerConceptGraph(reader, "2", modality=modality).fit(data, checkpoint=path)

    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr("netinterp_captum.fitting.pipeline.with_prototypes", lambda *_, **__: 1 / 0)
        fit()
    for other in ({"words": "jihgfedcba"}, {"max_length": 8}, {"data": [texts[0], "a a a", *texts[2:]]}):
        with pytest.raises(ValueError, match="not a checkpoint of this fit"):
            fit(**other)
    whole = path.read_bytes()
    path.write_bytes(whole[:-2000] + b"\1" * 8 + whole[-1992:])
    with pytest.raises(ValueError, match="damaged"):
        fit()
    path.write_bytes(whole)
    resumed = fit()
    assert not path.exists()
    assert resumed.units.membership.tolist() == fit().units.membership.tolist()


def test_settings_are_remembered_unless_given(reader, tmp_path):
    texts, tokenizer = random_texts(100), word_tokenizer()
    concepts = nc.LayerConceptGraph(reader, "2", modality=nc.Text(tokenizer, max_length=2)).fit(texts)
    concepts.save(tmp_path / "fit")
    loaded = nc.LayerConceptGraph.load(tmp_path / "fit", reader, modality=nc.Text(tokenizer))
    assert torch.equal(loaded.transform(texts), concepts.transform(texts)) and loaded.modality.max_length == 2
    longer = nc.LayerConceptGraph.load(tmp_path / "fit", reader, modality=nc.Text(tokenizer, max_length=4))
    assert longer.encode(texts).args[0].shape[1] == 4


@pytest.mark.filterwarnings("error::UserWarning", "ignore:The units of layer")
def test_a_fit_survives_a_moved_folder(tmp_path):
    problem, folder = PROBLEMS["images"](), tmp_path / "pictures"
    folder.mkdir()
    preprocess = problem.modality.preprocess
    modality = nc.Images(lambda picture: preprocess(picture.resize((4, 4))), mode="L")
    for number, picture in enumerate(problem.data):
        picture.resize((448, 448), Image.Resampling.NEAREST).save(folder / f"{number}.png")
    concepts = nc.LayerConceptGraph(problem.model, "1", modality=modality).fit(sorted(folder.iterdir()))
    concepts.save(tmp_path / "fit")
    folder.rename(tmp_path / "moved")
    loaded = nc.LayerConceptGraph.load(tmp_path / "fit", problem.model, modality=modality)
    old, new = (fit.units[0].prototypes[0] for fit in (concepts, loaded))
    assert torch.equal(
        modality.encode([new.example]), modality.encode([tmp_path / "moved" / old.example.name])
    )
    assert "data:image/webp" in nc.write_report(loaded, tmp_path / "page").read_text("utf-8")
