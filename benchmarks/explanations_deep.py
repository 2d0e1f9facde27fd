"""Units' neurons in DistilBERT and ResNet-50: ``python -m benchmarks.explanations_deep [PART ...]``.

Results are kept under ``~/.cache/netinterp/explanations``. docs/benchmarks.md gives the method.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import transformers

from benchmarks.explanations_cache import CACHE, kept, units_checksum
from netinterp_captum import GraphCommunities, Images, LayerConceptGraph, Text, compare, unit_deletion
from tutorials.corpora import load_images, load_table

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
TOKENS = 32


def fitted(name, model, layer, modality, examples, seed=0):
    path = CACHE / f"{name}-seed-{seed}.safetensors"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        discovery = GraphCommunities(directions=False, seed=seed)
        LayerConceptGraph(model, layer, modality=modality, discovery=discovery).fit(examples).save(path)
    return LayerConceptGraph.load(path, model, modality=modality)


def reviews(split, count):
    texts = load_table("imdb", split).text.str.replace("<br />", " ")
    return texts[texts.str.len().sort_values(kind="stable").index[:count]].tolist()


def distilbert(block=3, n_tested=100, seed=0):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    text = Text(transformers.AutoTokenizer.from_pretrained(DISTILBERT), max_length=TOKENS)
    layer = f"distilbert.transformer.layer.{block}.ffn.activation"
    concepts = fitted(f"distilbert-{block}", model, layer, text, reviews("train", 1500), seed)
    return concepts, reviews("test", n_tested)


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    images = Images(transformers.AutoImageProcessor.from_pretrained(RESNET))
    pictures, _ = load_images()
    return fitted("resnet", model, "resnet.encoder.stages.3", images, pictures[::3]), pictures[1::33][:30]


def top_logit(output, _):
    return output.logits.amax(1)


def ablation(name, concepts, examples):
    """The predicted logit's drop without the top three groups."""

    def run(key):
        curves = unit_deletion(
            concepts, [examples[key[0]]], on="neurons", n_deleted=3, n_random=3, seed=key[0]
        )
        return curves[curves.deleted == 3].groupby("grouping")["drop"].mean().to_dict()

    def unranked(key):
        """The drop without as many neurons as the top three units hold, drawn at random."""
        example, rng = [examples[key[0]]], np.random.default_rng(key[0])
        shares = concepts.attribute(example, target=top_logit, method="gradient")[0]
        size = sum(len(concepts.units[unit].neurons) for unit in shares.topk(3).indices)
        groups = [rng.permutation(concepts.units.n_neurons)[:size] for _ in range(3)]
        return concepts.ablation_effects(example, groups).mean().item()

    get, get_unranked = kept(f"{name}-ablation", run), kept(f"{name}-unranked", unranked)
    keys = [(i, units_checksum(concepts)) for i in range(len(examples))]
    report(concepts, pd.DataFrame(map(get, keys)).assign(unranked=list(map(get_unranked, keys))))


def resnet_ablation():
    """The head is linear in this layer, so a group's drop is exactly its neurons' gradient times activation."""
    concepts, _ = resnet()
    pictures = [picture for i, picture in enumerate(load_images()[0]) if i % 3]
    membership, rng, rows = concepts.units.membership, np.random.default_rng(0), []

    def by_group(cells, groups):
        return np.bincount(groups[groups >= 0], cells[groups >= 0], len(concepts.units))

    for start in range(0, len(pictures), 16):
        batch = pictures[start : start + 16]
        shares = concepts.attribute(batch, target=top_logit, method="gradient", per="neuron")
        for cells in shares.sum((2, 3)).numpy():
            by_units = by_group(cells, membership)
            size = np.isin(membership, np.argsort(by_units)[-3:]).sum()
            random = [np.sort(by_group(cells, rng.permutation(membership)))[-3:].sum() for _ in range(3)]
            rows.append((np.sort(by_units)[-3:].sum(), np.mean(random), cells.mean() * size))
    report(concepts, pd.DataFrame(rows, columns=["units", "random", "unranked"]))


def report(concepts, drops):
    draws = (drops.sample(frac=1, replace=True, random_state=seed).mean() for seed in range(1000))
    low, high = np.quantile([means.units / means.random for means in draws], [0.025, 0.975])
    units, random = drops.units.mean(), drops.random.mean()
    print(f"{concepts}: units {units:.3f}, random groups {random:.3f}")
    print(f"ratio {units / random:.2f} ({low:.2f} to {high:.2f}); ", end="")
    print(f"larger on {(drops.units > drops.random).sum()} of {len(drops)} examples")
    print(f"as many neurons at random {drops.unranked.mean():.3f}\n")


def image():
    concepts, pictures = resnet()
    print(compare(concepts, pictures[:1])[0].summary().round(3).to_string())


PARTS = {
    "distilbert-ablation": lambda: [ablation("distilbert", *distilbert(block, 1000)) for block in (3, 4)],
    "distilbert-seeds": lambda: [ablation("distilbert", *distilbert(4, 200, seed)) for seed in range(5)],
    "resnet-ablation": resnet_ablation,
    "image": image,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or list(PARTS)
    unknown = set(parts) - set(PARTS)
    if unknown:
        parser.error(f"there is no part {unknown.pop()!r}")
    warnings.filterwarnings("ignore", "Some texts are longer")
    for part in parts:
        PARTS[part]()
