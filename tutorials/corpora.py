"""The data sets that the tutorials, benchmarks and tests share.

They are read from the folder that ``NETINTERP_DATA`` names or, without it, downloaded by sources.py. The
folder's tables are ``<name>/<split>.tsv.gz``: UTF-8, tab-separated, with a header and no quoting.

=====================  ==========================  =====================================
name                   columns                     splits
=====================  ==========================  =====================================
sst, imdb, 20news      label, text                 train, test (sst: also dev)
snli                   label, premise, hypothesis  train, dev, test
tagging                sentence, token, tag        ewt-train, wnut17-train, ...-dev, ...-test
=====================  ==========================  =====================================

``images/sample.zip`` holds ImageNet pictures and a ``labels.tsv`` (file, label, wnid, name).
``images/imagewoof.zip`` is the same with a ``split`` column, and ``wikitext/<split>.txt.gz`` has a paragraph a line.
"""

import csv
import gzip
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from .sources import download_images, download_table


def data_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get("NETINTERP_DATA")) else None


def _read(source: Path | io.BytesIO) -> pd.DataFrame:
    return pd.read_csv(source, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)


def load_table(name: str, split: str) -> pd.DataFrame:
    folder = data_folder()
    return download_table(name, split) if folder is None else _read(folder / name / f"{split}.tsv.gz")


def load_tagged(split: str) -> tuple[list[list[str]], list[list[str]]]:
    """The words and the part-of-speech tags of each sentence in a split of UD English EWT."""
    table = load_table("tagging", f"ewt-{split}")
    ends = np.flatnonzero(np.diff(table.sentence)) + 1
    words, tags = (
        [part.tolist() for part in np.split(table[name].to_numpy(), ends)] for name in ("token", "tag")
    )
    return words, tags


def load_sentiment(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The paper's training and validation sets. For IMDb they are 70% and 30% of the official training set."""
    train = load_table(name, "train")
    cut = 7 * len(train) // 10
    return (train[:cut], train[cut:]) if name == "imdb" else (train, load_table(name, "dev"))


def load_images(limit: int | None = None) -> tuple[list[Image.Image], pd.DataFrame]:
    """The pictures and their table; with a limit, evenly spaced over the classes."""
    if (folder := data_folder()) is None:
        return download_images(limit or 1000)
    with zipfile.ZipFile(folder / "images" / "sample.zip") as archive:
        table = _read(io.BytesIO(archive.read("labels.tsv")))
        if limit:
            table = table.iloc[:: max(1, len(table) // limit)].head(limit).reset_index(drop=True)
        return [Image.open(io.BytesIO(archive.read(file))).convert("RGB") for file in table.file], table


def _required_folder(name: str) -> Path:
    if (folder := data_folder()) is None:
        raise FileNotFoundError(
            f"{name} is not downloaded for you. Put it in a folder, and name that in NETINTERP_DATA."
        )
    return folder


def load_imagewoof(split: str) -> tuple[list[Image.Image], pd.DataFrame]:
    """The ``"train"`` or ``"test"`` pictures of ten dog breeds (Howard, 2019), shuffled, and their table."""
    with zipfile.ZipFile(_required_folder("Imagewoof") / "images" / "imagewoof.zip") as archive:
        table = _read(io.BytesIO(archive.read("labels.tsv")))
        table = table[(table.split == "train") == (split == "train")].sample(frac=1, random_state=0)
        return [Image.open(io.BytesIO(archive.read(file))).convert("RGB") for file in table.file], table


def load_wikitext(split: str) -> list[str]:
    """The paragraphs of WikiText-2's ``"valid"`` or ``"test"`` split (Merity et al., 2017), shuffled."""
    with gzip.open(
        _required_folder("WikiText-2") / "wikitext" / f"{split}.txt.gz", "rt", encoding="utf-8"
    ) as file:
        paragraphs = [line.strip() for line in file if len(line.split()) > 20]
    return [paragraphs[i] for i in np.random.default_rng(0).permutation(len(paragraphs))]
