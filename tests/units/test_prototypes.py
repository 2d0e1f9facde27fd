"""Rankings, prototypes and names, against plain sorting and planted structure."""

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

from netinterp_captum import BagOfWords, GraphCommunities, LayerConceptGraph, find_units
from netinterp_captum.base.sampling import shuffle_keys
from netinterp_captum.units.naming import label_terms
from netinterp_captum.units.top_examples import UnitRanking

TOPICS = {"pets": "cat dog hamster parrot", "food": "bread soup cheese rice", "sky": "moon star comet cloud"}


@pytest.mark.parametrize("seed", range(3))
def test_streamed_ranking_equals_sorting(seed):
    rng = np.random.default_rng(seed)
    scores = torch.from_numpy(rng.integers(0, 500, (9000, 3)).astype(np.float32))
    ranking = UnitRanking(50)
    for part in np.array_split(rng.permutation(9000), 31):
        ranking.add(part, shuffle_keys(part), scores[part], scores[part].long() % 7)
    top, spread = ranking.finish()
    for unit, column in enumerate(scores.T):
        best = column.argsort(descending=True, stable=True)[:50].tolist()
        assert top.of(unit) == [(column[example], example, column[example] % 7) for example in best]
    assert set(spread.examples.tolist()) == set(np.argsort(shuffle_keys(np.arange(9000)))[:4096])


@pytest.fixture(scope="module")
def topics():
    """Each topic's words drive four neurons of their own."""
    rng = np.random.default_rng(0)
    labels = rng.choice(list(TOPICS), 600).tolist()
    fillers = [f"filler{i}" for i in range(50)]
    texts = [
        " ".join([*rng.choice(TOPICS[y].split(), rng.integers(1, 6)), *rng.choice(fillers, 8), "the"])
        for y in labels
    ]
    texts += [" ".join([texts[0]] * 9) + suffix for suffix in ("", "", " filler1")]
    labels += [labels[0]] * 3
    vectorizer = CountVectorizer().fit(texts)
    planted = vectorizer.transform(TOPICS.values()).toarray().repeat(4, axis=0)
    model = nn.Sequential(nn.Linear(planted.shape[1], 12), nn.ReLU())
    model[0].weight.data = torch.tensor(planted + 0.02 * rng.normal(size=planted.shape), dtype=torch.float32)
    concepts = LayerConceptGraph(
        model, "1", modality=BagOfWords(vectorizer), discovery=GraphCommunities.paper()
    )
    return concepts.fit(texts, labels), texts, labels


def test_names_words_and_labels_follow_the_planted_topics(topics):
    concepts = topics[0]
    assert [unit.label for unit in concepts.units] == list(TOPICS)
    words = concepts.prototypes(concepts.modality.vectorizer.get_feature_names_out(), k=4)
    for unit, planted in zip(concepts.units, TOPICS.values(), strict=True):
        assert unit.label_counts == {unit.label: 60} and unit.purity == 1
        assert set(unit.name.split(" / ")) < set(unit.top_words[:4]) == set(planted.split())
        assert {each.example for each in words[unit.index]} == set(planted.split())


def test_near_duplicates_appear_once(topics):
    concepts, texts, labels = topics
    unit = concepts.units[list(TOPICS).index(labels[0])]
    assert {each.index for each in concepts.prototypes(texts, k=3)[unit.index]} == {600, 601, 602}
    assert len(unit.prototypes) == 10 and sum(each.index >= 600 for each in unit.prototypes) == 1


def test_quantiles_and_histogram(topics):
    concepts, texts, _ = topics
    scores = concepts.transform(texts)[:, 0].numpy()
    for quantile, some in concepts.units[0].quantiles.items():
        assert [np.mean(scores < each.score) for each in some] == pytest.approx([quantile] * 2, abs=0.01)
    counts, edges = concepts.units[0].histogram
    assert counts.sum() == len(texts) and edges[-1] == pytest.approx(scores.max())


def test_renaming_and_the_table(concepts):
    original = concepts.units
    assert concepts.rename({1: "mine"}).units[1].name == "mine" != original[1].name
    table = concepts.rename(lambda unit: f"{len(unit.neurons)} {unit.label}").units.to_dataframe()
    assert table.name.tolist() == [
        f"{size} {label}" for size, label in zip(table["size"], table.label, strict=True)
    ]
    assert table["size"].is_monotonic_decreasing
    with pytest.raises(ValueError, match="read-only"):
        original[0].neurons[0] = 5


def test_neighbours_are_the_units_with_the_most_edge_weight(concepts):
    weights, first = concepts.graph.adjacency.toarray(), concepts.units[0]
    ties = {unit.index: weights[np.ix_(first.neurons, unit.neurons)].sum() for unit in concepts.units[1:]}
    assert first.neighbors == pytest.approx(
        {unit: tie / sum(ties.values()) for unit, tie in ties.items() if tie}
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.ones(5), "shape"),
        (np.ones((1, 3)), "at least 2"),
        (np.ones((0, 3)), "at least 2"),
        ([[0, 1], [np.nan, 2]], "Row 1"),
    ],
)
def test_find_units_refuses(rows, message):
    with pytest.raises(ValueError, match=message):
        find_units(rows)


def test_a_name_from_labels_includes_the_majority():
    assert label_terms(["nine"] * 9 + ["seven"], "seven") == ["nine", "seven"]
    assert label_terms(["nine"] * 9 + ["seven"], "nine") == ["nine"]
