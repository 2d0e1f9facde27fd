"""Print the figures of "Units and the decision" in docs/benchmarks.md. The part "fit" saves what the others read."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from netinterp_captum import LayerConceptGraph, Token

from . import measures
from .sites import SUBJECTS, PlainHooks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("subject", choices=SUBJECTS)
parser.add_argument("parts", nargs="+", choices=("fit", "recovered", "ledgers", "autoencoder", "stability"))
parser.add_argument(
    "--read", type=int, default=0, help="also print so many ledgers, and twice as many latents"
)
parser.add_argument("--n-ledgers", type=int, default=24)
parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "netinterp" / "decisions")
arguments = parser.parse_args()


def show(part, figures):
    print(
        arguments.subject,
        part,
        *(f"{name} {value:.4g}" for name, value in figures.items()),
        sep=" | ",
        flush=True,
    )


subject, folder = SUBJECTS[arguments.subject](), arguments.cache / arguments.subject
folder.mkdir(parents=True, exist_ok=True)
if "stability" in arguments.parts:
    show("stability", measures.stability(subject))
if "fit" in arguments.parts:
    concepts, seconds = measures.timed_fit(subject)
    one_pass = measures.plain_pass_seconds(subject)
    print(concepts)
    concepts.save(folder / "fit.safetensors")
    torch.save(measures.training_rows(concepts), folder / "rows.pt")
    (folder / "seconds.json").write_text(json.dumps(seconds))
    (folder / "autoencoder.pt").unlink(missing_ok=True)
    passes = {f"{stage}, in passes": amount / one_pass for stage, amount in seconds.items()}
    show(
        "fit",
        {"one pass, s": one_pass, **passes, "file, MB": (folder / "fit.safetensors").stat().st_size / 1e6},
    )
elif arguments.parts != ["stability"]:
    concepts = LayerConceptGraph.load(folder / "fit.safetensors", subject.model, modality=subject.modality)

if {"recovered", "autoencoder"} & set(arguments.parts):
    hooks = PlainHooks(subject, concepts.layer)
    at_mean = hooks.errors(concepts.units.dictionary.coder.offsets.mean_of(hooks.rows))
if "recovered" in arguments.parts:
    show("recovered", measures.our_recovery(concepts, hooks, at_mean))
if "autoencoder" in arguments.parts:
    rows, learning = (
        torch.load(folder / "rows.pt"),
        json.loads((folder / "seconds.json").read_text())["learning"],
    )
    figures = measures.autoencoder_recovery(
        concepts, rows, learning, hooks, at_mean, folder / "autoencoder.pt"
    )
    if figures is None:
        raise SystemExit("The autoencoder has more training to do. Run this again.")
    show("autoencoder", figures)
if "ledgers" in arguments.parts:
    examples = subject.test[: arguments.n_ledgers]
    if subject.model.can_generate():  # Prompts that end at a word chosen at random.
        lengths = np.random.default_rng(0).integers(8, 20, len(examples))
        examples = [" ".join(text.split()[:length]) for text, length in zip(examples, lengths, strict=True)]
    ledgers = concepts.explain(examples)
    show(
        "ledgers",
        measures.ledger_figures(ledgers) | {"left after removal": measures.left_after_removal(concepts)},
    )
    if subject.model.can_generate():
        show("ledgers of the log-probability", measures.ledger_figures(concepts.explain(examples, Token())))
    print(*ledgers[: arguments.read], sep="\n\n")
    for index in np.random.default_rng(0).choice(len(concepts.latents), 2 * arguments.read).tolist():
        latent = concepts.latents[index]
        print(
            latent,
            "promotes",
            latent.promotes[:3],
            *(str(best.excerpt) for best in latent.prototypes[:2]),
            sep=" | ",
        )
