"""The commands. Each checks what it can before it imports PyTorch or loads a model."""

import os
from argparse import Namespace

from . import inputs, output
from .inputs import say
from .tracing import run as trace

__all__ = ["demo", "diagnose", "explain", "fit", "layers", "say", "search", "trace"]

N_PROTOTYPES = 3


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
    table = list_layers(model, [hub.sample], modality=modality).reset_index().astype(object)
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
    inputs.require_file_for_no_examples(options)
    inputs.require_outputs([options.report, options.save], options.data)
    data = inputs.data_in(options.data, options)

    from .. import GraphCommunities, LayerConceptGraph, Site, write_report
    from .hub import HubModel

    inputs.require_suitable(hub := HubModel.find(options.model), options.data)
    if options.layer is not None:
        hub.require_layer(options.layer)
    discovery = (GraphCommunities.paper if options.paper else GraphCommunities)(
        n_units=options.n_units, n_latents=options.latents, n_active=options.active
    )
    say(
        f"read {len(data.examples):,} examples, {'with' if any(data.labels) else 'without'} labels; loading the model"
    )
    model, modality = hub.load(options.device, options.dtype, options.max_length)
    layer = None if options.layer is None else Site(options.layer, **site)
    concepts = LayerConceptGraph(model, layer, modality=modality, discovery=discovery)
    concepts.fit(data.examples, data.labels, batch_size=options.batch_size, show_progress=True)
    if options.save is not None:
        concepts.save(options.save, examples=options.examples)
        say(f"wrote {options.save}")
    if options.report is not None:
        say(f"wrote {write_report(concepts, options.report, show_progress=True)}")
    say(concepts.fitted.summary())
    if not options.json:
        return print(concepts.units)
    output.print_json(output.fit_record(concepts))


def explain(options: Namespace) -> None:
    inputs.require_text(options.example)
    inputs.require_outputs([options.report], options.fit)
    hub, dtype = inputs.hub_for_fit(options)
    example, target = (
        inputs.example_for(hub, options.example, options.pair),
        inputs.target_for(hub, options.target),
    )
    concepts = inputs.loaded(options, hub, dtype)

    from .. import compare, write_report

    ledgers = concepts.explain([example], target) if concepts.facts.layer_gradient else []
    if not options.json:
        print(ledgers or "No gradient reaches the layer, so there is no ledger.", end="\n\n", flush=True)
    (result,) = compare(
        concepts, [example], target, methods=options.methods, threshold=options.threshold, show_progress=True
    )
    if options.json:
        ledger = output.ledger_record(ledgers[0]) if ledgers else {}
        output.print_json(ledger | {"comparison": output.comparison_record(result)})
    else:
        if isinstance(result.target, int) and result.target in hub.config.id2label:
            print(f"Class {result.target}: {hub.config.id2label[result.target]}")
        print(result)
    if options.report is not None:
        say(f"wrote {write_report(concepts, options.report, comparisons=result, show_progress=True)}")


def diagnose(options: Namespace) -> None:
    data = inputs.data_in(options.data, options)
    if not any(data.labels):
        raise ValueError(
            f"{options.data} has no labels. Name their column with --label-column, or sort pictures into subfolders."
        )
    hub, dtype = inputs.hub_for_fit(options)
    inputs.require_suitable(hub, options.data)

    from .. import diagnose

    settings = {name: getattr(options, name) for name in ("class_names", "tolerance", "batch_size")}
    found = diagnose(
        inputs.loaded(options, hub, dtype), data.examples, data.labels, show_progress=True, **settings
    )
    if options.json:
        return output.print_json(output.diagnosis_record(found))
    print(found)


def search(options: Namespace) -> None:
    for each in options.query:
        inputs.require_text(each)
    hub, dtype = inputs.hub_for_fit(options)
    queries = [inputs.example_for(hub, each) if os.path.isfile(each) else each for each in options.query]
    matches = inputs.loaded(options, hub, dtype).search(queries, options.k, of=options.of)
    if options.json:
        record = output.unit_record if options.of == "units" else output.latent_record
        return output.print_json(list(map(record, matches)))
    if not matches:
        say(f"no {options.of} match the query; try other words or, for a model of pictures, the path of one")
    for match in matches:
        excerpts = [str(prototype.excerpt) for prototype in match.prototypes[:N_PROTOTYPES]]
        print(match, *(f"  {excerpt}" for excerpt in excerpts if excerpt), sep="\n")
