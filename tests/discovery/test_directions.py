"""Directions and codes, on rows whose parts are planted."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, FastICA
from torch import nn

from netinterp_captum import (
    SVD,
    Decomposition,
    GraphCommunities,
    LayerConceptGraph,
    Modality,
    Site,
    find_units,
)
from netinterp_captum.discovery.dictionary_learning.emphasis import find_emphasis, strongest_rows
from tests.zoo import Net


def planted(n_parts, width, seed=0, n_rows=6000):
    """Each part loads on its own neurons, and a little on all. A row holds about two of them."""
    rng = np.random.default_rng(seed)
    own = np.arange(width) % n_parts == np.arange(n_parts)[:, None]
    directions = own * rng.uniform(0.5, 1.5, width) + 0.05 * rng.normal(size=own.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    codes = (1 + rng.exponential(size=(n_rows, n_parts))) * (rng.random((n_rows, n_parts)) < 2 / n_parts)
    rows = 3 + codes @ directions + 0.01 * rng.normal(size=(n_rows, width))
    return torch.tensor(rows).float(), codes, directions


def explained(units, rows):
    left = rows - units.dictionary.reconstruction(rows)
    return float(1 - left.square().sum() / (rows - rows.mean(0)).square().sum())


@pytest.mark.parametrize(("n_parts", "width"), [(8, 48), (12, 96), (20, 200)])
def test_planted_parts_and_their_codes_are_found(n_parts, width):
    rows, codes, directions = planted(n_parts, width)
    units = find_units(rows)
    likeness = directions @ units.directions.numpy().T
    parts, partners = linear_sum_assignment(likeness, maximize=True)
    assert len(units) == n_parts and likeness[parts, partners].min() > 0.95
    found = units.codes(rows).numpy()[:, partners]
    assert min(np.corrcoef(found[:, i], codes[:, i])[0, 1] for i in parts) > 0.97
    assert explained(units, rows) > 0.95


def test_codes_follow_the_scale_of_the_layer():
    rows = planted(8, 48)[0]

    def codes(scale):
        """The inputs are the same at any scale, so the same ones are held out."""
        model = Net(lambda net, x: net.layer(scale * x) / scale, layer=nn.Identity())
        return LayerConceptGraph(model, "layer").fit(rows).codes(rows) / scale

    torch.testing.assert_close(codes(2.0**-12), codes(2.0**12), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    "discovery",
    [SVD(8), Decomposition(NMF(8)), Decomposition(FastICA(8)), Decomposition(KMeans(8, random_state=0))],
    ids=["svd", "nmf", "ica", "kmeans"],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_decompositions_have_codes(discovery):
    rows = (planted(8, 48)[0] - 3).relu()
    units = find_units(rows, discovery)
    codes = units.codes(rows)
    assert units.directions.shape == (len(units), 48) and codes.min() == 0
    assert (codes > 0).float().mean() < 0.6 and explained(units, rows) > 0.3


@pytest.mark.parametrize("discovery", [GraphCommunities.paper(), GraphCommunities(directions=False)])
def test_without_directions_a_code_is_the_sum_of_the_neurons_sizes(discovery):
    rows = planted(8, 48)[0] - 3
    units = find_units(rows, discovery)
    assert units.directions is None
    torch.testing.assert_close(units.codes(rows)[:, 0], rows[:, units[0].neurons.tolist()].abs().sum(1))


def test_an_opened_unit_is_made_of_the_parts_that_it_joined():
    rows, codes, _ = planted(8, 48)
    coarse = LayerConceptGraph(nn.Sequential(nn.Identity()), "0", discovery=GraphCommunities(4)).fit(rows)
    inner = coarse.open(0, 2)
    likeness = np.corrcoef(inner.transform(rows).T, codes.T)[:2, 2:]
    assert likeness.max(1).min() > 0.95 and len(set(likeness.argmax(1))) == 2
    likeness = np.corrcoef(inner.codes(rows).T, codes.T)[:2, 2:]
    assert likeness.max(1).min() > 0.8 and len(set(likeness.argmax(1))) == 2


def test_a_unit_that_is_opened_twice_keeps_all_the_units_around_it_as_rivals():
    rows = planted(8, 48)[0]
    coarse = LayerConceptGraph(nn.Sequential(nn.Identity()), "0", discovery=GraphCommunities(2)).fit(rows)
    innermost = coarse.open(0, 2).open(0, 2)
    assert sum(latent.unit is None for latent in innermost.latents) == 2
    assert [len(unit.latents) for unit in innermost.units] == [1, 1]


class WithMarker(Modality):
    """Position 0 is a special one."""

    def mask(self, batch, grid):
        return (torch.arange(grid[0]) > 0).expand(len(batch), -1)

    def roles(self, batch, grid):
        return (~self.mask(batch, grid)).long()


def test_a_special_position_has_its_own_offset_and_no_unit_marks_it():
    sequences = planted(8, 48)[0].view(-1, 6, 48).clone()
    marker = 20 * torch.randn(48, generator=torch.Generator().manual_seed(0))
    sequences[:, 0] += marker
    concepts = LayerConceptGraph(
        nn.Sequential(nn.Identity()), Site("0", neuron_axis=-1), modality=WithMarker()
    ).fit(sequences)
    offsets = concepts.units.dictionary.encode(sequences[0]).offset
    assert (offsets[0] - offsets[1] - marker).norm() < 0.05 * marker.norm()
    assert concepts.codes(sequences, per="position")[:, 0].mean(0).max() < 1


def test_a_prototype_fires_its_units_code(network):
    model, inputs, _ = network
    concepts = LayerConceptGraph(model, "1").fit(inputs)
    for unit in concepts.units:
        assert concepts.codes([each.example for each in unit.prototypes])[:, unit.index].min() > 0


@pytest.mark.parametrize("n_heard", [1, 32])
def test_gradients_that_are_mostly_zero_or_all_alike_emphasise_their_one_axis(n_heard):
    axis, gradient = torch.eye(300)[7], torch.zeros(32, 300)
    gradient[:n_heard] = axis
    emphasis = find_emphasis([strongest_rows(gradient)] * 32, torch.randn(500, 300))
    assert (emphasis @ axis).square().sum() > 0.999 * emphasis.square().sum() > 0
