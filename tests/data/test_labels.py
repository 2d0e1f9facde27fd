"""Every form of the same labels gives the same fit, and no example loses a part of itself to them."""

import datetime
import enum
import random

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn

import netinterp_captum as nc
from netinterp_captum.base.labels import Labels, listed
from tests.words import random_texts, word_tokenizer

PAPER = nc.GraphCommunities.paper()
Mood = enum.Enum("Mood", "DOWN FLAT UP")
pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")

# From class numbers, some of them None, to a container.
CONTAINERS = {
    "tuple": tuple,
    "generator": iter,
    "objects": lambda y: np.array(y, object),
    "floats": lambda y: np.array(y, float),
    "column": lambda y: torch.tensor(np.array(y, float))[:, None],
    "nullable": lambda y: pd.Series(y, dtype="Int64"),
    "categorical": lambda y: pd.Series(y, dtype="category"),
    "frame": lambda y: pd.DataFrame({"y": y}),
    "masked": lambda y: np.ma.masked_invalid(np.array(y, float)),
    "ignored": lambda y: [-100 if label is None else label for label in y],
    "mapping": lambda y: {i: y[i] for i in reversed(range(len(y))) if y[i] is not None},
    "spellings": lambda y: [
        "NA" if x is None else x if i % 4 else [f"{x}.0", f" {x}"][i % 8 > 0] for i, x in enumerate(y)
    ],
}
DATA = {
    "tensor": lambda x: x,
    "array": lambda x: x.numpy(),
    "sparse": lambda x: sparse.csr_array(x.numpy()),
    "frame": lambda x: pd.DataFrame(x.numpy()),
    "iterator": iter,
}


def summary(units):
    return [
        (unit.name, [(x.index, repr(x.label)) for x in unit.prototypes], unit.label_counts) for unit in units
    ]


def fit(model, data, labels=None, **options):
    return nc.LayerConceptGraph(model, "1", discovery=PAPER, **options).fit(data, labels)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_form_gives_the_same_fit(network, container):
    model, inputs, _ = network
    draw = random.Random(container)
    labels = draw.choices([0, 1, 2, None], k=300)
    expected = summary(fit(model, inputs, labels).units)
    for form in draw.sample(list(DATA), 2):
        assert summary(fit(model, DATA[form](inputs), CONTAINERS[container](labels)).units) == expected, form
    rows = model[:2](inputs).detach()
    assert summary(nc.find_units(rows, PAPER, labels=CONTAINERS[container](labels))) == expected


def test_pandas_rows_are_paired_by_their_index():
    table = pd.DataFrame({"y": list("abcd")}, index=[5, 6, 7, 8])
    assert listed(table.y, table.iloc[::-1], 4) == list("dcba")
    plain = table.reset_index(drop=True)
    assert listed(plain.y, plain.loc[[3, 1]], 2) == list("db")
    for labels, data in ((plain.y, plain[::-1]), (plain.y[::-1], plain), (plain.y, plain[2:].reset_index())):
        with pytest.raises(ValueError, match="two ways"):
            listed(labels, data, len(data))
    assert listed(table.y, table.loc[[8, 6]], 2) == list("db")
    assert listed(table.y.reset_index(drop=True), table, 4) == list("abcd")
    with pytest.raises(ValueError, match="repeated"):
        listed(table.y.set_axis([1, 1, 2, 2]), table.set_axis([2, 1, 2, 1]), 4)


def test_mappings_need_the_examples_keys():
    assert listed({"y": 1, "x": 0}, ["x", "y", "x"], 3) == [0, 1, 0]
    with pytest.raises(ValueError, match="keys"):
        listed({0: "negative", 1: "positive"}, ["x", "y", "z"], 3)
    with pytest.raises(TypeError, match="in order"):
        listed({"a", "b"}, ["x", "y"], 2)


@pytest.mark.parametrize(
    ("labels", "kind", "first"),
    [
        ([0.5, 1.0] * 20, "classes", 0.5),
        ([f"{i / 7:.3f}" for i in range(1, 41)], "values", 0.143),
        (list(range(40)), "classes", 0),
        ([("b", "a"), "a", ()], "labels", ("a", "b")),
        ([(i / 7, 1.0) for i in range(1, 41)], "values", (1 / 7, 1.0)),
    ],
)
def test_kinds(labels, kind, first):
    typed = Labels.of(labels)
    assert typed.kind == kind and typed[0] == first


@pytest.mark.parametrize(
    ("labels", "saved"),
    [
        (list(Mood), ["DOWN", "FLAT", "UP"]),
        (days := [datetime.date(2020, 1, day) for day in (1, 2, 3)], days),
        (np.array(days, "datetime64[ns]"), list(map(pd.Timestamp, days))),
        (pd.cut([0, 1, 2], [-1, 0, 1, 2]), ["(-1, 0]", "(0, 1]", "(1, 2]"]),
    ],
)
def test_enums_dates_and_intervals_are_shown_and_saved(network, tmp_path, labels, saved):
    model, inputs, _ = network
    concepts = fit(model, inputs, [labels[i % 3] for i in range(300)])
    concepts.save(tmp_path / "fit")
    loaded = nc.LayerConceptGraph.load(tmp_path / "fit", model)
    assert all(best.label == saved[best.index % 3] for best in loaded.units[0].prototypes)
    assert str(saved[0]) in nc.write_report(concepts, tmp_path / "page").read_text("utf-8")


@pytest.mark.parametrize("label", [object(), {"a": 1}])
def test_what_cannot_be_saved_is_refused_before_the_model_runs(network, label):
    model, inputs, _ = network
    with (
        model.register_forward_pre_hook(lambda *_: pytest.fail("ran")),
        pytest.raises(TypeError, match="saved"),
    ):
        fit(model, inputs, ["a"] * 299 + [label])


def test_continuous_labels_get_a_correlation(network):
    model, inputs, _ = network
    concepts = fit(model, inputs, inputs[:, 0])
    expected = [np.corrcoef(column, inputs[:, 0])[0, 1] for column in concepts.transform(inputs).T]
    np.testing.assert_allclose([unit.correlation for unit in concepts.units], expected, atol=1e-4)
    np.testing.assert_allclose(nc.evaluate(concepts, resamples=0).correlation, expected, atol=1e-4)
    assert not concepts.units[0].label_counts and concepts.units[0].name == "unit 0"
    result = nc.probe(concepts, on="neurons")
    assert result.correlation > 0.95 and result.selectivity > 0.3


@pytest.fixture
def reader():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 32)), nn.ReLU())


def test_an_example_with_too_few_tags_is_refused(reader):
    words = [text.split() for text in random_texts(100, shortest=3)]
    tags = [*words[:41], words[41][1:], *words[42:]]
    with pytest.raises(ValueError, match="Example 41 has"):
        fit(reader, words, tags, modality=nc.Text(word_tokenizer(), split_into_words=True))


def test_several_labels_are_never_tags_and_tags_survive_a_cut(reader):
    texts = random_texts(100)
    several = fit(reader, texts, [[1, 0, 1]] * 100, modality=nc.Text(word_tokenizer()))
    assert {label for unit in several.units for label in unit.label_counts} == {(1, 0, 1)}
    modality = nc.Text(word_tokenizer(), split_into_words=True, max_length=3)
    with pytest.warns(UserWarning, match="truncated"):
        tagged = fit(
            reader, (x.split() for x in texts), [x.upper().split() for x in texts], modality=modality
        )
    assert all(x.label == x.excerpt.word.upper() for unit in tagged.units for x in unit.prototypes)
    assert all(x.example == texts[x.index].split() for x in tagged.units[0].prototypes)


def test_iterators_keep_second_texts_and_find_labels(reader):
    texts, others = random_texts(60), random_texts(60, shortest=3, seed=1)
    concepts = fit(reader, zip(texts, ["yes", "no"] * 30, strict=True), modality=nc.Text(word_tokenizer()))
    assert concepts.units[0].label in ("yes", "no")
    pairs = list(zip(texts, others, strict=True))
    torch.testing.assert_close(concepts.transform(iter(pairs)), concepts.transform(pairs))
