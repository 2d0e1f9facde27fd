"""``diagnose`` finds a planted group for each kind of task, and nothing where errors fall at random."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import sparse, stats
from sklearn.metrics import confusion_matrix
from torch import nn

import netinterp_captum as nc
from netinterp_captum.analysis.diagnosis.rules import Features
from netinterp_captum.analysis.diagnosis.significance import Halves, p_value_both_ways
from netinterp_captum.analysis.diagnosis.slices import find_slices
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
    diagnosis = nc.diagnose(concepts, rows, make(outputs, wrong))
    top = diagnosis.slices.iloc[0]
    assert sum(group[examples].mean() > 0.5 for examples in diagnosis.slices.examples) == 1
    assert (
        group[top.examples].mean() >= 0.8
        and top["size"] == len(top.examples) > 60
        and 1 <= len(top.units) <= 2
    )
    assert diagnosis.examples.error[wrong.numpy()].all() and top.description in repr(diagnosis)
    members = diagnosis.examples.loc[top.examples]
    assert top.error_rate == members[members.held_out].error.mean()
    unseen = diagnosis.examples[diagnosis.examples.held_out]
    table = stats.contingency.crosstab(unseen.index.isin(top.examples), unseen.error).count
    assert top.p_value >= 0.999 * diagnosis.n_tried * stats.fisher_exact(table, "greater").pvalue


def test_a_band_of_one_unit_names_it_once():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(1, 8), nn.Linear(8, 2)), torch.randn(2000, 1)
    concepts = nc.LayerConceptGraph(model, "0", discovery=nc.SVD(1)).fit(rows).rename({0: "size"})
    scores = concepts.transform(rows)[:, 0].numpy()
    low, high = np.quantile(scores, [0.7, 0.9])
    top = nc.diagnose(concepts, rows, errors=(low < scores) & (scores <= high)).slices.iloc[0]
    assert top.units == (0,) and top.description == "unit 0 'size' is neither strong nor weak"
    assert top.rule.count("unit 0 'size'") == 1 and "above" in top.rule and "at most" in top.rule


def test_tags_and_words():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 3))
    texts = [text.split() for text in random_texts(600)]
    tags = dict(zip(LETTERS, model(torch.arange(2, 12)).argmax(1).tolist(), strict=True))
    tags["c"] = (tags["c"] + 1) % 3
    concepts = nc.LayerConceptGraph(
        model, "2", modality=nc.Text(word_tokenizer(), split_into_words=True)
    ).fit(texts)
    diagnosis = nc.diagnose(
        concepts, texts, [["xyz"[tags[word]] for word in text] for text in texts], class_names=list("xyz")
    )
    np.testing.assert_allclose(diagnosis.examples.error, [text.count("c") / len(text) for text in texts])
    worst = diagnosis.confusions.iloc[0]
    assert (worst.label, worst["count"]) == ("xyz"[tags["c"]], sum(text.count("c") for text in texts))
    assert np.mean(["c" in texts[index] for index in diagnosis.slices.examples[0]]) > 0.95
    assert diagnosis.words.index.tolist() == ["c"] and diagnosis.words["size"]["c"] == sum(
        "c" in text for text in texts
    )


def search(units, errors, seed, latents=None, labels=None):
    count = len(errors)
    latents = sparse.csc_array((count, 0) if latents is None else latents)
    features = Features(units, latents, 1.0 * errors, np.full(count, -1) if labels is None else labels)
    return find_slices(features, Halves.of(np.arange(count), seed), 0.02, 10)


def test_random_errors_give_nothing():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 6))
    runs = [search(features, rng.random(400) < 0.2, i, labels=np.arange(400) % 2) for i in range(100)]
    assert sum(bool(slices) for slices, _ in runs) <= 5 < sum(tried > 0 for _, tried in runs)


def many_sparse_columns(rng, n_rows):
    return sparse.csr_array(sparse.random(n_rows, 4096, 0.03, "csr", np.float32, rng))


def test_thousands_of_sparse_columns_raise_no_more_false_alarms():
    rng = np.random.default_rng(0)
    features, codes = rng.normal(size=(600, 2)), many_sparse_columns(rng, 600)
    runs = [search(features, rng.random(600) < 0.2, i, codes) for i in range(50)]
    assert sum(bool(slices) for slices, _ in runs) <= 2 and any(tried for _, tried in runs)


def test_each_failing_sparse_column_is_found_and_a_dense_twin_is_preferred():
    rng = np.random.default_rng(0)
    codes = many_sparse_columns(rng, 3000)
    groups = codes[:, [7, 900, 4000]].toarray() > 0
    # So many columns echo the first group that they would fill a single screening.
    echoes = sparse.csr_array(groups[:, :1] * (rng.random((3000, 60)) < 0.9), dtype=np.float32)
    features = np.c_[rng.normal(size=(3000, 5)), groups[:, 2]]
    errors = 1.0 * (rng.random(3000) < 0.03 + groups @ [0.95, 0.6, 0.8])
    slices, _ = search(features, errors, 0, sparse.hstack([codes, echoes]))
    matches = [[groups[part.members, group].all() for group in range(3)].index(True) for part in slices]
    assert sorted(matches) == [0, 1, 2]
    twin = slices[matches.index(2)]
    assert (
        not any(condition.is_latent for condition in twin.rules[0].conditions) and twin.marker.column == 4000
    )


def test_a_shortcut_that_misleads_both_classes_is_found_within_them():
    rng = np.random.default_rng(0)
    codes, labels, mark = many_sparse_columns(rng, 1000), rng.integers(2, size=1000), rng.random(1000) < 0.5
    errors = rng.random(1000) < np.where(mark != labels, 0.5, 0.03)
    slices, _ = search(
        rng.normal(size=(1000, 5)), errors, 0, sparse.hstack([mark[:, None] * 1.0, codes]), labels
    )
    expected = [mark & (labels == 0), ~mark & (labels == 1)]
    assert {part.members.tobytes() for part in slices} == {members.tobytes() for members in expected}


def weak_shortcut(rng, misleads):
    """450 examples with about 40 errors. Those all agree with the mark, or else fall at random."""
    mark, predictions = rng.random((2, 450)) < 0.5
    errors = rng.random(450) < (np.where(mark == predictions, 0.17, 0.01) if misleads else 0.09)
    evidence = predictions[:, None] * (1 + rng.random((450, 20)))
    codes = np.c_[mark * (rng.random(450) < 0.95), evidence, rng.random((450, 40)) < 0.3]
    labels = 1 * (predictions ^ errors)
    features = Features(
        rng.normal(size=(450, 3)), sparse.csc_array(codes), 1.0 * errors, labels, 1 * predictions
    )
    return find_slices(features, Halves.of(np.arange(450), 0), 0.02, 10)[0]


def test_a_shortcut_is_told_from_real_evidence_with_few_errors():
    rng = np.random.default_rng(0)
    found = [weak_shortcut(rng, True) for _ in range(10)]
    named = [{(part.marker or part.rules[0].conditions[0]).column for part in slices} for slices in found]
    assert sum(columns == {0} for columns in named) >= 6 and all(columns <= {0} for columns in named)
    assert sum(bool(weak_shortcut(rng, False)) for _ in range(30)) <= 1


def test_a_slice_names_every_latent_of_its_mark_and_no_evidence_for_a_class():
    rng = np.random.default_rng(0)
    labels, mark = rng.integers(2, size=1000), rng.random(1000) < 0.3
    parts = mark[:, None] * (1 + rng.random((1000, 3)))
    codes = np.c_[parts, labels[:, None] * (1 + rng.random((1000, 3))), rng.random((1000, 5))]
    errors = rng.random(1000) < np.where(mark & (labels == 0), 0.7, 0.03)
    (top, *_), _ = search(rng.normal(size=(1000, 2)), errors, 0, codes, labels)
    assert sorted([top.rules[0].conditions[0].column, *top.companions]) == [0, 1, 2]


def test_one_group_of_the_stratified_test_is_fishers_and_two_add_up():
    errors, inside = np.arange(40) < 9, np.arange(40) % 5 < 3
    table = stats.contingency.crosstab(inside, errors).count
    nothing = np.zeros(5, bool), np.ones(5, bool)
    expected = stats.fisher_exact(table, "greater").pvalue
    assert p_value_both_ways((errors, inside), nothing) == pytest.approx(expected)
    # Each of two lone errors lies inside with a chance of 1 in 4.
    lone = np.arange(4) == 0
    assert p_value_both_ways((lone, lone), (lone, lone)) == pytest.approx(1 / 16)


def test_a_failing_class_is_no_slice_of_itself():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1500)
    errors = rng.random(1500) < np.where(labels == 1, 0.6, 0.05)
    assert not search(rng.normal(size=(1500, 8)), errors, 0, labels=labels)[0]


def test_classes_confusions_and_their_causes_are_named():
    """Each class has a column. Column 3 speaks for "fox", and stands on some pictures of "dog"."""
    torch.manual_seed(0)
    names, labels = np.array(["cat", "dog", "fox"]), torch.arange(600) % 3
    rows = torch.eye(4)[labels] * (1 + torch.rand(600, 1))
    rows[:, 3] = 4.0 * ((labels == 1) & (torch.rand(600) < 0.4))
    rows += 0.2 * torch.rand(600, 4)
    model = nn.Sequential(nn.Linear(4, 12, bias=False), nn.ReLU(), nn.Linear(12, 3, bias=False))
    model[0].weight.data = torch.eye(4).repeat_interleave(3, 0)
    model[2].weight.data = torch.eye(3)[[0, 1, 2, 2]].repeat_interleave(3, 0).T / 3
    model.config = SimpleNamespace(id2label=dict(enumerate(names.tolist())))
    concepts = nc.LayerConceptGraph(model, "1", discovery=nc.GraphCommunities.paper()).fit(rows)
    diagnosis, probabilities = nc.diagnose(concepts, rows, labels), model(rows).softmax(1).detach()
    matrix = confusion_matrix(labels, probabilities.argmax(1))
    assert diagnosis.confusions.to_numpy().tolist() == [["dog", "fox", matrix[1, 2]]]
    assert diagnosis.classes.iloc[0].to_dict() == {"size": 200, "error_rate": matrix[1, 2] / 200}
    assert "worst class is dog" in diagnosis.headline and "taken for fox" in repr(diagnosis).splitlines()[0]
    assert diagnosis.examples.label.tolist() == names[labels].tolist()
    np.testing.assert_allclose(diagnosis.examples.confidence, probabilities.amax(1), rtol=1e-5)
    cause = diagnosis.causes.iloc[0]
    assert cause.unit == concepts.units.membership[9] and cause.in_errors - cause.in_correct == pytest.approx(
        4, abs=0.1
    )
    mistake = diagnosis.surest[0]
    (ledger,) = concepts.explain([mistake.example], mistake.target)
    assert ledger.output == pytest.approx(model(mistake.example).diff()[1].item(), abs=1e-5)


def test_logits_that_add_up_to_1_are_not_read_as_probabilities():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(60, 3)
    model[2].weight.data[0] /= 10
    model[2].weight.data[1], model[2].bias.data[:] = -model[2].weight.data[0], 0.5
    for network in (model, nn.Sequential(*model, nn.Softmax(1))):
        diagnosis = nc.diagnose(nc.LayerConceptGraph(network, "1").fit(rows), rows, [0, 1] * 30)
        np.testing.assert_allclose(
            diagnosis.examples.confidence, model(rows).detach().softmax(1).amax(1), rtol=1e-5
        )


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
        diagnosis = nc.diagnose(concepts, rows, outputs.argmax(1) ^ (wrong & (torch.rand(1200) < 0.6)))
        assert diagnosis.slices.beyond_confidence[0] == is_news
    assert repr(nc.diagnose(concepts, rows, outputs.argmax(1))) == "0.0% wrong in 1,200 examples."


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


def test_random_errors_give_no_slice_where_one_class_is_rarely_predicted():
    """Most examples of the rare class are then errors, and every sign of the common class marks them."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(5, 48), nn.ReLU(), nn.Linear(48, 2))
    rows = torch.randn(1000, 5)
    with torch.no_grad():
        model[2].bias[1] -= model(rows).diff().quantile(0.88)
    concepts, n_alarms = nc.LayerConceptGraph(model).fit(rows), 0
    for _ in range(12):
        rows = torch.randn(600, 5)
        labels = model(rows).argmax(1) ^ (torch.rand(600) < 0.2)
        n_alarms += len(nc.diagnose(concepts, rows, labels).slices) > 0
    assert n_alarms <= 1
