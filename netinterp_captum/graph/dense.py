"""Large products and buffers, by the quickest route that PyTorch offers on a CPU."""

import mmap

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

LARGE = 2**27  # multiplications
SPARSE_SHARE, N_SAMPLED = (
    0.15,
    16,
)  # With fewer of their values non-zero, rows multiply faster as sparse ones.


def inner(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``.

    A large float32 product on a CPU is run as a 1 by 1 convolution. That goes to oneDNN, which uses AVX-512
    wherever there is one; PyTorch's matrix product goes to MKL, which is half as fast on AMD's processors.
    """
    if not left.is_cpu or left.dtype != torch.float32 or left.numel() * len(right) < LARGE:
        return left @ right.T
    image = left.contiguous()[None, :, None].permute(0, 3, 1, 2)
    return functional.conv2d(image, right.contiguous()[:, :, None, None])[0, :, :, 0].T


def is_sparse(rows: Tensor) -> bool:
    """Whether :func:`sparse_product` would beat the dense one, going by a few of the rows."""
    sample = rows[:: 1 + len(rows) // N_SAMPLED]
    return rows.is_cpu and bool(sample.count_nonzero() < SPARSE_SHARE * sample.numel())


def sparse_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix`` on a CPU, from the values of ``rows`` that are not zero. It has no gradient."""
    values, width = rows.detach().numpy().ravel(), rows.shape[1]
    cells = np.flatnonzero(values != 0)
    starts = cells.searchsorted(width * np.arange(len(rows)))
    columns, offsets, weights = map(torch.from_numpy, (cells % width, starts, values[cells]))
    return functional.embedding_bag(columns, matrix, offsets, per_sample_weights=weights, mode="sum")


def returnable_zeros(n_rows: int, n_columns: int, like: Tensor) -> Tensor:
    """``like.new_zeros``. On a CPU its memory goes back to the system when it is dropped; ``malloc`` may keep it."""
    if not like.is_cpu:
        return like.new_zeros((n_rows, n_columns))
    pages = mmap.mmap(-1, n_rows * n_columns * like.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(n_rows, n_columns)
