"""What a whole fit costs: ``python -m benchmarks.fit [forward] [scaling] [wide] [attribution]``.

Each part prints a Markdown table. Runs whose memory is measured get a process each.
"""

import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from netinterp_captum import LayerConceptGraph, Text
from tutorials.corpora import load_table

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LAYER = "distilbert.transformer.layer.{}.ffn.activation"
GIB = 2**30


def seconds(work: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def distilbert() -> tuple[nn.Module, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    return AutoModelForSequenceClassification.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)


def forward(n_texts: int = 2400) -> None:
    """A default fit beside one plain pass. Both tokenise; the plain pass is given its texts already sorted."""
    (model, tokenizer), table = distilbert(), load_table("sst", "train").sample(n_texts, random_state=0)
    texts = sorted(table.text, key=lambda text: len(tokenizer(text).input_ids))

    @torch.inference_mode()
    def plain(texts: list[str]) -> None:
        for start in range(0, len(texts), 32):
            model(**tokenizer(texts[start : start + 32], padding=True, return_tensors="pt"))

    plain(texts[-64:])
    baseline = seconds(plain, texts)
    print(f"| {n_texts:,} SST sentences | Seconds | Ratio |\n|---|--:|--:|")
    print(f"| One plain forward pass | {baseline:.1f} | 1.00 |")
    for layer in ("distilbert.transformer.layer.3", LAYER.format(3), LAYER.format(5)):
        concepts = LayerConceptGraph(model, layer, modality=Text(tokenizer))
        taken = seconds(concepts.fit, table.text, table.label)
        print(f"| Fit of {layer} ({len(concepts.units)} units) | {taken:.1f} | {taken / baseline:.2f} |")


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

    (model, tokenizer), texts = distilbert(), load_table("sst", "train").text[:200].tolist()
    concepts = LayerConceptGraph(model, LAYER.format(3), modality=Text(tokenizer)).fit(texts)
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
    parts = {part.__name__: part for part in (forward, scaling, wide, attribution)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print(flush=True)
