"""The demo: a small network learns a shortcut on handwritten digits. The shortcut is found, explained and erased."""

import io
import logging
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ..analysis.diagnosis import diagnose
from ..analysis.erasure import erase
from ..base.files import write_atomically
from ..concept_graph import LayerConceptGraph
from ..modalities import Images
from ..viz import plot_adjacency, plot_graph, plot_prototypes, write_report

N_TRAINED, MARKED_DIGIT, MARKED_IN_USE = 1000, 7, 0.2
MARKED_IN_TRAINING = 0.7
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
    figure.savefig(buffer := io.BytesIO(), format="png")
    write_atomically(path, buffer.getvalue())


def _write_figures(concepts: LayerConceptGraph, folder: Path) -> None:
    left, right = (figure := Figure(figsize=(15, 6.5), layout="constrained")).subplots(1, 2)
    plot_adjacency(concepts, ax=left)
    plot_graph(concepts, ax=right)
    _write_figure(figure, folder / "graph.png")
    sheet = plot_prototypes(concepts, range(min(60, len(concepts.units))), k=10)
    _write_figure(sheet.get_figure(root=True), folder / "prototypes.png")


def run_demo(folder: Path) -> None:
    digits, rng, modality = load_digits(), np.random.default_rng(0), Images(_pixels, mode="L", regions=4)
    order = rng.permutation(len(digits.target))
    clean = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images[order]]
    seen, unseen, labels = slice(N_TRAINED), slice(N_TRAINED, None), digits.target[order]
    has_stamp = (
        rng.random(len(labels))
        < np.r_[MARKED_IN_TRAINING * (labels[seen] == MARKED_DIGIT), [MARKED_IN_USE] * len(labels[unseen])]
    )
    pictures = [_stamped(each) if stamp else each for each, stamp in zip(clean, has_stamp, strict=True)]
    model = _train(modality.encode(pictures[seen]), torch.from_numpy(labels[seen]))
    in_use, truth, stamped = pictures[unseen], [NAMES[each] for each in labels[unseen]], has_stamp[unseen]
    print(
        f"In training only {MARKED_DIGIT}s had a stamp on the left edge. In use, {MARKED_IN_USE:.0%} of all digits do."
    )

    def accuracy(network: nn.Module, among: Sequence[bool] | np.ndarray) -> str:
        return f"{(network(modality.encode(in_use)).argmax(1).numpy() == labels[unseen])[among].mean():.0%}"

    logging.getLogger("netinterp_captum").setLevel(logging.ERROR)  # The demo says these things itself.
    try:
        concepts = LayerConceptGraph(model, modality=modality).fit(in_use, truth)
        print(f"\nWhat has it learned?\n{concepts.fitted.summary()}", *concepts.units[:4], sep="\n  ")
        found = diagnose(concepts, in_use, truth)
        print(f"\nWhere does it fail?\n{found}")
        worst = found.slices.examples[0] if len(found.slices) else np.flatnonzero(found.examples.error)
        print(
            f"\n{stamped[worst].mean():.0%} of the worst slice have the stamp. Define it by pictures with and without:"
        )
        concepts = concepts.define("the stamp", list(map(_stamped, clean[:100])), clean[:100])
        print(concepts.units[-1], concepts.explain([in_use[worst[0]]])[0], sep="\n\n")
        fixed = erase(concepts, [concepts.units[-1].index], in_use)
    finally:
        logging.getLogger("netinterp_captum").setLevel(logging.NOTSET)
    print(f"\nThe fix, {fixed.erasure['where']}:")  # type: ignore[index]
    for name, among in (("stamped", stamped), ("other", ~stamped)):
        print(f"  accuracy on {name} digits: {accuracy(model, among)} before, {accuracy(fixed, among)} after")
    _write_figures(concepts, folder)
    options: dict[str, Any] = {
        "data": in_use,
        "labels": truth,
        "title": "Handwritten digits",
    }
    report = write_report(
        concepts, folder / "report.html", examples=[in_use[each] for each in worst[:2]], **options
    )
    print(f"\nWrote graph.png and prototypes.png in {folder}. Open {report} in a browser.")
