"""Calling the user's model, and handing it back exactly as it was."""

import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.classes import ClassLabels, labels_in
from ..base.failures import Attempt, call_model
from ..data.batch import Batch
from ..data.intake import Intake
from .call_hooks import dynamically_quantised, quantising_each_example, without_cache
from .facts import ModelFacts
from .outputs import OutputList, children_of, output_tensor, replace_tensor
from .threads import patched, shared_change, thread_local

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
CPU_PIXELS = 650_000  # The values in one call's pictures, for each two threads: four of 3 x 224 x 224.
TINY_MODEL = 2**18  # weights
DECODER_INPUTS = frozenset({"decoder_input_ids", "decoder_inputs_embeds", "labels"})


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(function, "forward", function)).parameters


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile`` and the parallel wrappers."""
    inner = module.module if isinstance(module, WRAPPERS) else getattr(module, "_orig_mod", None)
    return module if inner is None else unwrapped(inner)


def uncompiled_name(name: str) -> str:
    """A module's dotted name without what ``torch.compile`` adds to it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def named_layers(root: nn.Module) -> dict[str, nn.Module]:
    return {uncompiled_name(name): module for name, module in root.named_modules(remove_duplicate=False)}


@contextmanager
def _without_fast_path() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def eager_mode() -> Iterator[None]:
    """Turn off what bypasses hooks: compiled graphs, and the fused attention path with its nested tensors."""
    with shared_change("fast path", _without_fast_path), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import takes seconds.
            stack.enter_context(shared_change("stance", partial(torch.compiler.set_stance, "force_eager")))
        yield


@contextmanager
def _eval_flags(top: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in top.modules():
            if module.training:  # Not eval(): its overrides may merge weights.
                stack.enter_context(patched(module, "training", False))
            if isinstance(module, nn.DataParallel):  # One replica keeps the rows in order.
                stack.enter_context(patched(module, "device_ids", module.device_ids[:1]))
        yield


@contextmanager
def _eval_mode(root: nn.Module | None) -> Iterator[None]:
    """Evaluation mode for the root or, without one, for every module as it is called."""
    with ExitStack() as stack:
        seen: set[nn.Module] = set()

        def enter(top: nn.Module, args: Any = None) -> None:
            if top in seen:
                return
            modules = list(top.modules())
            seen.update(modules)
            stack.enter_context(shared_change(id(top), partial(_eval_flags, top)))
            # cuDNN's recurrent layers have no backward pass in evaluation mode.
            if torch.is_grad_enabled() and any(isinstance(module, nn.RNNBase) for module in modules):
                without_cudnn = partial(patched, torch.backends.cudnn, "enabled", False)
                stack.enter_context(shared_change("cudnn", without_cudnn))

        if root is None:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(thread_local(enter)))
        else:
            enter(root)
        yield


@dataclass(frozen=True, eq=False)
class Model:
    """The user's ``forward_func``: a module, a module's method, or any function that calls modules.

    Attributes:
        overrides: The facts that the user has given, which no examination changes.
        stand_in: What runs in place of ``forward_func``, on the same weights and with the same hooks.
    """

    forward_func: Callable[..., Any]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    facts: ModelFacts = field(default_factory=ModelFacts)
    stand_in: nn.Module | None = None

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
        function = self.forward_func if self.stand_in is None else self.stand_in
        return unwrapped(function) if isinstance(function, nn.Module) else function

    @cached_property
    def core(self) -> nn.Module | None:
        """The outermost Hugging Face model, inside peft's wrappers or the user's. Without one, the root."""
        modules = () if self.root is None else self.root.modules()
        return next((module for module in modules if hasattr(type(module), "main_input_name")), self.root)

    @property
    def config(self) -> Any:
        return getattr(self.core, "config", None)

    @property
    def class_labels(self) -> ClassLabels:
        """The user's names for the classes, or else the configuration's."""
        names = self.overrides.get("class_names")
        return labels_in(self.config) if names is None else dict(enumerate(names))

    @property
    def generates(self) -> bool:
        return bool(getattr(self.core, "can_generate", bool)())

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @property
    def first_decoder_token(self) -> int:
        """Where generation starts."""
        sources = (getattr(self.core, "generation_config", None), self.config)
        names = ("decoder_start_token_id", "bos_token_id")
        ids = (getattr(source, name, None) for name in names for source in sources)
        return next((token for token in ids if isinstance(token, int)), 0)

    def _decoder_ids(self, labels: Tensor) -> Tensor:
        """What the decoder reads while it writes ``labels``, in which a negative id is padding."""
        core: Any = self.core
        if hasattr(core, "prepare_decoder_input_ids_from_labels"):
            return torch.as_tensor(call_model(core.prepare_decoder_input_ids_from_labels, labels))
        return nn.functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self.first_decoder_token)

    @cached_property
    def quantised(self) -> list[nn.Module]:
        return dynamically_quantised(self.root)

    @property
    def parameter_names(self) -> list[str]:
        """Those of the model's call, followed by those of its core, to which it may pass any on."""
        return [*parameters_of(self.function), *(() if self.core is None else parameters_of(self.core))]

    @property
    def intake(self) -> Intake:
        """What the model's signature, weights and configuration say of its inputs."""
        dtype = torch.float64 if self.dtype == "float64" else None
        try:
            parameters = parameters_of(self.function)
        except ValueError:  # Compiled code may have no signature.
            return Intake(dtype=dtype)
        positional = []
        for parameter in parameters.values():
            # A switch such as return_features=False takes no data, and ends the places that a tuple can fill.
            if parameter.kind > parameter.POSITIONAL_OR_KEYWORD or isinstance(parameter.default, bool | str):
                break
            positional.append(parameter)
        kinds = {parameter.kind for parameter in parameters.values()}
        return Intake(
            dtype=dtype,
            keywords=frozenset(
                self.parameter_names if inspect.Parameter.VAR_KEYWORD in kinds else parameters
            ),
            positional=tuple(parameter.name for parameter in positional),
            n_required=sum(parameter.default is parameter.empty for parameter in positional),
            takes_more=inspect.Parameter.VAR_POSITIONAL in kinds,
            is_causal=self.generates and not self.is_encoder_decoder,
            decoder_ids=self._decoder_ids if self.generates and self.is_encoder_decoder else None,
        )

    @property
    def _weight(self) -> Tensor | None:
        weights = () if self.root is None else itertools.chain(self.root.parameters(), self.root.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), None)

    @property
    def is_on_cpu(self) -> bool:
        """False too for a function, which does not show where it runs."""
        return self._weight is not None and self._weight.is_cpu

    @cached_property
    def n_weights(self) -> float:
        """Infinite for a function, which does not show them."""
        return math.inf if self.root is None else sum(weight.numel() for weight in self.root.parameters())

    @property
    def is_tiny(self) -> bool:
        """Whether it runs in less time than it takes to arrange a shortcut."""
        return self.n_weights < TINY_MODEL

    @property
    def dtype(self) -> str | None:
        return None if self._weight is None else str(self._weight.dtype).removeprefix("torch.")

    @property
    def rounding(self) -> float:
        """The precision of the model's arithmetic. A GPU may multiply in TF32."""
        weight = torch.empty(0) if self._weight is None else self._weight
        device = "cuda" if weight.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps if weight.is_cpu else 1e-4)

    def rows_at_once(self, batch: Batch, most: int) -> int:
        """A CPU takes pictures a few at a time. The feature maps of more would leave its cache, and would each need
        fresh pages from the system, which can take as long as the convolutions.
        """
        main = batch.inputs[batch.main]
        if main.ndim < 4 or not self.is_on_cpu:
            return most
        return min(most, max(1, CPU_PIXELS * max(1, torch.get_num_threads() // 2) // max(1, main[0].numel())))

    def with_facts(self, **facts: Any) -> "Model":
        """The model with these facts, except where the user has said otherwise."""
        return replace(self, facts=replace(self.facts, **{**facts, **self.overrides}))

    def placed(self, batch: Batch) -> Batch:
        """A copy at the model's precision and on its device. Lengths left on the CPU beside inputs on a GPU stay."""
        weight = self._weight
        if weight is None or weight.is_meta:
            return batch.map(Tensor.clone)
        is_placed = any(isinstance(x, Tensor) and x.device == weight.device for x in batch.inputs.values())

        def place(tensor: Tensor) -> Tensor:
            dtype = weight.dtype if tensor.is_floating_point() else None
            stays = is_placed and tensor.is_cpu and not tensor.is_floating_point() and tensor.ndim < 2
            device = tensor.device if stays else weight.device
            return tensor.to(device, dtype, non_blocking=weight.is_cuda, copy=True)

        return batch.map(place)

    def call_with_fast_paths(self, batch: Batch) -> Any:
        """Run in evaluation mode on a placed copy of the inputs, with PyTorch's fused paths left on."""
        start = self.facts.decoder_start
        if isinstance(start, int) and DECODER_INPUTS.isdisjoint(batch.inputs):
            batch = batch.with_inputs({"decoder_input_ids": torch.full((len(batch), 1), start)})
        batch = self.placed(batch)
        with (
            _eval_mode(self.root),
            without_cache(self.core),
            quantising_each_example(self.quantised, len(batch)),
        ):
            if self.facts.takes_mapping:
                return call_model(self.function, batch.kwargs, *batch.args)
            return call_model(self.function, *batch.args, **batch.kwargs)

    def __call__(self, batch: Batch) -> Any:
        """Run so that every hook fires, and give the output that is explained, with its batch axis."""
        with eager_mode():
            output = self.call_with_fast_paths(batch)
        if self.facts.output is not None:
            items = children_of(output)
            if self.facts.output not in items:
                raise ValueError(
                    f'facts={{"output": {self.facts.output!r}}} names none of the model\'s outputs, which are '
                    f"{list(items)}."
                )
            output = items[self.facts.output]
        if self.facts.lists_outputs:
            return OutputList(output)
        if self.facts.squeezes and len(batch) == 1:
            squeezed = output_tensor(output)
            return replace_tensor(output, squeezed, squeezed[None])
        return output

    @torch.no_grad()
    def output_or_none(self, batch: Batch) -> Tensor | None:
        """The output's tensor, or None if the model cannot run on this batch."""
        with Attempt():
            return output_tensor(self(batch))
        return None
