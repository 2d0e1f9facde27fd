import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, PCA, FastICA, KernelPCA
from sklearn.metrics import adjusted_rand_score

from netinterp_captum import SVD, Decomposition, find_units
from netinterp_captum.evaluation.stability import unit_stability
from netinterp_captum.units.scores import Scorer

rng = np.random.default_rng(0)
SOURCES = rng.exponential(size=(1500, 3)) * (rng.random((1500, 3)) < 0.3)
ROWS = (SOURCES * [3, 2, 1]).repeat(4, axis=1) + 0.1 * rng.random((1500, 12))


def same_columns(found, expected, tolerance):
    """Units are ordered by size, so columns are paired by their distance."""
    gaps = np.abs(found[:, :, None] - expected[:, None, :]).max(axis=0)
    return gaps.min(axis=0).max() < tolerance


@pytest.mark.parametrize("discovery", [SVD(3), Decomposition(PCA(3))])
def test_svd_is_pca_with_the_long_tail_upward(discovery):
    scores = find_units(-ROWS, discovery).transform(-ROWS)
    assert same_columns(np.abs(scores), np.abs(PCA(3).fit_transform(ROWS)), 1e-3)
    assert ((scores**3).mean(axis=0) > 0).all()


def test_svd_of_a_wide_layer_is_pca_too():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 3)) * [3, 2, 1] @ rng.normal(size=(3, 600)) + rng.normal(size=(300, 600))
    scores = find_units(rows, SVD(3, graph=False)).transform(rows)
    expected = PCA(3, svd_solver="full").fit_transform(rows)
    np.testing.assert_allclose(np.sort(abs(scores), 1), np.sort(abs(expected), 1), atol=0.01)


@pytest.mark.parametrize("estimator", [NMF(3, max_iter=2000), FastICA(3)])
def test_factorisations_recover_sources_and_their_neurons(estimator):
    units = find_units(np.c_[ROWS, np.zeros(1500)], Decomposition(estimator))
    assert unit_stability(SOURCES, units.transform(np.c_[ROWS, np.zeros(1500)])).min() > 0.99
    assert adjusted_rand_score(np.arange(12) // 4, units.membership[:12]) == 1 and units.membership[12] == -1
    assert not hasattr(estimator, "components_")


def test_kmeans_scores_are_its_negative_distances():
    units = find_units(ROWS, Decomposition(KMeans(4, n_init=10, tol=0)))
    assert same_columns(
        -units.transform(ROWS), KMeans(4, n_init=10, tol=0, random_state=0).fit_transform(ROWS), 0.2
    )


def test_nonnegative_codes_are_the_least_squares_ones():
    generator = torch.Generator().manual_seed(0)
    parts, rows = torch.rand(6, 30, generator=generator) ** 4, torch.randn(20, 30, generator=generator)
    expected = [nnls(parts.T.numpy(), row.clamp(min=0).numpy())[0] for row in rows]
    assert np.allclose(Scorer(parts, torch.zeros(6), link="nonnegative")(rows), expected, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"compress": True}, {"unit_rows": True}, {"link": "distance"}, {"link": "nonnegative"}]
)
def test_a_score_depends_on_its_row_alone_and_has_a_true_gradient(options):
    generator = torch.Generator().manual_seed(0)
    scorer = Scorer(torch.rand(2, 5, generator=generator), torch.zeros(2), **options)
    rows = torch.randn(3, 5, generator=generator, dtype=torch.float64, requires_grad=True)
    assert torch.allclose(scorer(rows)[1], scorer(rows[1:2])[0])
    assert torch.autograd.gradcheck(scorer, rows)
    silent = torch.zeros(1, 5, requires_grad=True)
    assert torch.autograd.grad(scorer(silent).sum(), silent)[0].isfinite().all()


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="no 13 directions"):
        find_units(ROWS, SVD(13))
    with pytest.raises(TypeError, match="such as NMF"):
        Decomposition(NMF)
    with pytest.raises(TypeError, match="linear transform"):
        find_units(ROWS[:100], Decomposition(KernelPCA(2, kernel="rbf")))
