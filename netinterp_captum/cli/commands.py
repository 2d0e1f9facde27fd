"""The commands. Each checks what it can before it imports PyTorch or loads a model."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from .files import IMAGE_SUFFIXES, Columns, read_data, require_image


def say(message: str) -> None:
    print(f"netinterp: {message}", file=sys.stderr)


def _require_outputs(outputs: list[Path | None], source: Path) -> None:
    paths = [path for path in outputs if path is not None]
    if len({path.resolve() for path in (source, *paths)}) <= len(paths):
        raise ValueError(
            "Two of the files named are the same, so one would be overwritten. Choose another name."
        )
    for path in paths:
        if path.is_dir() or not os.access(
            path if path.exists() and not path.is_file() else path.parent, os.W_OK
        ):
            raise ValueError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")


def demo(options: Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    say("training a small network on handwritten digits")
    from .digits import run_demo

    run_demo(options.folder)


def layers(options: Namespace) -> None:
    from ..analysis.layers import list_layers
    from .hub import HubModel

    hub = HubModel.find(options.model)
    model, modality = hub.load(options.device, options.dtype)
    table = list_layers(model, [hub.sample], modality=modality).reset_index().astype(object).fillna("-")
    rows = [list(table.columns), *([str(cell) for cell in row] for row in table.to_numpy())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), flush=True)


def fit(options: Namespace) -> None:
    if options.report is None and options.save is None:
        raise ValueError("The result would be lost. Add --report FILE, --save FILE or both.")
    _require_outputs([options.report, options.save], options.data)
    columns = Columns(options.text_column, options.label_column, options.pair_column)
    data = read_data(options.data, columns, options.encoding).spread(options.limit)
    if data.n_skipped:
        say(f"warning: left out {data.n_skipped:,} {data.skipped}")

    from .. import GraphCommunities, LayerConceptGraph, Site, write_report
    from .hub import HubModel

    hub = HubModel.find(options.model)
    if hub.takes_images != options.data.is_dir():
        wanted = "a folder of images" if hub.takes_images else "a file of texts"
        raise ValueError(f"{options.model} needs {wanted}, which {options.data} is not.")
    hub.require_layer(options.layer)
    site = Site(
        options.layer,
        output=options.output,
        call=options.call,
        neuron_axis=options.neuron_axis,
        batch_axis=options.batch_axis,
        use_input=options.use_input,
    )
    discovery = (GraphCommunities.paper if options.paper else GraphCommunities)(n_units=options.n_units)
    say(
        f"read {len(data.examples):,} examples, {'with' if any(data.labels) else 'without'} labels; loading the model"
    )
    model, modality = hub.load(options.device, options.dtype, options.max_length)
    concepts = LayerConceptGraph(model, site, modality=modality, discovery=discovery)
    concepts.fit(data.examples, data.labels, batch_size=options.batch_size, show_progress=True)
    if options.save is not None:
        concepts.save(options.save)
        say(f"wrote {options.save}")
    if options.report is not None:
        say(f"wrote {write_report(concepts, options.report, show_progress=True)}")
    say(concepts.fitted.summary())
    print(concepts.units)


def explain(options: Namespace) -> None:
    if not options.fit.is_file():
        raise FileNotFoundError(
            f"{options.fit} does not exist. Write it with `netinterp fit ... --save FILE`."
        )
    if not options.example.strip():
        raise ValueError("INPUT is empty. Give a text in quotes, or the path of an image.")
    _require_outputs([options.report], options.fit)

    from .. import LayerConceptGraph, compare, write_report
    from ..fitting.storage import read_fit
    from .hub import HubModel

    stored = read_fit(options.fit)
    hub = HubModel.find(options.model)
    example: Path | str | tuple[str, str]
    if hub.takes_images:
        example = require_image(Path(options.example))
    elif Path(options.example).suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(options.example):
        raise ValueError(f"{options.model} reads texts, but {options.example} is an image.")
    else:
        example = options.example if options.pair is None else (options.example, options.pair)
    target = None if options.target is None else hub.class_index(options.target)
    model, modality = hub.load(options.device, options.dtype or stored.dtype)
    concepts = LayerConceptGraph.load(options.fit, model, modality=modality)
    (result,) = compare(
        concepts, [example], target, methods=options.methods, threshold=options.threshold, show_progress=True
    )
    if isinstance(result.target, int) and result.target in hub.config.id2label:
        print(f"Class {result.target}: {hub.config.id2label[result.target]}")
    print(result)
    if options.report is not None:
        say(f"wrote {write_report(concepts, options.report, comparisons=result, show_progress=True)}")
