"""Runs the docstrings' examples on tiny models."""

import copy

import pytest
import torch


@pytest.fixture(scope="session")
def example_names():
    from tests import examples

    return examples.example_names()


@pytest.fixture(autouse=True)
def docstring_examples(request):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    names = request.getfixturevalue("example_names")
    request.node.dtest.globs.update(names, concepts=copy.copy(names["concepts"]))
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    torch.manual_seed(0)
    yield
    pyplot.close("all")
