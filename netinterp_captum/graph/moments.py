"""The mean and covariance of a stream of rows, in memory that does not grow with the stream."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import DTypeLike

from ..base.sampling import empty_rows
from ..base.tensors import in_full_precision, precise_device
from .dense import inner
from .scatter import Scatter

MAX_NEURONS = 32_768
_WIDE = 4096  # neurons; up to here, condensing would save 64 MiB at most
_BUFFER_ROWS = 4000  # not a power of two, whose strides would collide in the cache
_BUFFER_BYTES = 2**27


def require_width(n_neurons: int) -> None:
    """Refuse a layer wider than ``MAX_NEURONS``, before anything is allocated for it."""
    if n_neurons > MAX_NEURONS:
        # One float64 triangle and one float32 correlation matrix.
        gib = 8 * int(n_neurons) ** 2 / 2**30
        raise ValueError(
            f"{n_neurons:,} neurons would need about {gib:,.1f} GiB for their covariance, and the limit is "
            f"{MAX_NEURONS:,} neurons. Choose a narrower layer, or check which axis holds the neurons."
        )


def _float32_is_reduced(device: torch.device) -> bool:
    """Whether the user lets float32 products run in TF32 or bfloat16 on this device."""
    if device.type not in ("cpu", "cuda"):
        return False
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    kinds = ("matmul",) if device.type == "cuda" else ("matmul", "conv")
    default = torch.get_float32_matmul_precision  # PyTorch has a setting for each backend from 2.9 on.
    precisions = {
        getattr(getattr(backend, kind, None), "fp32_precision", None) or default() for kind in kinds
    }
    return not precisions <= {"none", "ieee", "highest"}


def _as_rows(rows: np.ndarray | torch.Tensor) -> torch.Tensor:
    if not isinstance(rows, torch.Tensor):
        # PyTorch wraps neither read-only nor reversed arrays.
        rows = torch.from_numpy(np.require(rows, requirements=("C", "W")))
    if rows.ndim != 2 or rows.shape[1] == 0 or rows.is_complex():
        raise ValueError(
            f"Expected real numbers of shape (rows, neurons), got {rows.dtype} of shape {tuple(rows.shape)}."
        )
    return rows


class Moments:
    """Streaming first and second moments of rows of shape ``(rows, neurons)``.

    Batches are gathered on their own device, centred, and multiplied in float32 (float64 rows stay
    float64). The products are summed in float64, for one triangle only. Nothing waits for the device
    until a statistic is read, so that is also when NaN or infinite rows are reported.

    >>> moments = Moments()
    >>> for batch in np.random.default_rng(0).normal(size=(10, 100, 4)):
    ...     _ = moments.update(batch)
    >>> moments.count, moments.correlation().shape
    (1000, (4, 4))
    """

    def __init__(self) -> None:
        self._mean = torch.zeros(0, dtype=torch.float64)
        self._scatter = Scatter(self._mean)
        self._summed = 0
        self._buffer: torch.Tensor | None = None
        self._origin = self._mean  # subtracted from the rows in the buffer
        self._buffered = 0

    @property
    def count(self) -> int:
        """The number of rows seen."""
        return self._summed + self._buffered

    @property
    def n_neurons(self) -> int:
        """The width of the rows; 0 before the first batch."""
        return len(self._mean)

    @property
    def mean(self) -> np.ndarray:
        """Each neuron's mean, float64 ``(neurons,)``."""
        self._settle()
        return self._mean.cpu().numpy().copy()

    @property
    def std(self) -> np.ndarray:
        """Each neuron's standard deviation (divided by ``count``), float64 ``(neurons,)``."""
        self._settle()
        return (self._scatter.diagonal() / self.count).sqrt().cpu().numpy()

    @torch.inference_mode()
    def update(self, rows: np.ndarray | torch.Tensor) -> Moments:
        """Add a batch ``(rows, neurons)`` of any float type. Returns self."""
        rows = _as_rows(rows)
        self._adopt(rows.shape[1], precise_device(rows))
        dtype = torch.float32 if rows.is_floating_point() and rows.dtype != torch.float64 else torch.float64
        device = rows.device if dtype == torch.float32 else self._mean.device
        if self._buffer is None or (self._buffer.dtype, self._buffer.device) != (dtype, device):
            self._flush()
            capacity = min(_BUFFER_ROWS, _BUFFER_BYTES // (dtype.itemsize * self.n_neurons))
            self._buffer = empty_rows(self.n_neurons, torch.empty(0, capacity, dtype=dtype, device=device)).T
        while len(rows):
            free = self._buffer[self._buffered :][: len(rows)]
            free.copy_(rows[: len(free)])
            if not self._buffered:
                # Subtracting a real row, unlike a rounded mean, leaves a constant neuron exactly zero.
                self._origin = free[0].clone()
            free -= self._origin
            self._buffered += len(free)
            rows = rows[len(free) :]
            if self._buffered == len(self._buffer):
                self._flush()
        return self

    @torch.inference_mode()
    def merge(self, other: Moments) -> Moments:
        """Add all the rows that ``other`` has seen. Returns self."""
        if other.count:
            other._flush()
            self._adopt(other.n_neurons, other._mean.device)
            for (mine, _, _), theirs in zip(self._scatter.spans(), other._scatter.strips(), strict=True):
                mine += theirs.to(mine.device)
            self._pool(other._mean.to(self._mean.device), other._summed)
        return self

    def covariance(self) -> np.ndarray:
        """The covariance (divided by ``count``), float64 ``(neurons, neurons)``."""
        self._settle()
        return self._scatter.scaled(torch.full_like(self._mean, self.count**-0.5), np.float64)

    def correlation(self, dtype: DTypeLike = np.float32, *, copy: bool = True) -> np.ndarray:
        """The correlation ``(neurons, neurons)``. A constant neuron correlates with nothing but itself.

        Without ``copy`` it may be the array that ``condense`` keeps, which must not be changed.
        """
        self._settle()
        return self._scatter.correlation(dtype, copy)

    def condense(self) -> Moments:
        """Keep the float32 correlation in place of the float64 sums, so that the two are never held at once.

        ``correlation()``, ``mean`` and ``std`` stay as they are. The covariance is rounded to about seven digits,
        and more rows can still be added. Moments of up to 4,096 neurons are left alone. Returns self.
        """
        self._settle()
        if self.n_neurons > _WIDE:
            self._scatter.condense()
        return self

    @torch.inference_mode()
    def state(self) -> dict[str, np.ndarray]:
        """A copy of everything that ``from_state`` needs, as NumPy arrays."""
        self._flush()
        scatter = torch.cat([strip.flatten().cpu() for strip in self._scatter.strips()] or [self._mean])
        return {
            "count": np.array([self.count], dtype=np.int64),
            "mean": self._mean.cpu().numpy().copy(),
            "scatter": scatter.numpy(),
        }

    @classmethod
    @torch.inference_mode()
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Moments:
        """Rebuild moments from ``state()``. They move to the device of the next batch."""
        moments = cls()
        moments._adopt(len(state["mean"]), torch.device("cpu"))
        strips = [strip for strip, _, _ in moments._scatter.spans()]
        sizes = [strip.numel() for strip in strips]
        if state["scatter"].shape != (sum(sizes),):
            raise ValueError("The scatter does not fit the mean: this is not the result of Moments.state().")
        moments._summed = int(state["count"].item())
        moments._mean.numpy()[:] = state["mean"]
        for strip, end in zip(strips, np.cumsum(sizes), strict=True):
            strip.numpy().reshape(-1)[:] = state["scatter"][end - strip.numel() : end]
        return moments

    def _adopt(self, width: int, device: torch.device) -> None:
        """Take the width from the first batch, and leave the CPU with the first batch that does."""
        if not self.n_neurons:
            require_width(width)
            self._mean = torch.zeros(width, dtype=torch.float64, device=device)
            self._scatter = Scatter(self._mean)
        elif width != self.n_neurons:
            raise ValueError(f"These rows have {width} neurons, but earlier rows had {self.n_neurons}.")
        elif self._mean.device.type == "cpu" and device.type != "cpu":
            self._flush()
            self._buffer = None
            self._mean = self._mean.to(device)
            self._scatter.move(device)

    @torch.inference_mode()
    def _flush(self) -> None:
        if self._buffer is None or not self._buffered:
            return
        rows = self._buffer[: self._buffered]
        if _float32_is_reduced(rows.device):
            # The setting is global and the user's, so it is avoided and not changed.
            rows = self._precise(rows)
        offset = rows.mean(0)
        rows -= offset
        # Scaled to at most 1, so that squares neither overflow nor vanish in float32.
        scale = torch.maximum(rows.amax(0), -rows.amin(0)).clamp_(min=torch.finfo(torch.float32).tiny)
        rows /= scale
        scale, neurons = self._precise(scale), rows.T.contiguous()
        with in_full_precision(rows):
            for strip, down, across in self._scatter.spans():
                product = inner(neurons[across], neurons[down]).T.to(strip.device)
                strip.addcmul_(torch.empty_like(strip).copy_(product).mul_(scale[across]), scale[down, None])
        self._pool(self._precise(self._origin) + self._precise(offset), self._buffered)
        self._buffered = 0

    def _precise(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._mean.device).double()

    def _pool(self, mean: torch.Tensor, count: int) -> None:
        """Account for the gap between the means of two sets of rows whose scatters were just added."""
        gap, total = mean - self._mean, self._summed + count
        if self._summed:
            for strip, down, across in self._scatter.spans():
                strip.addr_(gap[down], gap[across], alpha=self._summed * count / total)
        self._mean = self._mean + gap * (count / total)
        self._summed = total

    def _settle(self) -> None:
        if not self.count:
            raise ValueError("No rows were given, so there are no moments. Check that the data is not empty.")
        self._flush()
        self._buffer = None
        broken = (~self._scatter.diagonal().isfinite()).nonzero().flatten().tolist()
        if broken:
            raise ValueError(
                f"{len(broken)} of {self.n_neurons} neurons (the first is {broken[0]}) had NaN or infinite "
                "activations. Check the inputs, or run a half-precision model in float32."
            )
