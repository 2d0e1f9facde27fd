"""The arguments of one call to the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Key = int | str


@dataclass(frozen=True, eq=False)
class Batch:
    """Model inputs whose tensors have one example in each row.

    Attributes:
        inputs: Positional inputs under the keys 0, 1, ..., and keyword inputs under their names.
        extra: Captum's ``additional_forward_args``, passed after the positional inputs.
        origin: The example that each row comes from. It follows :meth:`take`, so that per-example
            targets stay right when a method repeats or reorders the rows.
    """

    inputs: Mapping[Key, Any]
    extra: tuple[Any, ...]
    origin: Tensor

    @classmethod
    def of(cls, encoded: Any, additional_forward_args: Any = None) -> "Batch":
        """From a tensor, or a tuple or mapping of tensors."""
        if isinstance(encoded, Mapping):
            inputs = dict(encoded)
        else:
            inputs = dict(enumerate(encoded if isinstance(encoded, tuple | list) else (encoded,)))
        tensors = [value for value in inputs.values() if isinstance(value, Tensor) and value.ndim]
        if not tensors:
            raise TypeError(
                "The model's inputs hold no tensor. Pass tensors, or a modality that encodes your examples."
            )
        extra = () if additional_forward_args is None else additional_forward_args
        return cls(inputs, extra if isinstance(extra, tuple) else (extra,), torch.arange(len(tensors[0])))

    def __len__(self) -> int:
        return len(self.origin)

    @property
    def args(self) -> tuple[Any, ...]:
        return (*(value for key, value in self.inputs.items() if isinstance(key, int)), *self.extra)

    @property
    def kwargs(self) -> dict[str, Any]:
        return {key: value for key, value in self.inputs.items() if isinstance(key, str)}

    @property
    def main(self) -> Key:
        """The key of the input that holds the example's features: token ids, pixels, columns."""
        if "input_ids" in self.inputs:
            return "input_ids"
        return min(
            (key for key, value in self.inputs.items() if isinstance(value, Tensor)),
            key=lambda key: "mask" in str(key),
        )

    def with_inputs(self, changes: Mapping[Key, Any]) -> "Batch":
        return replace(self, inputs={**self.inputs, **changes})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def visit(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor) else value

        inputs = {key: visit(value) for key, value in self.inputs.items()}
        return replace(self, inputs=inputs, extra=tuple(map(visit, self.extra)))

    def take(self, rows: Tensor) -> "Batch":
        """These rows, in this order. Tensors of another length than the batch are shared by all rows."""
        taken = self.map(lambda tensor: tensor[rows] if tensor.shape[:1] == (len(self),) else tensor)
        return replace(taken, origin=self.origin[rows])

    def repeat(self, times: int) -> "Batch":
        return self.take(torch.arange(len(self)).repeat(times))

    def split(self, size: int) -> list["Batch"]:
        return [self.take(rows) for rows in torch.arange(len(self)).split(size)]
