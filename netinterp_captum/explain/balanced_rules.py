"""What the balanced gradient does at each of autograd's operations, which go by their names.

Every rule passes on exactly what it receives: gradient times input, summed, equals gradient times output, less
any bias. The rules follow Ali et al. (2022), *XAI for Transformers: Better Explanations through Conservative
Propagation*, and Mehri et al. (2025), *LibraGrad*.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.tensors import at_least_float32

# From a node, the gradient at its output and the plain gradient at its first input, to the balanced one there.
Rule = Callable[[Any, Tensor, Tensor], Tensor]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Linear, or linear in pieces through 0, so that the plain gradient is balanced already.
LINEAR = _names(
    """AccumulateGrad Add Sub Rsub Neg Sum Mean Cumsum Alias Clone Copy CopySlices ToCopy View UnsafeView
    ReshapeAlias AsStrided Expand Repeat Squeeze Unsqueeze T Transpose Permute Flip Roll Slice Select Split
    SplitWithSizes UnsafeSplit Unbind Cat Stack Index IndexPut IndexSelect IndexAdd IndexCopy IndexFill Gather
    Scatter ScatterAdd SliceScatter SelectScatter MaskedFill MaskedScatter MaskedSelect Where Tril Triu Diagonal
    Unfold Im2Col Col2Im PixelShuffle PixelUnshuffle ChannelShuffle PackPaddedSequence NativeDropout NanToNum
    ConstantPadNd Relu LeakyRelu PreluKernel Threshold Hardtanh Clamp ClampMin ClampMax Abs Max Min Amax Amin
    Maximum Minimum Topk Sort Norm LinalgVectorNorm FftR2C FftC2C FftC2R ViewAsReal ViewAsComplex
    BackwardHookFunction"""
)
LINEAR_FAMILIES = ("MaxPool", "AvgPool", "Adaptive", "Upsample", "ReflectionPad", "ReplicationPad")

# For each product, the places of its two factors among its inputs.
PRODUCTS = dict.fromkeys(("Mul", "Mm", "Bmm", "GroupedMm", "Mv", "Dot", "Linear", "Convolution"), (0, 1))
PRODUCTS |= dict.fromkeys(("Addmm", "Baddbmm", "Addmv", "Addcmul"), (1, 2))

# Of two factors, the one that is more of a gate counts as a constant. A tanh gates only a plain signal.
GATES = {"Tanh": 1} | dict.fromkeys(
    ("Softmax", "SafeSoftmax", "Sigmoid", "Hardsigmoid", "Erf", "Exp", "Rsqrt", "Reciprocal"), 2
)

# After the last weights these only turn scores into probabilities, and the plain gradient serves.
READOUTS = _names("Softmax LogSoftmax Logsumexp LogSigmoid Log Exp")


def _secant(x: Tensor, rise: Tensor, gradient: Tensor, plain: Tensor) -> Tensor:
    """The slope of the line from 0, in the place of the tangent's. Near 0 the two are the same."""
    return torch.where(x.abs() < 1e-3, plain, gradient * rise / x)


def _activation(function: Callable[[Any, Tensor], Tensor]) -> Rule:
    def rule(node: Any, gradient: Tensor, plain: Tensor) -> Tensor:
        x = at_least_float32(node._saved_self)
        return _secant(x, function(node, x) - function(node, x.new_zeros(())), gradient, plain)

    return rule


def _squashed(centre: float) -> Rule:
    """For tanh and the sigmoid, of which autograd keeps only the result."""

    def rule(node: Any, gradient: Tensor, plain: Tensor) -> Tensor:
        rise, reach = at_least_float32(node._saved_result) - centre, 1 - torch.finfo(plain.dtype).eps / 2
        return _secant(
            (rise / (1 - centre)).clamp(-reach, reach).atanh() / (1 - centre), rise, gradient, plain
        )

    return rule


def _elu(node: Any, gradient: Tensor, plain: Tensor) -> Tensor:
    alpha, scale, stretch = node._saved_alpha, node._saved_scale, node._saved_input_scale
    if hasattr(node, "_saved_self"):
        x = at_least_float32(node._saved_self)
    else:  # It ran in place.
        y = at_least_float32(node._saved_result) / scale
        x = torch.where(y > 0, y, (y / alpha).clamp(min=-1 + 1e-7).log1p() / stretch)
    return _secant(x, scale * torch.where(x > 0, x, alpha * (stretch * x).expm1()), gradient, plain)


def _glu(node: Any, gradient: Tensor, plain: Tensor) -> Tensor:
    # Autograd reports a negative axis as an unsigned number.
    axis = (node._saved_dim + 2**63) % 2**64 - 2**63
    signal, gate = plain.chunk(2, axis)
    return torch.cat([signal, torch.zeros_like(gate)], axis)


def _scaled(gradient: Tensor, weight: Tensor | None, by_channel: bool = False) -> Tensor:
    if weight is None:
        return at_least_float32(gradient)
    return at_least_float32(gradient) * (
        weight.view(-1, *[1] * (gradient.ndim - 2)) if by_channel else weight
    )


def _normalised(gradient: Tensor, inverse_spread: Tensor, centred: bool = True) -> Tensor:
    """Through a norm whose divisor is a constant. Each divisor serves one run of adjoining values."""
    runs = gradient.reshape(inverse_spread.numel(), -1)
    runs = runs - runs.mean(1, keepdim=True) if centred else runs
    return (runs * inverse_spread.reshape(-1, 1)).view(gradient.shape)


def _batch_norm(node: Any, gradient: Tensor, plain: Tensor) -> Tensor:
    """It is linear unless it takes its statistics from the input, as an instance norm does."""
    if not node._saved_training:
        return plain
    by_channel = _scaled(gradient, node._saved_weight, True).transpose(0, 1)
    return _normalised(by_channel, node._saved_result2).transpose(0, 1)


RULES: dict[str, Rule] = {
    "Gelu": _activation(lambda node, x: functional.gelu(x, approximate=node._saved_approximate)),
    "Silu": _activation(lambda _, x: functional.silu(x)),
    "Mish": _activation(lambda _, x: functional.mish(x)),
    "Hardswish": _activation(lambda _, x: functional.hardswish(x)),
    "Hardsigmoid": _activation(lambda _, x: functional.hardsigmoid(x)),
    "Softplus": _activation(lambda node, x: functional.softplus(x, node._saved_beta, node._saved_threshold)),
    "Elu": _elu,
    "Tanh": _squashed(0.0),
    "Sigmoid": _squashed(0.5),
    "Glu": _glu,
    "Pow": lambda node, _, plain: plain / (node._saved_exponent or 1),
    "Sqrt": lambda _, __, plain: 2 * plain,
    "NativeLayerNorm": lambda node, gradient, _: _normalised(
        _scaled(gradient, node._saved_weight), node._saved_result2
    ),
    "FusedRmsNorm": lambda node, gradient, _: _normalised(
        _scaled(gradient, node._saved_weight), node._saved_result1, centred=False
    ),
    "NativeGroupNorm": lambda node, gradient, _: _normalised(
        _scaled(gradient, node._saved_weight, True), node._saved_result2
    ),
    **dict.fromkeys(("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"), _batch_norm),
}
