"""The estimator by latent and position, against closed forms and Captum."""

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from sklearn.linear_model import Ridge
from torch import nn

from netinterp_captum import LayerConceptGraph
from netinterp_captum.data.batch import Batch
from netinterp_captum.explain import games
from netinterp_captum.explain.shares import estimate_shares
from tests.zoo import Net


@pytest.fixture(scope="module")
def grid():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 2), nn.ReLU(), nn.GELU(), nn.Flatten(), nn.Linear(48, 2))
    inputs = torch.randn(200, 1, 3, 4)
    return LayerConceptGraph(model, "1").fit(inputs), model, inputs[:3]


def test_a_ledger_keeps_integrated_gradients_by_latent_and_position(grid):
    concepts, model, inputs = grid
    rows = model[:2](inputs).detach().movedim(1, -1)
    offset, directions = concepts.units.dictionary.encode(rows).offset, concepts.latents.directions
    codes = concepts.codes(inputs, per="position", of="latents").to_dense()
    for row, ledger in enumerate(concepts.explain(inputs, 1)):
        method = IntegratedGradients(
            lambda c, rest, row=row: model[2:]((offset[row] + c @ directions + rest).movedim(-1, 1))
        )
        parts = codes[row, None], (rows - offset - codes @ directions)[row, None]
        by_latent, rest = (cells[0].detach() for cells in method.attribute(parts, target=1))
        firings = ledger.firings
        assert len(firings) == codes[row].count_nonzero()
        expected = by_latent.flatten(0, 1).numpy()[firings.position, firings.latent]
        np.testing.assert_allclose(firings.share, expected, atol=1e-4)
        np.testing.assert_allclose(ledger.position_remainder, rest.sum(-1), atol=1e-4)


@pytest.mark.parametrize("gradient", ["plain", "balanced"])
def test_at_one_point_the_slope_is_the_tangent_or_the_secant(grid, gradient):
    concepts, model, inputs = grid
    rows = model[:2](inputs).detach()
    normal = torch.distributions.Normal(0, 1)  # GELU(x) is x times its distribution function.
    slope = normal.cdf(rows) + (rows * normal.log_prob(rows).exp() if gradient == "plain" else 0)
    dictionary = concepts.units.dictionary
    offset = dictionary.encode(rows.movedim(1, -1)).offset.movedim(-1, 1)
    expected = ((rows - offset) * slope * model[4].weight[0].view(8, 2, 3)).sum(1).detach()
    shares = estimate_shares(
        concepts.fitted.reader,
        dictionary,
        Batch.of(inputs),
        lambda x, _: x[:, 0],
        gradient=gradient,
        path="point",
    )
    torch.testing.assert_close(shares.units.sum(-1) + shares.remainder, expected, atol=1e-3, rtol=0)


def test_a_ledger_is_of_the_example_alone_even_if_the_head_mixes_its_batch():
    torch.manual_seed(0)

    def run(m, x):
        return m.head(m.hidden(x).tanh()) + x.sum(1).max()

    model, inputs = Net(run, hidden=nn.Linear(4, 16), head=nn.Linear(16, 2)), torch.randn(200, 4)
    ledgers = LayerConceptGraph(model, "hidden").fit(inputs).explain(inputs[:4], 0)
    alone = [model(row[None])[0, 0].item() for row in inputs[:4]]
    np.testing.assert_allclose([ledger.output for ledger in ledgers], alone, atol=1e-5)


@pytest.mark.parametrize("n_samples", [500, 4000])
def test_limes_large_regression_equals_the_exact_one(monkeypatch, n_samples):
    monkeypatch.setattr(games, "EXACT_UP_TO", 0)
    torch.manual_seed(0)
    keep, weights = (torch.rand(n_samples, 300) < torch.rand(n_samples, 1)).float(), torch.rand(n_samples)
    values = keep @ torch.randn(300) + 5 + torch.randn(n_samples)
    exact = (Ridge(penalty).fit(keep.double(), values, weights).coef_ for penalty in games.PENALTIES)
    coefficients = games.ridge(keep.numpy(), values.numpy(), weights.numpy())
    assert min(abs(coefficients - other).max() for other in exact) < 0.01


def test_the_steps_of_a_ledger_leave_out_the_layers_below():
    rows_seen = []

    class Counted(nn.Linear):
        def forward(self, x):
            rows_seen.append(len(x))
            return super().forward(x)

    torch.manual_seed(0)
    model, inputs = nn.Sequential(Counted(4, 16), nn.Tanh(), nn.Linear(16, 3)), torch.randn(200, 4)
    concepts = LayerConceptGraph(model, "1").fit(inputs)
    rows_seen.clear()
    concepts.explain(inputs[:3])
    assert rows_seen == [1, 1, 1]  # Each example once.
