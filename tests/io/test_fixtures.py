"""Files written by released versions open whole. Never regenerate a fixture: add one for each new version."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from netinterp_captum import GraphCommunities, LayerConceptGraph
from netinterp_captum.io import container, migrations


def problem():
    """Weights and inputs from integers alone, so that they are the same on every platform."""
    model = nn.Sequential(nn.Conv1d(2, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(24, 2))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 11 - 5).view_as(weight) / 8
    return model, (torch.arange(360) ** 2 % 101 - 50).view(60, 2, 3) / 32


@pytest.mark.filterwarnings("error")
def test_version_1():
    model, inputs = problem()
    concepts = LayerConceptGraph.load(Path(__file__).parent / "fixtures" / "version1.safetensors", model)
    assert concepts.discovery == GraphCommunities()
    assert concepts.units.membership.tolist() == [0, 1, 0, 2, 0, 1, 0, 2]
    assert concepts.graph.n_edges == 10
    assert concepts.units[0].name == "étoile"
    scores = concepts.transform(inputs, per="position")
    for unit in concepts.units:
        assert len(unit.prototypes) == 10 and sum(unit.label_counts.values()) == 10
        assert unit.histogram[0].sum() == 60 and set(unit.quantiles) == {0.9, 0.75, 0.5}
        for best in unit.prototypes:
            assert torch.equal(best.example, inputs[best.index]) and best.label == "abc"[best.index % 3]
            np.testing.assert_allclose(best.profile, scores[best.index, unit.index], atol=1e-5)
            assert best.score == best.profile[best.position]


def test_a_thumbnail_of_format_3_stands_in_for_a_picture_that_has_moved(monkeypatch, tmp_path):
    monkeypatch.setattr(container, "migrate", lambda *_: None)
    saved = container.read_fit(Path(__file__).parents[1] / "released" / "version3" / "images.safetensors")
    record, examples, webp = saved.record, dict(saved.examples), io.BytesIO()
    moved, present = record["units"][0]["prototypes"][:2]
    boxes = moved["excerpt"]["box"], present["excerpt"]["box"]
    Image.new("RGB", (2, 2)).save(webp, "WEBP")
    (tmp_path / "present.png").touch()
    for prototype, path in ((moved, tmp_path / "moved.png"), (present, tmp_path / "present.png")):
        examples[prototype["index"]] = path
        thumbnail = {"path": str(path), "content": np.frombuffer(webp.getvalue(), np.uint8), "scale": 0.5}
        record["thumbnails"][prototype["index"]] = thumbnail
    migrations.migrate(record, examples, 3)
    assert examples[moved["index"]].size == (2, 2) and examples[present["index"]] == tmp_path / "present.png"
    assert moved["excerpt"]["box"] == tuple(np.array(boxes[0]) / 2) and present["excerpt"]["box"] == boxes[1]
