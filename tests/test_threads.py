"""Threads that share a fit, or its model, each get their own result."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import netinterp_captum as nc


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
        by_job = list(pool.map(lambda job: [job() for _ in range(25)], jobs))
    for results, wanted in zip(by_job, expected, strict=True):
        torch.testing.assert_close(results, [wanted] * 25)
    assert model[1].training == training and torch.backends.mha.get_fastpath_enabled()
    assert not model[1]._forward_hooks


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def is_edited(concepts, network):
    """Runs the model, and says whether it gave the output without unit 0's neurons or the intact one."""
    model, inputs, _ = network
    intact, hidden = model(inputs), model[:2](inputs).detach()
    hidden[:, concepts.units[0].neurons.tolist()] = 0
    ablated = model[2:](hidden)

    def run():
        output = model(inputs)
        assert torch.allclose(output, ablated, atol=1e-6) != torch.equal(output, intact)
        return not torch.equal(output, intact)

    return run


@pytest.mark.parametrize("enter", [lambda work: work(), in_a_thread], ids=["here", "in a worker"])
def test_an_intervention_follows_the_work_that_its_block_hands_on(concepts, is_edited, enter):
    plain_start = threading.Thread.start

    def block():
        with nc.intervene(concepts, ablate=[0]):
            return [
                in_a_thread(is_edited),
                in_a_thread(lambda: in_a_thread(is_edited)),
                warm_pool.submit(is_edited).result(),
                asyncio.run(asyncio.to_thread(is_edited)),
            ]

    with ThreadPoolExecutor(1) as warm_pool:
        assert not warm_pool.submit(is_edited).result()
        assert enter(block) == [True] * 4
        assert not warm_pool.submit(is_edited).result()
    assert threading.Thread.start is plain_start


def test_an_intervention_leaves_other_threads_their_threads_and_their_tasks_alone(concepts, is_edited):
    is_open, results = threading.Event(), []

    def stranger():
        is_open.wait()
        results.extend([is_edited(), in_a_thread(is_edited), shared_pool.submit(is_edited).result()])

    thread = threading.Thread(target=stranger)
    thread.start()
    with ThreadPoolExecutor(1) as shared_pool, nc.intervene(concepts, ablate=[0]):
        shared_pool.submit(int).result()  # The pool's worker starts inside the block.
        is_open.set()
        thread.join()
    assert results == [False] * 3


def test_an_intervention_leaves_other_asyncio_tasks_alone(concepts, is_edited):
    async def inside():
        with nc.intervene(concepts, ablate=[0]):
            await asyncio.sleep(0)  # The other task runs now.
            return is_edited()

    async def outside():
        return is_edited()

    async def both():
        return await asyncio.gather(inside(), outside())

    assert asyncio.run(both()) == [True, False]
