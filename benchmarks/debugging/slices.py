"""``diagnose`` on planted groups, on random errors, and on DistilBERT beside k-means."""

import re

import numpy as np
import torch
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

import netinterp_captum as nc
from netinterp_captum.analysis.diagnosis.significance import against_confidence

from . import planted as faults
from .fits import fitted

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def report(name, found, group):
    top = found.slices.examples[0] if len(found.slices) else []
    share, recall = (group[top].mean(), group[top].sum() / group.sum()) if top else (0, 0)
    print(
        f"{name}: the top slice is {share:.2f} the group, and holds {recall:.2f} of it. {found.on_words}",
        flush=True,
    )


def planted():
    words = faults.bag_of_words()
    problems = {
        "table": faults.failing_table,
        "pictures": lambda seed: faults.failing_on_a_mark(faults.pictures(seed), seed),
        "bag of words": lambda seed: faults.failing_on_a_mark(words, seed),
    }
    for name, make in problems.items():
        for seed in range(3):
            model, modality, data, labels, group = make(seed)
            concepts = nc.LayerConceptGraph(model, modality=modality).fit(data)
            report(f"{name}, {len(concepts.units)} units", nc.diagnose(concepts, data, labels), group)
    model, modality, data, labels, _ = faults.failing_table(0)
    concepts = nc.LayerConceptGraph(model, modality=modality).fit(data)
    errors = np.random.default_rng(0).random((100, 1000)) < 0.15
    alarms = sum(
        len(nc.diagnose(concepts, data[:1000], errors=x, seed=i).slices) > 0 for i, x in enumerate(errors)
    )
    print(f"Random errors: {alarms} of 100 seeds report a slice")


@torch.no_grad()
def mean_rows(concepts, texts):
    feed, means = concepts.fitted.feed(texts), np.zeros((len(texts), concepts.units.n_neurons))
    for examples, batch, _ in feed.batches():
        rows = concepts.fitted.reader.rows(examples, batch, *concepts.fitted.tap.read(batch))
        means[examples] = rows.pooled("mean").values
    return means


def k_means_slices(rows, examples, n_clusters):
    """The same protocol: the worst eight clusters of one half must hold on the other."""
    clusters, errors, unseen = (
        KMeans(n_clusters, random_state=0).fit_predict(rows),
        examples.error,
        examples.held_out,
    )

    def p_value(inside, among):
        wrong = errors[among]
        return stats.hypergeom.sf(
            wrong[inside[among]].sum() - 1, len(wrong), wrong.sum(), inside[among].sum()
        )

    tried = [x for x in (clusters == each for each in range(n_clusters)) if p_value(x, ~unseen) < 0.05]
    for inside in (tried := sorted(tried, key=lambda x: p_value(x, ~unseen))[:8]):
        expected, _ = against_confidence(
            *(np.asarray(x)[unseen] for x in (errors, examples.confidence, inside))
        )
        rate, corrected = errors[inside & unseen].mean(), min(1, len(tried) * p_value(inside, unseen))
        print(
            f"k-means {n_clusters}: size {inside.sum()}, error {rate:.2f}, expected {expected:.2f}, p {corrected:.2g}"
        )


def on_sst():
    concepts = fitted(
        "AutoModelForSequenceClassification", DISTILBERT, *(x[:2000] for x in faults.sst("train"))
    )
    print(*concepts.units, sep="\n")
    terms = [re.findall(r"[a-z]+", unit.name.replace(" near ", " ")) for unit in concepts.units]
    print(
        sum(set(each) <= ENGLISH_STOP_WORDS for each in terms), "of", len(terms), "names hold only stop words"
    )
    texts, labels = faults.sst("test")
    print(found := nc.diagnose(concepts, texts, labels))
    rows = mean_rows(concepts, texts)
    for count in (10, len(concepts.units)):
        k_means_slices(rows, found.examples, count)
    # A planted group: reviews that end in a question, whose labels are the reverse of their words.
    group = np.random.default_rng(0).random(1000) < 0.08
    asked = [f"{text} Or is it ?" if inside else text for text, inside in zip(texts, group, strict=False)]
    report("DistilBERT", nc.diagnose(concepts, asked, np.array(labels[:1000]) ^ group), group)
