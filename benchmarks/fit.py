"""What a whole fit costs: ``python -m benchmarks.fit [PART ...]``.

The parts are distilbert, feed_forward, resnet, smollm2, growth, scaling, wide and attribution. Each prints a Markdown
table. Those that measure memory need Linux.
"""

import ctypes
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from netinterp_captum import LayerConceptGraph, Text
from tutorials.corpora import load_table

from .decisions import sites
from .decisions.measures import our_recovery

GIB = 2**30


def seconds(work: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


@torch.inference_mode()
def plain_pass(subject: sites.Subject, batch_size: int, share: int, start: int) -> np.ndarray:
    """The seconds that one batch in ``share`` takes, with its encoding, and those batches' part of all the data.

    Texts are sorted by their number of tokens beforehand, and a language model keeps no cache.
    """
    examples, options = subject.train, {"use_cache": False} if subject.model.can_generate() else {}
    sizes = np.ones(len(examples))
    if isinstance(subject.modality, Text):
        sizes = np.array(subject.modality.lengths(examples))
    order = sizes.argsort(kind="stable")
    totals = np.zeros(2)
    for places in np.split(order, range(batch_size, len(order), batch_size))[start::share]:
        started = time.perf_counter()
        (batch,) = subject.batches([examples[place] for place in places], batch_size, longest=None)
        subject.model(**batch, **options)
        totals += time.perf_counter() - started, sizes[places].sum() / sizes.sum()
    return totals


def beside_a_pass(name: str, subject: sites.Subject, batch_sizes: list[int], share: int) -> None:
    """A default fit, and plain passes on one batch in ``share``, half of them before the fit and half after it."""
    concepts = LayerConceptGraph(subject.model, subject.layer, modality=subject.modality)
    plain_pass(subject, 1, len(subject.train), 0)  # The first call of a model is slow.
    before = [plain_pass(subject, size, 2 * share, share // 2) for size in batch_sizes]
    taken = seconds(concepts.fit, subject.train)
    after = [plain_pass(subject, size, 2 * share, share + share // 2) for size in batch_sizes]
    print(f"| {name} | Seconds | The fit over this |\n|---|--:|--:|\n| The fit | {taken:.1f} | |")
    for size, (timed, part) in zip(batch_sizes, np.add(before, after), strict=True):
        print(
            f"| One pass in batches of {size} | {timed / part:.1f} | {taken * part / timed:.2f} |", flush=True
        )
    hooks = sites.PlainHooks(subject, concepts.layer)
    at_mean = hooks.errors(concepts.units.dictionary.coder.offsets.mean_of(hooks.rows))
    figures = our_recovery(concepts, hooks, at_mean)
    print("\nOn the test examples:", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))


def distilbert() -> None:
    beside_a_pass("DistilBERT, 2,400 sentences", sites.distilbert(), [32], 2)


def feed_forward() -> None:
    beside_a_pass("DistilBERT's feed-forward layer 3", sites.distilbert_feed_forward(), [32], 2)


def resnet() -> None:
    beside_a_pass("ResNet-50, 1,000 pictures", sites.resnet_dogs(), [32, 4], 8)


def smollm2() -> None:
    beside_a_pass("SmolLM2-135M, 130,000 tokens", sites.smollm2(130_000), [8], 8)


def growth() -> None:
    """DistilBERT at ten times the texts, and at ten times their length. Memory is the whole process's peak."""
    subject, words = sites.distilbert(), " ".join(load_table("sst", "train").text).split()

    def measured(n_texts: int, n_words: int) -> np.ndarray:
        subject.train = [" ".join(words[start * n_words :][:n_words]) for start in range(n_texts)]
        concepts = LayerConceptGraph(subject.model, modality=subject.modality)
        forget_the_peak()
        timed, part = plain_pass(subject, 32, 1 + n_texts // 128, 0)
        peak_of_the_pass = peak_bytes()
        forget_the_peak()
        return np.array([seconds(concepts.fit, subject.train), peak_bytes(), timed / part, peak_of_the_pass])

    plain_pass(subject, 1, len(subject.train), 0)
    first = measured(64, 20)
    print(
        "| Texts | Words | The fit's time | Its memory | A pass's time | Its memory |\n|--:|--:|--:|--:|--:|--:|"
    )
    print("| 64 | 20 | {:.1f} s | {:.2f} GiB | {:.1f} s | {:.2f} GiB |".format(*first / [1, GIB, 1, GIB]))
    for size in ((640, 20), (64, 200)):
        print(
            "| {} | {} | {:.1f} x | {:.2f} x | {:.1f} x | {:.2f} x |".format(*size, *measured(*size) / first)
        )


class Sequences(torch.utils.data.Dataset):
    """Sequences of 64 vectors near 100 prototypes, made on demand so that the data takes no memory."""

    def __init__(self, length: int) -> None:
        self.length, self.centres = length, torch.randn(100, 64, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        random = torch.Generator().manual_seed(index)
        return (
            self.centres[torch.randint(100, (64,), generator=random)]
            + torch.randn(64, 64, generator=random) / 2
        )


def peak_bytes() -> int:
    """From Linux's own record: ``ru_maxrss`` would start at the parent process's peak."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def forget_the_peak() -> None:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _synthetic_fit(width: int, n_rows: int, options: dict[str, Any]) -> tuple[float, int, int, int]:
    torch.manual_seed(0)
    concepts = LayerConceptGraph(nn.Sequential(nn.Linear(64, width), nn.ReLU()), "1")
    before = peak_bytes()
    taken = seconds(concepts.fit, Sequences(n_rows // 64), **options)
    return taken, before, peak_bytes(), len(concepts.units)


def synthetic_fit(width: int, n_rows: int, **options: Any) -> tuple[float, int, int, int]:
    """Seconds, the peak memory before and after, and the number of units."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_synthetic_fit, width, n_rows, options).result()


def scaling() -> None:
    """Ten times the rows, with both runs past the budget."""
    runs = {n_rows: synthetic_fit(1024, n_rows, memory_budget=GIB / 4) for n_rows in (128_000, 1_280_000)}
    first = runs[128_000]
    print("| Rows of 1,024 neurons | Seconds | Ratio | Peak GiB | Ratio |\n|--:|--:|--:|--:|--:|")
    for n_rows, (taken, _, peak, _) in runs.items():
        print(
            f"| {n_rows:,} | {taken:.1f} | {taken / first[0]:.1f} | {peak / GIB:.2f} | {peak / first[2]:.2f} |"
        )


def wide() -> None:
    """More rows than the default budget holds, so that memory is at its ceiling."""
    taken, before, peak, n_units = synthetic_fit(16_384, 36_864, batch_size=8)
    print("| Neurons | Rows | Units | Seconds | Peak GiB | Beside the model |\n|--:|--:|--:|--:|--:|--:|")
    print(f"| 16,384 | 36,864 | {n_units} | {taken:.0f} | {peak / GIB:.2f} | {(peak - before) / GIB:.2f} |")


def attribution() -> None:
    """All units of one sentence, beside the Captum classes that give the same numbers."""
    from captum.attr import LayerFeatureAblation, LayerGradientXActivation

    subject, texts = sites.distilbert_feed_forward(), load_table("sst", "train").text[:200].tolist()
    model, tokenizer = subject.model, subject.modality.tokenizer
    concepts = LayerConceptGraph(model, subject.layer, modality=subject.modality).fit(texts)
    text = ["The plot is thin, but the acting is not bad at all."]
    ids, mask = tokenizer(text, return_tensors="pt").input_ids, concepts.layer_mask()
    gradient, ablation = (
        kind(lambda ids: model(ids).logits, concepts.layer)
        for kind in (LayerGradientXActivation, LayerFeatureAblation)
    )
    rivals = {
        "gradient": lambda: gradient.attribute(ids, target=1),
        "ablation": lambda: ablation.attribute(ids, target=1, layer_mask=mask, perturbations_per_eval=32),
    }
    print(f"| {len(concepts.units)} units, one sentence | Ours (s) | Captum (s) | Ratio |\n|---|--:|--:|--:|")
    for method, rival in rivals.items():
        ours = min(seconds(concepts.attribute, text, target=1, method=method) for _ in range(3))
        theirs = min(seconds(rival) for _ in range(3))
        print(f"| {method} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    every = distilbert, feed_forward, resnet, smollm2, growth, scaling, wide, attribution
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print(flush=True)
