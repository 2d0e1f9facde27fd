"""The demo: a small network on scikit-learn's handwritten digits."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ..analysis.comparison import compare
from ..attributor import LayerConceptGraph
from ..modalities import Images
from ..viz import plot_adjacency, plot_graph, plot_prototypes, write_report

N_HELD_OUT = 300


def _pixels(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture, np.float32))[None] / 255


def _train(inputs: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    layers = OrderedDict(flatten=nn.Flatten(), linear=nn.Linear(64, 256), hidden=nn.ReLU())
    model = nn.Sequential(OrderedDict(**layers, dropout=nn.Dropout(), output=nn.Linear(256, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-4)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.eval()


def run_demo(folder: Path) -> None:
    digits = load_digits()
    pictures = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images]
    modality, labels = Images(_pixels, mode="L", regions=4), torch.from_numpy(digits.target)
    seen, held_out = slice(N_HELD_OUT, None), slice(N_HELD_OUT)
    model = _train(modality.encode(pictures[seen]), labels[seen])
    correct = model(modality.encode(pictures[held_out])).argmax(1) == labels[held_out]
    print(f"The network reads {correct.float().mean():.0%} of {N_HELD_OUT} held-out digits correctly.")

    names = [f"digit {label}" for label in digits.target]
    concepts = LayerConceptGraph(model, "hidden", modality=modality).fit(pictures[seen], names[seen])
    print(concepts.units)

    figure = Figure(figsize=(15, 6.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot_adjacency(concepts, ax=left)
    plot_graph(concepts, ax=right)
    figure.savefig(folder / "graph.png")
    sheet = plot_prototypes(concepts, range(min(60, len(concepts.units))), k=10).get_figure(root=True)
    assert sheet is not None
    sheet.savefig(folder / "prototypes.png")
    report = write_report(
        concepts,
        folder / "report.html",
        comparisons=compare(concepts, pictures[:3]),
        class_names=[f"digit {digit}" for digit in range(10)],
        title="Handwritten digits",
    )
    print(f"Wrote graph.png and prototypes.png in {folder}. Open {report} in a browser.")
