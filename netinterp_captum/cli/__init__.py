"""The ``netinterp`` command. PyTorch is imported only once the arguments and the data have been checked."""

import io
import re
import sys
import warnings
from collections.abc import Sequence

from . import commands
from .arguments import parser

FLAGS = {
    "Pass class_names= in": "Map them with --classes FILE, or pass --class-names in",
    "class_names=": "--class-names",
    "strict=False": "--no-strict",
    "examples=False": "--no-examples",
    "n_latents must be": "--latents must be",
    "n_active must be": "--active must be",
}


def _one_line(message: object) -> str:
    """The library's message on one line, with its remedies spelt as flags."""
    text = " ".join(str(message).split()).replace("list_layers(model, inputs)", "`netinterp layers MODEL`")
    for argument, flag in FLAGS.items():
        text = text.replace(argument, flag)
    return re.sub(r"Site\(layer, (\w+)=[^)]*\)", lambda match: "--" + match[1].replace("_", "-"), text)


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Examples may hold what the terminal cannot show.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: commands.say(f"warning: {_one_line(message)}")
        try:
            getattr(commands, options.command)(options)
        except BrokenPipeError:  # As in `netinterp layers MODEL | head`.
            sys.stdout = None
        except (ValueError, TypeError, OSError, ImportError) as error:
            commands.say(f"error: {_one_line(error)}")
            return 1
        except KeyboardInterrupt:
            return 130
    return 0
