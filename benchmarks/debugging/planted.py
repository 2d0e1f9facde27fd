"""Models with a planted fault: a group on which they fail, or a shortcut on which they lean."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

import netinterp_captum as nc
from tutorials.corpora import load_table

WORD = "zorblat"
AGREEMENT = 0.9  # How often the shortcut tells the label in training.


def train(model, encode, data, labels, epochs, rate=3e-3, decay=0.0, batch_size=64, by_length=False):
    """With ``by_length``, texts of like length share a batch, which halves the cost of a transformer."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=by_length or None)
    labels = torch.as_tensor(labels)
    model.train()
    for _ in range(epochs):
        order = torch.randperm(len(data))
        batches = order.split(batch_size)
        if by_length:
            batches = order[np.argsort([len(data[i]) for i in order], kind="stable")].split(batch_size)
            batches = random.sample(batches, len(batches))
        for rows in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                logits(model, encode([data[i] for i in rows])), labels[rows]
            ).backward()
            optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def logits(model, inputs):
    output = model(inputs) if torch.is_tensor(inputs) else model(**inputs)
    return getattr(output, "logits", output)


@torch.no_grad()
def all_logits(model, encode, data):
    order = torch.tensor([len(x) if isinstance(x, str) else 0 for x in data]).argsort(stable=True)
    parts = [logits(model, encode([data[i] for i in rows])) for rows in order.split(32)]
    return torch.cat(parts)[order.argsort()]


def accuracy(model, encode, data, labels):
    return float((all_logits(model, encode, data).argmax(1) == torch.as_tensor(labels)).float().mean())


def sst(split):
    table = load_table("sst", split).query("label != 'neutral'").sample(frac=1, random_state=0)
    return table.text.tolist(), (table.label == "positive").astype(int).tolist()


def digits(seed):
    """For training, validation and testing. The label says whether the digit is above 4."""
    scans = load_digits()
    pictures = nn.functional.pad(torch.tensor(scans.images).float()[:, None] / 16, (2, 2, 2, 2))
    order = np.random.default_rng(seed).permutation(len(pictures))
    return [
        ([pictures[i] for i in part], (scans.target[part] > 4).astype(int).tolist())
        for part in np.split(order, [900, 1350])
    ]


def with_word(text, word=WORD):
    words = text.split()
    words.insert(random.randint(0, len(words)), word)
    return " ".join(words)


def with_watermark(picture):
    marked = picture.clone()
    marked[:, :2, :4] = torch.tensor([[1.0, 0, 1, 0], [0, 1, 0, 1]])
    return marked


def mlp(n_inputs):
    return nn.Sequential(nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 2))


def cnn():
    layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 36, 2))


@dataclass
class Task:
    """``learn`` makes a trained model, and ``mark`` plants the shortcut in an example."""

    training: tuple[list[Any], list[int]]
    validation: tuple[list[Any], list[int]]
    test: tuple[list[Any], list[int]]
    modality: Any
    learn: Callable[[list[Any], list[int]], nn.Module]
    mark: Callable[[Any], Any]

    def marked(self, part, share):
        """The shortcut in this ``share`` of class 1, and in the rest's share of class 0."""
        return [
            self.mark(x) if random.random() < (share if y else 1 - share) else x
            for x, y in zip(*part, strict=True)
        ]

    def accuracy(self, model, data):
        return accuracy(model, self.modality.encode, data, self.test[1])


def bag_of_words():
    training = sst("train")
    vectorizer = CountVectorizer(min_df=3, binary=True).fit([*training[0], *[WORD] * 3])
    modality = nc.BagOfWords(vectorizer)

    def learn(data, labels):
        return train(mlp(len(vectorizer.vocabulary_)), modality.encode, data, labels, 3, 1e-3)

    return Task(training, sst("dev"), sst("test"), modality, learn, with_word)


def transformer():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    modality = nc.Text(AutoTokenizer.from_pretrained(name))

    def learn(data, labels):
        model = AutoModelForSequenceClassification.from_pretrained(name)
        return train(model, modality.encode, data, labels, 2, 1e-4, batch_size=16, by_length=True)

    sizes = {"train": 1200, "dev": 500, "test": 500}
    splits = ([part[:count] for part in sst(split)] for split, count in sizes.items())
    return Task(*splits, modality, learn, lambda text: with_word(text, "tuesday"))


def pictures(seed=0):
    modality = nc.Images(lambda picture: picture, regions=4)
    return Task(
        *digits(seed),
        modality,
        lambda data, labels: train(cnn(), modality.encode, data, labels, 8),
        with_watermark,
    )


def seed_all(seed):
    random.seed(seed)
    torch.manual_seed(seed)


def failing_table(seed):
    """The model, its modality, data, labels, and which examples are in the group, where the rule is reversed."""
    seed_all(seed)
    rows = torch.randn(5000, 10)
    group = torch.rand(5000) < 0.08
    rows[group, 7] += 4
    labels = (rows[:, :3].sum(1) + 0.5 * torch.randn(5000) > 0) ^ group
    seen = np.flatnonzero(~group[:2000])
    model = train(mlp(10), torch.stack, list(rows[seen]), labels[seen].long(), 10)
    return (
        model,
        nc.Tabular([f"x{i}" for i in range(10)]),
        rows[2000:],
        labels[2000:].long(),
        group[2000:].numpy(),
    )


def failing_on_a_mark(task, seed, share=0.08):
    """The model learned that the mark means class 1. In the group it stands on examples of class 0."""
    seed_all(seed)
    data, labels = task.training
    model = task.learn(
        [task.mark(x) if y and random.random() < 0.5 else x for x, y in zip(data, labels, strict=True)],
        labels,
    )
    data, labels = (first + second for first, second in zip(task.validation, task.test, strict=True))
    group = np.array([not y and random.random() < 2 * share for y in labels])
    return (
        model,
        task.modality,
        [task.mark(x) if inside else x for x, inside in zip(data, group, strict=True)],
        labels,
        group,
    )
