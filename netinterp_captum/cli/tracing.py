"""``netinterp trace``: its arguments and its run. PyTorch is imported only once the files have been checked."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from . import inputs
from .inputs import say


def add_arguments(trace: argparse.ArgumentParser, count: Callable[[str], int]) -> None:
    trace.add_argument(
        "source",
        metavar="FITS",
        type=Path,
        help="a .safetensors file of saved fits, or data to fit as for `fit`",
    )
    trace.add_argument("example", metavar="INPUT", help="a text, or the path of an image")
    trace.add_argument("--pair", metavar="TEXT", help="the second text of a pair")
    trace.add_argument(
        "--target",
        metavar="CLASS",
        help="a class, or a language model's next token (default: the prediction's lead)",
    )
    trace.add_argument(
        "--max-nodes", metavar="N", type=count, default=40, help="the most units (default: 40)"
    )
    trace.add_argument(
        "--per",
        choices=("position", "example"),
        default="position",
        help="example: a node is a unit at all positions",
    )
    trace.add_argument("--batch-size", metavar="N", type=count, default=16, help="default: 16")
    trace.add_argument("--report", metavar="FILE", type=Path, help="write the drawing as an HTML page here")
    trace.add_argument("--neuronpedia", metavar="FILE", type=Path, help="write Neuronpedia's graph JSON here")

    fitting = trace.add_argument_group("when FITS is data")
    fitting.add_argument("--layers", metavar="NAME", nargs="+", help="default: up to four are chosen")
    fitting.add_argument("--save", metavar="FILE", type=Path, help="save the fits here, for the next trace")


def _holds_fits(path: Path) -> bool:
    """A safetensors file starts with the length of its JSON header, whatever it is called."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Name a file of saved fits, or data to fit.")
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(9)[4:] == b"\0\0\0\0{"


def run(options: argparse.Namespace) -> None:
    inputs.require_text(options.example)
    inputs.require_outputs([options.report, options.neuronpedia, options.save], options.source)
    inputs.require_file_for_no_examples(options)
    data = None
    if not _holds_fits(options.source):
        data = inputs.data_in(options.source, options)
    elif options.layers or options.save or options.limit:
        raise ValueError(
            f"{options.source} holds fits already. Drop --layers, --save and --limit, or name data."
        )

    from .. import fit_layers, load_layers, trace, write_circuit
    from ..base.files import write_atomically
    from ..io.container import read_fits
    from .hub import HubModel

    hub = HubModel.find(options.model)
    if data is not None:
        inputs.require_suitable(hub, options.source)
    for name in options.layers or ():
        hub.require_layer(name)
    example, target = (
        inputs.example_for(hub, options.example, options.pair),
        inputs.target_for(hub, options.target),
    )
    dtype = options.dtype
    if data is None:
        dtype = dtype or read_fits(options.source)[0].record["settings"]["dtype"]
    model, modality = hub.load(options.device, dtype)
    if data is None:
        fits = load_layers(options.source, model, modality=modality, strict=options.strict)
    else:
        settings = {"modality": modality, "batch_size": options.batch_size, "show_progress": True}
        fits = fit_layers(model, options.layers, data.examples, data.labels, **settings)
        if options.save is not None:
            fits.save(options.save, examples=options.examples)
            say(f"wrote {options.save}")
    sizes = {"max_nodes": options.max_nodes, "batch_size": options.batch_size}
    circuit = trace(fits, example, target, per=options.per, show_progress=True, **sizes)
    if options.report is not None:
        say(f"wrote {write_circuit(circuit, options.report)}")
    if options.neuronpedia is not None:
        write_atomically(options.neuronpedia, json.dumps(circuit.to_neuronpedia(), allow_nan=False).encode())
        say(f"wrote {options.neuronpedia}")
    print(json.dumps(circuit.to_dict(), allow_nan=False) if options.json else circuit)
