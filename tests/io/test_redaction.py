"""A saved fit and a report hold only what the model was given."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import netinterp_captum as nc
from netinterp_captum.io.redaction import all_prototypes
from netinterp_captum.io.trimming import Trimmer
from tests.released.problems import PROBLEMS
from tests.words import random_texts, word_tokenizer

pytestmark = pytest.mark.filterwarnings(
    "ignore:The units of layer", "ignore:Some texts are longer", "ignore:The concept"
)
SECRET = "secret"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(n_inputs):
    return nn.Sequential(nn.Linear(n_inputs, 16), nn.ReLU(), nn.Linear(16, 2))


def reloaded(concepts, path, **options):
    concepts.save(path, **options)
    return nc.LayerConceptGraph.load(path, concepts.forward_func, modality=concepts.modality)


def assert_same_inputs(loaded, concepts, data):
    prototypes = [best for best in all_prototypes(loaded.units) if best.index < len(data)]
    assert prototypes
    for prototype in prototypes:
        saved, given = loaded.encode([prototype.example]), concepts.encode([data[prototype.index]])
        torch.testing.assert_close(saved.inputs, given.inputs)


def test_unread_columns_stay_out_of_prototypes_trials_bundles_and_reports(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 2)), columns=["age", "debt"])
    table = table.assign(email=SECRET, pin=987654321)
    fits = nc.fit_layers(
        mlp(2), ["0", "1"], table, modality=nc.Tabular(["age", "debt"], baseline=table.iloc[0])
    )
    fits[1] = fits[1].define("old", table[table.age > 0], table[table.age < 0])
    fits.save(tmp_path / "fits")
    nc.write_report(fits, tmp_path / "page", data=table, labels=list(table.age > 0))
    for name in ("fits", "page"):
        assert not re.search(rb"secret|email|987654321", (tmp_path / name).read_bytes())
    loaded = nc.load_layers(tmp_path / "fits", fits[0].forward_func, modality=fits[0].modality)[1]
    best = loaded.units[0].prototypes[0]
    assert best.example == table[["age", "debt"]].iloc[best.index].to_dict()  # In float64.
    assert len(loaded.units.definitions[0].trials[0]) > 20


@pytest.mark.parametrize("form", [str, lambda text: {"text": text, "author": 987654321}, lambda x: (x, x)])
def test_text_past_truncation_is_not_saved(form, tmp_path):
    data = [form(f"{text} a b c d e f {SECRET}") for text in random_texts(40)]
    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 16), nn.ReLU())
    concepts = nc.LayerConceptGraph(model, "2", modality=nc.Text(word_tokenizer(), max_length=5)).fit(data)
    loaded = reloaded(concepts, tmp_path / "fit")
    assert not re.search(rb"secret|987654321", (tmp_path / "fit").read_bytes())
    assert SECRET not in nc.write_report(concepts, tmp_path / "page").read_text("utf-8")
    assert_same_inputs(loaded, concepts, data)
    for saved, whole in zip(all_prototypes(loaded.units), all_prototypes(concepts.units), strict=True):
        assert saved.excerpt.text[slice(*saved.excerpt.span)] == whole.excerpt.word


def test_each_form_of_text_is_cut_where_the_tokenizer_cuts_it():
    tokenizer = word_tokenizer()
    trimmed = Trimmer(nc.Text(tokenizer, max_length=3)).trimmed
    assert trimmed("a b c d e") == "a b c" and trimmed(" a unknown ") == " a unknown "
    words = Trimmer(nc.Text(tokenizer, max_length=3, split_into_words=True)).trimmed
    assert words(list("abcdef")) == list("abc")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    chat = [{"role": "user", "content": "a b", "address": SECRET}]
    assert trimmed(chat) == [{"role": "user", "content": "a b"}]
    tokenizer.truncation_side = "left"
    assert trimmed("a b c d e") == "c d e"


def centre(picture):
    """The short side becomes 12 pixels, of which the middle 8 by 8 are kept."""
    width, height = (round(12 * side / min(picture.size)) for side in picture.size)
    left, top = (width - 8) // 2, (height - 8) // 2
    pixels = np.array(picture.resize((width, height)).crop((left, top, left + 8, top + 8)), np.float32)
    return (torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1) - 110) / 60


def convolution(n_channels):
    return nn.Sequential(nn.Conv2d(n_channels, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(432, 2))


def has_red(picture):
    levels = np.asarray(picture.convert("RGB"), int)
    return (levels[..., 0] - levels[..., 1] > 150).any()


@pytest.mark.parametrize(("form", "layer"), [("path", "1"), ("opened", "2"), ("record", "2"), ("array", "1")])
def test_pictures_lose_their_margins_their_metadata_and_their_paths(form, layer, tmp_path):
    rng, exif, paths = np.random.default_rng(0), Image.Exif(), []
    exif[0x010E] = SECRET
    for number in range(40):
        levels = rng.integers(100, 200, (12, 24, 3), np.uint8).repeat(3, 0).repeat(3, 1)
        levels[:, :12] = 255, 0, 0
        paths.append(tmp_path / f"{SECRET}{number}.png")
        Image.fromarray(levels).save(paths[-1], exif=exif, icc_profile=SECRET.encode())
    data = {
        "path": paths,
        "opened": [Image.open(path).copy() for path in paths],
        "record": [{"image": str(path), "patient": 987654321} for path in paths],
        "array": [np.array(Image.open(path)) for path in paths],
    }[form]
    concepts = nc.LayerConceptGraph(convolution(3), layer, modality=nc.Images(centre), discovery=nc.SVD(2))
    loaded = reloaded(concepts.fit(data), tmp_path / "fit")
    assert not re.search(rb"secret|987654321|iCCP|eXIf", (tmp_path / "fit").read_bytes())
    assert_same_inputs(loaded, concepts, data)
    for prototype in all_prototypes(loaded.units):
        picture = prototype.example["image"] if form == "record" else prototype.example
        assert picture.size == (12, 12) and not has_red(picture)
        if layer == "1":
            row, column = prototype.position
            corner = 2 + column * 8 / 6, 2 + row * 8 / 6
            assert prototype.excerpt.box[:2] == pytest.approx(corner, abs=0.3)
    page = nc.write_report(concepts, tmp_path / "page", data=data, labels=[0, 1] * 20).read_text("utf-8")
    shown = [Image.open(io.BytesIO(base64.b64decode(x))) for x in re.findall(r"webp;base64,([\w+/=]+)", page)]
    assert shown and not any(has_red(picture) for picture in shown if picture.mode == "RGB")


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint16])
@pytest.mark.parametrize("is_cropped", [False, True])
def test_deep_pictures_keep_their_values(dtype, is_cropped, tmp_path):
    levels = np.random.default_rng(0).uniform(0, 4095, (24, 8, 8)).astype(dtype)
    data = [Image.fromarray(scan) for scan in levels]
    modality = nc.Images(centre if is_cropped else lambda scan: torch.tensor(np.array(scan)) / 4095, mode="F")
    concepts = nc.LayerConceptGraph(convolution(1), "1", modality=modality).fit(data)
    best = reloaded(concepts, tmp_path / "fit").units[0].prototypes[0]
    torch.testing.assert_close(*(modality.encode([x]) for x in (best.example, data[best.index])))
    assert np.array_equal(best.example, levels[best.index]) or is_cropped
    assert np.max(best.example) > 3000


def test_a_preprocessing_that_cannot_be_undone_gives_its_own_tensor():
    modality, picture = nc.Images(lambda picture: centre(picture).square()), Image.effect_noise((30, 20), 50)
    assert torch.equal(Trimmer(modality).trimmed(picture), modality.encode([picture])[0])


class Visits(nc.Modality):
    """It reads four letters of a code, two of three measurements, the start of a signal and a picture's corner."""

    def encode(self, examples):
        rows = [
            [
                *map(ord, visit["code"][:4]),
                *visit["vitals"][[0, 2]],
                visit["signal"][:50].sum(),
                np.asarray(visit["photo"])[:2, :3].sum(),
            ]
            for visit in examples
        ]
        return torch.tensor(rows, dtype=torch.float32) / 100

    def show(self, example, position, grid):
        return nc.Excerpt(" ".join(value for value in example.values() if isinstance(value, str)))


def test_a_modality_of_ones_own_is_covered(tmp_path):
    rng = np.random.default_rng(0)
    data = [
        {
            "code": f"{1000 + number} {SECRET}",
            "name": SECRET,
            "vitals": rng.uniform(1, 99, 3),
            "signal": torch.rand(80) + 1,
            "photo": Image.fromarray(rng.integers(1, 99, (4, 4), np.uint8)),
        }
        for number in range(20)
    ]
    concepts = nc.LayerConceptGraph(mlp(8), "1", modality=Visits(), discovery=nc.SVD(1)).fit(data)
    loaded = reloaded(concepts, tmp_path / "fit")
    assert SECRET.encode() not in (tmp_path / "fit").read_bytes()
    assert_same_inputs(loaded, concepts, data)
    best = loaded.units[0].prototypes[0]
    assert best.excerpt.text == best.example["code"] == str(1000 + best.index)
    read = [np.count_nonzero(np.asarray(best.example[key])) for key in ("vitals", "signal", "photo")]
    assert read == [2, 50, 6]


def test_paths_that_a_modality_of_ones_own_opens_are_left_out(tmp_path):
    class Files(nc.Modality):
        def encode(self, examples):
            return torch.stack([torch.from_numpy(np.load(path)) for path in examples])

    paths = [str(tmp_path / f"{SECRET}{number}.npy") for number in range(20)]
    for path in paths:
        np.save(path, torch.randn(3).numpy())
    concepts = nc.LayerConceptGraph(mlp(3), "1", modality=Files()).fit(paths)
    with pytest.warns(UserWarning, match="left out of the file"):
        loaded = reloaded(concepts, tmp_path / "fit")
    assert SECRET.encode() not in (tmp_path / "fit").read_bytes()
    assert torch.equal(loaded.codes(paths), concepts.codes(paths))


@pytest.mark.filterwarnings("error::UserWarning", "ignore:The units of layer", "ignore:The concept")
@pytest.mark.parametrize("name", ["default", "text", "bag_of_words", "images", "tabular"])
def test_a_file_without_examples_holds_no_data_and_still_explains(name, tmp_path):
    problem, path = PROBLEMS[name](), tmp_path / "fit"
    concepts, examples = problem.fit(), problem.data[:3]
    concepts = concepts.define("mine", problem.data[:10], problem.data[10:20])
    loaded = reloaded(reloaded(concepts, path, examples=False), path)
    content, given = path.read_bytes(), concepts.fitted.trial_batch
    assert (
        given.inputs[given.main][0].numpy().tobytes() not in content or not given.inputs[given.main][0].any()
    )
    assert not any(example.encode() in content for example in problem.data if isinstance(example, str))
    assert {(x.example, x.label, x.excerpt.text) for x in all_prototypes(loaded.units)} == {(None, None, "")}
    assert not any(loaded.units.definitions[0].trials)
    assert loaded.facts == concepts.facts and loaded.recovery == concepts.recovery
    assert loaded.fitted.row_length() == concepts.fitted.row_length()
    assert [unit.name for unit in loaded.units] == [unit.name for unit in concepts.units]
    for ours, theirs in zip(loaded.explain(examples), concepts.explain(examples), strict=True):
        np.testing.assert_allclose(ours.shares, theirs.shares)
    assert "holds no examples" in nc.write_report(loaded, tmp_path / "page").read_text("utf-8")


def test_a_word_from_a_single_text_names_no_unit_of_a_file_without_examples(tmp_path):
    texts = [*(f"{text} a" for text in random_texts(30)), f"a {SECRET}"]
    model = nn.Sequential(nn.Embedding(13, 4), nn.Linear(4, 16), nn.ReLU())
    modality = nc.Text(word_tokenizer([*"abcdefghij", SECRET]))
    model[0].weight.data[modality.tokenizer.convert_tokens_to_ids(SECRET)] *= 5
    concepts = nc.LayerConceptGraph(model, "2", modality=modality).fit(texts)
    assert any(SECRET in unit.top_words for unit in concepts.units)
    concepts.save(tmp_path / "fit", examples=False)
    assert SECRET.encode() not in (tmp_path / "fit").read_bytes()


@pytest.mark.parametrize("pool", [None, "mean"])
def test_words_past_truncation_name_no_unit(pool):
    texts = [
        f"{text} {SECRET if 'a' in text.split()[:4] else 'other'}" for text in random_texts(200, shortest=4)
    ]
    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 16), nn.ReLU())
    modality = nc.Text(word_tokenizer(), max_length=4)
    units = nc.LayerConceptGraph(model, "2", modality=modality, pool=pool).fit(texts).units
    assert not re.search(f"{SECRET}|other", str([(unit.name, unit.top_words) for unit in units]))


def test_steering_has_the_same_scale_without_examples(tmp_path):
    problem, outputs = PROBLEMS["default"](), []
    concepts = problem.fit()
    for fit in (concepts, reloaded(concepts, tmp_path / "fit", examples=False)):
        with nc.intervene(fit, steer={0: 0.5}):
            outputs.append(problem.model(problem.data))
    torch.testing.assert_close(*outputs)
