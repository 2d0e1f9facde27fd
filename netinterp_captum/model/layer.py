"""A site, looked up in a model: what it returns, how often it runs, and why it might not."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..base.failures import UnsuitableModel
from ..data.batch import Batch
from .axes import AxisTracer, axis_by_type
from .hooks import intercept
from .layout import dense
from .model import Model
from .selection import choose, pick
from .site import Site, find_layer, named_layers


@dataclass(frozen=True, eq=False)
class Layer:
    model: Model
    site: Site
    module: nn.Module
    name: str | None

    @classmethod
    def find(cls, model: Model, site: Site) -> "Layer":
        return cls(model, site, *find_layer(model.root, site.layer))

    @property
    def label(self) -> str:
        kind = type(self.module).__name__
        return kind if self.name is None else f"{self.name!r} ({kind})"

    def lineage(self) -> list[nn.Module]:
        """The module and those that contain it, outermost first."""
        if self.model.root is None or self.name is None:
            return [self.module]
        layers, parts = named_layers(self.model.root), self.name.split(".")
        return [layers[".".join(parts[:depth])] for depth in range(len(parts) + 1)]

    def tensor_in(self, value: Any) -> Any:
        return pick(value, choose(value, self.site.output, self.module, self.label))

    def silence(self) -> ValueError:
        """Why the hook never fired."""
        lineage = self.lineage()
        if any(isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) for module in lineage):
            cause = "TorchScript and exported programs run without hooks. Pass the original nn.Module"
        elif isinstance(self.module, nn.ModuleList | nn.ModuleDict):
            cause = "it only holds other modules. Choose one of them"
        elif "NonDynamicallyQuantizable" in type(self.module).__name__:
            cause = (
                "MultiheadAttention uses out_proj's weights without calling it. Choose the attention module"
            )
        elif self.name is None and self.model.root is not None:
            cause = "it is not part of this model. Pass the layer's name, or a module of the same copy"
        else:
            cause = (
                "it is on a branch that these inputs do not take, or its parent calls forward() directly. "
                "list_layers(model, inputs) shows the layers that run"
            )
        return UnsuitableModel(f"Layer {self.label} was never called: {cause}.")

    def which_call(self, n_calls: int) -> int:
        if n_calls == 0:
            raise self.silence()
        call = self.site.call
        if (call is None and n_calls > 1) or not -n_calls <= (call or 0) < n_calls:
            raise UnsuitableModel(
                f"Layer {self.label} is called {n_calls} time{'s' * (n_calls > 1)} in one forward pass. "
                f"Say which call is meant with Site(layer, call=...), from 0 to {n_calls - 1}."
            )
        return (call or 0) % n_calls

    def observe(self, batch: Batch) -> tuple[Tensor, int | None, int]:
        """A whole traced pass: the tensor, its neuron axis where that is certain, and the number of calls."""
        if isinstance(self.module, torch.jit.ScriptModule):
            raise self.silence()
        tracer = AxisTracer()
        seen: list[tuple[Tensor, int | None]] = []

        def note(value: Any) -> Any:
            tensor = self.tensor_in(value)
            axis = -1 if isinstance(tensor, PackedSequence) else tracer.axes.get(tensor)
            if self.site.use_input or (axis is None and self.site.output is None):
                axis = axis_by_type(self.module) or axis
            seen.append((dense(tensor)[0].clone(), axis))
            return value

        with torch.no_grad(), intercept(self.module, self.site.use_input, note), tracer:
            try:
                self.model(batch)
            except TypeError as error:
                if "positional argument" not in str(error):
                    raise
                raise TypeError(
                    f"The model was given {len(batch.args)} inputs: {error}. If one is the label, pass it as labels= "
                    "or set last_is_label=True; if a data set's last item is an input, set last_is_label=False."
                ) from error
        return *seen[self.which_call(len(seen))], len(seen)
