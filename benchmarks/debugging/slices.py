"""``diagnose`` on planted groups, on random errors, and on DistilBERT beside k-means."""

import re

import numpy as np
import torch
from scipy import sparse, stats
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

import netinterp_captum as nc
from netinterp_captum.analysis.diagnosis.pipeline import ALPHA, MIN_SIZE
from netinterp_captum.analysis.diagnosis.rules import Features
from netinterp_captum.analysis.diagnosis.significance import Halves, against_confidence
from netinterp_captum.analysis.diagnosis.slices import find_slices

from . import planted as faults
from .fits import DISTILBERT, fitted


def report(name, diagnosis, group):
    top = diagnosis.slices.examples[0] if len(diagnosis.slices) else []
    share, recall = (group[top].mean(), group[top].sum() / group.sum()) if top else (0, 0)
    n_pieces = sum(group[examples].mean() > 0.5 for examples in diagnosis.slices.examples)
    print(
        f"{name}: the top slice is {share:.2f} the group, and holds {recall:.2f} of it. {n_pieces} of "
        f"{len(diagnosis.slices)} slices are mostly the group. {diagnosis.on_words}",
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


def false_alarms(n_runs=125):
    """The search alone, on the codes of 1,000 rows. The label is the prediction, but for 15% of them at random."""
    model, modality, data, _, _ = faults.failing_table(0)
    concepts, data = nc.LayerConceptGraph(model, modality=modality).fit(data), data[:1000]
    units = torch.cat([concepts.transform(data), concepts.codes(data)], 1).numpy()
    latents = sparse.csc_array(concepts.codes(data, of="latents").to_dense().numpy())
    rng, margins = np.random.default_rng(0), model(data).detach().diff()[:, 0].numpy()
    for share in (0.5, 0.12):
        predictions, n_alarms, n_proposing = 1 * (margins > np.quantile(margins, 1 - share)), 0, 0
        for seed in range(n_runs):
            errors = rng.random(1000) < 0.15
            features = Features(units, latents, 1.0 * errors, predictions ^ errors, predictions)
            confirmed, n_tried = find_slices(features, Halves.of(np.arange(1000), seed), ALPHA, MIN_SIZE)
            n_alarms, n_proposing = n_alarms + bool(confirmed), n_proposing + bool(n_tried)
        print(
            f"Class 1 is predicted for {share:.0%}: of {n_runs} runs, {n_proposing} propose a slice and "
            f"{n_alarms} confirm one",
            flush=True,
        )


@torch.no_grad()
def mean_rows(concepts, texts):
    feed, means = concepts.fitted.feed(texts), np.zeros((len(texts), concepts.units.n_neurons))
    for examples, batch, _ in feed.batches():
        rows = concepts.fitted.reader.rows(examples, batch, *concepts.fitted.hook_point.read(batch))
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

    masks = sorted(
        (clusters == cluster for cluster in range(n_clusters)), key=lambda mask: p_value(mask, ~unseen)
    )
    tried = [mask for mask in masks[:8] if p_value(mask, ~unseen) < 0.05]
    for inside in tried:
        expected, _ = against_confidence(
            *(np.asarray(x)[unseen] for x in (errors, examples.confidence, inside))
        )
        rate, corrected = errors[inside & unseen].mean(), min(1, len(tried) * p_value(inside, unseen))
        print(
            f"k-means {n_clusters}: size {inside.sum()}, error {rate:.2f}, expected {expected:.2f}, p {corrected:.2g}"
        )


def on_sst():
    concepts = fitted(
        "AutoModelForSequenceClassification", DISTILBERT, *(x[:500] for x in faults.sst("train"))
    )
    print(*concepts.units, sep="\n")
    terms = [re.findall(r"[a-z]+", unit.name.replace(" near ", " ")) for unit in concepts.units]
    print(
        sum(set(words) <= ENGLISH_STOP_WORDS for words in terms),
        "of",
        len(terms),
        "names hold only stop words",
    )
    texts, labels = faults.sst("test")
    diagnosis = nc.diagnose(concepts, texts, labels)
    print(diagnosis)
    rows = mean_rows(concepts, texts)
    for count in (10, len(concepts.units)):
        k_means_slices(rows, diagnosis.examples, count)
    # A planted group: reviews that end in a question, whose labels are the reverse of their words.
    group = np.random.default_rng(0).random(1000) < 0.08
    asked = [f"{text} Or is it ?" if inside else text for text, inside in zip(texts, group, strict=False)]
    report("DistilBERT", nc.diagnose(concepts, asked, np.array(labels[:1000]) ^ group), group)
