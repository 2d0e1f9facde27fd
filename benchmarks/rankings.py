"""Rankings of words on transformers: ``python -m benchmarks.rankings [SUBJECT ...]``.

Each example's measures are kept under ``~/.cache/netinterp/explanations``, so a run resumes. Delete them after
changing a method. docs/benchmarks.md gives the method.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
import transformers

from benchmarks.explanations_cache import kept
from netinterp_captum import LayerConceptGraph, Text, compare, minimal_flip
from tutorials.corpora import load_table

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LIME, SEARCH = "LIME-200", "minimal_flip"
METHODS = {
    "random": "random",
    "gradient x input": "gradient_x_input",
    "omission": "omission",
    LIME: ("lime", {"n_samples": 200}),
    "balanced": "balanced",
    "balanced-8": ("balanced", {"n_samples": 8}),
    "concepts": "concepts",
}


def text_fit(name, examples):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return LayerConceptGraph(model, modality=Text(transformers.AutoTokenizer.from_pretrained(name))).fit(
        examples
    )


def of_length(texts, shortest, longest, count):
    return (
        texts[texts.str.split().str.len().between(shortest, longest)].sample(count, random_state=0).tolist()
    )


def sst():
    fitted = load_table("sst", "train").text.sample(1200, random_state=0)
    return text_fit(DISTILBERT, fitted), of_length(load_table("sst", "test").text, 12, 30, 100)


def snli():
    def pairs(split, count):
        table = load_table("snli", split)
        table = table[(table.premise + " " + table.hypothesis).str.split().str.len().between(12, 30)]
        return list(table.sample(count, random_state=0)[["premise", "hypothesis"]].itertuples(False, None))

    return text_fit("cross-encoder/nli-MiniLM2-L6-H768", pairs("train", 1200)), pairs("test", 40)


def imdb():
    fitted, tested = (
        load_table("imdb", split).text.str.replace("<br />", " ") for split in ("train", "test")
    )
    return text_fit(DISTILBERT, of_length(fitted, 100, 160, 200)), of_length(tested, 100, 160, 8)


def measures(concepts, example):
    result = compare(concepts, [example], methods=METHODS, curve_steps=5)[0]
    table, started = result.summary(), time.perf_counter()
    (flip,) = minimal_flip(concepts, [example])
    table.loc[SEARCH, ["switching_point", "calls", "seconds", "flag"]] = [
        len(flip.removed) / len(flip.features) if flip.flipped else np.nan,
        flip.calls,
        time.perf_counter() - started,
        "",
    ]
    return table.reset_index().assign(features=len(result.features)).to_dict("records")


def interval(statistic, table):
    """Over the examples, which are the table's rows, with a 95% bootstrap interval."""
    draws = [statistic(table.sample(frac=1, replace=True, random_state=seed)) for seed in range(1000)]
    return "{:.2f} ({:.2f} to {:.2f})".format(statistic(table), *np.quantile(draws, [0.025, 0.975]))


def report(name, concepts, examples):
    get = kept(f"rankings-{name}", lambda index: measures(concepts, examples[index]))
    table = pd.concat(pd.DataFrame(get(index)).assign(example=index) for index in range(len(examples)))
    points = table.pivot(index="example", columns="method", values="switching_point").fillna(1.0)
    print(f"\n{concepts}\n{len(examples)} examples of {table.features.mean():.0f} features\n")
    print("| Method | Switching point | Over LIME's | Deletion | Insertion | Time over LIME's | Flagged |")
    print("|---|---|---|--:|--:|--:|--:|")
    for method, rows in table.groupby("method", sort=False):
        cells = [
            interval(lambda sample, method=method: sample[method].mean(), points),
            interval(lambda sample, method=method: sample[method].mean() / sample[LIME].mean(), points),
            *(f"{rows[area].mean():.2f}".replace("nan", "") for area in ("deletion_area", "insertion_area")),
            f"{rows.seconds.sum() / table[table.method == LIME].seconds.sum():.2f}",
            (rows.flag != "").sum(),
        ]
        print(f"| {' | '.join(map(str, [method, *cells]))} |", flush=True)
    ratio = interval(lambda sample: sample.balanced.mean() / sample.omission.mean(), points)
    words = points.mul(table.groupby("example").features.first(), axis=0)
    print(f"\nbalanced over omission: {ratio}")
    print(
        f"features removed, {SEARCH} over {LIME}: {interval(lambda x: x[SEARCH].sum() / x[LIME].sum(), words)}"
    )
    print(f"{SEARCH}: {table[table.method == SEARCH].calls.mean():.0f} calls")
    print(table[table.flag != ""].groupby(["method", "flag"]).size().to_string())


SUBJECTS = {"sst": sst, "snli": snli, "imdb": imdb}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "subjects", nargs="*", metavar="SUBJECT", help=f"any of {', '.join(SUBJECTS)}; by default all"
    )
    warnings.filterwarnings("ignore", "Some texts are longer")
    for subject in parser.parse_args().subjects or SUBJECTS:
        report(subject, *SUBJECTS[subject]())
