"""A Griffe extension that lets mkdocstrings read this package's docstrings and its lazy exports."""

import re
import textwrap
from typing import Any

import griffe

ROLE = re.compile(r":(?:class|func|meth|attr|data):`(~?)([\w.]+)`")
UNHEADED_EXAMPLE = re.compile(r"^>>> .*", re.MULTILINE | re.DOTALL)


def _as_markdown(docstring: str) -> str:
    """Sphinx's roles become plain code, and an example gets the heading under which Griffe knows doctests."""
    docstring = ROLE.sub(lambda role: f"`{role[2].rpartition('.')[2] if role[1] else role[2]}`", docstring)
    docstring = UNHEADED_EXAMPLE.sub(lambda code: "Example:\n" + textwrap.indent(code[0], "    "), docstring)
    return re.sub(r"^Example:$", "Examples:", docstring, flags=re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _as_markdown(obj.docstring.value)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        """Show a default's value instead of its constant's name, and leave out types that say nothing."""
        for parameter in func.parameters:
            constant = func.module.members.get(str(parameter.default))
            if isinstance(constant, griffe.Attribute) and constant.value:
                parameter.default = constant.value
            if str(parameter.annotation) == "Any":
                parameter.annotation = None

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """The package gives its exports through ``__getattr__``, which reading the source does not show."""
        for name in map(str, pkg["_exports"].exports):
            pkg.set_member(name, griffe.Alias(name, pkg["_exports"][name].target_path))
