"""The README's first example and the manual's examples run as written."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import netinterp_captum
from tests.modalities.test_text import SST2
from tutorials.corpora import load_table

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run(code):
    torch.manual_seed(0)
    names = {"__name__": "example"}
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_on_the_hub(split):
    table = load_table("sst", split)
    table = table[table.text.str.split().str.len() <= 10]
    return table.assign(label=table.label.map({"negative": 0, "neutral": 2, "positive": 4}))


def test_readme(pretrained, data_dir, monkeypatch):
    """On a few short rows of the local copy of its data. The second example removes the word "film"."""
    pretrained("AutoModelForSequenceClassification", SST2)
    monkeypatch.setattr(pd, "read_json", lambda url, lines: as_on_the_hub(Path(url).stem)[:60])
    first, second = blocks("README.md")
    given = """
from netinterp_captum import compare, erase
held_out, labels = test.text, test.label > 2
with_it, without_it = texts[:20] + " film", texts[:20]
"""
    names = run(first.replace("sample(2000", "sample(30") + given + second)
    assert len(names["concepts"].units) > 1 and names["fixed"].erasure["accuracy_after"] > 0.7
    assert 10_000 < Path("report.html").stat().st_size < 5e6


def test_guide():
    names = run("\n".join(blocks("docs/guide.md")))
    assert names["shares"].shape == (5, len(names["loaded"].units))


def test_own_modality():
    unit = run(blocks("docs/models.md")[0])["concepts"].units[0]
    assert set(unit.top_words[0]) <= set("acgt") and unit.name.startswith(unit.top_words[0])
    assert all(each.position < len(each.example) for each in unit.prototypes)


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert not [name for name in netinterp_captum.__all__ if f"`{name}" not in reference]
