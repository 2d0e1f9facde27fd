"""Time and memory at ten times the examples, features and vocabulary: ``python -m benchmarks.growth``.

Memory is what a call adds to the process at its peak, which only Linux reports. docs/benchmarks.md has the method.
"""

import ctypes
import re
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn

import netinterp_captum as nc


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measured_once(model, call):
    rows = []
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, started = mebibytes("VmRSS"), time.perf_counter()
    with model.register_forward_pre_hook(lambda _, args: rows.extend(map(len, args[:1]))):
        call()
    return {"rows": sum(rows), "seconds": time.perf_counter() - started, "MiB": mebibytes("VmHWM") - before}


def measured(model, call):
    """The least time and the most memory of five runs."""
    runs = pd.DataFrame(measured_once(model, call) for _ in range(5))
    return runs.agg({"rows": "max", "seconds": "min", "MiB": "max"})


def network(n_inputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(n_inputs, 16), nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 3)).eval()


def table(n_features, scale=1):
    model, rows = network(n_features), torch.randn(1000 * scale, n_features)
    return nc.LayerConceptGraph(model, "2").fit(rows[:1000]), rows, rows, scale


def vocabulary(n_words):
    words = np.char.add("w", np.arange(n_words).astype(str))
    texts = [" ".join(row) for row in np.random.default_rng(0).choice(words, (1000, 20))]
    modality = nc.BagOfWords(TfidfVectorizer(vocabulary=words).fit(texts))
    return nc.LayerConceptGraph(network(n_words), "2", modality=modality).fit(texts), texts, words.tolist(), 1


def calls(concepts, data, candidates, scale):
    return {
        "attribute, by gradient": lambda: concepts.attribute(data, target=0, method="gradient"),
        "explain": lambda: concepts.explain(data[: 30 * scale]),
        "compare": lambda: nc.compare(concepts, data[:scale]),
        "LIME alone": lambda: nc.compare(concepts, data[:scale], methods="lime"),
        "prototypes": lambda: concepts.prototypes(candidates),
    }


AXES = {
    "examples": (lambda: table(100), lambda: table(100, 10)),
    "features": (lambda: table(300), lambda: table(3072)),
    "vocabulary": (lambda: vocabulary(2000), lambda: vocabulary(20_000)),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for call in calls(*table(20)).values():
        call()
    tables = {}
    for axis, sizes in AXES.items():
        small, large = (
            pd.DataFrame({name: measured(x[0].forward_func, call) for name, call in calls(*x).items()}).T
            for x in (size() for size in sizes)
        )
        ratios = (large / small)[["rows", "seconds"]].add_suffix(" x")
        tables[axis] = ratios.join(small.add_prefix("small ")).join(large.add_prefix("large "))
    print(pd.concat(tables).round(2).to_string())
