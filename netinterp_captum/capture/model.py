"""Calling the user's model, and handing it back exactly as it was."""

import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batch import Batch

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile`` and the parallel wrappers."""
    inner = module.module if isinstance(module, WRAPPERS) else getattr(module, "_orig_mod", None)
    return module if inner is None else unwrapped(inner)


@contextmanager
def hooks_honoured() -> Iterator[None]:
    """Turn off what bypasses hooks: compiled graphs, and the fused attention path with its nested tensors."""
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import takes seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@dataclass(frozen=True, eq=False)
class Model:
    """The user's ``forward_func``: a module, a module's method, or any function that calls modules."""

    forward_func: Callable[..., Any]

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

    def __call__(self, batch: Batch) -> Any:
        """Run in evaluation mode, on a copy of the inputs that has the model's device and precision."""
        root = self.root
        weights = () if root is None else itertools.chain(root.parameters(), root.buffers())
        like = next((weight for weight in weights if weight.is_floating_point()), None)

        def placed(tensor: Tensor) -> Tensor:
            if like is None or like.is_meta:
                return tensor.clone()
            dtype = like.dtype if tensor.is_floating_point() else None
            return tensor.to(like.device, dtype, non_blocking=like.is_cuda, copy=True)

        batch = batch.map(placed)
        with hooks_honoured(), self._evaluating():
            return self.function(*batch.args, **batch.kwargs)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            seen: set[nn.Module] = set()

            def override(owner: Any, name: str, value: Any) -> None:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            def settle(top: nn.Module, args: Any = None) -> None:
                for module in () if top in seen else top.modules():
                    seen.add(module)
                    if module.training:  # Not eval(): its overrides may merge weights.
                        override(module, "training", False)
                    if isinstance(module, nn.DataParallel):  # One replica keeps the rows in order.
                        override(module, "device_ids", module.device_ids[:1])
                    if isinstance(module, nn.RNNBase) and torch.is_grad_enabled():
                        override(torch.backends.cudnn, "enabled", False)  # It has no backward pass in eval.

            if (root := self.root) is not None:
                settle(root)
            else:  # A function hides its modules until it calls them.
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(settle))
            yield


def checksum(module: nn.Module) -> int:
    """A CRC-32 of the module's weights."""
    total = 0
    for weight in module.state_dict().values():
        if isinstance(weight, Tensor) and not (weight.is_meta or weight.is_quantized or weight.is_sparse):
            total = zlib.crc32(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total
