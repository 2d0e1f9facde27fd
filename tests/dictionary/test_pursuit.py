"""The coder of learned latents, against plain least squares, SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from sklearn.linear_model import orthogonal_mp

from netinterp_captum.base.tensors import unit_length
from netinterp_captum.dictionary.offsets import Offsets
from netinterp_captum.dictionary.pursuit import DAMPING, MIN_GAIN, PursuitCoder, pursuit_in_torch
from netinterp_captum.graph import _solver

SHAPES = [(24, 40, 0), (24, 40, 1), (150, 20, 0), (1, 5, 0)]


def compiled_pursuit(gram, projections, n_active, n_threads):
    options = {"min_gain": MIN_GAIN, "damping": DAMPING, "n_threads": n_threads}
    return _solver.pursue(gram, projections, max_active=n_active, **options)


def problem(n_latents, width, likeness=0.0, n_planted=3, noise=0.1, n_rows=40):
    """Directions of length 1, the planted codes, and the rows."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(n_latents, width)) + likeness * rng.normal(size=width)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    fires = rng.random((n_rows, n_latents)).argsort(1) < n_planted
    codes = fires * (1 + rng.exponential(size=fires.shape))
    return directions, codes, codes @ directions + noise * rng.normal(size=(n_rows, width))


def coder_of(directions, n_active, emphasis=None, neurons=None):
    width = directions.shape[1]
    emphasis = torch.zeros(0, width) if emphasis is None else torch.tensor(emphasis)
    offsets = Offsets.single(torch.zeros(width))
    return PursuitCoder(torch.tensor(directions).float(), offsets, emphasis, 1e-6, n_active, neurons)


def dense_codes(coder, rows):
    codes = coder.encode(torch.as_tensor(rows).float())
    return torch.zeros(len(rows), coder.n_latents).scatter_add(1, codes.indices, codes.values)


def plain_pursuit(directions, row, n_active):
    """The rule of csrc/coder.hpp, with a fresh least-squares solve at every step."""
    chosen = []
    while len(chosen) < n_active:
        outside = np.eye(len(row)) - np.linalg.pinv(directions[chosen]) @ directions[chosen]
        products, lengths = directions @ outside @ row, np.square(directions @ outside).sum(1)
        gains = np.where((products > 0) & (lengths > 1e-3), products**2 / (lengths + DAMPING + 1e-3), 0)
        if gains.max() <= MIN_GAIN:
            break
        chosen.append(int(gains.argmax()))
    return chosen + [-1] * (n_active - len(chosen))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_compiled_and_the_torch_pursuit_choose_as_plain_least_squares_does(shape):
    directions, _, rows = problem(*shape)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    gram, projections = directions @ directions.T, rows @ directions.T
    expected = [plain_pursuit(directions, row, 9) for row in rows]
    assert compiled_pursuit(gram, projections, 9, 2).tolist() == expected
    assert (
        pursuit_in_torch(torch.tensor(gram).float(), torch.tensor(projections).float(), 9).tolist()
        == expected
    )


def test_planted_codes_are_recovered_as_by_scikit_learn():
    directions, codes, rows = problem(300, 200, noise=0)
    np.testing.assert_allclose(orthogonal_mp(directions.T, rows.T, n_nonzero_coefs=3).T, codes, atol=1e-6)
    np.testing.assert_allclose(dense_codes(coder_of(directions, 16), rows), codes, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("n_axes", [0, 2])
def test_the_values_are_scipy_s_on_the_latents_that_fire(shape, n_axes):
    directions, _, rows = problem(*shape)
    emphasis = np.random.default_rng(1).normal(size=(n_axes, directions.shape[1]))
    metric = np.concatenate([np.eye(directions.shape[1]), emphasis])
    for row, codes in zip(rows, dense_codes(coder_of(directions, 8, emphasis), rows).numpy(), strict=True):
        assert codes.min() >= 0 and 0 < np.count_nonzero(codes) <= 8
        expected = nnls(metric @ directions[codes > 0].T, metric @ row)[0]
        np.testing.assert_allclose(codes[codes > 0], expected, atol=5e-3)


def test_neurons_as_latents_hold_the_largest_activations():
    rows = torch.tensor([[0.0, 5.0, 1.0, 3.0, 0.0], [0.0, 0.0, 0.0, 0.0, 2.0]])
    codes = dense_codes(coder_of(np.eye(5)[4:], 2, neurons=torch.tensor([1, 2, 3])), rows)
    torch.testing.assert_close(codes, torch.tensor([[0.0, 5.0, 0.0, 3.0], [2.0, 0.0, 0.0, 0.0]]))


def test_a_sparse_row_has_the_codes_that_it_has_among_dense_ones():
    generator = torch.Generator().manual_seed(0)
    directions, dense = torch.randn(2, 30, 50, generator=generator)
    sparse = (dense[:5] - 1.3).relu() * torch.arange(5)[:, None]
    coder = coder_of(unit_length(directions).numpy(), 6, neurons=torch.arange(50))
    alone, among = (dense_codes(coder, rows) for rows in (sparse, torch.cat([sparse, dense])))
    np.testing.assert_allclose(alone, among[:5], atol=1e-4)


def test_twin_directions_change_no_reconstruction():
    directions, _, rows = problem(24, 40)
    twins = np.concatenate([directions, directions[:5]])
    # The least gain depends on the number of latents.
    padded = np.concatenate([directions, 0 * directions[:5]])
    rebuilt = [dense_codes(coder_of(some, 6), rows).numpy() @ some for some in (padded, twins)]
    np.testing.assert_allclose(*rebuilt, atol=1e-4)


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**20])
def test_codes_grow_in_step_with_the_row(scale):
    directions, _, rows = problem(24, 40)
    coder = coder_of(directions, 6)
    torch.testing.assert_close(dense_codes(coder, scale * rows) / scale, dense_codes(coder, rows))


def test_the_gradient_is_the_finite_difference():
    directions, _, rows = problem(24, 40, n_rows=5)
    coder = coder_of(directions, 3, 0.2 * np.random.default_rng(1).normal(size=(2, 40)))
    rows = torch.tensor(rows).float()
    step = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
    codes, slope = torch.autograd.functional.jvp(lambda x: dense_codes(coder, x), rows, step)
    ahead, behind = (dense_codes(coder, rows + size * step) for size in (2e-3, -2e-3))
    torch.testing.assert_close(codes, dense_codes(coder, rows))
    torch.testing.assert_close(slope, (ahead - behind) / 4e-3, atol=2e-3, rtol=2e-3)


def test_threads_change_nothing_and_nan_stays_in_its_row():
    directions, _, rows = problem(24, 40, n_rows=700)
    gram, projections = directions @ directions.T, rows @ directions.T
    clean = compiled_pursuit(gram, projections, 10, 1)
    projections[7] = np.nan
    spoiled = compiled_pursuit(gram, projections, 10, 4)
    assert np.flatnonzero((clean != spoiled).any(1)).tolist() == [7]
