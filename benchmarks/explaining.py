"""What explanations cost beside plain passes: ``python -m benchmarks.explaining [sentences] [picture] [growth]``.

The fits are kept under ``~/.cache/netinterp/explanations``. docs/benchmarks.md gives the method.
"""

import sys
from functools import partial

import pandas as pd
import torch
import transformers

from benchmarks import picture_rankings
from benchmarks.explanations_cache import CACHE
from benchmarks.fit import seconds
from benchmarks.growth import measured_once
from benchmarks.rankings import DISTILBERT
from netinterp_captum import LayerConceptGraph, Text, compare
from tutorials.corpora import load_imagewoof, load_table


def distilbert():
    """The default fit, and a function that runs texts through the plain model, 32 in each padded batch."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer, path = (
        transformers.AutoTokenizer.from_pretrained(DISTILBERT),
        CACHE / "sst-default.safetensors",
    )
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        texts = load_table("sst", "train").text.sample(800, random_state=0)
        LayerConceptGraph(model, modality=Text(tokenizer)).fit(texts).save(path)

    @torch.inference_mode()
    def plain(texts):
        for start in range(0, len(texts), 32):
            model(**tokenizer(texts[start : start + 32], padding=True, return_tensors="pt"))

    concepts = LayerConceptGraph.load(path, model, modality=Text(tokenizer))
    concepts.explain(["The first call imports more of the libraries."])
    return concepts, plain


def printed_ledgers(concepts, examples):
    return repr(concepts.explain(examples))


def sentences():
    (concepts, plain), texts = distilbert(), load_table("sst", "test").text
    lengths = texts.map(lambda text: len(concepts.fitted.modality.tokenizer(text).input_ids))
    print("| 32 sentences | Plain pass (s) | Ledgers | Printing them |\n|---|--:|--:|--:|")
    for name, among in {"Drawn at random": texts, "All of 24 tokens": texts[lengths == 24]}.items():
        chosen = among.sample(32, random_state=0).tolist()
        runs = []
        for _ in range(3):
            ledgers = []
            runs.append(
                [
                    seconds(plain, chosen),
                    seconds(lambda chosen=chosen, ledgers=ledgers: ledgers.append(concepts.explain(chosen))),
                    seconds(repr, ledgers[0]),
                ]
            )
        baseline, taken, printing = pd.DataFrame(runs).median()
        print(f"| {name} | {baseline:.2f} | {taken / baseline:.1f} x | {printing / baseline:.1f} x |")


def picture():
    (concepts, model), pictures = picture_rankings.fitted("resnet"), load_imagewoof("test")[0][:8]
    processor = concepts.fitted.modality.preprocess
    plain = torch.inference_mode()(lambda one: model(**processor(one, return_tensors="pt")))
    times = [(seconds(plain, [one]), seconds(printed_ledgers, concepts, [one])) for one in pictures]
    baseline, taken = pd.DataFrame(times[1:]).median()
    print(f"One picture: plain pass {baseline:.3f} s, ledger {taken:.3f} s, ratio {taken / baseline:.1f}")


def growth():
    concepts, plain = distilbert()
    words = " ".join(load_table("imdb", "test").text[:10]).replace("<br />", " ").split()

    def texts(count, length):
        return [" ".join(words[start : start + length]) for start in range(0, count * length, length)]

    calls = {
        "plain pass": plain,
        "explain": concepts.explain,
        "compare, by concepts": partial(compare, concepts, methods="concepts"),
    }
    axes = {"examples": (texts(12, 12), texts(120, 12)), "length": (texts(12, 12), texts(12, 120))}
    for axis, sizes in axes.items():
        small, large = (
            pd.DataFrame(
                {
                    name: measured_once(concepts.forward_func, partial(call, some))
                    for name, call in calls.items()
                }
            ).T
            for some in sizes
        )
        ratios = (large / small)[["seconds", "MiB"]]
        table = [small[ratios.columns], large[ratios.columns], ratios / ratios.loc["plain pass"]]
        print(
            pd.concat(table, axis=1, keys=["small", f"ten times the {axis}", "growth over the model's"])
            .round(2)
            .to_string()
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sentences, picture, growth)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print(flush=True)
