"""The command line's grammar and help."""

import argparse
import codecs
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .data import UTF_8

METHODS = (
    "concepts",
    "balanced",
    "saliency",
    "gradient_x_input",
    "integrated_gradients",
    "lime",
    "omission",
    "random",
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}")
    return int(text)


def _encoding(name: str) -> str:
    try:
        return UTF_8 if codecs.lookup(name).name == "utf-8" else name
    except LookupError:
        raise argparse.ArgumentTypeError(f"unknown encoding {name!r}; try cp1252 or utf-16") from None


def _output_path(text: str) -> tuple[int | str, ...]:
    return tuple(int(step) if step.lstrip("-").isdecimal() else step for step in text.split(","))


COUNT: dict[str, Any] = {"metavar": "N", "type": _count}
INDEX: dict[str, Any] = {"metavar": "N", "type": int}
FILE: dict[str, Any] = {"metavar": "FILE", "type": Path}


def _add_model(command: Parser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name or folder")
    add("--device", default="cpu", help="where the model runs, such as cuda (default: cpu)")
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="the precision to run in (default: the fit's, or the model's own)",
    )
    add("--json", action="store_true", help="print the result as JSON")


def _add_reading(command: Parser, batch_size: int = 32) -> None:
    add = command.add_argument_group("reading the data").add_argument
    add(
        "--text-column",
        metavar="NAME",
        default="text",
        help="the column of texts (default: text, in any letter case)",
    )
    add("--label-column", metavar="NAME", help="the column of labels (default: label, if there is one)")
    add(
        "--pair-column",
        metavar="NAME",
        help="the column of second texts (default: text_pair, if there is one)",
    )
    add(
        "--classes",
        **FILE,
        help="maps your labels or subfolders to the model's classes, in lines of LABEL,CLASS",
    )
    add("--encoding", type=_encoding, default=UTF_8, help="the file's text encoding (default: utf-8)")
    add("--limit", **COUNT, help="use N examples, spread evenly over the data")
    add(
        "--batch-size",
        **COUNT,
        default=batch_size,
        help=f"examples in each call of the model (default: {batch_size})",
    )


def _add_saving(command: Parser) -> None:
    add = command.add_argument
    add("--save", **FILE, help="save what was fitted here, for later commands")
    add("--no-examples", dest="examples", action="store_false", help="keep your data out of that file")


def _add_loading(
    command: Parser, name: str = "FIT", what: str = "a file from `netinterp fit --save`"
) -> None:
    add = command.add_argument
    add("fit", metavar=name, type=Path, help=what)
    add(
        "--no-strict",
        dest="strict",
        action="store_false",
        help="load the fit even if the weights or the preprocessing have changed",
    )


def _add_prediction(command: Parser) -> None:
    add = command.add_argument
    add("example", metavar="INPUT", help="a text, or the path of an image")
    add("--pair", metavar="TEXT", help="the second text of a pair")
    add(
        "--target",
        metavar="CLASS",
        help="the class or next token to explain (default: the prediction's lead over the runner-up)",
    )
    add("--versus", metavar="CLASS", help="explain the margin of --target over this class or token")
    add("--report", **FILE, help="also write an HTML page here")


def _add_fit(command: Parser) -> None:
    add = command.add_argument
    formats = "a .csv, .tsv, .jsonl, .parquet or .txt file, or a folder of images (subfolders are labels)"
    add("data", metavar="DATA", type=Path, help=formats)
    add(
        "--layer",
        metavar="NAME",
        help="the layer to study, as `netinterp layers MODEL` names it (default: one is chosen)",
    )
    add("--report", **FILE, help="write the HTML report here")
    _add_saving(command)
    add("--n-units", **COUNT, help="aim for this many units")
    latents = "how many latents in all; 0 gives one for each unit (default: what the model's decisions need)"
    add("--latents", metavar="N", type=partial(_count, least=0), help=latents)
    add("--active", **COUNT, help="the most latents that fire at a position (default: chosen)")
    add(
        "--paper",
        action="store_true",
        help="use the method of Naik, Jain and Muis (2019), which learns no latents",
    )
    add("--max-length", **COUNT, help="cut texts to N tokens")
    _add_reading(command)

    add_site = command.add_argument_group(
        "choosing the layer's tensor (needed only if an error asks for it)"
    ).add_argument
    add_site("--call", **INDEX, help="which call of a module that runs several times")
    add_site("--output", metavar="KEY", type=_output_path, help="which output, such as 1 or 1,0")
    add_site("--neuron-axis", **INDEX, help="the axis that holds the neurons")
    add_site("--batch-axis", **INDEX, help="the axis that holds the examples")
    add_site("--use-input", action="store_true", help="study the module's input instead")


def _add_explain(command: Parser) -> None:
    _add_loading(command)
    _add_prediction(command)
    add = command.add_argument
    add(
        "--compare", action="store_true", help="also rank the words or regions by every method, which is slow"
    )
    add(
        "--methods",
        metavar="NAME",
        nargs="+",
        choices=METHODS,
        help=f"compare only these, of: {', '.join(METHODS)}",
    )
    add(
        "--threshold",
        metavar="X",
        type=float,
        help="compare, and count the decision as flipped when the target crosses this value",
    )
    add("--plot", **FILE, help="also draw the explanation here: .png, .pdf or .svg")
    generate = "explain the N tokens that a language model writes next (default: 20), or those of --target"
    add("--generate", **COUNT, nargs="?", const=20, help=generate)


def _add_diagnose(command: Parser) -> None:
    _add_loading(command)
    add = command.add_argument
    add("data", metavar="DATA", type=Path, help="labelled data, as for `fit`")
    add("--class-names", metavar="LABEL", nargs="+", help="the labels in the order of the model's outputs")
    add(
        "--tolerance",
        metavar="X",
        type=float,
        help="for regression, the largest difference that still counts as right",
    )
    _add_reading(command)


def _add_search(command: Parser) -> None:
    _add_loading(command)
    add = command.add_argument
    add("query", metavar="QUERY", nargs="+", help="words, texts in quotes, or paths of images")
    add("-k", **COUNT, default=5, help="how many to find (default: 5)")
    add("--of", choices=("units", "latents"), default="units", help="what to find (default: units)")


def _add_trace(command: Parser) -> None:
    _add_loading(command, "FITS", "a .safetensors file of saved fits, or data to fit as for `fit`")
    _add_prediction(command)
    add = command.add_argument
    add("--max-nodes", **COUNT, default=40, help="the most nodes that the circuit may have (default: 40)")
    add(
        "--per",
        choices=("position", "example"),
        default="position",
        help="whether a node is a unit at one position (default) or in the whole example",
    )
    add("--neuronpedia", **FILE, help="write Neuronpedia's graph JSON here")
    add("--layers", metavar="NAME", nargs="+", help="the layers to fit (default: up to four are chosen)")
    _add_saving(command)
    _add_reading(command, batch_size=16)


def parser() -> argparse.ArgumentParser:
    top = Parser(prog="netinterp", description="Find the concepts in a layer of a neural network.")
    top.add_argument("--version", action="version", version=f"netinterp {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> Parser:
        subparser = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name != "demo":
            _add_model(subparser)
        return subparser

    demo = command("demo", "find and erase a small network's shortcut, offline")
    demo.add_argument(
        "--folder",
        type=Path,
        default=Path("netinterp-demo"),
        help="where to write the report and the plots (default: netinterp-demo)",
    )
    command("layers", "list a model's layers with their shapes and numbers of calls")
    _add_fit(command("fit", "find a layer's concept units and their latents, and write a report"))
    _add_explain(
        command(
            "explain", "explain one prediction by a ledger of units, and on request beside saliency and LIME"
        )
    )
    _add_diagnose(command("diagnose", "find the classes and slices of labelled data where the model fails"))
    _add_search(command("search", "find the units or latents that respond to words, texts or pictures"))
    _add_trace(command("trace", "trace one prediction through the units of several layers"))
    return top
