"""Rankings of regions on Imagewoof: ``python -m benchmarks.picture_rankings {resnet,vit}``.

The fit and each picture's measures are kept under ``~/.cache/netinterp/explanations``, so a run resumes. Delete a
method's file after changing it. docs/benchmarks.md gives the method.
"""

import argparse

import pandas as pd
import transformers
from captum.attr import LayerGradCam

from benchmarks.explanations_cache import CACHE, kept
from benchmarks.rankings import LIME, interval
from netinterp_captum import Images, LayerConceptGraph, compare
from tutorials.corpora import load_imagewoof

MODELS = {"resnet": ("microsoft/resnet-50", 1000), "vit": ("google/vit-base-patch16-224", 200)}
METHODS = {
    "random": "random",
    LIME: ("lime", {"n_samples": 200}),
    "balanced": "balanced",
    "concepts": "concepts",
}


def fitted(subject):
    (name, n_fitted), path = MODELS[subject], CACHE / f"imagewoof-{subject}.safetensors"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    modality = Images(transformers.AutoImageProcessor.from_pretrained(name))
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        pictures, table = load_imagewoof("train")
        concepts = LayerConceptGraph(model, modality=modality)
        concepts.fit(pictures[:n_fitted], table.label.tolist()[:n_fitted]).save(path)
    return LayerConceptGraph.load(path, model, modality=modality), model


def measured(subject, concepts, pictures, label, method):
    def measures(index):
        results = compare(concepts, [pictures[index]], methods={label: method}, curve_steps=1, batch_size=4)
        return results[0].summary().loc[label].to_dict()

    get = kept(f"imagewoof-{subject}-{label}", measures)
    return pd.DataFrame(map(get, range(len(pictures)))).fillna({"switching_point": 1.0})


def report(tables):
    points = pd.DataFrame({label: table.switching_point for label, table in tables.items()})
    rivals = [label for label in ("random", LIME, "Grad-CAM") if label in tables]
    header = ["Method", "Switching point", *(f"Over {rival}'s" for rival in rivals), "Seconds", "Rows"]
    print(f"{len(points)} pictures\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for label, table in tables.items():
        cells = [label, interval(lambda sample, label=label: sample[label].mean(), points)]
        for rival in rivals:
            pair = points[[label, rival]].set_axis(["method", "rival"], axis=1)
            cells.append(interval(lambda sample: sample.method.mean() / sample.rival.mean(), pair))
        cells.append(f"{table.seconds.mean():.2f}")
        cells.append(f"{table.calls.mean():.0f} forward, {table.backward_passes.mean():.0f} back")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=MODELS)
    parser.add_argument("--count", type=int, default=30, help="how many test pictures")
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, "Grad-CAM"], help="by default all")
    options = parser.parse_args()
    concepts, model = fitted(options.subject)
    methods = dict(METHODS)
    if options.subject == "resnet":
        methods["Grad-CAM"] = LayerGradCam(model, model.resnet.encoder.stages[-1])
    pictures = load_imagewoof("test")[0][: options.count]
    report(
        {
            label: measured(options.subject, concepts, pictures, label, methods[label])
            for label in options.methods or methods
        }
    )
