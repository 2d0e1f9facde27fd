"""The command line's grammar and help."""

import argparse
import codecs
from pathlib import Path
from typing import NoReturn

from .. import __version__
from . import tracing

METHODS = ("concepts", "saliency", "gradient_x_input", "integrated_gradients", "lime", "omission", "random")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _count_or_zero(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"unknown encoding {name!r}; try cp1252 or utf-16") from None


def _output_path(text: str) -> tuple[int | str, ...]:
    return tuple(int(step) if step.lstrip("-").isdecimal() else step for step in text.split(","))


def _command(commands: "argparse._SubParsersAction[_Parser]", name: str, purpose: str) -> _Parser:
    command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
    if name != "demo":
        command.add_argument("model", metavar="MODEL", help="a Hugging Face model's name or folder")
        command.add_argument(
            "--device", default="cpu", help="where the model runs, such as cuda (default: cpu)"
        )
        command.add_argument(
            "--dtype",
            choices=("float32", "float16", "bfloat16"),
            help="the model's precision (default: that of the fit, or as saved)",
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return command


def _add_reading(command: _Parser) -> "argparse._ArgumentGroup":
    data = command.add_argument_group("reading the data")
    data.add_argument(
        "--text-column", metavar="NAME", default="text", help="default: text, in any letter case"
    )
    data.add_argument("--label-column", metavar="NAME", help="default: label, if there is one")
    data.add_argument(
        "--pair-column",
        metavar="NAME",
        help="a second text, such as a hypothesis (default: text_pair, if there is one)",
    )
    data.add_argument("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    data.add_argument("--limit", metavar="N", type=_count, help="use N examples, spread evenly over the data")
    return data


def _add_no_examples(command: _Parser) -> None:
    command.add_argument(
        "--no-examples",
        dest="examples",
        action="store_false",
        help="keep your data out of the file of --save",
    )


def _add_no_strict(command: _Parser) -> None:
    command.add_argument(
        "--no-strict",
        dest="strict",
        action="store_false",
        help="use a saved fit with other weights or preprocessing than it was fitted with",
    )


def _add_saved(command: _Parser) -> _Parser:
    command.add_argument("fit", metavar="FIT", type=Path, help="a file written by `netinterp fit --save`")
    _add_no_strict(command)
    return command


def _add_diagnose(command: _Parser) -> None:
    command.add_argument("data", metavar="DATA", type=Path, help="labelled data, as for `fit`")
    command.add_argument(
        "--class-names", metavar="LABEL", nargs="+", help="the labels in the order of the model's outputs"
    )
    command.add_argument(
        "--tolerance", metavar="X", type=float, help="for regression, the largest error that is right"
    )
    command.add_argument("--batch-size", metavar="N", type=_count, default=32, help="default: 32")
    _add_reading(command)


def _add_search(command: _Parser) -> None:
    command.add_argument(
        "query", metavar="QUERY", nargs="+", help="words, texts in quotes, or paths of images"
    )
    command.add_argument("-k", metavar="N", type=_count, default=5, help="how many to find (default: 5)")
    command.add_argument(
        "--of", choices=("units", "latents"), default="units", help="what to find (default: units)"
    )


def _add_fit(fit: _Parser) -> None:
    formats = "a .csv, .tsv, .jsonl, .parquet or .txt file, or a folder of images (subfolders are labels)"
    fit.add_argument("data", metavar="DATA", type=Path, help=formats)
    fit.add_argument(
        "--layer", metavar="NAME", help="as listed by `netinterp layers MODEL` (default: one is chosen)"
    )
    fit.add_argument("--report", metavar="FILE", type=Path, help="write the HTML report here")
    fit.add_argument("--save", metavar="FILE", type=Path, help="save the fit here, for `netinterp explain`")
    _add_no_examples(fit)
    fit.add_argument("--n-units", metavar="N", type=_count, help="aim for this many units")
    fit.add_argument(
        "--latents",
        metavar="N",
        type=_count_or_zero,
        help="how many latents in all; 0 gives one a unit (default: as many as the model's decisions need)",
    )
    fit.add_argument(
        "--active",
        metavar="N",
        type=_count,
        help="the most latents that fire at a position (default: chosen)",
    )
    fit.add_argument("--paper", action="store_true", help="use the paper's method instead of the default")
    fit.add_argument("--batch-size", metavar="N", type=_count, default=32, help="default: 32")

    data = _add_reading(fit)
    data.add_argument("--max-length", metavar="N", type=_count, help="cut texts to N tokens")

    site = fit.add_argument_group("saying which tensor is meant, when an error asks")
    site.add_argument("--call", metavar="N", type=int, help="which call of a module that runs several times")
    site.add_argument("--output", metavar="KEY", type=_output_path, help="which output, such as 1 or 1,0")
    site.add_argument("--neuron-axis", metavar="N", type=int, help="the axis that holds the neurons")
    site.add_argument("--batch-axis", metavar="N", type=int, help="the axis that holds the examples")
    site.add_argument("--use-input", action="store_true", help="study the module's input instead")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="netinterp", description="Find the concepts in a layer of a neural network.")
    top.add_argument("--version", action="version", version=f"netinterp {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = _command(commands, "demo", "find and erase a small network's shortcut, offline")
    demo.add_argument("--folder", type=Path, default=Path("netinterp-demo"), help="default: netinterp-demo")

    _command(commands, "layers", "list a model's layers with their shapes and numbers of calls")
    _add_fit(_command(commands, "fit", "find a layer's concept units and their latents, and write a report"))

    explain = _command(
        commands, "explain", "explain one prediction by a ledger of units, beside saliency and LIME"
    )
    _add_saved(explain)
    explain.add_argument("example", metavar="INPUT", help="a text, or the path of an image")
    explain.add_argument("--pair", metavar="TEXT", help="the second text of a pair")
    explain.add_argument(
        "--target",
        metavar="CLASS",
        help="a class's name or number, or a next token (default: the prediction)",
    )
    explain.add_argument(
        "--methods",
        metavar="NAME",
        nargs="+",
        choices=(*METHODS, "balanced"),
        default=METHODS,
        help=f"of: {', '.join(METHODS)}, balanced",
    )
    explain.add_argument(
        "--threshold", metavar="X", type=float, help="the decision flips when the target crosses this value"
    )
    explain.add_argument("--report", metavar="FILE", type=Path, help="also write an HTML report here")
    _add_diagnose(
        _add_saved(_command(commands, "diagnose", "find the slices of labelled data where the model fails"))
    )
    _add_search(
        _add_saved(
            _command(commands, "search", "find the units or latents that respond to words, texts or pictures")
        )
    )

    trace = _command(commands, "trace", "trace one prediction through the units of several layers")
    tracing.add_arguments(trace, _count)
    _add_no_examples(trace)
    _add_no_strict(trace)
    _add_reading(trace)
    return top
