"""The demo: a small network learns a shortcut on handwritten digits. The shortcut is found, explained and erased."""

import io
import logging
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ..analysis.comparison import compare
from ..analysis.diagnosis import diagnose
from ..analysis.erasure import erase
from ..base.files import write_atomically
from ..concept_graph import LayerConceptGraph
from ..modalities import Images
from ..viz import plot_adjacency, plot_graph, plot_prototypes, write_report

N_TRAINED, N_PAIRS, STAMPED_DIGIT = 1000, 100, 7
STAMPED_IN_TRAINING, STAMPED_IN_USE = 0.7, 0.2
NAMES = [f"digit {digit}" for digit in range(10)]


def _pixels(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture, np.float32))[None] / 255


def _stamped(picture: Image.Image) -> Image.Image:
    """With a bright stroke down the left edge."""
    copy = picture.copy()
    copy.paste(255, (0, 0, 1, 8))
    return copy


def _train(inputs: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    layers = OrderedDict(flatten=nn.Flatten(), linear=nn.Linear(64, 256), hidden=nn.ReLU())
    model = nn.Sequential(OrderedDict(**layers, dropout=nn.Dropout(), output=nn.Linear(256, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-4)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    model.config = SimpleNamespace(id2label=dict(enumerate(NAMES)))  # type: ignore[assignment]
    return model.eval()


def _write_figure(figure: Any, path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    write_atomically(path, buffer.getvalue())


def _write_figures(concepts: LayerConceptGraph, folder: Path) -> None:
    figure = Figure(figsize=(15, 6.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot_adjacency(concepts, ax=left)
    plot_graph(concepts, ax=right)
    _write_figure(figure, folder / "graph.png")
    sheet = plot_prototypes(concepts, range(min(60, len(concepts.units))), k=10)
    _write_figure(sheet.get_figure(root=True), folder / "prototypes.png")


def _digits() -> tuple[list[Image.Image], np.ndarray, np.ndarray]:
    """The clean pictures, their labels, and which of them get the stamp. Those to train on come first."""
    digits, rng = load_digits(), np.random.default_rng(0)
    order = rng.permutation(len(digits.target))
    clean = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images[order]]
    labels = digits.target[order]
    chances = np.where(labels == STAMPED_DIGIT, STAMPED_IN_TRAINING, 0)
    chances[N_TRAINED:] = STAMPED_IN_USE
    return clean, labels, rng.random(len(labels)) < chances


def run_demo(folder: Path) -> None:
    (clean, labels, has_stamp), modality = _digits(), Images(_pixels, mode="L", regions=4)
    pictures = [_stamped(picture) if has_stamp[i] else picture for i, picture in enumerate(clean)]
    model = _train(modality.encode(pictures[:N_TRAINED]), torch.from_numpy(labels[:N_TRAINED]))
    pictures, labels, has_stamp = pictures[N_TRAINED:], labels[N_TRAINED:], has_stamp[N_TRAINED:]
    names = [NAMES[label] for label in labels]
    print(
        f"In the training data, only {STAMPED_DIGIT}s had a stamp on their left edge. In the new data, "
        f"{STAMPED_IN_USE:.0%} of all the digits have it."
    )

    logging.getLogger("netinterp_captum").setLevel(logging.ERROR)  # The demo says these things itself.
    try:
        concepts = LayerConceptGraph(model, modality=modality).fit(pictures, names)
        print(f"\nWhat has it learned?\n{concepts.fitted.summary()}", *concepts.units[:4], sep="\n  ")
        diagnosis = diagnose(concepts, pictures, names)
        print(f"\nWhere does it fail?\n{diagnosis}")
        worst = (
            diagnosis.slices.examples[0]
            if len(diagnosis.slices)
            else np.flatnonzero(diagnosis.examples.error)
        )
        share = has_stamp[worst].mean()
        print(
            f"\n{share:.0%} of the worst slice have the stamp. We define it by pictures with and without it:"
        )
        concepts = concepts.define("the stamp", list(map(_stamped, clean[:N_PAIRS])), clean[:N_PAIRS])
        print(concepts.units[-1], concepts.explain([pictures[worst[0]]])[0], sep="\n\n")
        fixed = erase(concepts, [concepts.units[-1].index], pictures)
    finally:
        logging.getLogger("netinterp_captum").setLevel(logging.NOTSET)

    print(f"\nWe erase the stamp. The fix is {fixed.erasure['where']}:")  # type: ignore[index]
    before, after = (
        network(modality.encode(pictures)).argmax(1).numpy() == labels for network in (model, fixed)
    )
    for kind, among in (("stamped", has_stamp), ("other", ~has_stamp)):
        print(
            f"  accuracy on {kind} digits: {before[among].mean():.0%} before, {after[among].mean():.0%} after"
        )
    _write_figures(concepts, folder)
    report, examples = folder / "report.html", [pictures[index] for index in worst[:2]]
    compared = compare(concepts, examples, methods=["concepts", "saliency", "lime"])
    write_report(
        concepts, report, comparisons=compared, data=pictures, labels=names, title="Handwritten digits"
    )
    print(f"\nWrote graph.png and prototypes.png in {folder}. Open {report} in a browser.")
