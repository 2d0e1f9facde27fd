"""Threads that share a fit, or its model, each get their own result."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import netinterp_captum as nc


@pytest.mark.filterwarnings("ignore:A new thread")
@pytest.mark.parametrize("training", [False, True])
def test_calls_at_the_same_time(concepts, network, training):
    model, inputs, _ = network

    def edited():
        with nc.intervene(concepts, ablate=[0]):
            return model(inputs[24:32])

    jobs = [
        lambda: concepts.transform(inputs[:8]),
        lambda: concepts.attribute(inputs[8:16], target=0),
        lambda: concepts.attribute(inputs[8:16], target=1, method="ablation"),
        lambda: model(inputs[16:24]),
        edited,
    ]
    expected = [job() for job in jobs]
    model.train(training)[0].register_forward_hook(lambda *_: time.sleep(0.001))
    with ThreadPoolExecutor(len(jobs)) as pool:
        found = list(pool.map(lambda job: [job() for _ in range(25)], jobs))
    for results, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(results, [wanted] * 25)
    assert model[1].training == training and torch.backends.mha.get_fastpath_enabled()
    assert not model[1]._forward_hooks


def test_an_intervention_reaches_the_threads_that_start_inside_it(concepts, network):
    model, inputs, _ = network
    intact, inner = model(inputs), []
    with ThreadPoolExecutor(1) as older:
        older.submit(int).result()
        with nc.intervene(concepts, ablate=[0]):
            (thread := threading.Thread(target=lambda: inner.append(model(inputs)))).start()
            thread.join()
            is_main = threading.current_thread() is threading.main_thread()
            assert torch.equal(inner[0], model(inputs) if is_main else intact)
            assert torch.equal(older.submit(model, inputs).result(), intact) and not torch.equal(
                model(inputs), intact
            )
