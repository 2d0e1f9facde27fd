"""Switching points on bag-of-words models, and LIME's recall: ``python -m benchmarks.explanations``.

Results are kept under ``~/.cache/netinterp/explanations``. docs/benchmarks.md gives the method.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from benchmarks.explanations_cache import kept, measured, paired_ratio, summary
from netinterp_captum import BagOfWords, GraphCommunities, LayerConceptGraph, compare
from netinterp_captum.data.batch import Batch
from tutorials.corpora import load_table
from tutorials.models import train_bag_of_words

EPOCHS = {"20news": 5, "imdb": 2}
DOCUMENTS = {"20news": 100, "imdb": 50}
LIME = {f"LIME-{n}": ("lime", {"n_samples": n}) for n in (500, 1000, 1500, 2000, 5000)}
METHODS = {"random": "random", **LIME} | {name: name for name in ("omission", "saliency", "gradient_x_input")}
ON_PROBABILITY = {f"{name}, probability": LIME[name] for name in ("LIME-500", "LIME-5000")}
K = 10


class SparseVariants(BagOfWords):
    """The same removal as sparse rows, which spares multiplying 25,000 columns that are nearly all zero."""

    def remove(self, batch, features, keep):
        counts, columns = batch.inputs[0][0], torch.nonzero(features.index >= 0)[:, 0]
        rows, words = keep.nonzero().T
        cells = torch.stack([rows, columns[words]])
        shape = len(keep), len(counts)
        variants = torch.sparse_coo_tensor(
            cells, counts[cells[1]], shape, is_coalesced=True, check_invariants=False
        )
        return Batch.of(variants)


class Probability(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, counts):
        return self.logits(counts).softmax(1)


def as_module(regression):
    """Two logits, whose difference is the regression's."""
    layer, halves = nn.Linear(regression.coef_.shape[1], 2), torch.tensor([-0.5, 0.5])
    layer.weight.data = halves[:, None] * torch.tensor(regression.coef_).float()
    layer.bias.data = halves * float(regression.intercept_[0])
    return nn.Sequential(layer)


def sparse_regression(counts, labels, most_words):
    """The least penalised of a series of lasso models that uses at most K words of any document."""
    chosen = None
    for strength in np.geomspace(0.3, 3000, 40) / len(labels):
        fitted = LogisticRegression(C=strength, l1_ratio=1, solver="liblinear", random_state=0).fit(
            counts, labels
        )
        if most_words(fitted.coef_[0] != 0) > K:
            break
        chosen = fitted
    return chosen


def recall(name, train, texts, vectorizer):
    """The share of the sparse model's words in a document that K-sparse LIME finds from probabilities."""
    counts, present = vectorizer.transform(train.text), vectorizer.transform(texts) > 0
    regression = sparse_regression(counts, train.label, lambda used: present[:, used].sum(1).max())
    used = set(vectorizer.get_feature_names_out()[regression.coef_[0] != 0])
    concepts = LayerConceptGraph(
        Probability(as_module(regression)), "logits", modality=SparseVariants(vectorizer)
    )
    concepts.fit(train.text[:200])
    methods = {
        "LIME-5000": ("lime", {"n_samples": 5000, "n_features": K}),
        "default": ("lime", {"n_features": K}),
    }

    def run(key):
        result = compare(concepts, [key[0]], methods=methods | {"random": "random"}, batch_size=1000)[0]
        true = used.intersection(result.features)
        tops = {
            method: {result.features[i] for i in np.argsort(-abs(scores))[:K] if scores[i]}
            for method, scores in result.scores.items()
        }
        return {method: len(true & top) / len(true) for method, top in tops.items() if true}

    get = kept(f"{name}-recall", run)
    table = pd.DataFrame([get((text, len(used))) for text in texts]).dropna()
    print(f"Recall of a model of {len(used)} words, on the {len(table)} documents that have one:")
    print(table.mean().round(3).to_string(), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, help="test documents, sampled with seed 0")
    parser.add_argument("--data", nargs="+", default=list(EPOCHS), choices=list(EPOCHS))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    for name in arguments.data:
        train, test = load_table(name, "train"), load_table(name, "test")
        texts = test.text.sample(frac=1, random_state=0).tolist()[: arguments.documents or DOCUMENTS[name]]
        mlp = train_bag_of_words(train.text, train.label, epochs=EPOCHS[name])
        vectorizer = mlp.vectorizer
        regression = LogisticRegression(solver="liblinear", random_state=0)
        regression.fit(vectorizer.transform(train.text), train.label)
        for kind, model, layer, methods, accuracy in (
            (
                "LR",
                as_module(regression),
                "0",
                METHODS,
                regression.score(vectorizer.transform(test.text), test.label),
            ),
            (
                "MLP",
                mlp.model,
                "hidden",
                METHODS | {"concepts": "concepts"},
                mlp.accuracy(test.text, test.label),
            ),
        ):
            concepts = LayerConceptGraph(
                model,
                layer,
                modality=SparseVariants(vectorizer),
                discovery=GraphCommunities(directions=False),
            ).fit(train.text[:5000])
            table = measured(f"{name}-{kind}", concepts, texts, methods, batch_size=1000)
            if kind == "MLP":
                options = {
                    "target": lambda logits, _: logits.softmax(1)[:, 1],
                    "threshold": 0.5,
                    "batch_size": 1000,
                }
                table = pd.concat(
                    [table, measured(f"{name}-{kind}", concepts, texts, ON_PROBABILITY, **options)]
                )
            print(f"{name}, {kind}: accuracy {accuracy:.3f}, {table.features.mean():.0f} features a document")
            print(summary(table).round(4).to_string())
            if kind == "MLP":
                inside = (concepts.units.membership >= 0).sum()
                print(f"{len(concepts.units)} units hold {inside} of 32 neurons")
                print(f"concepts / LIME-5000: {paired_ratio(table, 'concepts', 'LIME-5000')}")
            print(flush=True)
        recall(name, train, texts, vectorizer)


if __name__ == "__main__":
    main()
