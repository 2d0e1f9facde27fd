"""Families of latents, against planted structure and the autoencoder's own dense arithmetic."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from netinterp_captum import find_units
from netinterp_captum.base.sampling import shuffle_keys
from netinterp_captum.dictionary import autoencoder
from netinterp_captum.discovery import firings
from netinterp_captum.discovery.autoencoders.latents import Latents
from netinterp_captum.evaluation.stability import membership_agreement
from netinterp_captum.units import top_examples


def planted(sizes, n_outside=0, at_once=4, n_stray=1, n_firings=20):
    """Each row has a few latents of one family, and strays from anywhere. Also each latent's family."""
    rng, sizes = np.random.default_rng(0), np.array(sizes)
    truth = np.append(np.arange(len(sizes)).repeat(sizes), np.full(n_outside, -1))
    n_rows = n_firings * len(truth) // (at_once + n_stray)
    family = rng.choice(len(sizes), (n_rows, 1), p=sizes / sizes.sum())
    members = (sizes.cumsum() - sizes)[family] + rng.integers(sizes[family], size=(n_rows, at_once))
    chosen = np.hstack([members, rng.integers(len(truth), size=(n_rows, n_stray))])
    rows = np.zeros((n_rows, len(truth)), np.float32)
    np.put_along_axis(rows, chosen, rng.lognormal(0, 0.5, chosen.shape), 1)
    return rows, truth


def identity(width, **options):
    return Latents(torch.relu, torch.eye(width), **options)


def test_rare_families_of_very_different_sizes():
    rows, truth = planted([64, 32] + [16] * 8 + [6] * 48, at_once=6)
    units = find_units(rows, identity(len(truth)))
    assert membership_agreement(truth, units.membership) > 0.95 and len(units) == 58
    assert all(
        rows[each.index, unit.latents].sum() == pytest.approx(each.score)
        for unit in units
        for each in unit.prototypes
    )


@pytest.mark.parametrize("share", [1, 0.9])
def test_latents_that_nearly_always_fire_together(share):
    rng = np.random.default_rng(0)
    rows = (rng.random((1500, 30)) < 0.015).repeat(12, axis=1) * (rng.random((1500, 360)) < share)
    assert membership_agreement(np.arange(360) // 12, find_units(rows, identity(360)).membership) == 1


def test_independent_latents_form_no_family():
    rows, _ = planted([1] * 400, at_once=1, n_stray=3)
    with pytest.warns(UserWarning, match="no family that chance would not explain"):
        units = find_units(rows, identity(400))
    assert units.graph.n_edges > 30 and len(units) == 0 and len(units.census.alone) == 400


def test_every_latent_is_counted():
    rows, truth = planted([10] * 10, n_outside=40, n_stray=2, n_firings=40)
    rows[:, 130:] = 0
    rows[:3, 130:134] = 1
    census = find_units(rows, identity(140)).census
    assert census.dead.tolist() == list(range(134, 140)) and census.rare.tolist() == list(range(130, 134))
    assert set(range(100)) <= set(census.grouped) and len(census.alone) >= 27
    assert sorted(np.concatenate([census.dead, census.rare, census.alone, census.grouped])) == list(
        range(len(truth))
    )
    assert census.firings.tolist() == (rows > 0).sum(0).tolist() and census.explained == pytest.approx(1)


def test_n_units():
    rows, _ = planted([12] * 12, n_stray=2)
    assert len(find_units(rows, identity(144, n_units=6))) == 6


def test_an_autoencoder_of_another_layer_is_refused():
    rows, _ = planted([8] * 4)
    with pytest.raises(ValueError, match="explains 0% of this layer's variance"):
        find_units(rows, Latents(torch.relu, -torch.eye(32)))
    assert find_units(rows, Latents(torch.relu, -torch.eye(32), strict=False)).census.explained < 0


@pytest.mark.parametrize("normalize", [None, "center", "length", "layer_norm"])
def test_families_as_a_dictionary(monkeypatch, normalize):
    monkeypatch.setattr(autoencoder, "BLOCK_CELLS", 16 * 9)
    torch.manual_seed(0)
    fitted = planted([8] * 4, n_firings=40)[0]
    latents = Latents.from_weights(
        torch.eye(32),
        torch.eye(32) + torch.randn(32, 32) / 30,
        -0.1,
        torch.randn(32) / 30,
        k=6,
        normalize=normalize,
    )
    units = find_units(fitted, latents)
    families, rows, gradient = units.dictionary, torch.randn(4, 5, 32), torch.randn(4, 5, 32)
    masks = torch.from_numpy(units.membership) == torch.arange(len(units))[:, None]
    dense = latents.encode(rows)
    parts = torch.stack(
        [latents.decode(dense * mask, rows) - latents.decode(0 * dense, rows) for mask in masks], -2
    )
    assert len(units) == 4
    torch.testing.assert_close(families.codes(rows), dense @ masks.float().T)
    torch.testing.assert_close(families.encode(rows).offset, latents.decode(0 * dense, rows))
    codes = families.encode(rows)
    shares = families.by_unit(codes, families.latent_shares(codes, gradient))
    torch.testing.assert_close(shares, (parts * gradient[..., None, :]).sum(-1))
    removed = torch.rand(4, 1, 4)
    torch.testing.assert_close(families.without(rows, removed), rows - (parts * removed[..., None]).sum(-2))
    point = rows[0, :2].double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: families.part(families.encode(x), removed[0]), point, eps=1e-3, atol=1e-3, fast_mode=True
    )
    if normalize is None:  # On the fitted rows, codes times directions add up to the parts.
        whole = families.part(families.encode(torch.from_numpy(fitted)), torch.ones(4)).mean(0)
        torch.testing.assert_close(torch.from_numpy(units.codes(fitted)).mean(0) @ units.directions, whole)


def test_too_many_firings_leave_the_same_rows_in_any_order(monkeypatch):
    monkeypatch.setattr(firings, "MAX_FIRINGS", 2000)
    rows = torch.from_numpy(planted([8] * 4, n_firings=200)[0])
    keys, own = shuffle_keys(np.arange(len(rows))), identity(32).autoencoder
    whole, first, second = (firings.Firings(own) for _ in range(3))
    whole.add(rows, keys, None)
    for log, part in [(first, np.arange(900, len(rows))), (second, np.arange(900)[::-1].copy())]:
        log.add(rows[part], keys[part], None)
    first.absorb(second.state())
    expected = csr_array(rows.numpy()[keys.argsort()[: np.sum(keys < 2**62)]])
    assert first.count == len(rows) and not any((log.matrix([]) != expected).nnz for log in (whole, first))
    with pytest.warns(UserWarning, match="too many firings"):
        assert len(find_units(rows, identity(32))) == 4


def test_ranking_many_silent_units_equals_sorting(monkeypatch):
    monkeypatch.setattr(top_examples, "MAX_SAMPLE_CELLS", 300 * 40)
    monkeypatch.setattr(top_examples, "MERGE_AT", 100)
    rng = np.random.default_rng(0)
    scores = torch.from_numpy(
        rng.integers(1, 9, (3000, 40)) * (rng.random((3000, 40)) < np.linspace(0, 0.05, 40))
    ).float()
    ranking = top_examples.UnitRanking(50)
    for part in np.array_split(rng.permutation(3000), 31):
        ranking.add(part, shuffle_keys(part), scores[part], scores[part].long() % 7, scores[part] > 0)
    top, sample = ranking.finish()
    for unit, column in enumerate(scores.T):
        best = [i for i in column.argsort(descending=True, stable=True)[:50].tolist() if column[i]]
        assert top.of(unit) == [(column[i], i, column[i] % 7) for i in best]
    assert set(sample.examples.tolist()) == set(shuffle_keys(np.arange(3000)).argsort()[:300])
