"""The commands. Each checks what it can before it imports PyTorch or loads a model."""

import io
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import netinterp_captum as nc

from ..base.files import write_atomically
from . import output
from .arguments import METHODS
from .data import Columns, Labels, read_data, relabelled

if TYPE_CHECKING:
    from .hub import HubModel

N_PROTOTYPES = 3
PLOT_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def say(message: str) -> None:
    print(f"netinterp: {message}", file=sys.stderr)


def demo(options: Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    say("training a small network on handwritten digits")
    from .demo import run_demo

    run_demo(options.folder)


def layers(options: Namespace) -> None:
    hub = _find_model(options)
    model, modality = hub.load(options.device, options.dtype)
    table = nc.list_layers(model, [hub.sample], modality=modality).reset_index().astype(object)
    if options.json:
        return output.print_json(table.where(table.notna(), None).to_dict("records"))
    rows = [list(table.columns), *([str(cell) for cell in row] for row in table.fillna("-").to_numpy())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), flush=True)


def fit(options: Namespace) -> None:
    if options.report is None and options.save is None and not options.json:
        raise ValueError("The result would be lost. Add --report FILE, --save FILE or both.")
    names = ("output", "call", "neuron_axis", "batch_axis", "use_input")
    site = {name: getattr(options, name) for name in names}
    if options.layer is None and any(value is not None and value is not False for value in site.values()):
        raise ValueError("The flags that say which tensor is meant need a layer. Add --layer NAME.")
    if options.paper and (options.latents is not None or options.active is not None):
        raise ValueError("The paper's method learns no latents. Drop --paper, or --latents and --active.")
    _require_outputs(options, options.data)
    examples, labels = _read_data(options, options.data)
    hub = _find_model(options, options.data)
    if options.layer is not None:
        hub.require_layer(options.layer)
    method = nc.GraphCommunities.paper if options.paper else nc.GraphCommunities
    discovery = method(n_units=options.n_units, n_latents=options.latents, n_active=options.active)

    say(f"read {len(examples):,} examples, {'with' if any(labels) else 'without'} labels; loading the model")
    model, modality = hub.load(options.device, options.dtype, options.max_length)
    layer = None if options.layer is None else nc.Site(hub.layer_name(model, options.layer), **site)
    concepts = nc.LayerConceptGraph(model, layer, modality=modality, discovery=discovery)
    concepts.fit(examples, labels, batch_size=options.batch_size, show_progress=True)
    _save(concepts, options)
    if options.report is not None:
        say(f"wrote {nc.write_report(concepts, options.report)}")
    say(concepts.fitted.summary())
    if options.json:
        return output.print_json(output.fit_record(concepts))
    print(concepts.units)


def explain(options: Namespace) -> None:
    _require_prediction(options)
    _require_outputs(options, options.fit)
    if options.plot is not None and options.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"Cannot draw to {options.plot}. End its name in one of {', '.join(PLOT_SUFFIXES)}.")
    dtype, hub = _saved_dtype(options), _find_model(options)
    examples = [hub.example(options.example, options.pair)]
    if options.generate is not None:
        return _explain_continuation(options, hub, dtype, examples)
    target = hub.target(options.target, options.versus)
    concepts = _load_fit(options, hub, dtype)

    # Without a gradient there is no ledger. If one must be drawn, explain says why it cannot.
    has_ledger = concepts.facts.layer_gradient or options.plot is not None
    ledgers = concepts.explain(examples, target) if has_ledger else []
    if options.plot is not None:
        _plot(ledgers[0], options.plot)
    record = output.ledger_record(ledgers[0]) if ledgers else {}
    if not options.json:
        print(ledgers or "No gradient reaches the layer, so there is no ledger.", flush=True)

    shown: dict[str, Any] = {"examples": examples, "target": target}
    if options.compare or options.methods or options.threshold is not None or not ledgers:
        is_asked = options.compare or options.threshold is not None
        methods = options.methods or (METHODS if is_asked else ["omission"])
        (result,) = nc.compare(concepts, examples, target, methods=methods, threshold=options.threshold)
        record["comparison"], shown = output.comparison_record(result), {"comparisons": result}
        if not options.json:
            print(f"\n{result}")
    if options.json:
        output.print_json(record)
    if options.report is not None:
        say(f"wrote {nc.write_report(concepts, options.report, **shown)}")


def _explain_continuation(
    options: Namespace, hub: "HubModel", dtype: str | None, examples: list[Any]
) -> None:
    if not hub.kind.can_generate():
        raise ValueError(f"{hub.name} writes no text. Drop --generate.")
    if options.versus is not None or options.threshold is not None:
        raise ValueError("--generate explains each token's own probability. Drop --versus and --threshold.")
    concepts = _load_fit(options, hub, dtype)
    target = nc.Continuation(options.target, max_new_tokens=options.generate)
    (result,) = concepts.explain(examples, target)
    print(output.as_json(output.continuation_record(result)) if options.json else result, flush=True)
    if options.plot is not None:
        _plot(result, options.plot)
    if options.report is not None:
        path = nc.write_report(concepts, options.report, examples=examples, target=target)
        say(f"wrote {path}")


def _plot(explanation: Any, path: Path) -> None:
    from ..viz import plot_explanation

    content = io.BytesIO()
    plot_explanation(explanation).savefig(content, format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, content.getvalue())
    say(f"wrote {path}")


def diagnose(options: Namespace) -> None:
    examples, labels = _read_data(options, options.data)
    if not any(labels):
        raise ValueError(
            f"{options.data} has no labels. Name their column with --label-column, or sort pictures into subfolders."
        )
    dtype, hub = _saved_dtype(options), _find_model(options, options.data)
    settings = {name: getattr(options, name) for name in ("class_names", "tolerance", "batch_size")}
    diagnosis = nc.diagnose(_load_fit(options, hub, dtype), examples, labels, show_progress=True, **settings)
    if options.json:
        return output.print_json(output.diagnosis_record(diagnosis))
    print(diagnosis)


def search(options: Namespace) -> None:
    for query in options.query:
        _require_text(query)
    dtype, hub = _saved_dtype(options), _find_model(options)
    queries = [hub.example(query) if os.path.isfile(query) else query for query in options.query]
    matches = _load_fit(options, hub, dtype).search(queries, options.k, of=options.of)
    if options.json:
        record = output.unit_record if options.of == "units" else output.latent_record
        return output.print_json(list(map(record, matches)))
    if not matches:
        say(f"no {options.of} match the query; try other words or, for a model of pictures, the path of one")
    for match in matches:
        excerpts = [str(prototype.excerpt) for prototype in match.prototypes[:N_PROTOTYPES]]
        print(match, *(f"  {excerpt}" for excerpt in excerpts if excerpt), sep="\n")


def trace(options: Namespace) -> None:
    _require_prediction(options)
    _require_outputs(options, options.fit)
    data = None if _holds_fits(options.fit) else _read_data(options, options.fit)
    if data is None and (options.layers or options.save or options.limit):
        raise ValueError(
            f"{options.fit} holds fits already. Drop --layers, --save and --limit, or name data."
        )
    hub = _find_model(options, options.fit if data else None)
    for name in options.layers or ():
        hub.require_layer(name)
    example, target = hub.example(options.example, options.pair), hub.target(options.target, options.versus)

    batching = {"batch_size": options.batch_size, "show_progress": True}
    hub = hub if data else hub.as_fitted(options.fit)
    model, modality = hub.load(options.device, options.dtype if data else _saved_dtype(options))
    if data:
        names = options.layers and [hub.layer_name(model, name) for name in options.layers]
        fits = nc.fit_layers(model, names, *data, modality=modality, **batching)
        _save(fits, options)
    else:
        fits = nc.load_layers(options.fit, model, modality=modality, strict=options.strict)
    circuit = nc.trace(fits, example, target, per=options.per, max_nodes=options.max_nodes, **batching)
    if options.report is not None:
        say(f"wrote {nc.write_circuit(circuit, options.report)}")
    if options.neuronpedia is not None:
        write_atomically(options.neuronpedia, output.as_json(circuit.to_neuronpedia()).encode())
        say(f"wrote {options.neuronpedia}")
    print(output.as_json(circuit.to_dict()) if options.json else circuit)


def _require_text(text: str) -> None:
    if not text.strip():
        raise ValueError("INPUT is empty. Give a text in quotes, or the path of an image.")


def _require_prediction(options: Namespace) -> None:
    _require_text(options.example)
    if options.versus is not None and options.target is None:
        raise ValueError("--versus names the second of two classes or tokens. Name the first with --target.")


def _require_outputs(options: Namespace, source: Path) -> None:
    """Every file that the command writes can be written, and overwrites none of its others."""
    if not getattr(options, "examples", True) and options.save is None:
        raise ValueError(
            "--no-examples applies only to the file of --save, and a report always shows examples. Add --save FILE, "
            "or drop the flag."
        )
    paths: list[Path] = list(filter(None, map(vars(options).get, ("report", "plot", "save", "neuronpedia"))))
    inputs = (source, getattr(options, "classes", None), getattr(options, "example", None))
    sources = {os.path.realpath(path) for path in inputs if path}
    if len(set(map(os.path.realpath, paths)) - sources) < len(paths):
        raise ValueError(
            "Two of the files named are the same, so one would be overwritten. Choose another name."
        )
    for path in paths:
        place = path if path.exists() and not path.is_file() else path.parent
        if path.is_dir() or not os.access(place, os.W_OK):
            raise ValueError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")


def _read_data(options: Namespace, path: Path) -> tuple[list[Any], Labels]:
    columns = Columns(options.text_column, options.label_column, options.pair_column)
    examples, labels = read_data(path, columns, options.encoding)
    if options.classes is not None:
        labels = relabelled(labels, options.classes, options.encoding)
    size = min(options.limit or len(examples), len(examples))
    chosen = [
        i * len(examples) // size for i in range(size)
    ]  # Evenly spaced, as files are often sorted by label.
    return [examples[i] for i in chosen], [labels[i] for i in chosen]


def _find_model(options: Namespace, data: Path | None = None) -> "HubModel":
    from .hub import HubModel

    hub = HubModel.find(options.model)
    if data is not None and hub.takes_images != data.is_dir():
        wanted = "a folder of images" if hub.takes_images else "a file of texts"
        raise ValueError(f"{hub.name} needs {wanted}, which {data} is not.")
    return hub


def _holds_fits(path: Path) -> bool:
    """A safetensors file starts with the length of its JSON header, whatever it is called."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Name a file of saved fits, or data to fit.")
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(9)[4:] == b"\0\0\0\0{"


def _saved_dtype(options: Namespace) -> str | None:
    """The precision at which to load the model for a saved fit. Reading it also checks the file."""
    if not options.fit.is_file():
        raise FileNotFoundError(
            f"{options.fit} does not exist. Write it with `netinterp fit ... --save FILE`."
        )
    from ..io.container import read_fits

    saved: str | None = read_fits(options.fit)[0].record["settings"]["dtype"]
    return options.dtype or saved


def _load_fit(options: Namespace, hub: "HubModel", dtype: str | None) -> "nc.LayerConceptGraph":
    model, modality = hub.as_fitted(options.fit).load(options.device, dtype)
    return nc.LayerConceptGraph.load(options.fit, model, modality=modality, strict=options.strict)


def _save(fitted: Any, options: Namespace) -> None:
    if options.save is not None:
        fitted.save(options.save, examples=options.examples)
        say(f"wrote {options.save}")
