"""The package's public surface as plain data: names, arguments, attributes and flags."""

import argparse
import dataclasses
import importlib
import inspect

MODULES = ("", ".viz", ".graph", ".evaluation.probing", ".evaluation.stability", ".evaluation.coherence")


def arguments(function):
    """Each public argument's name, kind and default. A required one has the default None, not "None"."""
    return [
        [name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
        if not name.startswith("_")
    ]


def members(kind):
    """A class's own public methods with their arguments, and its attributes with None."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("netinterp_captum")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    found = {name: getattr(kind, name) for name in sorted(names)}
    found = {name: arguments(value) if callable(value) else None for name, value in found.items()}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return found | {each.name: None for each in fields if not each.name.startswith("_")}


def exports():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"netinterp_captum{suffix}")
        own = (name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
        for name in getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]:
            value, key = getattr(module, name), f"{module.__name__}.{name}"
            found[key] = arguments(value) if callable(value) else None
            if inspect.isclass(value):
                found |= {f"{key}.{member}": each for member, each in members(value).items()}
    return found | {
        "netinterp_captum.cli.main": arguments(importlib.import_module("netinterp_captum.cli").main)
    }


def flags():
    from netinterp_captum.cli.arguments import parser

    top = parser()
    (commands,) = (each.choices for each in top._actions if isinstance(each, argparse._SubParsersAction))
    return {
        f"{name} {flag}": {
            "place": None if action.option_strings else command._get_positional_actions().index(action),
            "required": action.required,
            "nargs": action.nargs,
            "default": repr(action.default),
            "choices": list(action.choices or ()),
        }
        for name, command in {"netinterp": top, **commands}.items()
        for action in command._actions
        for flag in action.option_strings or [action.dest]
    }
