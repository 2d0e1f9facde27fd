"""``diagnose`` finds a planted group for each kind of task, and nothing where errors fall at random."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import sparse, stats
from torch import nn

import netinterp_captum as nc
from netinterp_captum.analysis.diagnosis.slices import find_slices, held_out_half
from tests.words import LETTERS, random_texts, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")


def problem(n_outputs, task=None):
    """A model, its outputs on some rows, and a cluster among those."""
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, n_outputs)), torch.randn(1200, 6)
    group = torch.rand(1200) < 0.1
    rows[group, 5] += 6
    concepts = nc.LayerConceptGraph(model, "1", facts={"task": task} if task else None).fit(rows)
    return concepts, rows, model(rows).detach(), group.numpy()


LABELS = {
    "classes": (3, None, lambda out, wrong: (out.argmax(1) + wrong) % 3),
    "one-hot": (3, None, lambda out, wrong: torch.eye(3)[(out.argmax(1) + wrong) % 3]),
    "one logit": (1, None, lambda out, wrong: (out[:, 0] > 0) ^ wrong),
    "several labels": (3, "labels", lambda out, wrong: (out > 0) ^ wrong[:, None]),
    "lists of labels": (
        3,
        "labels",
        lambda out, wrong: [x.nonzero()[:, 0] for x in (out > 0) ^ wrong[:, None]],
    ),
    "regression": (1, None, lambda out, wrong: out[:, 0] + 3 * wrong + 0.1 * torch.randn(1200)),
    "two amounts": (
        2,
        "regression",
        lambda out, wrong: out + 3 * wrong[:, None] + 0.1 * torch.randn(1200, 2),
    ),
}


@pytest.mark.parametrize("kind", LABELS)
def test_the_top_slice_is_the_planted_group(kind):
    n_outputs, task, make = LABELS[kind]
    concepts, rows, outputs, group = problem(n_outputs, task)
    wrong = torch.rand(1200) < torch.where(torch.from_numpy(group), 0.8, 0.05)
    found = nc.diagnose(concepts, rows, make(outputs, wrong))
    top = found.slices.iloc[0]
    assert (
        group[top.examples].mean() >= 0.8
        and top["size"] == len(top.examples) > 60
        and 1 <= len(top.units) <= 2
    )
    assert found.examples.error[wrong.numpy()].all() and top.description in repr(found)
    members = found.examples.loc[top.examples]
    assert top.error_rate == members[members.held_out].error.mean()
    unseen = found.examples[found.examples.held_out]
    table = stats.contingency.crosstab(unseen.index.isin(top.examples), unseen.error).count
    assert top.p_value >= 0.999 * found.n_tried * stats.fisher_exact(table, "greater").pvalue


def test_a_band_of_one_unit_names_it_once():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(1, 8), nn.Linear(8, 2)), torch.randn(2000, 1)
    concepts = nc.LayerConceptGraph(model, "0", discovery=nc.SVD(1)).fit(rows).rename({0: "size"})
    scores = concepts.transform(rows)[:, 0].numpy()
    low, high = np.quantile(scores, [0.7, 0.9])
    top = nc.diagnose(concepts, rows, errors=(low < scores) & (scores <= high)).slices.iloc[0]
    assert top.units == (0,) and top.description.count("unit 0 'size'") == 1
    assert "above" in top.description and "at most" in top.description


def test_tags_and_words():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 3))
    texts = [text.split() for text in random_texts(600)]
    tags = dict(zip(LETTERS, model(torch.arange(2, 12)).argmax(1).tolist(), strict=True))
    tags["c"] = (tags["c"] + 1) % 3
    concepts = nc.LayerConceptGraph(
        model, "2", modality=nc.Text(word_tokenizer(), split_into_words=True)
    ).fit(texts)
    found = nc.diagnose(
        concepts, texts, [["xyz"[tags[word]] for word in text] for text in texts], class_names=list("xyz")
    )
    np.testing.assert_allclose(found.examples.error, [text.count("c") / len(text) for text in texts])
    assert np.mean(["c" in texts[index] for index in found.slices.examples[0]]) > 0.95
    assert found.words.index.tolist() == ["c"] and found.words["size"]["c"] == sum(
        "c" in text for text in texts
    )


def test_random_errors_give_nothing():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 6))
    found = [
        find_slices(features, 1.0 * (rng.random(400) < 0.2), held_out_half(400, i), 0.02, 10)
        for i in range(100)
    ]
    assert sum(bool(slices) for slices, _ in found) <= 5 < sum(tried > 0 for _, tried in found)


def many_sparse_columns(rng, n_rows):
    return sparse.csr_array(sparse.random(n_rows, 4096, 0.03, "csr", np.float32, rng))


def test_thousands_of_sparse_columns_raise_no_more_false_alarms():
    rng = np.random.default_rng(0)
    features, codes = rng.normal(size=(600, 2)), many_sparse_columns(rng, 600)
    found = [
        find_slices(features, 1.0 * (rng.random(600) < 0.2), held_out_half(600, i), 0.02, 10, True, codes)
        for i in range(50)
    ]
    assert sum(bool(slices) for slices, _ in found) <= 2 < sum(tried > 0 for _, tried in found)


def test_each_failing_sparse_column_is_found_and_a_dense_twin_is_preferred():
    rng = np.random.default_rng(0)
    codes = many_sparse_columns(rng, 3000)
    groups = codes[:, [7, 900, 4000]].toarray() > 0
    # So many columns echo the first group that they would fill a single screening.
    echoes = sparse.csr_array(groups[:, :1] * (rng.random((3000, 60)) < 0.9), dtype=np.float32)
    features = np.c_[rng.normal(size=(3000, 5)), groups[:, 2]]
    errors = 1.0 * (rng.random(3000) < 0.03 + groups @ [0.95, 0.6, 0.8])
    slices, _ = find_slices(
        features, errors, held_out_half(3000, 0), 0.02, 10, True, sparse.hstack([codes, echoes], "csr")
    )
    matches = [[groups[found.members, group].all() for group in range(3)].index(True) for found in slices]
    assert sorted(matches) == [0, 1, 2]
    assert not any(condition.is_sparse for condition in slices[matches.index(2)].conditions)


def test_a_group_with_a_latent_but_no_unit_of_its_own_is_found():
    torch.manual_seed(0)
    words = [f"word{number}" for number in range(60)]
    tokenizer = word_tokenizer(words)
    model = nn.Sequential(nn.Embedding(len(tokenizer), 8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
    texts = list(map(" ".join, np.random.default_rng(0).choice(words, (1200, 5))))
    discovery = nc.GraphCommunities(3, n_latents=80)
    concepts = nc.LayerConceptGraph(model, "2", modality=nc.Text(tokenizer), discovery=discovery).fit(texts)
    group = np.array(["word17" in text.split() for text in texts])
    errors = np.random.default_rng(1).random(1200) < np.where(group, 0.8, 0.05)
    top = nc.diagnose(concepts, texts, errors=errors).slices.iloc[0]
    assert group[top.examples].mean() > 0.9 and group[top.examples].sum() > 0.9 * group.sum()
    latent = concepts.latents[top.latents[0]]
    assert f"latent {latent.index} {latent.name!r}" in top.description and "word17" in latent.name
    assert latent.unit in top.units and len(concepts.units[latent.unit].latents) > 5


def test_a_slice_that_confidence_explains_says_so():
    concepts, rows, outputs, group = problem(2)
    lead = (outputs[:, 0] - outputs[:, 1]).abs()
    for wrong, is_news in ((lead < lead.quantile(0.2), False), (torch.from_numpy(group), True)):
        found = nc.diagnose(concepts, rows, outputs.argmax(1) ^ (wrong & (torch.rand(1200) < 0.6)))
        assert found.slices.beyond_confidence[0] == is_news
    assert "Nothing found" in repr(nc.diagnose(concepts, rows, outputs.argmax(1)))


def test_labels_that_are_no_classes_are_refused():
    concepts, rows, outputs, _ = problem(2)
    for labels, message in (
        (["a", "b"] * 600, "class_names"),
        (outputs.argmax(1) * 0 + 2, "from 0 to 1"),
        (None, "no labels"),
        (outputs > 0, "facts="),
        (outputs, "facts="),
    ):
        with pytest.raises(ValueError, match=message):
            nc.diagnose(concepts, rows, labels)
    with pytest.warns(UserWarning, match="600 examples have no label"):
        assert len(nc.diagnose(concepts, rows, [0, None] * 600).examples) == 600


def test_numerals_are_read_all_as_names_or_all_as_numbers():
    concepts, rows, outputs, _ = problem(3)
    numbers = outputs.argmax(1)
    assert numbers.unique().tolist() == [0, 1, 2]

    def error_rate(names, labels, **options):
        concepts.forward_func.config = SimpleNamespace(id2label=dict(enumerate(names)))
        return nc.diagnose(concepts, rows, labels, **options).error_rate

    assert error_rate("123", numbers) == error_rate("123", numbers + 1) == 0
    assert error_rate(["-1", "0", "1"], numbers) == error_rate(["1.0", "2.0", "3.0"], numbers + 1) == 0
    assert error_rate("210", torch.eye(3)[numbers]) == error_rate("210", numbers, class_names=range(3)) == 0
    assert error_rate("210", 2 - numbers, class_names=[2, 1, 0]) == 0
    with pytest.raises(ValueError, match=r"class_names=range\(3\)"):
        error_rate("210", numbers)
    with pytest.raises(ValueError, match="all names or all numbers"):
        error_rate("123", torch.arange(1200) % 4)
