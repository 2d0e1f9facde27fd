"""Recognising a model's weights, also in another precision and on another device."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

HALVES = ("float16", "bfloat16")
N_SAMPLED = 64


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Enough about a module's weights to tell rounding from training.

    Attributes:
        checksums: By precision, the CRC-32 of the weights rounded to it.
        precisions: The half precisions to which some or all of the weights have been rounded already.
        sample: A few weights from each tensor, in float32.
    """

    checksums: Mapping[str, int]
    precisions: list[str]
    sample: Tensor

    @classmethod
    def of(cls, module: nn.Module) -> "Fingerprint":
        checksums = dict.fromkeys(("float64", "float32", *HALVES), 0)
        stored_in, exact_in, sample = set(), set(HALVES), [torch.zeros(0)]
        for weight in module.state_dict().values():
            if not isinstance(weight, Tensor) or weight.is_meta or weight.is_quantized or weight.is_sparse:
                continue
            values = weight.cpu().contiguous().view(-1)
            for name, total in checksums.items():
                rounded = values.to(getattr(torch, name)) if values.is_floating_point() else values
                checksums[name] = zlib.crc32(rounded.view(torch.uint8).numpy().data, total)
                if name in exact_in and not torch.equal(rounded.to(values.dtype), values):
                    exact_in.remove(name)
            if values.is_floating_point():
                stored_in.add(str(values.dtype).removeprefix("torch."))
            sample.append(values[:: 1 + len(values) // N_SAMPLED].real.to(torch.float32, copy=True))
        return cls(checksums, [name for name in HALVES if name in stored_in | exact_in], torch.cat(sample))

    def matches(self, other: "Fingerprint") -> bool:
        """Whether one of the two is the other rounded, or both are roundings of the same weights."""
        precisions = ("float32", *self.precisions, *other.precisions)
        if any(self.checksums[name] == other.checksums[name] for name in precisions):
            return True
        # Neither half precision holds the other, so no checksum can agree. bfloat16 rounds by up to 2**-8.
        are_different_halves = self.precisions and other.precisions and self.precisions != other.precisions
        return (
            bool(are_different_halves)
            and self.sample.shape == other.sample.shape
            and torch.allclose(self.sample, other.sample, rtol=2**-8 + 2**-10, atol=2**-24, equal_nan=True)
        )
