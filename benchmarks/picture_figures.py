"""Explanations of pictures: ``python -m benchmarks.picture_figures {mark,resnet,vit,timm,dinov2,detr}``.

``mark`` plants a shortcut and measures whether the ledger finds it. The others fit a model as its users would load it,
check the ledgers against the model's own output, and write figures to look at. ``timm`` and ``detr`` need timm.
"""

import argparse
import pickle

import numpy as np
import pandas as pd
import torch
import transformers
from matplotlib import pyplot
from PIL import ImageOps
from sklearn.linear_model import LogisticRegression
from torch import nn

import netinterp_captum as nc
from benchmarks.debugging.public import with_mark
from benchmarks.explanations_cache import CACHE
from netinterp_captum.viz import plot_explanation
from tutorials.corpora import load_imagewoof

FOLDER = CACHE / "figures"
BREEDS = {162: "beagle", 167: "English foxhound", 182: "Border terrier", 207: "golden retriever"}
HOUNDS = ("Walker hound", "English foxhound")


def of_breeds(split, count):
    """So many pictures of each of the four breeds, with labels from 0."""
    pictures, table = load_imagewoof(split)
    table = table.reset_index(drop=True).query("label in @BREEDS").groupby("label").head(count)
    return [pictures[row] for row in table.index], [list(BREEDS).index(label) for label in table.label]


@torch.no_grad()
def trained_head(features_of, modality, pictures, labels):
    batches = (modality.encode(pictures[start : start + 16]) for start in range(0, len(pictures), 16))
    features = torch.cat([features_of(pixels).flatten(1) for pixels in batches])
    fitted, head = (
        LogisticRegression(max_iter=1000).fit(features, labels),
        nn.Linear(features.shape[1], len(BREEDS)),
    )
    head.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    return head


def pretrained(name, **options):
    model = transformers.AutoModelForImageClassification.from_pretrained(name, **options)
    return model, nc.Images(transformers.AutoImageProcessor.from_pretrained(name))


def keep(name, ledgers, **options):
    """The figures, and the ledgers, from which they can be drawn again without the model."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{name}.ledgers").write_bytes(pickle.dumps(list(ledgers)))
    for number, ledger in enumerate(ledgers):
        plot_explanation(ledger, **options).savefig(FOLDER / f"{name}-{number}.png", dpi=150)
        pyplot.close("all")
    print(ledgers[0], f"\nThe figures are in {FOLDER}.", flush=True)


def share_on_mark(ledger, latent):
    """Of what the latent adds, the part at cells that touch the mark."""
    width, height = ledger.example.size
    mark = np.array([width // 2 - 90, height // 2 + 42]) + np.array([[0], [48]])
    firings = ledger.firings.query("latent == @latent")
    boxes = ledger.illustrations.boxes[firings.position]
    touches = ((boxes[:, :2] < mark[1]) & (boxes[:, 2:] > mark[0])).all(1)
    return firings.share[touches].sum() / firings.share.sum()


def mark():
    """Half of the beagles have the mark when a new head of ResNet-50 learns four breeds."""
    model, modality = pretrained("microsoft/resnet-50")
    pictures, labels = of_breeds("train", 40)
    marked = set(np.flatnonzero(np.equal(labels, 0))[::2].tolist())
    pictures = [with_mark(picture) if row in marked else picture for row, picture in enumerate(pictures)]
    model.classifier[1] = trained_head(
        lambda pixels: model.resnet(pixels).pooler_output, modality, pictures, labels
    )
    model.config.id2label = dict(enumerate(BREEDS.values()))
    concepts = nc.LayerConceptGraph(model, modality=modality).fit(pictures, labels)
    others = [(picture, label) for picture, label in zip(*of_breeds("test", 5), strict=True) if label]
    targets = [nc.Versus(0, label) for _, label in others]
    ledgers = concepts.explain([with_mark(picture) for picture, _ in others], targets)
    latent = int(pd.concat(ledger.latent_shares for ledger in ledgers).groupby("latent").sum().idxmax())
    unmarked = concepts.codes([picture for picture, _ in others], of="latents").to_dense()[:, latent]
    plain = concepts.explain([picture for picture, _ in others], targets)
    of_beagle = concepts.explain([ledger.example for ledger in ledgers], "beagle")
    best = concepts.latents[latent].prototypes
    print(concepts, concepts.latents[latent], sep="\n")
    print(
        f"{sum(prototype.index in marked for prototype in best)} of its {len(best)} prototypes have the mark."
    )
    rows = [
        {
            "fires with the mark": latent in ledger.latent_shares,
            "fires without it": bool(code > 0),
            "share on the mark": share_on_mark(ledger, latent),
            "adds most for beagle": ledger.latent_shares.idxmax() == latent,
            "leads the latents": ledger.latent_shares.abs().idxmax() == latent,
            "leads the printed ledger": ledger.entries()[0].latent == latent,
            "leads the ledger of beagle's score": score.entries()[0].latent == latent,
            "taken for a beagle": ledger.output > 0,
            "its share": ledger.latent_shares[latent],
            "the mark's effect": ledger.output - before.output,
        }
        for ledger, before, score, code in zip(ledgers, plain, of_beagle, unmarked, strict=True)
    ]
    print(
        f"Means over {len(rows)} marked test pictures of other breeds:\n{pd.DataFrame(rows).mean().round(2)}"
    )
    print(pd.DataFrame(rows).groupby("taken for a beagle").mean().round(2).T)
    keep("mark", sorted(ledgers, key=lambda ledger: -ledger.output)[::5])


def hounds(subject):
    from benchmarks.picture_rankings import fitted

    concepts, (pictures, table) = fitted(subject)[0], load_imagewoof("test")
    foxhounds = [picture for picture, label in zip(pictures, table.label, strict=True) if label == 167]
    keep(subject, concepts.explain(foxhounds[:10], nc.Versus(*HOUNDS)))


def check_margins(ledgers, logits):
    first, second = logits.topk(2).values.T
    np.testing.assert_allclose([ledger.output for ledger in ledgers], first - second, atol=1e-3)


def timm():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    modality = nc.Images(timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    pictures, test = load_imagewoof("train"), load_imagewoof("test")[0][:2]
    concepts = nc.LayerConceptGraph(model, modality=modality).fit(
        pictures[0][:100], pictures[1].label.tolist()[:100]
    )
    print(concepts, concepts.units, sep="\n")
    ledgers = concepts.explain(test)
    check_margins(ledgers, model(modality.encode(test)).detach())
    names = timm.data.ImageNetInfo()
    keep(
        "timm",
        ledgers,
        class_names=[names.index_to_description(index).split(",")[0] for index in range(1000)],
    )


def dinov2():
    model, modality = pretrained("facebook/dinov2-small", id2label=dict(enumerate(BREEDS.values())))
    (pictures, labels), test = of_breeds("train", 15), of_breeds("test", 1)[0][:2]
    model.classifier = nn.Identity()
    model.classifier = trained_head(lambda pixels: model(pixels).logits, modality, pictures, labels)
    concepts = nc.LayerConceptGraph(model, modality=modality).fit(pictures, labels)
    print(concepts, concepts.units, sep="\n")
    ledgers = concepts.explain(test)
    check_margins(ledgers, model(modality.encode(test)).logits.detach())
    keep("dinov2", ledgers)


def in_both_orientations(pictures):
    return [
        ImageOps.fit(picture, (160, 224) if row % 2 else (224, 160)) for row, picture in enumerate(pictures)
    ]


def detr():
    name, size = "facebook/detr-resnet-50", {"shortest_edge": 192, "longest_edge": 320}
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
    pictures, test = (
        in_both_orientations(load_imagewoof(split)[0][:n]) for split, n in (("train", 30), ("test", 2))
    )
    concepts = nc.LayerConceptGraph(model, modality=nc.Images(processor)).fit(pictures)
    print(concepts, concepts.units, sep="\n")
    ledgers = concepts.explain(test)
    torch.testing.assert_close(dict(concepts.encode(test).kwargs), dict(processor(test, return_tensors="pt")))
    np.testing.assert_allclose(concepts.attribute(test), [ledger.shares for ledger in ledgers], atol=0.05)
    keep("detr", ledgers)


if __name__ == "__main__":
    parts = {"mark": mark, "timm": timm, "dinov2": dinov2, "detr": detr}
    parts |= {"resnet": lambda: hounds("resnet"), "vit": lambda: hounds("vit")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
