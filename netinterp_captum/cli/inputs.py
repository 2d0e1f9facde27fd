"""What the commands share: checks of the user's files, and loading data, models and fits."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .files import IMAGE_SUFFIXES, Columns, Data, read_data, require_image

if TYPE_CHECKING:
    from ..concept_graph import LayerConceptGraph
    from .hub import HubModel


def say(message: str) -> None:
    print(f"netinterp: {message}", file=sys.stderr)


def require_outputs(outputs: list[Path | None], *sources: Path) -> None:
    paths = [path for path in outputs if path is not None]
    if len({path.resolve() for path in paths} - {path.resolve() for path in sources}) < len(paths):
        raise ValueError(
            "Two of the files named are the same, so one would be overwritten. Choose another name."
        )
    for path in paths:
        place = path if path.exists() and not path.is_file() else path.parent
        if path.is_dir() or not os.access(place, os.W_OK):
            raise ValueError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")


def require_file_for_no_examples(options: Namespace) -> None:
    if not options.examples and options.save is None:
        raise ValueError(
            "--no-examples applies only to the file of --save, and a report always shows examples. Add --save FILE, "
            "or drop the flag."
        )


def require_text(text: str) -> None:
    if not text.strip():
        raise ValueError("INPUT is empty. Give a text in quotes, or the path of an image.")


def data_in(path: Path, options: Namespace) -> Data:
    columns = Columns(options.text_column, options.label_column, options.pair_column)
    data = read_data(path, columns, options.encoding).spread(options.limit)
    if data.n_skipped:
        say(f"warning: left out {data.n_skipped:,} {data.skipped}")
    if data.summaries:
        say(f"left out the spreadsheet's summary rows: {', '.join(dict.fromkeys(data.summaries))}")
    return data


def require_suitable(hub: "HubModel", path: Path) -> None:
    if hub.takes_images != path.is_dir():
        wanted = "a folder of images" if hub.takes_images else "a file of texts"
        raise ValueError(f"{hub.name} needs {wanted}, which {path} is not.")


def example_for(hub: "HubModel", text: str, pair: str | None = None) -> Any:
    if hub.takes_images and pair is not None:
        raise ValueError(f"{hub.name} takes one image, and no second text. Drop --pair.")
    if hub.takes_images:
        return require_image(Path(text))
    if Path(text).suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(text):
        raise ValueError(f"{hub.name} reads texts, but {text} is an image.")
    return text if pair is None else (text, pair)


def target_for(hub: "HubModel", text: str | None) -> Any:
    from .. import Token

    if text is None:
        return None
    return (
        Token(int(text) if text.isdecimal() else text) if hub.kind.can_generate() else hub.class_index(text)
    )


def hub_for_fit(options: Namespace) -> "tuple[HubModel, str | None]":
    """The model's description, once the fit has been checked, and the precision at which to load it."""
    if not options.fit.is_file():
        raise FileNotFoundError(
            f"{options.fit} does not exist. Write it with `netinterp fit ... --save FILE`."
        )
    from ..io.container import read_fit
    from .hub import HubModel

    saved = read_fit(options.fit).record["settings"]["dtype"]
    return HubModel.find(options.model), options.dtype or saved


def loaded(options: Namespace, hub: "HubModel", dtype: str | None) -> "LayerConceptGraph":
    from .. import LayerConceptGraph

    model, modality = hub.load(options.device, dtype)
    return LayerConceptGraph.load(options.fit, model, modality=modality, strict=options.strict)
