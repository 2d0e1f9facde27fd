"""Fits and trained models, kept under ``$NETINTERP_DEBUGGING_CACHE``. Delete them after changing the fit."""

import os
from pathlib import Path

import torch
import transformers

import netinterp_captum as nc

FOLDER = Path(os.environ.get("NETINTERP_DEBUGGING_CACHE", Path.home() / ".cache" / "netinterp" / "debugging"))
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def cached(name, make):
    path = FOLDER / f"{name}.pt"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path, weights_only=False)


def cached_fit(name, model, modality, data, labels=None, layer=None, **options):
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        nc.LayerConceptGraph(model, layer, modality=modality, **options).fit(data, labels).save(path)
    return nc.LayerConceptGraph.load(path, model, modality=modality)


def fitted(kind, name, texts, labels=None, layer=None, **options):
    """The fit of a public model of text."""
    model = getattr(transformers, kind).from_pretrained(name)
    modality = nc.Text(transformers.AutoTokenizer.from_pretrained(name))
    return cached_fit(Path(name).name, model, modality, texts, labels, layer, **options)
