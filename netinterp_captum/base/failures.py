"""Telling "the user's model cannot do this" from a full memory, a broken device and a bug in this package.

Only the first is a fact about the model. Code that tries something on a model, and goes on if that fails, uses
:class:`Attempt` and never a bare ``except RuntimeError``.
"""

import re
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, TypeVar

import torch

T = TypeVar("T")

PACKAGE = __name__.partition(".")[0]
# What a model may raise on inputs that do not suit it.
MODEL_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
# Most allocators raise a plain RuntimeError, so only the message tells. cuBLAS and cuDNN also report a full
# memory as a handle that is not initialized, or as a convolution for which they find no algorithm.
RESOURCE_MESSAGE = re.compile(
    r"out.of.(\w+.)?memory|not enough memory|(can't|cannot|failed to) allocate|bad.alloc|alloc(ation)?_failed"
    r"|resource_exhausted|invalid buffer size|status_not_initialized|(cuda|hip) error"
    r"|unable to find (an engine|a valid cudnn algorithm)",
    re.IGNORECASE,
)


class ModelLimitation(Exception):
    """The base of the errors with which this package reports something that a model does not offer."""


class UnsuitableModel(ModelLimitation, ValueError):
    """The model ran, but not in the way that the method needs."""


def call_model(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the user's model, one of its operations or its backward pass.

    This frame in a traceback is what marks an error as the model's.
    """
    return function(*args, **kwargs)


def _frames(error: BaseException) -> list[FrameType]:
    """From where the error was caught to where it was raised."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def is_resource_failure(error: BaseException) -> bool:
    """Whether memory ran out or the device failed, in this error or in one that led to it."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError | OSError) and RESOURCE_MESSAGE.search(str(error)):
        return True
    earlier = error.__cause__ or error.__context__
    if earlier is None or earlier is error:
        return False
    # An error that the caller is handling, as when it retries with smaller batches, did not lead to this one.
    is_related = error.__cause__ is not None or not set(_frames(earlier)[:1]).isdisjoint(_frames(error))
    return is_related and is_resource_failure(earlier)


def is_model_failure(error: BaseException) -> bool:
    """Whether the error says that the model cannot do what was tried.

    It does if it is a :class:`ModelLimitation`, or if it arose under :func:`call_model` and not in one of this
    package's hooks.
    """
    if is_resource_failure(error):
        return False
    if isinstance(error, ModelLimitation):
        return True
    our_calls = [
        frame.f_code.co_name
        for frame in _frames(error)
        if str(frame.f_globals.get("__name__")).partition(".")[0] == PACKAGE
    ]
    # A TorchFunctionMode only passes an operation on, so the error belongs to whoever asked for the operation.
    while our_calls[-2:] == ["__torch_function__", call_model.__name__]:
        del our_calls[-2:]
    return isinstance(error, MODEL_ERRORS) and our_calls[-1:] == [call_model.__name__]


class Attempt:
    """A ``with`` block that ends quietly if the model cannot do what it tries. Any other error is raised.

    Attributes:
        error: The model's error, or None if the block ran to its end.

    Example:
        >>> with Attempt() as attempt:
        ...     call_model(torch.nn.Linear(3, 2), torch.ones(5))
        >>> type(attempt.error).__name__
        'RuntimeError'
    """

    error: BaseException | None = None

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        if error is None or not is_model_failure(error):
            return False
        traceback.clear_frames(trace)  # They hold the failed pass's tensors.
        self.error = error
        return True
