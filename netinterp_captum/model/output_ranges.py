"""How a model's outputs come about: whether one is a probability, and whether one is only a step to another.

The values cannot tell, since a logit may lie between 0 and 1 too. So a pass is traced, and each tensor's possible
range is carried through the operations by interval arithmetic. That needs no autograd, so frozen models count too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .hooks import OperationHook
from .outputs import float_tensors

Range = tuple[float, float]

HUGE = 1e4  # Stands for infinity, whose arithmetic gives NaN.
WEIGHTED = {"linear", "bilinear", "addmm", "conv1d", "conv2d", "conv3d", "conv_transpose2d"}
FIXED_RANGES: dict[str, Range] = {
    **dict.fromkeys((*WEIGHTED, "batch_norm", "layer_norm"), (-HUGE, HUGE)),
    "cosine_similarity": (-1, 1),
    "softmax": (0, 1),
    "log_softmax": (-HUGE, 0),
}
MONOTONIC = {
    "sigmoid", "special_expit", "hardsigmoid", "log_sigmoid", "special_ndtr", "tanh", "erf", "exp", "relu",
    "hardtanh", "clamp", "clip", "clamp_min", "clamp_max", "reciprocal", "neg", "add", "sub", "rsub", "mul",
    "div", "rdiv", "truediv", "rtruediv",
}  # fmt: skip
RANGE_KEEPING = {
    "view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem", "select", "unbind", "split", "chunk", "t",
    "transpose", "permute", "contiguous", "clone", "detach", "to", "cpu", "float", "double", "half", "dropout",
    "cat", "concat", "stack", "mean", "max", "amax", "min", "amin", "interpolate",
}  # fmt: skip
# Probabilities that come from these compete with each other: cat([1 - p, p]) holds two classes, not two labels.
COMPETING = {"softmax", "log_softmax", "rsub"}


@dataclass(frozen=True, eq=False, repr=False)
class TracedOperation:
    """The operation that made a tensor.

    Attributes:
        sources: The operations that made its inputs.
        bounds: The least and the most that the tensor can hold on any input, or None if that is not known.
        competes: Whether its values are, or come from, shares of one whole.
    """

    name: str = ""
    sources: tuple["TracedOperation", ...] = ()
    bounds: Range | None = None
    competes: bool = False

    @property
    def is_probability(self) -> bool:
        return self.bounds is not None and 0 <= self.bounds[0] <= 0.5 < self.bounds[1] <= 1 + 1e-6

    @property
    def is_signed(self) -> bool:
        return self.bounds is not None and self.bounds[0] < 0 < self.bounds[1]

    def reads(self, other: "TracedOperation") -> bool:
        """Whether this tensor is computed from the other, by way of a layer with weights."""
        waiting = [(self, False)]
        seen: set[tuple[TracedOperation, bool]] = set()
        while waiting:
            operation, is_behind_weights = waiting.pop()
            steps = {
                (source, is_behind_weights or operation.name in WEIGHTED) for source in operation.sources
            }
            waiting.extend(steps - seen)
            seen |= steps
        return (other, True) in seen


def _monotonic_bounds(func: Any, args: Any, kwargs: Any, bounds: list[Range | None]) -> Range | None:
    """The operation's extremes over its inputs' extremes. 0 is tried too, where a division has its pole."""
    if sum(map(torch.is_tensor, args)) != len(bounds) or any(map(torch.is_tensor, kwargs.values())):
        return None
    ranges = [known or (-HUGE, HUGE) for known in bounds]
    points = [[low, min(max(0, low), high), high] for low, high in ranges]
    grids = iter(torch.meshgrid(*torch.tensor(points, dtype=torch.float64, device="cpu"), indexing="ij"))
    results = func(*(next(grids).clone() if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
    low, high = (float(bound.clamp(-HUGE, HUGE)) for bound in (results.min(), results.max()))
    is_squashed = -1 <= low <= high <= 1
    return (low, high) if is_squashed or (low <= high and all(bounds)) else None


@contextmanager
def trace_operations() -> Iterator[Callable[[Tensor], TracedOperation]]:
    """Yields a function from a tensor that is made in the block to the operation that made it."""
    operations = WeakTensorKeyDictionary()

    def operation_of(tensor: Tensor) -> TracedOperation:
        if isinstance(tensor, nn.Parameter) and tensor.numel() == 1 and not tensor.is_meta:  # A temperature.
            return TracedOperation(bounds=(tensor.item(), tensor.item()))
        return operations.get(tensor) or TracedOperation()

    def follow(func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(func, "__name__", "").strip("_")
        sources, outputs = tuple(map(operation_of, float_tensors((args, kwargs)))), float_tensors(result)
        if not (sources and outputs):
            return
        bounds = FIXED_RANGES.get(name)
        known = [source.bounds for source in sources if source.bounds]
        if name in RANGE_KEEPING and len(known) == len(sources):
            bounds = min(low for low, _ in known), max(high for _, high in known)
        elif name in MONOTONIC:
            bounds = _monotonic_bounds(func, args, kwargs, [source.bounds for source in sources])
        reads_shares = name not in WEIGHTED and any(source.competes and source.bounds for source in sources)
        for output in outputs:
            operations[output] = TracedOperation(name, sources, bounds, name in COMPETING or reads_shares)

    with OperationHook(follow):
        yield operation_of


@torch.no_grad()
def trace_output(compute: Callable[[], Tensor]) -> TracedOperation:
    """The operation that makes what ``compute`` returns."""
    with trace_operations() as operation_of:
        output = compute()
    return operation_of(output)
