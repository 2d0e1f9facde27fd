"""Large products and buffers, by the quickest route that PyTorch offers on a CPU."""

import mmap

import torch
from torch import Tensor
from torch.nn import functional

LARGE = 2**27  # multiplications


def inner(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``.

    A large float32 product on a CPU is run as a 1 by 1 convolution. That goes to oneDNN, which uses AVX-512
    wherever there is one; PyTorch's matrix product goes to MKL, which is half as fast on AMD's processors.
    """
    if not left.is_cpu or left.dtype != torch.float32 or left.numel() * len(right) < LARGE:
        return left @ right.T
    image = left.contiguous()[None, :, None].permute(0, 3, 1, 2)
    return functional.conv2d(image, right.contiguous()[:, :, None, None])[0, :, :, 0].T


def returnable_zeros(n_rows: int, n_columns: int, like: Tensor) -> Tensor:
    """``like.new_zeros``. On a CPU its memory goes back to the system when it is dropped; ``malloc`` may keep it."""
    if not like.is_cpu:
        return like.new_zeros((n_rows, n_columns))
    pages = mmap.mmap(-1, n_rows * n_columns * like.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(n_rows, n_columns)
