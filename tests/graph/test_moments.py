import numpy as np
import pytest
import torch

from netinterp_captum.graph import MAX_NEURONS, Moments, require_width, scatter


def sample(n=500, p=300):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) + rng.normal(size=p)


def streamed(rows, size):
    moments = Moments()
    for start in range(0, len(rows), size):
        moments.update(rows[start : start + size])
    return moments


def assert_describes(moments, rows, tol):
    rows = torch.as_tensor(rows).detach().cpu().double().numpy()
    std = rows.std(0)
    assert (moments.count, moments.n_neurons) == rows.shape
    np.testing.assert_allclose(moments.mean / std, rows.mean(0) / std, atol=tol, rtol=1e-12)
    np.testing.assert_allclose(moments.std, std, rtol=tol)
    np.testing.assert_allclose(moments.correlation(np.float64), np.corrcoef(rows.T), atol=tol)
    np.testing.assert_allclose(moments.covariance() / np.outer(std, std), np.corrcoef(rows.T), atol=2 * tol)


@pytest.mark.parametrize("size", [7, 1000, 9000])
@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 2e-6), (np.float64, 1e-12)])
def test_matches_numpy_in_any_batches(size, dtype, tol):
    rows = sample(9000).astype(dtype)
    moments = streamed(rows, size)
    assert_describes(moments, rows, tol)
    matrix = moments.correlation()
    assert matrix.dtype == np.float32
    np.testing.assert_array_equal(matrix, matrix.T)


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: (rows + 1e6).float(),
        lambda rows: rows + 1e9,
        lambda rows: (rows * 1e25).float(),
        lambda rows: (rows * 1e-25).float(),
        lambda rows: (rows * 5000).half(),
        lambda rows: rows.bfloat16(),
        lambda rows: (rows * 9).long(),
        lambda rows: (rows + torch.arange(len(rows))[:, None]).float().requires_grad_(),
    ],
)
def test_keeps_its_precision(convert):
    rows = convert(torch.from_numpy(sample(5000, 20)))
    assert_describes(streamed(rows, 64), rows, 2e-6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ignores_autocast_and_reduced_precision(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    rows = torch.from_numpy(sample()).float().to(device)
    with torch.autocast(device):
        assert_describes(Moments().update(rows), rows, 2e-6)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        assert_describes(Moments().update(rows), rows, 2e-6)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_resumes_on_a_gpu_and_never_waits_for_it():
    rows = torch.from_numpy(sample(9000)).float().cuda()
    moments = Moments.from_state(Moments().update(rows[:10]).state()).update(rows[10:20])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in rows[20:].split(100):
            moments.update(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_describes(moments, rows, 2e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dead_constant_and_duplicate_neurons(dtype):
    rows = sample(5000, 5).astype(dtype)
    rows[:, 0], rows[:, 1], rows[:, 2] = 0, 1234.567, rows[:, 3]
    matrix = streamed(rows[:4500], 33).merge(streamed(rows[4500:], 33)).correlation()
    np.testing.assert_array_equal(matrix[:2], np.eye(5)[:2])
    assert 1 - 1e-6 <= matrix[2, 3] <= 1
    np.testing.assert_array_equal(Moments().update(rows[:1]).correlation(), np.eye(5))


def test_merging_saving_and_reading_midway_lose_nothing():
    rows = sample()
    first, second = Moments().update(rows[:100]), Moments().update(rows[100:300]).update(rows[:0])
    saved, empty = first.state(), Moments.from_state(Moments().state())
    first.update(rows[:50] + 9).state()
    total = empty.merge(Moments.from_state(saved)).merge(Moments().update(rows[:0])).merge(second)
    assert_describes(total, rows[:300], 1e-12)
    assert_describes(total.update(rows[300:]), rows, 1e-12)
    assert_describes(second, rows[100:300], 1e-12)
    assert_describes(second.merge(second), np.tile(rows[100:300], (2, 1)), 1e-12)


def test_leaves_the_rows_alone_and_takes_any_layout():
    rows = sample(50, 4)
    moments = Moments().update(rows)
    np.testing.assert_array_equal(rows, sample(50, 4))
    rows[:] = 0
    frozen = sample(50, 4)[::-1]
    frozen.flags.writeable = False
    assert_describes(moments.update(frozen), np.tile(sample(50, 4), (2, 1)), 1e-12)


def test_bad_rows():
    with pytest.raises(ValueError, match="No rows"):
        Moments().update(np.zeros((0, 3))).correlation()
    with pytest.raises(ValueError, match=r"\(rows, neurons\)"):
        Moments().update(np.zeros(3))
    with pytest.raises(ValueError, match="4 neurons, but earlier rows had 3"):
        Moments().update(np.eye(3)).update(np.eye(4))
    for bad in (np.nan, np.inf):
        with pytest.raises(ValueError, match=r"1 of 3 neurons \(the first is 1\) had NaN or infinite"):
            Moments().update(np.diag([1, bad, 1])).correlation()
    with pytest.raises(ValueError, match="not the result of"):
        Moments.from_state(Moments().update(np.eye(3)).state() | {"mean": np.zeros(4)})


def test_too_wide_a_layer_is_refused_with_its_memory():
    require_width(MAX_NEURONS)
    with pytest.raises(ValueError, match=r"131,072 neurons would need about 128\.0 GiB"):
        Moments().update(torch.zeros(1, 2**17))


@pytest.mark.parametrize("interrupted", [False, True])
def test_condensed_moments_keep_their_statistics_and_take_more_rows(monkeypatch, interrupted):
    monkeypatch.setattr("netinterp_captum.graph.moments._WIDE", 0)
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(300, 600)) + rng.normal(size=(300, 1))) * 10 ** rng.uniform(-3, 3, 600)
    rows[:, 5] = 2
    moments = Moments().update(rows[:200])
    correlation, std = moments.correlation(), moments.std
    if interrupted:
        write = scatter._write
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(scatter, "_write", lambda matrix, k, *rest: 1 / (1 - k) and write(matrix, k, *rest))
            moments.condense()
        np.testing.assert_allclose(moments.correlation(), correlation, atol=1e-7)
    kept = moments.condense().correlation(copy=False)
    assert kept is moments.condense().correlation(copy=False) and kept is not moments.correlation()
    np.testing.assert_array_equal(kept, correlation)
    np.testing.assert_array_equal(moments.std, std)
    scale = np.outer(std, std) + 1e-300
    for total in (Moments.from_state(moments.state()), Moments().merge(moments), moments):
        covariance = total.update(rows[200:]).covariance()
        np.testing.assert_allclose(covariance / scale, np.cov(rows.T, bias=True) / scale, atol=1e-7)
