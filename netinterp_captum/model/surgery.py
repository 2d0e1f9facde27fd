"""A copy of a model whose weights can be changed, the weights that would be saved, and edits folded into them."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batch import Batch
from .hook_point import HookPoint
from .layer import Layer, Site
from .layout import Layout
from .outputs import output_tensor
from .tracing import ModuleCall, trace_calls

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
N_LAST = 6  # The matrices of about one block.
MIN_WRITERS, MAX_WRITERS = 4, 32
ROWS_A_CALL = 512

Weights = dict[str, Tensor]  # New values for some parameters, by their names.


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


def linear_axes(module: nn.Module) -> tuple[int, int] | None:
    """The axes of its outputs and of its inputs in the weight, if it is a plain linear map."""
    if isinstance(module, nn.Linear) or (isinstance(module, CONVOLUTIONS) and module.groups == 1):
        return 0, 1
    return (1, 0) if type(module).__name__ == "Conv1D" else None  # GPT-2's linear layer.


@dataclass(frozen=True, eq=False)
class Fold:
    """Linear modules that write a site or, with ``reads``, take it in. They can hold an affine edit of it.

    Attributes:
        modules: Those of the original model, by their names.
    """

    modules: Mapping[str, Any]
    reads: bool

    def __str__(self) -> str:
        return ", ".join(map(repr, self.modules))

    @torch.no_grad()
    def weights(self, edit: Affine) -> Weights:
        weights: Weights = {}
        for name, module in self.modules.items():
            axes = linear_axes(module) or ()
            weight, bias = module.weight.movedim(axes, (0, -1)).cpu().double(), module.bias.cpu().double()
            if self.reads:
                bias = bias + (weight @ edit.shift).reshape(len(weight), -1).sum(1)
                weight = weight - weight @ edit.removed.T @ edit.reading
            else:
                bias = bias - edit.removed.T @ (edit.reading @ bias) + edit.shift
                weight = weight - (edit.removed.T @ (edit.reading @ weight.flatten(1))).view(weight.shape)
            weights |= {f"{name}.weight": weight.movedim((0, -1), axes), f"{name}.bias": bias}
        return weights


class ModelCopy:
    """A deep copy of the model of ``original``, with ``hook_point`` at the same site. ``batch`` shows how it runs."""

    def __init__(self, original: HookPoint, batch: Batch) -> None:
        if original.model.root is None or original.layer.name is None:
            raise ValueError(
                "Only an nn.Module can be copied. Give LayerConceptGraph the module, not a function that calls it."
            )
        model = replace(original.model, forward_func=copy.deepcopy(original.model.function))
        site = replace(original.layer.site, layer=original.layer.name)
        self.hook_point, self._original, self._batch = (
            replace(original, layer=Layer.find(model, site)),
            original,
            batch,
        )
        assert model.root is not None
        self.root: nn.Module = model.root
        self.original_weights = dict(original.model.root.named_parameters())
        self._calls = trace_calls(original.model, batch)
        self._changed: set[str] = set()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Give the copy these weights, and the original's everywhere else."""
        for name in self._changed | set(weights):
            self.root.get_parameter(name).copy_(weights.get(name, self.original_weights[name]))
        self._changed = set(weights)

    @cached_property
    def adapters(self) -> set[str]:
        return {name for module in self.root.modules() for name in getattr(module, "peft_config", ())}

    @cached_property
    def _changeable(self) -> set[str]:
        """Tied weights serve other places too, and a model with adapters saves nothing but those."""
        uses = Counter(id(weight) for _, weight in self.root.named_parameters(remove_duplicate=False))
        return {
            name
            for name, weight in self.root.named_parameters()
            if uses[id(weight)] == 1 and weight.is_floating_point()
            if not self.adapters or self.adapters & set(name.split("."))
        }

    @cached_property
    def _site(self) -> tuple[object, int]:
        """What stands for the site's tensor among the calls, and the tick at which it exists."""
        layer = self._original.layer
        calls = [call for call in self._calls if call.module is layer.module]
        if not calls:  # The site is the whole model's input or output.
            return object(), 0 if layer.site.use_input else 2 * len(self._calls)
        call = calls[layer.which_call(len(calls))]
        return (call.takes, call.started) if layer.site.use_input else (call.gives, call.ended)

    def _fits_site(self, call: ModuleCall, reads: bool) -> bool:
        """Whether the module is linear, and its input or else its output is as wide as the site."""
        axes, module = linear_axes(call.module), call.module
        if axes is None or f"{call.name}.weight" not in self._changeable:
            return False
        return module.get_parameter("weight").shape[axes[reads]] == self.hook_point.width

    def _possible_folds(self) -> Iterator[Fold]:
        def linear(calls: Sequence[ModuleCall], reads: bool) -> list[ModuleCall]:
            with_bias = (call for call in calls if f"{call.name}.bias" in self._changeable)
            return [call for call in with_bias if self._fits_site(call, reads)]

        tensor, tick = self._site
        writers = linear([call for call in self._calls if call.gives is tensor and call.is_bare], reads=False)
        later = linear([call for call in self._calls if call.started >= tick], reads=True)
        readers = [call for call in later if call.takes is tensor]
        # A mean over the positions lets an affine edit through, so the next linear module may hold it too.
        for calls, reads in ((writers[:1], False), (readers, True), (later[:1], True)):
            if calls:
                yield Fold({call.name: call.module for call in calls}, reads)

    @torch.no_grad()
    def find_fold(self) -> Fold | None:
        """The modules that hold an affine edit exactly, as tried with one so strong that no wrong ones pass."""
        hook_point, batch, generator = self._original, self._batch, torch.Generator().manual_seed(0)
        noise = torch.randn(
            hook_point.width, 1 + min(16, max(1, hook_point.width // 2)), generator=generator
        ).double()
        axes = torch.linalg.qr(noise[:, 1:]).Q.T
        edit = Affine(axes, axes, 0.3 * float(hook_point.read(batch)[0].float().abs().mean()) * noise[:, 0])
        intact, wanted = _finite(hook_point.model(batch)), _finite(hook_point.run(batch, edit))
        tolerance = max(0.02, 10 * hook_point.model.rounding) * (wanted - intact).norm()
        tolerance += min(100 * hook_point.model.rounding, 0.02) * intact.norm()
        for fold in self._possible_folds():
            self.load(fold.weights(edit))
            output = _finite(self.hook_point.model(batch))
            self.load({})
            if output.shape == wanted.shape and (output - wanted).norm() <= tolerance:
                return fold
        return None

    def fold_at_input(self) -> tuple[HookPoint, Fold] | None:
        """The input of the linear layer with which a model of flat rows starts, and that layer."""
        weighted = (
            call for call in self._calls if any(weight.ndim > 1 for weight in call.module.parameters(False))
        )
        first = next(weighted, None)
        if first is None or type(first.module) is not nn.Linear or len(first.shape) != 2:
            return None
        runs_once = sum(call.module is first.module for call in self._calls) == 1
        if not runs_once or not {f"{first.name}.weight", f"{first.name}.bias"} <= self._changeable:
            return None
        layer = Layer.find(self._original.model, Site(first.name, use_input=True))
        point = HookPoint(layer, Layout(0, 1), n_calls=1, width=first.module.in_features, ndim=2)
        return point, Fold({first.name: first.module}, reads=True)

    def tunable_weights(self, early: bool) -> list[str]:
        """The names of the last few matrices before the site or, if ``early``, of those that write its stream."""
        matrices = {
            f"{call.name}.{name}": call
            for call in self._calls
            for name, weight in call.module.named_parameters(recurse=False)
            if weight.ndim > 1 and f"{call.name}.{name}" in self._changeable
        }
        if self.adapters:  # They are few and small, so all of them help.
            return list(matrices)
        earlier = [name for name, call in matrices.items() if call.ended <= self._site[1]]
        writers = [name for name in earlier if self._fits_site(matrices[name], reads=False)]
        if early and len(writers) >= MIN_WRITERS:
            return writers[-MAX_WRITERS:]
        return earlier[-N_LAST:] or list(matrices)[:N_LAST]

    @torch.no_grad()
    def inputs_of(self, weights: Iterable[str], batches: Iterable[Batch]) -> dict[str, list[Tensor]]:
        """For each of these weights that is a plain linear map's, some of the rows that it multiplies."""
        rows: dict[str, list[Tensor]] = defaultdict(list)
        generator = torch.Generator().manual_seed(0)

        def keep(name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
            if args and args[0].layout == torch.strided:
                values = args[0].movedim(1, -1) if isinstance(module, CONVOLUTIONS) else args[0]
                values = values.reshape(-1, values.shape[-1])
                rows[name].append(values[torch.randperm(len(values), generator=generator)[:ROWS_A_CALL]])

        with ExitStack() as hooks:
            for name in weights:
                module = self.owner_of(name)
                if linear_axes(module):
                    hooks.enter_context(module.register_forward_pre_hook(partial(keep, name)))
            for batch in batches:
                self.hook_point.model(batch)
        return dict(rows)

    def owner_of(self, weight: str) -> nn.Module:
        return self.root.get_submodule(weight.rpartition(".")[0])


def _finite(output: Any) -> Tensor:
    return output_tensor(output).float().nan_to_num(0, 0, 0)
