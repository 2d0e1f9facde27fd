"""Padding that a mask marks changes no explanation."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from netinterp_captum import (
    LayerConceptGraph,
    Tag,
    Token,
    class_importance,
    compare,
    evaluate,
    unit_importance,
)

IDS = torch.randint(2, 20, (100, 6), generator=torch.Generator().manual_seed(0))
PADDED = nn.functional.pad(IDS, (0, 9), value=1)


class Tagger(nn.Module):
    """It reads from left to right, so trailing padding leaves the real positions alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.gru, self.tags = (
            nn.Embedding(20, 8),
            nn.GRU(8, 24, batch_first=True),
            nn.Linear(24, 4),
        )

    def forward(self, ids, attention_mask=None):
        return self.tags(self.gru(self.words(ids))[0])


@pytest.fixture(scope="module")
def concepts():
    return LayerConceptGraph(Tagger(), "gru", mask=lambda ids: ids != 1).fit(PADDED)


def assert_same(padded, plain):
    assert padded.features == plain.features and padded.output == pytest.approx(plain.output, abs=1e-5)
    assert padded.switching_points == pytest.approx(plain.switching_points, nan_ok=True)
    np.testing.assert_allclose(padded.to_dataframe(), plain.to_dataframe(), atol=1e-4)


@pytest.mark.parametrize("target", [None, Tag(-1), Token()])
def test_comparisons(concepts, target):
    methods = ["concepts", "saliency", "integrated_gradients", "omission"]
    assert_same(*(compare(concepts, ids[:1], target, methods=methods)[0] for ids in (PADDED, IDS)))


def test_an_attention_mask_serves_too():
    padded, plain = ({"ids": ids[:40], "attention_mask": ids[:40] != 1} for ids in (PADDED, IDS))
    concepts = LayerConceptGraph(Tagger(), "gru").fit(padded)
    assert_same(*(compare(concepts, inputs, methods="omission")[0] for inputs in (padded, plain)))


@pytest.mark.parametrize("method", ["firing", "gradient", "ablation"])
def test_class_importance(concepts, method):
    tables = (class_importance(concepts, ids[:20], method=method) for ids in (PADDED, IDS))
    pd.testing.assert_frame_equal(*tables, atol=1e-5)


def test_ablation_explains_the_predicted_tags(concepts):
    logits = concepts.forward_func(IDS[:3])
    leaders = logits.topk(2).indices
    expected = concepts.attribute(
        IDS[:3],
        target=lambda output, batch: -output.gather(2, leaders[batch.origin]).diff().sum((1, 2)),
        method="ablation",
    )
    table = evaluate(concepts, ablate=PADDED[:3], resamples=0, n_random=1)
    np.testing.assert_allclose(table.ablation_effect, expected.abs().mean(0), atol=1e-5)
    shapley = (unit_importance(concepts, ids[:1], n_samples=200) for ids in (PADDED, IDS))
    torch.testing.assert_close(*shapley, atol=0.05, rtol=0)


def test_a_mask_that_picks_among_real_positions_hides_no_feature():
    concepts = LayerConceptGraph(Tagger(), "gru", mask=lambda ids: ids % 2 == 0).fit(IDS)
    assert len(compare(concepts, torch.tensor([[2, 3, 4, 5]]), methods="omission")[0].features) == 4


def test_channels_first():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 16, 1, bias=False), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten())
    plain = torch.randn(100, 2, 5)
    padded = nn.functional.pad(plain, (0, 3))
    concepts = LayerConceptGraph(model, "1", mask=lambda x: x.any(1)).fit(padded)
    results = (compare(concepts, x[:1], methods="omission")[0] for x in (padded, plain))
    np.testing.assert_allclose(*(result.scores["omission"] for result in results), atol=1e-6)


def test_a_forgotten_mask_is_noticed_by_the_ignored_tags():
    tags = nn.functional.pad(IDS % 4, (0, 9), value=-100)
    with pytest.raises(ValueError, match=r"looks like padding.*mask="):
        LayerConceptGraph(Tagger(), "gru").fit(PADDED, tags)
    concepts = LayerConceptGraph(Tagger(), "gru").fit(
        IDS, (IDS % 4).index_fill(1, torch.tensor([4, 5]), -100)
    )
    assert {label for unit in concepts.units for label in unit.label_counts} == {0, 1, 2, 3}
