"""Labels with one number for each output say what a plain module's outputs are."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import netinterp_captum as nc

pytestmark = pytest.mark.filterwarnings("ignore:The units of layer")

# The number of outputs, the labels from the outputs, and the task.
LABELS = {
    "amounts": (3, lambda outputs: outputs + 0.01 * torch.randn_like(outputs), "regression"),
    "counts": (3, lambda outputs: (10 * outputs).round().long(), "regression"),
    "with gaps": (3, lambda outputs: outputs.where(torch.rand_like(outputs) < 0.8, torch.nan), "regression"),
    "one amount": (1, lambda outputs: outputs[:, 0] + 0.01 * torch.randn(300), "regression"),
    "several labels": (3, lambda outputs: outputs > 0, "labels"),
    "one-hot": (3, lambda outputs: torch.eye(3)[outputs.argmax(1)], "classes"),
    "soft classes": (3, lambda outputs: outputs.softmax(1), "classes"),
    "other measurements": (3, lambda _: torch.randn(300, 2), "classes"),
    "an age beside a logit": (1, lambda _: 40 + 10 * torch.randn(300), "score"),
    "two classes": (1, lambda outputs: outputs > 0, "score"),
}


@pytest.mark.parametrize("kind", LABELS)
def test_the_labels_settle_the_task_and_a_saved_fit_keeps_it(kind, tmp_path):
    n_outputs, make_labels, task = LABELS[kind]
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, n_outputs)), torch.randn(300, 4)
    labels = make_labels(model(rows).detach())
    concepts = nc.LayerConceptGraph(model, "1")
    assert concepts.fit(TensorDataset(rows, labels), last_is_label=True).facts.task == task
    concepts.fit(rows, labels).save(tmp_path / "fit")
    assert nc.LayerConceptGraph.load(tmp_path / "fit", model).facts == concepts.facts
    assert concepts.facts.task == task and concepts.fit(rows).facts.task in ("classes", "score")
    assert nc.LayerConceptGraph(model, "1", facts={"task": "labels"}).fit(rows, labels).facts.task == "labels"
