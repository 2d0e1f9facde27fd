"""Under random augmentation, a prototype is the example that got the score."""

import random

import datasets
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

from netinterp_captum import SVD, LayerConceptGraph, Modality
from netinterp_captum.base.sampling import shuffled
from netinterp_captum.data import seeded_dataset
from netinterp_captum.data.examples import Examples

ROWS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))


class Jittered(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + self.noise(index), index % 2


def own_generator():
    generator = np.random.default_rng(0)
    return Jittered(lambda _: generator.normal())


def jitter(batch):
    return {"input": torch.tensor(batch["input"]) + torch.randn(4)}


def mark_as_started(worker):
    get_worker_info().dataset.started = True


def noise_once_started(index):
    assert get_worker_info() is None or get_worker_info().dataset.started
    return torch.randn(4)


DATA = {
    "torch": lambda: Jittered(lambda _: torch.randn(4)),
    "numpy": lambda: Jittered(lambda _: np.random.normal()),  # noqa: NPY002
    "random": lambda: Jittered(lambda _: random.random()),
    "transform": lambda: datasets.Dataset.from_dict({"input": ROWS.tolist()}).with_transform(jitter),
    "own-generator": own_generator,
    "collate": lambda: DataLoader(list(ROWS), 8, collate_fn=lambda rows: torch.stack(rows) + torch.randn(4)),
    "workers": lambda: DataLoader(
        Jittered(noise_once_started), 8, num_workers=1, worker_init_fn=mark_as_started
    ),
}


def row_of(example):
    return example["input"] if isinstance(example, dict) else example


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 2))


@pytest.mark.parametrize("budget", [0, 2**20])
@pytest.mark.parametrize("source", DATA)
def test_prototypes_have_their_scores(model, source, budget):
    concepts = LayerConceptGraph(model, "1", discovery=SVD(2)).fit(DATA[source](), memory_budget=budget)
    for unit in concepts.units:
        shown = torch.stack([row_of(prototype.example) for prototype in unit.prototypes])
        scores = concepts.units.transform(model[:2](shown).detach())[:, unit.index]
        assert scores.tolist() == pytest.approx([prototype.score for prototype in unit.prototypes], abs=1e-4)
        noise = shown - ROWS[[prototype.index for prototype in unit.prototypes]]
        assert len(noise[:, 0].unique()) == len(noise) > 1


def test_reading_leaves_the_users_random_numbers_alone():
    def draw_after(read):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        read()
        return random.random(), np.random.normal(), float(torch.rand(1))  # noqa: NPY002

    assert draw_after(lambda: list(Examples.of(DATA["torch"]()))) == draw_after(list)


def test_a_generator_of_its_own_is_refused_where_its_draws_cannot_be_held(model, monkeypatch):
    generator = np.random.default_rng(0)
    unprobed = int(shuffled(range(len(ROWS)))[-1])  # The first check rereads only a sample.
    rare = Jittered(lambda index: generator.normal() * (index == unprobed))
    with pytest.raises(ValueError, match=f"another example {unprobed} each time"):
        LayerConceptGraph(model, "1").fit(rare)
    monkeypatch.setattr(seeded_dataset, "MAX_HELD_BYTES", 100)
    with pytest.raises(ValueError, match="Turn its augmentation off"):
        LayerConceptGraph(model, "1").fit(own_generator())


def test_random_preprocessing_is_refused(model):
    class Noisy(Modality):
        def encode(self, examples):
            return torch.stack(examples) + torch.randn(4)

    with pytest.raises(ValueError, match="Noisy encodes example 0 differently"):
        LayerConceptGraph(model, "1", modality=Noisy()).fit(ROWS)
