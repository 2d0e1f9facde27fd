"""One small problem for each discovery and modality. Never change one: saved files were fitted to them.

Weights and data come from integers alone, so they are the same on every platform.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, FastICA
from sklearn.feature_extraction.text import CountVectorizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from transformers import PreTrainedTokenizerFast

import netinterp_captum as nc

WORDS = ("good", "fine", "bad", "dull", "not", "film", "plot", "the", "was", "very", "é", "and")


def draws(*shape, salt=0):
    """Numbers spread over [-1, 1]."""
    count = torch.arange(1, 1 + int(np.prod(shape))) + 1009 * salt
    return ((count**2 % 10_007 * count % 10_007 % 129 - 64) / 64).view(shape)


def weighted(model):
    for salt, weight in enumerate(model.parameters(), 1):
        weight.data = draws(*weight.shape, salt=salt)
    return model


@dataclass
class Problem:
    model: nn.Module
    layer: str
    data: Any
    modality: Any = None
    discovery: Any = None
    opened: bool = False

    @property
    def labels(self):
        return ["abc"[index % 3] for index in range(len(self.data))]

    def fit(self, **options):
        concepts = nc.LayerConceptGraph(
            self.model, self.layer, modality=self.modality, discovery=self.discovery
        )
        concepts.fit(self.data, self.labels, **options)
        return concepts.open(0) if self.opened else concepts


def mlp(n_inputs):
    return weighted(
        nn.Sequential(nn.Linear(n_inputs, 16), nn.ReLU(), nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 3))
    )


def tensors(discovery=None, **options):
    return Problem(mlp(3), "1", draws(60, 3), discovery=discovery, **options)


def wide():
    """From 256 neurons on, rows are compressed before they are scored."""
    model = weighted(nn.Sequential(nn.Linear(6, 256), nn.GELU(), nn.Linear(256, 3)))
    return Problem(model, "1", draws(60, 6), discovery=nc.GraphCommunities(3, min_penalty=0.9))


def sentences():
    picks = ((draws(48, 6) + 1) * 64).long() % len(WORDS)
    return [" ".join(WORDS[word] for word in row[: 3 + i % 4]) for i, row in enumerate(picks.tolist())]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(len(WORDS) + 4, 3), mlp(3)

    def forward(self, input_ids, attention_mask):
        return (self.body(self.embedding(input_ids)) * attention_mask[..., None]).sum(1)


def text():
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "mask_token": "[MASK]"}
    vocabulary = {word: i for i, word in enumerate([*special.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    modality = nc.Text(PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special))
    return Problem(weighted(Reader()), "body.1", sentences(), modality)


def bag_of_words():
    return Problem(mlp(4), "1", sentences(), nc.BagOfWords(CountVectorizer(vocabulary=WORDS[:4])))


def images():
    model = weighted(nn.Sequential(nn.Conv2d(1, 12, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3)))
    pictures = [Image.fromarray(levels) for levels in (127 * (draws(30, 4, 4) + 1)).byte().numpy()]
    modality = nc.Images(lambda picture: torch.tensor(np.array(picture))[None] / 127 - 1, mode="L", regions=2)
    return Problem(model, "1", pictures, modality)


def tabular():
    return Problem(mlp(3), "1", draws(60, 3).numpy(), nc.Tabular(["age", "a=b, c", "income"]))


PROBLEMS = {
    "default": tensors,
    "wide": wide,
    "paper": lambda: tensors(nc.GraphCommunities.paper()),
    "opened": lambda: tensors(nc.GraphCommunities(2), opened=True),
    "svd": lambda: tensors(nc.SVD(3)),
    "nmf": lambda: tensors(nc.Decomposition(NMF(3, max_iter=2000))),
    "ica": lambda: tensors(nc.Decomposition(FastICA(3, max_iter=2000))),
    "kmeans": lambda: tensors(nc.Decomposition(KMeans(3), unit_rows=True)),
    **{build.__name__: build for build in (text, bag_of_words, images, tabular)},
}


def description(concepts):
    """What a fit says about itself, without running its model."""

    def prototype(best):
        excerpt = best.excerpt
        profile = None if best.profile is None else np.nan_to_num(best.profile, nan=-99).tolist()
        shown = [
            excerpt.text,
            excerpt.word,
            excerpt.span,
            excerpt.word_index,
            excerpt.token_spans,
            excerpt.box,
        ]
        example = best.example if isinstance(best.example, str) else np.asarray(best.example).tolist()
        return [best.index, best.score, best.position, best.label, shown, profile, example]

    graph = concepts.graph
    return {
        "graph": [graph.coefficients.sum(), graph.penalty[0], graph.rule, graph.n_edges, graph.modularity],
        "units": [
            {
                "about": [unit.name, unit.neurons.tolist(), unit.top_words, list(unit.label_counts.items())],
                "neighbors": list(unit.neighbors.items()),
                "histogram": [unit.histogram[0].tolist(), unit.histogram[1][[0, -1]].tolist()],
                "ranked": [best.index for best in sum(unit.quantiles.values(), unit.prototypes)],
                "best": prototype(unit.prototypes[0]),
            }
            for unit in concepts.units
        ],
    }


def results(concepts, problem):
    """The scores, codes and ledgers of a few examples."""
    examples = problem.data[:3]
    ledgers = concepts.explain(examples, target=1)
    numbers = {
        "transform": concepts.transform(examples),
        "transform by position": concepts.transform(examples, per="position"),
        "codes": concepts.codes(examples),
        "shares": [np.asarray(ledger.shares) for ledger in ledgers],
        "ledgers": [[ledger.output, ledger.base, ledger.remainder] for ledger in ledgers],
    }
    return {name: np.asarray(value, float).round(6).tolist() for name, value in numbers.items()}
