"""How a model's outputs come about: whether one is a probability, and whether one is only a step to another.

The values cannot tell, since a logit may lie between 0 and 1 too. So a pass is watched, and each tensor's possible
range is carried through the operations by interval arithmetic. That needs no autograd, so frozen models count too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..base.failures import call_model
from .selection import candidates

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
    *("sigmoid", "special_expit", "hardsigmoid", "log_sigmoid", "special_ndtr", "tanh", "erf", "exp", "relu"),
    *(
        "hardtanh",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
        "reciprocal",
        "neg",
        "add",
        "sub",
        "rsub",
        "mul",
    ),
    *("div", "rdiv", "truediv", "rtruediv"),
}
RANGE_KEEPING = {
    *(
        "view",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "getitem",
        "select",
        "unbind",
        "split",
        "chunk",
        "t",
    ),
    *(
        "transpose",
        "permute",
        "contiguous",
        "clone",
        "detach",
        "to",
        "cpu",
        "float",
        "double",
        "half",
        "dropout",
    ),
    *("cat", "concat", "stack", "mean", "max", "amax", "min", "amin", "interpolate"),
}
# Probabilities that come from these compete with each other: cat([1 - p, p]) holds two classes, not two labels.
COMPETING = {"softmax", "log_softmax", "rsub"}


@dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """The operation that made a tensor.

    Attributes:
        sources: The origins of the operation's inputs.
        bounds: The least and the most that the tensor can hold on any input, or None if that is not known.
        competes: Whether its values are, or come from, shares of one whole.
    """

    name: str = ""
    sources: tuple["Origin", ...] = ()
    bounds: Range | None = None
    competes: bool = False

    @property
    def is_probability(self) -> bool:
        return self.bounds is not None and 0 <= self.bounds[0] <= 0.5 < self.bounds[1] <= 1 + 1e-6

    @property
    def is_signed(self) -> bool:
        return self.bounds is not None and self.bounds[0] < 0 < self.bounds[1]

    def reads(self, other: "Origin") -> bool:
        """Whether this tensor is computed from the other, by way of a layer with weights."""
        waiting = [(self, False)]
        seen: set[tuple[Origin, bool]] = set()
        while waiting:
            origin, is_behind_weights = waiting.pop()
            steps = {(source, is_behind_weights or origin.name in WEIGHTED) for source in origin.sources}
            waiting.extend(steps - seen)
            seen |= steps
        return (other, True) in seen


def _monotonic_bounds(
    func: Callable[..., Any], args: Any, kwargs: Any, sources: tuple[Origin, ...]
) -> Range | None:
    """The operation's extremes over its inputs' extremes. 0 is tried too, where a division has its pole."""
    ranges = [source.bounds or (-HUGE, HUGE) for source in sources]
    points = [
        torch.tensor([low, min(max(0, low), high), high], device="cpu").double() for low, high in ranges
    ]
    grids = iter(torch.meshgrid(*points, indexing="ij"))
    results = func(*(next(grids).clone() if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
    low, high = (float(bound.clamp(-HUGE, HUGE)) for bound in (results.min(), results.max()))
    is_squashed = -1 <= low <= high <= 1
    return (low, high) if is_squashed or (low <= high and all(source.bounds for source in sources)) else None


class OriginTracer(TorchFunctionMode):
    """Run the model inside it, and then ask for the origins of the outputs."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakTensorKeyDictionary()

    def origin(self, tensor: Tensor) -> Origin:
        return self._origins.get(tensor) or Origin()

    def _source(self, tensor: Tensor) -> Origin:
        if isinstance(tensor, nn.Parameter) and tensor.numel() == 1 and not tensor.is_meta:  # A temperature.
            return Origin(bounds=(tensor.item(), tensor.item()))
        return self.origin(tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        sources = tuple(
            self._source(tensor) for _, tensor in candidates((args, kwargs)) if torch.is_tensor(tensor)
        )
        result = call_model(func, *args, **kwargs)
        outputs = [tensor for _, tensor in candidates(result) if torch.is_tensor(tensor)]
        if not (sources and outputs):
            return result
        bounds = FIXED_RANGES.get(name)
        known = [source.bounds for source in sources if source.bounds]
        if name in RANGE_KEEPING and len(known) == len(sources):
            bounds = min(low for low, _ in known), max(high for _, high in known)
        elif name in MONOTONIC:
            positional = [arg for arg in args if torch.is_tensor(arg)]
            if len(positional) == len(sources) and not any(map(torch.is_tensor, kwargs.values())):
                bounds = _monotonic_bounds(func, args, kwargs, sources)
        competes = name in COMPETING or (
            name not in WEIGHTED and any(source.competes and source.bounds for source in sources)
        )
        for tensor in outputs:
            self._origins[tensor] = Origin(name, sources, bounds, competes)
        return result


@torch.no_grad()
def origin_of(compute: Callable[[], Tensor]) -> Origin:
    with OriginTracer() as tracer:
        tensor = compute()
    return tracer.origin(tensor)
