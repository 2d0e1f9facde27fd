"""What the dictionary of every kind of fit promises."""

import pytest
import torch
from torch import nn

from netinterp_captum import SVD, GraphCommunities, Latents, LayerConceptGraph, intervene
from netinterp_captum.dictionary import Dictionary
from tests.parts import owners

KINDS = ("default", "many latents", "one a unit", "paper", "svd", "autoencoder", "defined", "opened")


def unit_shares(dictionary, rows, gradient):
    codes = dictionary.encode(rows)
    return dictionary.by_unit(codes, dictionary.latent_shares(codes, gradient))


@pytest.fixture(scope="module")
def problem():
    """The layer "1" feeds a linear head, so a share is exactly what a removal takes away."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 3))
    return model.requires_grad_(False), torch.randn(600, 5)


@pytest.fixture(scope="module", params=KINDS)
def concepts(request, problem):
    model, inputs = problem
    atoms = nn.functional.normalize(model[:2](inputs[:40]))
    discovery = {
        "default": GraphCommunities(),
        "one a unit": GraphCommunities(n_latents=0),
        "paper": GraphCommunities.paper(),
        "svd": SVD(5),
        "autoencoder": Latents.from_weights(atoms.T / 3, atoms, k=3),
    }.get(request.param, GraphCommunities(3, n_latents=40))
    concepts = LayerConceptGraph(model, "1", discovery=discovery).fit(inputs)
    if request.param == "defined":
        return concepts.define("far", inputs[:60] + 3 * torch.eye(5)[0], inputs[:60])
    return concepts.open(0, 2) if request.param == "opened" else concepts


@pytest.fixture
def inputs(problem):
    return 1.5 * problem[1][:35]


@pytest.fixture
def rows(problem, inputs):
    return problem[0][:2](inputs)


def test_units_and_latents_know_each_other(concepts):
    assert type(concepts.units.dictionary) is Dictionary and isinstance(concepts.units.dictionary, nn.Module)
    assert [latent.index for latent in concepts.latents] == list(range(len(concepts.latents)))
    for unit in concepts.units:
        members = [latent.index for latent in concepts.latents if latent.unit == unit.index]
        assert members and members == unit.latents.tolist()
    assert concepts.latents.directions.shape == (len(concepts.latents), 32)
    assert concepts.latents.to_dataframe().name.tolist() == [latent.name for latent in concepts.latents]


def test_a_unit_s_code_is_the_sum_of_its_latents(concepts, inputs):
    codes = concepts.codes(inputs, of="latents", batch_size=8)
    assert codes.layout == torch.sparse_coo and codes.values().min() > 0
    torch.testing.assert_close(codes.to_dense() @ owners(concepts), concepts.codes(inputs))


def test_removing_a_unit_or_a_latent_takes_away_code_times_direction(concepts, problem, inputs, rows):
    model, codes = problem[0], concepts.codes(inputs, of="latents").to_dense()
    latent = concepts.latents[int(codes.sum(0).argmax())]
    for chosen, members in [(0, concepts.units[0].latents.tolist()), (latent, [latent.index])]:
        with intervene(concepts, remove=chosen):
            output = model(inputs)
        torch.testing.assert_close(
            output, model[2](rows - codes[:, members] @ concepts.latents.directions[members])
        )


def test_shares_are_code_times_direction_times_the_head(concepts, problem, inputs):
    codes = concepts.codes(inputs[-4:], of="latents").to_dense()
    by_latent = codes * (concepts.latents.directions @ problem[0][2].weight[1])
    by_unit = by_latent @ owners(concepts)
    torch.testing.assert_close(concepts.attribute(inputs[-4:], target=1), by_unit)
    for row, ledger in enumerate(concepts.explain(inputs[-4:], 1)):
        fired = (codes[row] * owners(concepts).sum(1)).nonzero()[:, 0].tolist()
        assert ledger.latent_shares.index.tolist() == fired
        assert ledger.latent_shares.tolist() == pytest.approx(by_latent[row, fired].tolist(), abs=1e-5)
        assert ledger.shares.tolist() == pytest.approx(by_unit[row].tolist(), abs=1e-5)
        assert ledger.delta == pytest.approx(0, abs=1e-5)


def test_a_saved_fit_has_the_same_latents(concepts, problem, inputs, tmp_path):
    concepts.save(tmp_path / "fit")
    loaded = LayerConceptGraph.load(tmp_path / "fit", problem[0])
    assert torch.equal(loaded.latents.directions, concepts.latents.directions)
    assert loaded.latents.to_dataframe().equals(concepts.latents.to_dataframe())
    torch.testing.assert_close(*(fit.codes(inputs, of="latents") for fit in (loaded, concepts)))


def test_a_silent_unit_has_no_part_and_no_share(concepts, rows):
    dictionary, rows = concepts.units.dictionary, rows.view(5, 7, 32)
    codes = dictionary.codes(rows)
    assert codes.shape == (5, 7, len(dictionary)) and codes.min() >= 0 and codes.max() > 0
    assert not unit_shares(dictionary, rows, torch.ones_like(rows))[codes == 0].any()
    assert not dictionary.part(dictionary.encode(rows), (codes == 0).float()).any()


def test_the_offset_holds_no_discovered_unit(concepts, rows):
    dictionary = concepts.units.dictionary
    assert not dictionary.codes(dictionary.encode(rows).offset)[:, : len(concepts.units.discovered)].any()


def test_rows_do_not_depend_on_each_other(concepts, rows):
    dictionary = concepts.units.dictionary
    torch.testing.assert_close(dictionary.codes(rows)[3], dictionary.codes(rows[3]), atol=1e-4, rtol=0)
    assert dictionary.codes(rows[:0]).shape == (0, len(dictionary))
    assert dictionary.reconstruction(rows[:0]).shape == (0, 32)


def test_the_gradient_of_a_part_is_its_finite_difference(concepts, rows):
    dictionary, generator = concepts.units.dictionary, torch.Generator().manual_seed(0)
    step, head = torch.randn(2, *rows.shape, generator=generator)
    weights = torch.rand(len(dictionary), generator=generator)

    def part(rows):
        return (dictionary.part(dictionary.encode(rows), weights) * head).sum(1)

    slope = (torch.autograd.grad(part(rows.requires_grad_()).sum(), rows)[0] * step).sum(1)
    errors = (slope - (part(rows + 3e-4 * step) - part(rows - 3e-4 * step)) / 6e-4).abs()
    # On a few rows the step changes what fires.
    assert slope.any() and (errors < 0.02 * slope.abs().mean()).float().mean() > 0.7


def test_groups_of_neurons_may_overlap():
    dictionary = Dictionary.of_neurons([[0, 1], [1, 2], []], width=4)
    row = torch.tensor([1.0, -2.0, 3.0, 4.0])
    assert unit_shares(dictionary, row, torch.tensor([1.0, 10.0, 100.0, 1000.0])).tolist() == [-19, 280, 0]
    assert dictionary.without(row, torch.tensor([False, True, False])).tolist() == [1, 0, 0, 4]
