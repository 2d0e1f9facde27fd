"""Calling the user's model, and handing it back exactly as it was."""

import inspect
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.failures import Attempt, call_model
from ..base.threads import jointly, only_here, replaced
from ..data.batch import Batch
from .facts import ModelFacts
from .outputs import chosen_item, output_tensor
from .selection import swap

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(function, "forward", function)).parameters


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile`` and the parallel wrappers."""
    inner = module.module if isinstance(module, WRAPPERS) else getattr(module, "_orig_mod", None)
    return module if inner is None else unwrapped(inner)


@contextmanager
def _without_fast_path() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def hooks_honoured() -> Iterator[None]:
    """Turn off what bypasses hooks: compiled graphs, and the fused attention path with its nested tensors."""
    with jointly("fast path", _without_fast_path), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import takes seconds.
            stack.enter_context(jointly("stance", partial(torch.compiler.set_stance, "force_eager")))
        yield


@contextmanager
def _in_evaluation(top: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in top.modules():
            if module.training:  # Not eval(): its overrides may merge weights.
                stack.enter_context(replaced(module, "training", False))
            if isinstance(module, nn.DataParallel):  # One replica keeps the rows in order.
                stack.enter_context(replaced(module, "device_ids", module.device_ids[:1]))
        yield


@dataclass(frozen=True, eq=False)
class Model:
    """The user's ``forward_func``: a module, a module's method, or any function that calls modules."""

    forward_func: Callable[..., Any]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    facts: ModelFacts = field(default_factory=ModelFacts)

    def __post_init__(self) -> None:
        if not callable(self.forward_func):
            raise TypeError(
                f"Pass the model itself or a function that calls it, not a {type(self.forward_func).__name__}."
            )

    @property
    def root(self) -> nn.Module | None:
        owner = getattr(self.forward_func, "__self__", self.forward_func)
        return unwrapped(owner) if isinstance(owner, nn.Module) else None

    @property
    def function(self) -> Callable[..., Any]:
        forward_func = self.forward_func
        return unwrapped(forward_func) if isinstance(forward_func, nn.Module) else forward_func

    @cached_property
    def core(self) -> nn.Module | None:
        """The outermost Hugging Face model, inside peft's wrappers or the user's. Else the root."""
        modules = () if self.root is None else self.root.modules()
        return next((each for each in modules if hasattr(type(each), "main_input_name")), self.root)

    @property
    def config(self) -> Any:
        return getattr(self.core, "config", None)

    @property
    def generates(self) -> bool:
        return bool(getattr(self.core, "can_generate", bool)())

    @property
    def parameter_names(self) -> list[str]:
        """Those of the model's call, followed by those of its core, to which it may pass any on."""
        return [
            name for each in (self.function, self.core) if each is not None for name in parameters_of(each)
        ]

    @property
    def _weight(self) -> Tensor | None:
        weights = () if self.root is None else itertools.chain(self.root.parameters(), self.root.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), None)

    @property
    def dtype(self) -> str | None:
        return None if self._weight is None else str(self._weight.dtype).removeprefix("torch.")

    @property
    def rounding(self) -> float:
        """The precision of its arithmetic. A GPU may multiply in TF32."""
        like = torch.empty(0) if self._weight is None else self._weight
        kind = like.device.type if like.device.type in ("cpu", "cuda") else "cpu"
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype
        return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps if like.is_cpu else 1e-4)

    def knowing(self, **found: Any) -> "Model":
        """With these facts, unless the user has said otherwise."""
        return replace(self, facts=replace(self.facts, **{**found, **self.overrides}))

    @torch.no_grad()
    def output_or_none(self, batch: Batch) -> Tensor | None:
        with Attempt():
            return output_tensor(self(batch))
        return None

    def placed(self, batch: Batch) -> Batch:
        """A copy at the model's precision and on its device. Lengths left on the CPU beside inputs on a GPU stay."""
        like = self._weight
        if like is None or like.is_meta:
            return batch.map(Tensor.clone)
        is_placed = any(isinstance(x, Tensor) and x.device == like.device for x in batch.inputs.values())

        def place(tensor: Tensor) -> Tensor:
            dtype = like.dtype if tensor.is_floating_point() else None
            stays = is_placed and tensor.is_cpu and not tensor.is_floating_point() and tensor.ndim < 2
            return tensor.to(
                tensor.device if stays else like.device, dtype, non_blocking=like.is_cuda, copy=True
            )

        return batch.map(place)

    def __call__(self, batch: Batch) -> Any:
        """Run in evaluation mode, on a copy of the inputs that has the model's device and precision."""
        batch = self.placed(batch)
        with hooks_honoured(), self._evaluating():
            output = call_model(self.function, *batch.args, **batch.kwargs)
        if self.facts.output is not None:
            output = chosen_item(output, self.facts.output)
        if self.facts.squeezes and len(batch) == 1:
            return swap(output, values := output_tensor(output), values[None])
        return output

    def as_users_run_it(self, batch: Batch) -> Any:
        """With PyTorch's fused paths, which read their submodules' attributes."""
        batch = self.placed(batch)
        with self._evaluating():
            return call_model(self.function, *batch.args, **batch.kwargs)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            seen: set[nn.Module] = set()

            def settle(top: nn.Module, args: Any = None) -> None:
                if top in seen:
                    return
                seen.update(modules := list(top.modules()))
                stack.enter_context(jointly(id(top), partial(_in_evaluation, top)))
                if torch.is_grad_enabled() and any(isinstance(each, nn.RNNBase) for each in modules):
                    # It has no backward pass in evaluation mode.
                    stack.enter_context(
                        jointly("cudnn", partial(replaced, torch.backends.cudnn, "enabled", False))
                    )

            if (root := self.root) is not None:
                settle(root)
            else:  # A function hides its modules until it calls them.
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(only_here(settle)))
            yield


def checksum(module: nn.Module) -> int:
    """A CRC-32 of the module's weights."""
    total = 0
    for weight in module.state_dict().values():
        if isinstance(weight, Tensor) and not (weight.is_meta or weight.is_quantized or weight.is_sparse):
            total = zlib.crc32(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total
