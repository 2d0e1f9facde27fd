"""Circuits on real models: ``python -m benchmarks.circuits [quality speed growth flow others] [--cache FOLDER]``.

``quality`` checks every shown figure against removals by plain hooks, and tests the circuits beside random ones and
beside single neurons that are chosen in the same way. ``speed`` needs an idle machine. ``growth`` traces a language
model on ten times the words, and needs Linux.
"""

import argparse
import ctypes
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from tqdm import tqdm

from benchmarks.growth import mebibytes
from netinterp_captum import GraphCommunities, Images, Text, fit_layers, load_layers, trace, unit_flow
from netinterp_captum.analysis.circuits import pruning
from netinterp_captum.analysis.circuits.ablation import NodeAblation
from netinterp_captum.analysis.circuits.estimates import with_estimates
from netinterp_captum.analysis.circuits.nodes import all_nodes, fits_of, read_layers
from netinterp_captum.dictionary import Dictionary
from netinterp_captum.dictionary.neurons import NeuronCoder
from netinterp_captum.explain.case import cases
from tutorials.corpora import load_images, load_table

MODELS = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "SequenceClassification",
        1200,
    ),
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", 500),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", 48),
    "resnet50": ("microsoft/resnet-50", "ImageClassification", 150),
}
MAX_NODES, BATCH_SIZE = 40, 16


def fitted(key, cache):
    """The model, its modality and the layers that ``fit_layers`` chooses."""
    name, head, count = MODELS[key]
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=torch.float32).eval()
    if key == "resnet50":
        modality = Images(transformers.AutoImageProcessor.from_pretrained(name))
    else:
        modality = Text(transformers.AutoTokenizer.from_pretrained(name))
    if cache and (cache / key).exists():
        return model, modality, load_layers(cache / key, model, modality=modality)
    texts = load_table("sst", "train").text.sample(count, random_state=0).tolist()
    # SmolLM2 is only timed, and a trace removes as many nodes whatever the fit, so a small one serves.
    discovery = GraphCommunities(12, n_latents=128, n_active=16) if key == "smollm2" else None
    data = load_images(count)[0] if key == "resnet50" else texts
    fits = fit_layers(model, None, data, modality=modality, discovery=discovery)
    if cache:
        fits.save(cache / key)
    return model, modality, fits


def held_out(count, fewest=8, most=22):
    """As many positive sentences as negative ones."""
    table = load_table("sst", "dev")
    table = table[table.text.str.split().str.len().between(fewest, most) & (table.label != "neutral")]
    return table.groupby("label").sample(count // 2, random_state=0).text.tolist()


@torch.no_grad()
def by_plain_hooks(model, tokenizer, fits, text, circuit):
    """Each node's effect and each edge's weight, from one call of the model a node."""
    encoded, directions = tokenizer(text, return_tensors="pt"), [fit.latents.directions for fit in fits]

    def run(node=None):
        ids, codes = encoded["input_ids"].clone(), {}
        if node is not None and node.kind == "input":
            ids[0, circuit.context.feature_index == node.position] = fits[0].facts.blank_token

        def hook(layer, module, args, output):
            rows, units = (output[0] if isinstance(output, tuple) else output).clone(), fits[layer].units
            codes[layer], fired = units.codes(rows[0]), units.dictionary.encode(rows[0])
            latents = fired.sparse(len(directions[layer])).to_dense()
            if node is not None and node.kind == "unit" and node.layer == layer:
                members = units[node.unit].latents.tolist()
                rows[0, node.position] -= latents[node.position, members] @ directions[layer][members]
            if node is not None and node.kind == "remainder" and node.layer == layer:
                rows[0] = fired.offset + latents @ directions[layer]
            return (rows, *output[1:]) if isinstance(output, tuple) else rows

        with ExitStack() as hooks:
            for layer, fit in enumerate(fits):
                hooks.enter_context(fit.layer.register_forward_hook(partial(hook, layer)))
            return model(input_ids=ids).logits[0], codes

    logits, intact = run()
    first, second = logits.topk(2).indices
    effects, weights = {}, pd.Series(np.nan, circuit.edges.index)
    for node in circuit.nodes[:-1].itertuples():
        changed, codes = run(node)
        effects[node.Index] = float(logits[first] - logits[second] - changed[first] + changed[second])
        for edge in circuit.edges[circuit.edges.source == node.Index].itertuples():
            to = circuit.nodes.loc[edge.target]
            drops = None if to.kind == "output" else intact[to.layer] - codes[to.layer]
            weights[edge.Index] = effects[node.Index] if drops is None else float(drops[to.position, to.unit])
    return circuit.nodes[:-1].assign(truth=pd.Series(effects)), circuit.edges.assign(truth=weights)


class CentredNeurons(NeuronCoder):
    """Each neuron's distance from the units' own offset, so that both kinds of node have one baseline."""

    def __init__(self, coder):
        super().__init__(np.arange(coder.width), coder.width)
        self.offsets = coder.offsets

    def encode(self, rows):
        offset = self.offsets.origin_of(rows)
        return replace(super().encode(rows - offset), offset=offset)


def with_neurons_as_units(layer):
    coder = CentredNeurons(layer.dictionary.coder)
    return replace(layer, dictionary=Dictionary(coder, np.tile(np.arange(coder.width), 2), coder.width))


@torch.no_grad()
def top_neurons(fits, text, count, per):
    """The test of ``count`` neurons, which are estimated, measured and chosen just as units are."""
    fits = fits_of(fits)
    (case,) = cases(fits[0], fits[0].feed([text], None, 16), None)
    layers = [with_neurons_as_units(layer) for layer in read_layers(fits, text, case.batch)]
    game = NodeAblation(case, layers, all_nodes(case.n_features, layers, per), tqdm(disable=True))
    nodes = with_estimates(case, layers, game.nodes)
    measured = pruning.candidates(game, nodes, count)[1]
    nodes["effect"] = game.drops(measured).output
    chosen = pruning.circuit_units(game, nodes.loc[measured], count, 0)
    keep = game.only(chosen + game.remainders), game.without(chosen), game.only(game.remainders)
    (alone, rest, base), flipped = game.play(keep)
    shares = {
        "survives": (alone - base) / (case.output - base),
        "lost": (case.output - rest) / (case.output - base),
    }
    return {
        "nodes": f"neurons, per {per}",
        "remainders": False,
        "alone": alone,
        "keeps_decision": not flipped[0],
        **shares,
    }


def summary(tests):
    tests = pd.concat(tests).assign(error=lambda table: (table.alone - table.output).abs())
    how = {"keeps_decision": "mean", "error": "median", "survives": "median", "lost": "median"}
    return tests.groupby(["nodes", "remainders"], sort=False).agg(how).astype(float).round(2)


def quality(cache):
    model, modality, fits = fitted("distilbert", cache)
    nodes, edges, tests = [], [], []
    for text in tqdm(held_out(20)):
        circuit = trace(fits, text, max_nodes=MAX_NODES)
        checked_nodes, checked_edges = by_plain_hooks(model, modality.tokenizer, fits, text, circuit)
        nodes.append(checked_nodes)
        edges.append(checked_edges)
        count = int((checked_nodes.kind == "unit").sum())
        rivals = pd.DataFrame([top_neurons(fits, text, count, per) for per in ("position", "example")])
        tests.append(pd.concat([circuit.faithfulness, rivals]).assign(output=circuit.output))
    for name, tables, column in (("effects", nodes, "effect"), ("weights", edges, "weight")):
        table, worst = pd.concat(tables), min(part[column].corr(part.truth) for part in tables)
        error = (table[column] - table.truth).abs().max()
        print(
            f"{len(table)} {name}: r = {table[column].corr(table.truth):.6f}, worst sentence {worst:.6f}",
            end="",
        )
        print(f", largest error {error:.1e}")
    units = pd.concat(nodes).query("kind == 'unit'")
    print(
        f"{len(units) / len(nodes):.1f} units a circuit; their estimates: r = {units.estimate.corr(units.truth):.2f}"
    )
    print(summary(tests))


def speed(cache):
    model, modality, fits = fitted("distilbert", cache)

    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    trace(fits, "a warm start")
    for text in held_out(4, 15, 15):
        with torch.no_grad():
            forward = partial(model, **modality.tokenizer(text, return_tensors="pt"))
            one = np.median([seconds(forward) for _ in range(21)])
        took = seconds(partial(trace, fits, text))
        print(f"{took:.1f} s, the time of {took / one:.0f} passes of {1000 * one:.0f} ms")


def cost(call):
    """The processor's time, and the memory that the call adds to the process at its peak."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, started = mebibytes("VmRSS"), time.process_time()
    call()
    return pd.Series({"seconds": time.process_time() - started, "MiB": mebibytes("VmHWM") - before})


def growth(cache):
    """Beside the model's own pass over the prompt, alone and in a batch as large as ``trace`` uses."""
    model, modality, fits = fitted("smollm2", cache)
    words = next(
        text for text in load_table("imdb", "test").text if "<br" not in text[:800] and len(text) > 800
    ).split()
    trace(fits, "A warm start", max_nodes=2)
    tables = {}
    for count in (10, 100):
        prompt = " ".join(words[:count])
        ids = modality.tokenizer(prompt, return_tensors="pt").input_ids
        plain = torch.no_grad()(partial(model, use_cache=False))
        tables[count] = pd.DataFrame(
            {
                "one pass": pd.DataFrame(cost(partial(plain, ids)) for _ in range(5)).median(),
                f"a batch of {BATCH_SIZE}": cost(partial(plain, ids.repeat(BATCH_SIZE, 1))),
                "trace": cost(partial(trace, fits, prompt, batch_size=BATCH_SIZE)),
            }
        ).T
    print(pd.concat({**tables, "growth": tables[100] / tables[10]}, axis=1).round(2))


def flow(cache):
    fits = fitted("distilbert", cache)[2]
    graph = unit_flow(fits, load_table("sst", "train").text.sample(600, random_state=1).tolist())
    print(graph)
    strongest, rng = graph.edges[:20], np.random.default_rng(0)
    layers = graph.nodes.layer
    others = [rng.choice(layers.index[layers == layers[label]].drop(label)) for label in strongest.target]
    shares = graph.check(held_out(32), pd.concat([strongest, strongest.assign(target=others)])).share
    for name, part in (("strongest 20", shares[:20]), ("same sources, random targets", shares[20:])):
        print(f"{name}: median share {part.median():.2f}; {(part > 0.1).sum()} of {part.count()} above 0.1")


def others(cache):
    fits = fitted("distilgpt2", cache)[2]
    circuits = [trace(fits, " ".join(text.split()[:6])) for text in held_out(10)]
    print(
        "DistilGPT-2",
        summary([circuit.faithfulness.assign(output=circuit.output) for circuit in circuits]),
        sep="\n",
    )
    fits, seen, pictures = fitted("resnet50", cache)[2], set(load_images(150)[1].label), load_images()
    pictures = [
        image for image, label in zip(pictures[0], pictures[1].label, strict=True) if label not in seen
    ]
    circuits = [trace(fits, picture, per="example") for picture in pictures[100::200]]
    print(
        "ResNet-50",
        summary([circuit.faithfulness.assign(output=circuit.output) for circuit in circuits]),
        sep="\n",
    )


def main():
    parts = {part.__name__: part for part in (quality, speed, growth, flow, others)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the fits between runs")
    options = parser.parse_args()
    for name in options.parts or parts:
        parts[name](options.cache)


if __name__ == "__main__":
    main()
