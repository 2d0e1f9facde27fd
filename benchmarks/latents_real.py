"""An autoencoder's families on DistilGPT-2, beside clusters of decoder cosines and of plain co-occurrence."""

import functools

import numpy as np
import pandas as pd
import torch
import transformers
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from netinterp_captum import Latents
from netinterp_captum.discovery.firings import Firings
from netinterp_captum.discovery.partition import count_units, leiden_communities, renumber
from netinterp_captum.evaluation.coherence import unit_coherence
from netinterp_captum.evaluation.stability import membership_agreement, unit_redundancy, unit_stability

from .concepts.measures import _word_vector
from .latents_training import CACHE, MODEL, stream_rows, trained

N_NEIGHBOURS, N_WORDS, N_READ = 15, 10, 20


def all_firings(latents, rows):
    if not (path := CACHE / "firings.npz").exists():
        log = Firings(latents.autoencoder)
        for start in range(0, len(rows), 4096):
            block = torch.from_numpy(rows[start : start + 4096].astype(np.float32))
            log.add(block, np.arange(start, start + len(block), dtype=np.uint64), None)
        sparse.save_npz(path, log.matrix([]), compressed=False)
    return sparse.load_npz(path)


def nearest(similarity):
    """The graph that joins each latent to those most like it."""
    np.fill_diagonal(similarity, 0)
    columns = np.argpartition(-similarity, N_NEIGHBOURS)[:, :N_NEIGHBOURS]
    weights = np.take_along_axis(similarity, columns, 1).clip(min=0).ravel()
    graph = sparse.csr_array(
        (weights, (np.arange(len(columns)).repeat(N_NEIGHBOURS), columns.ravel())), similarity.shape
    )
    return sparse.csr_array(graph.maximum(graph.T))


def clusterings(latents, rows, seed):
    """The families, and for each rival as many clusters of the same latents."""
    families = latents._group(rows.copy())[0]
    kept, count = np.flatnonzero(families >= 0), count_units(families)
    decoder, fired = normalize(latents.decoder.numpy()[kept]), (rows[:, kept] > 0).astype(np.float32)
    shares, both = fired.mean(axis=0), (fired.T @ fired).toarray() / np.float32(rows.shape[0])
    spreads = np.sqrt(shares * (1 - shares))
    phi = (both - np.outer(shares, shares)) / np.outer(spreads, spreads)
    jaccard = both / (shares + shares[:, None] - both)
    rivals = {
        "Decoder cosines, k-means": KMeans(count, n_init=1, random_state=seed).fit_predict(decoder),
        "Decoder cosines, Leiden": leiden_communities(nearest(decoder @ decoder.T), count, seed),
        "Co-occurrence (phi), Leiden": leiden_communities(nearest(phi), count, seed),
        "Co-occurrence (Jaccard), Leiden": leiden_communities(nearest(jaccard), count, seed),
        "Random, of the families' sizes": np.random.default_rng(seed).permutation(families[kept]),
    }
    found = {"Families": families}
    for name, clusters in rivals.items():
        found[name] = np.full(len(families), -1)
        found[name][kept] = renumber(clusters)
    return found


def summed(rows, membership):
    members = np.flatnonzero(membership >= 0)
    ones = np.ones(len(members), np.float32)
    return rows @ sparse.csr_array(
        (ones, (members, membership[members])), (len(membership), count_units(membership))
    )


def top_words(scores, words):
    """For each column, the distinct words on which it is highest."""
    scores = scores.tocsc()
    columns = map(slice, scores.indptr, scores.indptr[1:])
    return [
        pd.unique(words[scores.indices[own][np.argsort(-scores.data[own])[:2000]]])[:N_WORDS].tolist()
        for own in columns
    ]


def member_coherence(vectors, membership):
    """The mean cosine of a latent with the others in its cluster. Its vector is that of its top words."""
    members = np.flatnonzero((membership >= 0) & vectors.any(1))
    own, sums = membership[members], np.zeros((count_units(membership), vectors.shape[1]))
    np.add.at(sums, own, vectors[members])
    others = np.bincount(own)[own] - 1
    return np.mean(((vectors[members] * sums[own]).sum(1) - 1)[others > 0] / others[others > 0])


def real():
    ids, rows = stream_rows()
    latents, tokenizer = Latents.load(trained()), transformers.AutoTokenizer.from_pretrained(MODEL)
    firings, half = all_firings(latents, rows.reshape(-1, rows.shape[-1])), 5 * ids.size // 12
    first, second = (clusterings(latents, firings[i * half : (i + 1) * half], i) for i in range(2))

    test, held = firings[2 * half :], rows.reshape(-1, rows.shape[-1])[2 * half :].astype(np.float32)
    error = np.square(test @ latents.decoder.numpy() + latents.bias.numpy() - held).sum(dtype=float)
    counts = np.bincount(firings[:half].indices, minlength=firings.shape[1])
    explained, grouped = 1 - error / held.var(0, dtype=float).sum() / len(held), first["Families"] >= 0
    print(
        f"Explained variance {explained:.2f}. On the first {half:,} tokens: {np.sum(counts == 0)} dead, "
        f"{np.sum((counts > 0) & (counts < latents.min_firings))} rare, and {grouped.sum()} in families, "
        f"with {counts[grouped].sum() / counts.sum():.1%} of the firings.\n"
    )
    spell = functools.cache(lambda token: tokenizer.decode(token).strip().lower())
    words = np.array([spell(token) for token in ids.ravel()[2 * half :].tolist()], object)
    background = pd.unique(words).tolist()
    centre = np.mean(list(map(_word_vector, background)), 0)
    vectors = normalize(
        [
            normalize([_word_vector(word) - centre for word in top]).mean(0) if top else 0 * centre
            for top in top_words(test, words)
        ]
    )

    def coherence(membership):
        tops = top_words(summed(test, membership), words)
        return np.nanmean(unit_coherence(tops, lambda items: list(map(_word_vector, items)), background))

    print(
        "| Clustering | Clusters | Largest | Coherence | Member coherence | Stability | Adjusted Rand | Redundancy |"
    )
    print("|---" * 8 + "|")
    for name in first:
        pair = first[name], second[name]
        one, other = (summed(test, each).toarray() for each in pair)
        figures = (
            np.mean([coherence(each) for each in pair]),
            np.mean([member_coherence(vectors, each) for each in pair]),
            2 * unit_stability(one, other).sum() / (one.shape[1] + other.shape[1]),
            membership_agreement(*pair),
            unit_redundancy(one).mean(),
        )
        largest = np.bincount(pair[0][pair[0] >= 0]).max()
        print(
            f"| {name} | {one.shape[1]} | {largest} | " + " | ".join(f"{x:.3f}" for x in figures) + " |",
            flush=True,
        )

    print(
        f"\n{N_READ} families at random: their size, top words, and the top words of up to six of their latents."
    )
    families, singles = first["Families"], top_words(test, words)
    tops = top_words(summed(test, families), words)
    for family in np.random.default_rng(0).choice(count_units(families), N_READ, replace=False):
        members = np.flatnonzero(families == family)
        print(len(members), tops[family], "|", "; ".join(" ".join(singles[each][:3]) for each in members[:6]))
