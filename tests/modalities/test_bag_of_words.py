"""Any text vectorizer serves, and a removed word gives the vector of the text without it."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from sklearn.pipeline import make_pipeline, make_union
from torch import nn

import netinterp_captum as nc
from tests.words import random_texts

TEXTS = random_texts(100, ["the", "film", "was", "very", "good", "bad", "dull", "great", "plot", "story"], 3)
VECTORIZERS = {
    "counts": CountVectorizer(),
    "tfidf": TfidfVectorizer(sublinear_tf=True),
    "l1": TfidfVectorizer(norm="l1", stop_words=["the"]),
    "bigrams": TfidfVectorizer(ngram_range=(1, 2)),
    "letters": CountVectorizer(analyzer="char_wb", ngram_range=(3, 3)),
    "hashing": HashingVectorizer(n_features=64),
    "pipeline": make_pipeline(CountVectorizer(), TfidfTransformer()),
    "union": make_union(CountVectorizer(), HashingVectorizer(n_features=16)),
    "dense": make_pipeline(TfidfVectorizer(), TruncatedSVD(6, random_state=0)),
}


@pytest.mark.parametrize("name", VECTORIZERS)
def test_omission_is_deletion(name):
    vectorizer, words = VECTORIZERS[name].fit(TEXTS), ["good", "dull", "plot", "good"]

    def vectors(texts):
        return torch.tensor(sparse.csr_array(vectorizer.transform(texts)).toarray()).float()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(vectors(["a"]).shape[1], 32), nn.ReLU(), nn.Linear(32, 2))
    concepts = nc.LayerConceptGraph(model, "1", modality=nc.BagOfWords(vectorizer), discovery=nc.SVD(4)).fit(
        TEXTS
    )
    (result,) = nc.compare(concepts, [" ".join(words)], 1)
    assert result.features == ["dull", "good", "plot"]
    values = model(vectors([" ".join(x for x in words if x != gone) for gone in [None, *result.features]]))[
        :, 1
    ]
    np.testing.assert_allclose(result.scores["omission"], (values[0] - values[1:]).detach(), atol=1e-5)
    if name == "dense":
        assert "omission" in result.flags["saliency"]
    else:
        change = values[0] - model(vectors([""]))[0, 1]
        assert result.scores["integrated_gradients"].sum() == pytest.approx(change.item(), abs=0.02)


def test_a_removal_may_give_sparse_rows():
    class SparseVariants(nc.BagOfWords):
        def remove(self, batch, features, keep):
            return super().remove(batch, features, keep).map(torch.Tensor.to_sparse)

    vectorizer = CountVectorizer().fit(TEXTS)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 2))
    fits = (
        nc.LayerConceptGraph(model, "1", modality=kind(vectorizer), discovery=nc.SVD(4)).fit(TEXTS)
        for kind in (nc.BagOfWords, SparseVariants)
    )
    (dense,), (ours,) = (
        nc.compare(fit, ["good dull plot"], methods=["concepts", "omission"]) for fit in fits
    )
    for method, scores in dense.scores.items():
        np.testing.assert_allclose(ours.scores[method], scores, atol=1e-6)
