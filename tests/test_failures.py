"""A full memory and our own bugs surface. Only the model's own refusals become facts about it."""

import pytest
import torch
from torch import nn

from netinterp_captum import LayerConceptGraph
from netinterp_captum.base.failures import Attempt, call_model
from netinterp_captum.data.batch import Batch
from netinterp_captum.explain import soundness
from netinterp_captum.model.embedding import embedding_tables
from netinterp_captum.model.hooks import OperationHook
from netinterp_captum.model.model import Model

FULL_MEMORY = [
    torch.OutOfMemoryError("Tried to take 2 GiB"),
    MemoryError(),
    RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"),
    RuntimeError("Invalid buffer size: 56.25 GB"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    RuntimeError("std::bad_alloc"),
]
ROWS = Batch.of(torch.ones(2, 4))


def raising(error):
    def forward(*_, **__):
        raise error

    return forward


@pytest.mark.parametrize("error", FULL_MEMORY, ids=repr)
def test_a_full_memory_is_not_the_models_refusal(error):
    with pytest.raises(type(error)):
        Model(raising(error)).output_or_none(ROWS)


def test_the_cpu_allocators_own_error_surfaces():
    with pytest.raises(RuntimeError, match="allocate"):
        Model(lambda rows: rows.new_empty(2**58)).output_or_none(ROWS)


def test_a_full_memory_surfaces_from_under_the_models_own_error():
    def forward(rows):
        try:
            raise torch.OutOfMemoryError
        except RuntimeError:
            raise ValueError("The encoder failed.") from None

    with pytest.raises(ValueError, match="encoder"):
        Model(forward).output_or_none(ROWS)


def test_a_retry_after_a_full_memory_still_learns_what_the_model_refuses():
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        assert Model(nn.Linear(3, 2)).output_or_none(ROWS) is None


def test_the_models_error_is_its_own_under_our_function_modes():
    model = Model(nn.Embedding(3, 2))
    with Attempt() as attempt:
        embedding_tables(model, Batch.of(torch.tensor([[7]])))
    assert isinstance(attempt.error, IndexError)


def test_our_error_inside_the_models_pass_surfaces():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    hook_point = LayerConceptGraph(model, "1").fit(torch.randn(50, 4)).fitted.hook_point
    with pytest.raises(RuntimeError, match="size"), Attempt(), OperationHook(lambda *_: None):
        hook_point.run(ROWS, lambda rows: rows[:, :3])  # The hook cannot copy so few neurons back.


def test_our_error_beside_the_models_pass_surfaces(monkeypatch):
    monkeypatch.setattr(soundness, "STEPS", ())
    with pytest.raises(IndexError):
        soundness.is_sound(lambda _, rows: call_model(torch.tanh, rows), lambda _: torch.ones(1, 4), 1e-7)


@pytest.mark.parametrize("is_backward", [False, True])
def test_a_full_memory_surfaces_from_every_pass_of_a_fit(is_backward):
    torch.manual_seed(0)
    model, rows = (
        nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid()),
        torch.randn(12, 4),
    )
    passes, failing = 0, None

    def count(*_):
        nonlocal passes
        passes += 1
        if passes == failing:
            raise RuntimeError("MPS backend out of memory")

    def count_backward(module, inputs, output):
        if output.requires_grad:
            output.register_hook(count)

    model[2].register_forward_hook(count_backward if is_backward else count)
    concepts = LayerConceptGraph(model, "1")
    concepts.fit(rows, rows[:, 0])
    assert passes
    for failing in range(1, passes + 1):  # noqa: B007
        passes = 0
        with pytest.raises(RuntimeError, match=r"^MPS"):
            concepts.fit(rows, rows[:, 0])
