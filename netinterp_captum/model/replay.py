"""Running one batch again and again from a layer, without the modules below that layer."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.failures import Attempt
from ..data.batch import Batch
from .first_position import FirstPosition
from .hook_point import Edit, HookPoint
from .outputs import children_of, float_tensors, output_tensor, outputs_agree, replace_tensor
from .stand_in import point_on_outputs
from .threads import thread_local

N_COMPARED = 10_007
WHOLE_BATCH = "the whole batch"


def _skippable(lineage: list[nn.Module], parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The largest modules that do not hold the layer, and the layer itself, each with its parent."""
    for child in parent.children():
        if child in lineage[:-1] or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _skippable(lineage, child)
        elif not isinstance(child, torch.jit.ScriptModule) and getattr(child, "inplace", False) is not True:
            yield child, parent


def read_and_cache(
    point: HookPoint, batch: Batch
) -> tuple[tuple[Any, Tensor, Tensor | None], dict[nn.Module, Any]]:
    """What :meth:`HookPoint.read_with_output` gives, and the outputs of the modules that run once and end by the layer.

    The blocks of one stack all stand for the last of them, since each only feeds the next.
    """
    layer, use_input, lineage = point.layer.module, point.layer.site.use_input, point.layer.lineage()
    parents = dict(_skippable(lineage, lineage[0]))
    n_calls = Counter[nn.Module]()
    outputs: dict[nn.Module, Any] = {}
    cached_under: dict[nn.Module, nn.Module] = {}

    def keep(module: nn.Module, _: nn.Module, __: Any, output: Any) -> None:
        is_below_the_layer = not n_calls[layer]
        n_calls[module] += 1
        if is_below_the_layer and not any(tensor.requires_grad for tensor in float_tensors(output)):
            key = parents[module] if isinstance(parents[module], nn.Sequential | nn.ModuleList) else module
            with suppress(TypeError, copy.Error):  # A module whose output cannot be copied runs again.
                outputs[key] = copy.deepcopy(output)
                cached_under[module] = key

    with ExitStack() as hooks:
        for module in parents:
            hook = thread_local(
                partial(keep, module)
            )  # In a stand-in, the hook is given a copy of its module.
            hooks.enter_context(module.register_forward_hook(hook, prepend=True))
        if (
            use_input or layer not in parents
        ):  # The layer itself must run again, so caching ends at its start.
            hooks.enter_context(
                layer.register_forward_pre_hook(thread_local(lambda *_: n_calls.update([layer])))
            )
        reading = point.read_with_output(batch)
    return reading, {module: outputs[key] for module, key in cached_under.items() if n_calls[module] == 1}


def _sample_of(output: Any) -> Tensor:
    """Evenly spaced values from each row of the output."""
    values = torch.atleast_1d(output_tensor(output))[..., None].flatten(1)
    return values[:, :: 1 + values.shape[1] // N_COMPARED].clone()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for child in children_of(value).values():
        yield from _tensors(child)


def _combined(combine: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """``first``, with each tensor combined with those that the others have in its place."""
    if isinstance(first, Tensor):
        return combine(first, *others)
    for step, child in children_of(first).items():
        first = replace_tensor(first, child, _combined(combine, child, *(other[step] for other in others)))
    return first


def _combined_outputs(combine: Callable[..., Tensor], *caches: dict[nn.Module, Any]) -> dict[nn.Module, Any]:
    """The blocks of one stack share an output, which is combined once."""
    owners = {id(output): module for module, output in caches[0].items()}
    combined = {key: _combined(combine, *(kept[module] for kept in caches)) for key, module in owners.items()}
    return {module: combined[id(output)] for module, output in caches[0].items()}


@dataclass(frozen=True, eq=False)
class Replay:
    """A batch that has run once. Calling this runs it again with the layer edited, in the caller's gradient mode.

    Where it can, that leaves out the modules below the layer. It is tried first: the output must be the model's own.

    Attributes:
        outputs: What the modules below the layer gave.
        intact: A sample of the model's output. None if the modules cannot be left out.
        verdicts: Whether leaving them out has been right, shared among the batches of a :class:`Replayer`.
        reads_only_the_first: Whether the batch has run with the positions left out that ``first_position`` suggests.
    """

    point: HookPoint
    batch: Batch
    activations: Tensor
    mask: Tensor | None
    outputs: dict[nn.Module, Any]
    intact: Tensor | None
    verdicts: dict[Hashable, bool]
    first_position: FirstPosition
    reads_only_the_first: bool

    def __call__(self, edit: Edit, rows: Tensor | None = None) -> Any:
        """The output for the batch, or for ``batch.take(rows)``."""
        point = self._for_the_whole_batch if rows is None else self.point_for(rows)
        batch = self.batch if rows is None else self.batch.take(rows)
        if torch.is_grad_enabled() and self.reads_only_the_first:
            point = self.first_position.narrowed(point, batch)
        return self.first_position.run(point, batch, edit)

    def point_for(self, rows: Tensor) -> HookPoint:
        """The layer, in a model that runs ``batch.take(rows)`` and no other batch."""
        return self._shortcut(rows) if self._may_take_rows else self.point

    def with_output(self, batch: Batch, output: Any) -> "Replay":
        """For a batch that asks for another ``output``, and is the same up to the layer."""
        return replace(self, batch=batch, intact=None if self.intact is None else _sample_of(output))

    @staticmethod
    def joined(replays: Sequence["Replay"], batch: Batch) -> "Replay | None":
        """From those of single examples, that of their ``batch``. None if the model treated them differently."""
        first = replays[0]
        if len({(replay._shapes(), replay.activations.shape, replay.mask is None) for replay in replays}) > 1:
            return None

        def join(*parts: Any) -> Any:
            is_a_row = parts[0] is not None and parts[0].shape[:1] == (1,)
            return torch.cat(parts) if is_a_row and len(parts) > 1 else parts[0]

        activations, mask, intact = map(join, *((one.activations, one.mask, one.intact) for one in replays))
        outputs = _combined_outputs(join, *(replay.outputs for replay in replays))
        return replace(
            first,
            batch=batch,
            activations=activations,
            mask=mask,
            outputs=outputs,
            intact=intact,
            reads_only_the_first=all(replay.reads_only_the_first for replay in replays),
        )

    def _shapes(self) -> tuple[tuple[nn.Module | None, torch.Size], ...]:
        kept = [*self.outputs.items(), (None, self.intact)]
        return tuple((module, tensor.shape) for module, output in kept for tensor in _tensors(output))

    def _take(self, rows: Tensor, tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.shape[:1] == (len(self.batch),) else tensor

    def _shortcut(self, rows: Tensor | None) -> HookPoint:
        outputs = self.outputs if rows is None else _combined_outputs(partial(self._take, rows), self.outputs)
        return point_on_outputs(self.point, outputs)

    @torch.no_grad()
    def _is_faithful(self, rows: Tensor | None) -> bool:
        if self.intact is None:
            return False
        with Attempt():
            batch = self.batch if rows is None else self.batch.take(rows)
            again = _sample_of(self.first_position.run(self._shortcut(rows), batch, lambda values: values))
            if rows is None:
                return torch.equal(again, self.intact)
            return outputs_agree(again, self._take(rows, self.intact), self.point.model.rounding)
        return False

    @cached_property
    def _for_the_whole_batch(self) -> HookPoint:
        if WHOLE_BATCH not in self.verdicts:
            self.verdicts[WHOLE_BATCH] = self._is_faithful(None)
        return self._shortcut(None) if self.verdicts[WHOLE_BATCH] and self.outputs else self.point

    @cached_property
    def _may_take_rows(self) -> bool:
        # In this order, rows that were taken along another axis than the examples' change the output.
        rows = torch.arange(len(self.batch) - 1, -2, -1).clamp(min=0)
        if len(self.batch) > 1:
            return self._is_faithful(rows)
        # One example is only repeated, so a verdict holds wherever the same tensors are.
        repeated = tuple((module, shape[:1] == (1,)) for module, shape in self._shapes())
        if repeated not in self.verdicts:
            self.verdicts[repeated] = self._is_faithful(rows)
        return self.verdicts[repeated]


class Replayer:
    """Starts a :class:`Replay` for each of several batches. The user's model is never changed."""

    def __init__(self, point: HookPoint) -> None:
        self.hook_point, self.first_position = point, FirstPosition(point)
        self._verdicts: dict[Hashable, bool] = {} if point.allows_stand_in else {WHOLE_BATCH: False}

    @torch.no_grad()
    def start(self, batch: Batch) -> tuple[Any, Tensor, Tensor | None, Replay]:
        """What :meth:`HookPoint.read_with_output` gives, and the batch's replay."""
        point, caches, intact = self.hook_point, self._verdicts.get(WHOLE_BATCH, True), None

        def read(point: HookPoint) -> tuple[Any, tuple[Tensor, Tensor | None, dict[nn.Module, Any]]]:
            (output, activations, mask), outputs = (
                read_and_cache(point, batch) if caches else (point.read_with_output(batch), {})
            )
            return output, (activations, mask, outputs)

        narrowed = self.first_position.tried(point, batch, read)
        output, (activations, mask, outputs) = narrowed or read(point)
        if caches:
            with Attempt():  # Only a sample is kept, since a language model's whole output is large.
                intact = _sample_of(output)
        shared = self._verdicts, self.first_position
        return (
            output,
            activations,
            mask,
            Replay(point, batch, activations, mask, outputs, intact, *shared, bool(narrowed)),
        )
