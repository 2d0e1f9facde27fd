"""Access to real data and downloaded models: skipped where they are missing, but required in CI."""

import functools
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_tutorials.py", "test_docs.py", "test_text.py"))


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("NETINTERP_DATA")
    if not folder or not Path(folder).is_dir():
        unavailable("set NETINTERP_DATA to the folder of data sets (see tutorials/corpora.py)")
    return Path(folder)


@pytest.fixture(scope="session")
def pretrained():
    """pretrained("AutoTokenizer", name) loads with that transformers class, once. Settings change its config."""
    import transformers

    @functools.cache
    def load(kind, name, **settings):
        try:
            return getattr(transformers, kind).from_pretrained(name, **settings)
        except OSError as error:
            unavailable(f"{name} could not be downloaded: {error}")

    return load


@pytest.fixture
def network():
    """A small classifier whose hidden layer, "1", has several units; with inputs and labels for it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 3))
    inputs = torch.randn(300, 4)
    return model, inputs, ["cat" if value > 0 else "dog" for value in inputs[:, 0]]


@pytest.fixture
def concepts(network):
    model, inputs, labels = network
    return LayerConceptGraph(model, "1", discovery=GraphCommunities.paper()).fit(inputs, labels)
