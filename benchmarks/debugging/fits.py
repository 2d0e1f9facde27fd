"""Fits to public models, kept under ``~/.cache/netinterp/debugging``. Delete them after changing the fit."""

from pathlib import Path

import transformers

import netinterp_captum as nc

FOLDER = Path.home() / ".cache" / "netinterp" / "debugging"


def fitted(kind, name, texts, labels=None, layer=None, **options):
    model = getattr(transformers, kind).from_pretrained(name)
    modality, path = nc.Text(transformers.AutoTokenizer.from_pretrained(name)), FOLDER / Path(name).name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        nc.LayerConceptGraph(model, layer, modality=modality, **options).fit(texts, labels).save(path)
    return nc.LayerConceptGraph.load(path, model, modality=modality)
