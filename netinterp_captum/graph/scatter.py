"""How ``Moments`` stores its sums of products: one float64 triangle, or a float32 correlation in its place."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from .dense import returnable_zeros

_STRIP = 256  # rows that are stored and multiplied together


def _slices(k: int) -> tuple[slice, slice]:
    """The rows and the columns that strip ``k`` holds."""
    return slice(k * _STRIP, (k + 1) * _STRIP), slice(k * _STRIP, None)


def _inverse_roots(squares: Tensor) -> Tensor:
    return torch.where(squares > 0, squares.rsqrt(), 0.0)


def _write(matrix: np.ndarray, k: int, strip: Tensor, scale: Tensor) -> None:
    down, across = _slices(k)
    torch.from_numpy(matrix)[down, across] = (strip * scale[across]).mul_(scale[down, None])


def _mirror(matrix: np.ndarray) -> np.ndarray:
    """Copy the upper triangle to the lower one."""
    target = torch.from_numpy(matrix)
    for start in range(0, len(matrix), _STRIP):
        down, below = slice(start, start + _STRIP), slice(start + _STRIP, None)
        corner = target[down, down]
        corner.copy_(corner.triu() + corner.triu(1).T)
        target[below, down] = target[down, below].contiguous().T
    return matrix


def _as_correlation(upper: np.ndarray) -> np.ndarray:
    np.fill_diagonal(_mirror(upper), 1)
    return upper.clip(-1, 1, out=upper)


class Scatter:
    """A symmetric matrix, at first zero, as wide as the float64 vector ``like`` and on its device."""

    def __init__(self, like: Tensor) -> None:
        self._width = len(like)
        # A strip is None once it has gone into the correlation, so an interruption halfway loses nothing.
        self._strips: list[Tensor | None] = [
            returnable_zeros(min(_STRIP, n), n, like) for n in range(len(like), 0, -_STRIP)
        ]
        self._condensed: tuple[np.ndarray, Tensor] | None = None  # the correlation and the diagonal
        self._complete = False  # whether that correlation is whole

    def strips(self) -> Iterator[Tensor]:
        """The upper triangle in strips of rows, for reading."""
        for k, strip in enumerate(self._strips):
            yield self._restored(k) if strip is None else strip

    def spans(self) -> Iterator[tuple[Tensor, slice, slice]]:
        """Each strip, for adding to, with the rows and the columns that it holds."""
        strips = list(self.strips())
        self._strips, self._condensed, self._complete = [*strips], None, False
        return ((strip, *_slices(k)) for k, strip in enumerate(strips))

    def move(self, device: torch.device) -> None:
        self._strips = [strip.to(device) for strip, _, _ in self.spans()]

    def diagonal(self) -> Tensor:
        if self._condensed:
            return self._condensed[1]
        return torch.cat([strip.diagonal() for strip in self.strips()])

    def scaled(self, scale: Tensor, dtype: DTypeLike) -> np.ndarray:
        """The whole matrix ``scale[i] * scatter[i, j] * scale[j]``, exactly symmetric."""
        return _mirror(self._upper(scale, dtype))

    def correlation(self, dtype: DTypeLike, copy: bool) -> np.ndarray:
        if self._condensed and self._complete:
            return self._condensed[0].astype(dtype, copy=copy)
        return _as_correlation(self._upper(_inverse_roots(self.diagonal()), dtype))

    def condense(self) -> None:
        """The matrix takes no memory until it is written, and it grows no faster than the strips are dropped."""
        if self._complete:
            return
        self._condensed = self._condensed or (np.empty((self._width,) * 2, np.float32), self.diagonal())
        matrix, scale = self._condensed[0], _inverse_roots(self._condensed[1])
        for k, strip in enumerate(self._strips):
            if strip is not None:
                _write(matrix, k, strip, scale)
                self._strips[k] = None
        _as_correlation(matrix)
        self._complete = True

    def _upper(self, scale: Tensor, dtype: DTypeLike) -> np.ndarray:
        matrix = np.empty((self._width, self._width), dtype)
        for k, strip in enumerate(self.strips()):
            _write(matrix, k, strip, scale)
        return matrix

    def _restored(self, k: int) -> Tensor:
        assert self._condensed
        (matrix, squares), (down, across) = self._condensed, _slices(k)
        strip = torch.from_numpy(matrix[down, across]).to(squares) * squares[across].sqrt()
        strip *= squares[down, None].sqrt()
        strip.diagonal().copy_(squares[down])
        return strip
