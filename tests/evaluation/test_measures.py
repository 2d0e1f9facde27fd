import numpy as np
import pytest
from sklearn.metrics import f1_score

from netinterp_captum.evaluation.coherence import top_items, unit_coherence, unit_distinctness
from netinterp_captum.evaluation.probing import linear_probe, probe_units
from netinterp_captum.evaluation.stability import membership_agreement, unit_redundancy, unit_stability


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_probing_finds_the_unit_side_and_threshold(rng):
    scores = rng.normal(size=(4000, 5))
    labels = np.where(scores[:, 1] > 1, "high", np.where(scores[:, 3] < -2, "low", "rest"))
    table = probe_units(scores, labels)
    assert table.loc["high", ["unit", "above"]].tolist() == [1, True]
    assert table.loc["low", ["unit", "above"]].tolist() == [3, False]
    assert table.threshold[["high", "low"]].tolist() == pytest.approx([1, -2], abs=0.1)


def test_probing_equals_a_search_of_every_threshold_with_ties(rng):
    # Two groups with the same rows, so the halves are alike whichever way they fall.
    scores = rng.integers(4, size=(150, 2)).astype(float)
    labels = scores[:, 0] + rng.normal(size=150) > 2
    table = probe_units(np.tile(scores, (2, 1)), np.tile(labels, 2), groups=np.repeat([0, 1], 150))
    rules = [side * column >= side * cut for column in scores.T for cut in range(4) for side in (1, -1)]
    assert table.f1[True] == pytest.approx(max(f1_score(labels, rule) for rule in rules))
    assert table.chance[True] == pytest.approx(f1_score(labels, np.ones(150, bool)))


def test_probing_is_held_out_and_keeps_groups_together(rng):
    scores, labels = rng.normal(size=(60, 400)).repeat(20, axis=0), (np.arange(60) < 15).repeat(20)
    apart = probe_units(scores, labels, groups=np.arange(60).repeat(20)).f1[True]
    assert apart < 0.5 < probe_units(scores, labels).f1[True]


def test_the_linear_probe_beats_its_control_only_with_signal(rng):
    features = rng.normal(size=(1000, 6))
    result = linear_probe(features, features[:, :3].argmax(axis=1))
    assert result.accuracy > 0.9 and result.control < 0.42 and result.majority < 0.42
    assert abs(linear_probe(features, rng.integers(3, size=1000)).selectivity) < 0.08


@pytest.mark.parametrize("probe", [probe_units, linear_probe])
def test_bad_input_to_a_probe_is_named(probe):
    with pytest.raises(ValueError, match="one label for each row"):
        probe(np.zeros((4, 2)), [0, 1])
    with pytest.raises(ValueError, match="NaN"):
        probe(np.full((2, 2), np.nan), [0, 1])
    with pytest.raises(ValueError, match="missing"):
        probe(np.zeros((2, 2)), [0, None])


def test_stability_matches_one_to_one_whatever_the_order_and_sign(rng):
    scores = rng.normal(size=(5000, 3))
    other = np.c_[-2 * scores[:, 2], scores[:, 0] + rng.normal(size=5000)]
    assert unit_stability(scores, other) == pytest.approx([0.5**0.5, 0, 1], abs=0.02)
    assert unit_stability(scores, other[:, :0]).tolist() == [0, 0, 0]


def test_redundancy_is_the_largest_correlation_and_zero_for_a_constant(rng):
    scores = rng.normal(size=(200, 4)) @ rng.normal(size=(4, 4))
    expected = np.abs(np.corrcoef(scores.T) - np.eye(4)).max(axis=1)
    assert unit_redundancy(np.c_[scores, np.full(200, 0.1)]) == pytest.approx([*expected, 0])


def test_neurons_in_no_unit_do_not_count_as_a_group():
    assert membership_agreement([0, 0, 1, 1, -1], [1, 1, 0, 0, -1]) == 1
    assert membership_agreement([0, 0, -1, -1, -1, -1], [1, 1, 0, 0, 0, 0]) < 0.5


def test_coherence_is_measured_from_the_background_mean():
    vectors = {"a": [11, 10], "b": [11, 10], "c": [9, 10], "d": [9, 10], "e": [10, 11], "f": [10, 9]}
    tops = top_items([[5, 0], [9, 0], [1, 0], [0, 3], [0, 2]], ["a", "a", "b", "c", "e"], k=2)
    assert tops == [["a", "b"], ["c", "e"]]
    result = unit_coherence([*tops, ["a"]], lambda items: [vectors[item] for item in items], list(vectors))
    assert result == pytest.approx([1, 0, np.nan], nan_ok=True)


def test_mean_distinctness_is_the_share_of_distinct_items():
    result = unit_distinctness([[1, 2], [2, 3], [4, 5]])
    assert result.tolist() == [0.75, 0.75, 1] and result.mean() == pytest.approx(5 / 6)
