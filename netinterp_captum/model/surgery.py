"""A copy of a model with an affine edit built into one site. Each way of building it in is tried on the model."""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..base.failures import Attempt
from ..data.batch import Batch
from .hooks import intercept
from .layer import Layer
from .layout import Layout
from .model import Model
from .outputs import output_tensor
from .selection import choose
from .site import Site, named_layers
from .survey import Call, trace_calls
from .tap import Tap

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True, eq=False)
class Affine:
    """``rows - rows @ reading.T @ removed + shift``, in float64. Both matrices are ``(rank, neurons)``."""

    reading: Tensor
    removed: Tensor
    shift: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        precise = rows.float()
        change = precise @ self.reading.T.to(precise) @ self.removed.to(precise)
        return (precise - change + self.shift.to(precise)).to(rows.dtype)

    def as_module(self, like: Tensor, n_spatial: int) -> nn.Module:
        width = len(self.shift)
        with torch.device("meta"):  # Initial weights would draw from the user's random state.
            module = CONVOLUTIONS[n_spatial - 1](width, width, 1) if n_spatial else nn.Linear(width, width)
        matrix = torch.eye(width, dtype=torch.float64) - self.removed.T @ self.reading
        module.weight = nn.Parameter(matrix.to(like).view(module.weight.shape))
        module.bias = nn.Parameter(self.shift.to(like, copy=True))
        return module


# Builds an edit into the copy, and leaves on the stack what takes it out again.
Way = Callable[[Affine, ExitStack], None]


def _axes(module: nn.Module) -> tuple[int, int] | None:
    """The axes of its outputs and inputs in the weight, if it is a plain linear map with a bias."""
    if getattr(module, "bias", None) is None or "weight" not in dict(module.named_parameters(recurse=False)):
        return None
    if type(module) is nn.Linear or (type(module) in CONVOLUTIONS and module.groups == 1):
        return 0, 1
    return (1, 0) if type(module).__name__ == "Conv1D" else None  # GPT-2's linear layer.


@torch.no_grad()
def _fold(modules: Sequence[Any], before: bool, edit: Affine, undo: ExitStack) -> None:
    for module in modules:
        axes = _axes(module) or ()
        for each in (module.weight, module.bias):
            undo.callback(each.data.copy_, each.data.clone())
        weight, bias = module.weight.movedim(axes, (0, -1)).cpu().double(), module.bias.cpu().double()
        if before:
            bias = bias + (weight @ edit.shift).reshape(len(weight), -1).sum(1)
            weight = weight - weight @ edit.removed.T @ edit.reading
        else:
            bias = bias - edit.removed.T @ (edit.reading @ bias) + edit.shift
            weight = weight - (edit.removed.T @ (edit.reading @ weight.flatten(1))).view(weight.shape)
        module.weight.copy_(weight.movedim((0, -1), axes))
        module.bias.copy_(bias)


def _insert(
    root: nn.Module,
    call: Call,
    before: bool,
    make: Callable[[Affine], nn.Module],
    edit: Affine,
    undo: ExitStack,
) -> None:
    parent, _, name = call.name.rpartition(".")
    undo.callback(setattr, owner := named_layers(root)[parent], name, call.module)
    pair = nn.Sequential(*[call.module, make(edit)][:: -1 if before else 1])
    pair.training = pair[not before].training = call.module.training
    setattr(owner, name, pair)


def _hook(layer: Layer, place: Any, axis: int, like: Tensor, edit: Affine, undo: ExitStack) -> None:
    """For a block that takes several inputs and adds its own residual. The hook is itself a module of PyTorch's."""
    graph = fx.Graph()
    value = [graph.placeholder(name) for name in ("module", "args", "output")[: 3 - layer.site.use_input]][-1]
    rows = value if place is None else graph.call_function(operator.getitem, (value, place))
    rows = graph.call_module("linear", (graph.call_method("movedim", (rows, axis, -1)),))
    rows = graph.call_method("contiguous", (graph.call_method("movedim", (rows, -1, axis)),))
    if place is not None:
        head, tail = (
            graph.call_function(operator.getitem, (value, x)) for x in (slice(place), slice(place + 1, None))
        )
        rows = graph.call_function(operator.add, (graph.call_function(operator.add, (head, (rows,))), tail))
    graph.output(rows)
    hook, module = fx.GraphModule({"linear": edit.as_module(like, 0)}, graph), layer.module
    module.add_module(name := f"erasure{sum(x.startswith('erasure') for x in dir(module)) or ''}_map", hook)
    undo.callback(delattr, module, name)
    undo.enter_context(
        (module.register_forward_pre_hook if layer.site.use_input else module.register_forward_hook)(hook)
    )


@torch.no_grad()
def _place_in_tuple(layer: Layer, batch: Batch) -> Any:
    paths = []

    def note(value: Any) -> Any:
        paths.append(choose(value, layer.site.output, layer.module, layer.label))
        return value

    with intercept(layer.module, layer.site.use_input, note):
        layer.model(batch)
    return paths[0][0] if paths[0] else None


def _ways(tap: Tap, batch: Batch, like: Tensor) -> Iterator[tuple[bool, str, Way]]:
    """Whether it keeps the architecture, where the edit goes, and how."""
    layer, root = tap.layer, tap.model.root
    assert root is not None
    calls = trace_calls(tap.model, batch)
    own = [call for call in calls if call.module is layer.module]
    if own:
        site = own[layer.which_call(len(own))]
        tensor, time = (site.takes, site.started) if layer.site.use_input else (site.gives, site.ended)
        makers = [call for call in calls if call.gives is tensor and call.is_bare]
        takers = [call for call in calls if call.takes is tensor and call.started >= time]
        uses = Counter(id(weight) for _, weight in root.named_parameters(remove_duplicate=False))

        def linear(some: list[Call], side: int) -> list[Any]:
            found = []
            for call in some:
                weight: Any = getattr(call.module, "weight", None)
                if (
                    (axes := _axes(call.module))
                    and uses[id(weight)] == 1
                    and weight.shape[axes[side]] == tap.width
                ):
                    found.append(call)
            return found

        later = [
            call for call in calls if call.started >= time
        ]  # A mean over positions lets the edit through.
        for some, before in (
            (linear(makers, 0)[:1], False),
            (linear(takers, 1), True),
            (linear(later, 1)[:1], True),
        ):
            if some:
                names = ", ".join(repr(call.name) for call in some)
                yield (
                    True,
                    f"folded into the weights of {names}",
                    partial(_fold, [x.module for x in some], before),
                )
        n_spatial = 0 if tap.layout.neuron_axis == tap.ndim - 1 else min(3, tap.ndim - 2)
        make = partial(Affine.as_module, like=like, n_spatial=n_spatial)
        for call, before in [*((x, False) for x in makers[::-1]), *((x, True) for x in takers)]:
            where = f"as a new module {'before' if before else 'after'} {call.name!r}"
            yield False, where, partial(_insert, root, call, before, make)
    hook = partial(_hook, layer, _place_in_tuple(layer, batch), tap.layout.neuron_axis - tap.ndim, like)
    yield False, f"as a new module, hooked to {layer.name!r}", hook


def first_linear_input(tap: Tap, batch: Batch) -> Tap | None:
    """The input of the linear layer with which a model of flat rows starts, if it comes before the site."""
    if tap.ndim != 2 or tap.layer.name is None:
        return None
    calls = trace_calls(tap.model, batch)
    ends = [x.started if tap.layer.site.use_input else x.ended for x in calls if x.module is tap.layer.module]
    weighted = [x for x in calls if any(each.ndim > 1 for each in x.module.parameters(recurse=False))]
    before = [call for call in weighted if call.ended <= max(ends, default=0)]
    if not before or type(first := before[0].module) is not nn.Linear or len(before[0].shape) != 2:
        return None
    if sum(call.module is first for call in calls) > 1:
        return None
    return Tap(
        Layer.find(tap.model, Site(before[0].name, use_input=True)), Layout(0, 1), 1, first.in_features, 2
    )


def _trial(rows: Tensor) -> Affine:
    """An edit so strong that no wrong way passes for the right one."""
    width, random = rows.shape[-1], torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(width, min(16, max(1, width // 2)), generator=random).double()).Q.T
    return Affine(
        axes, axes, 0.3 * float(rows.float().abs().mean()) * torch.randn(width, generator=random).double()
    )


@torch.inference_mode(False)
@torch.no_grad()
def built_in(tap: Tap, batch: Batch, edit: Affine) -> tuple[Model, bool, str]:
    """The edited copy, whether its architecture is the original's, and where the edit went."""
    assert tap.layer.name is not None
    model = Model(copy.deepcopy(tap.model.function), tap.model.overrides, tap.model.facts)
    twin = replace(tap, layer=Layer.find(model, replace(tap.layer.site, layer=tap.layer.name)))
    rows, intact = tap.read(batch)[0], output_tensor(tap.model(batch)).float().nan_to_num(0, 0, 0)
    wanted = {
        each: output_tensor(tap.run(batch, each)).float().nan_to_num(0, 0, 0) for each in (_trial(rows), edit)
    }

    def works(way: Way, tried: Affine, undo: ExitStack) -> bool:
        way(tried, undo)
        with Attempt() as attempt:
            model.as_users_run_it(batch)
            output = output_tensor(model(batch)).float().nan_to_num(0, 0, 0)
        if attempt.error is not None or output.shape != intact.shape:
            return False
        error = (output - wanted[tried]).norm()
        rounding = min(100 * model.rounding, 0.02) * intact.norm()
        return bool(error <= max(0.02, 10 * model.rounding) * (wanted[tried] - intact).norm() + rounding)

    for keeps_architecture, where, way in _ways(twin, batch, rows):
        for tried in wanted:
            with ExitStack() as undo:
                if not works(way, tried, undo):
                    break
                if tried is edit:
                    undo.pop_all()
                    return model, keeps_architecture, where
    raise ValueError(
        f"No plain module can hold an edit at layer {tap.layer.label}, as where one module serves several calls or "
        "the model samples. Fit a layer that runs once, such as a linear one, or use intervene(remove=...)."
    )
