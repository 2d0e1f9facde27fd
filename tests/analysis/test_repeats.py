"""Copies of an example are no evidence: they confirm no slice, make no shortcut and teach no probe its test."""

import numpy as np
import pytest
import torch
from torch import nn

import netinterp_captum as nc
from netinterp_captum.analysis.repeats import repeat_groups
from tests.words import random_texts, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")


@pytest.fixture
def wide():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 2))
    return nc.LayerConceptGraph(model, "1", discovery=nc.SVD(8)).fit(torch.randn(500, 30))


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_random_errors_on_repeated_rows_give_no_slice(wide, jitter):
    for _ in range(3):
        originals = torch.arange(120).repeat(10)[torch.randperm(1200)]
        rows = torch.randn(120, 30)[originals] + jitter * torch.randn(1200, 30)
        diagnosis = nc.diagnose(wide, rows, errors=(torch.rand(120) < 0.25)[originals])
        by_original = diagnosis.examples.groupby(originals.numpy())
        assert (by_original.counted.sum() == 1).all() and (by_original.held_out.nunique() == 1).all()
        assert diagnosis.slices.empty and "120 are distinct" in diagnosis.headline


def test_a_true_slice_gets_the_same_p_value_with_copies_as_without(wide):
    rows = torch.randn(400, 30)
    scores = wide.transform(rows)[:, 0]
    errors = torch.rand(400) < torch.where(scores > scores.quantile(0.8), 0.9, 0.05)
    once = nc.diagnose(wide, rows, errors=errors).slices.iloc[0]
    thrice = nc.diagnose(wide, rows.repeat(3, 1), errors=errors.repeat(3)).slices.iloc[0]
    assert thrice.p_value == pytest.approx(once.p_value) and thrice["size"] == 3 * once["size"]


def test_a_probe_cannot_learn_random_labels_from_copies(wide):
    rows, labels = torch.randn(100, 30).repeat(10, 1), torch.randint(2, (100,)).repeat(10)
    assert nc.probe(wide, rows, labels, on="neurons").accuracy < 0.7
    assert nc.probe(wide, rows, torch.randn(100).repeat(10), on="neurons").correlation < 0.4


def test_copies_make_no_shortcut(wide):
    rows, labels = torch.randn(60, 30).repeat(30, 1), torch.randint(2, (60,)).repeat(30)
    assert nc.audit_shortcuts(wide, rows, labels).units.empty


def test_stability_is_measured_on_examples_that_the_refit_did_not_see(wide):
    rows = torch.randn(100, 30)
    once, repeated = (nc.evaluate(wide, data, n_recovered=0).stability for data in (rows, rows.repeat(8, 1)))
    np.testing.assert_allclose(repeated, once, atol=0.02)


def test_texts_are_copies_whatever_their_batch_and_spacing():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 16))
    texts = list(dict.fromkeys(random_texts(60)))
    concepts = nc.LayerConceptGraph(model, "1", modality=nc.Text(word_tokenizer())).fit(texts)
    feed = concepts.fitted.feed(texts + [text.replace(" ", "  ") for text in texts], batch_size=7)
    assert repeat_groups(feed, feed.examples.indices).tolist() == list(range(len(texts))) * 2


def test_one_column_of_large_amounts_makes_no_copies(wide):
    rows = torch.randn(300, 30)
    rows[:, 0] = 1e4 * torch.randint(50, (300,))
    assert nc.diagnose(wide, rows, errors=torch.rand(300) < 0.2).examples.counted.all()
