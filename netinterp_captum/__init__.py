"""Find the concepts in a layer of a PyTorch model, and set them beside Captum's attributions."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._exports import *  # noqa: F403

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """Import PyTorch on first use, so that the command line can answer ``--help`` at once."""
    # The import system asks for submodules and dunders in this way too, and must not set off the import.
    if name == "__all__" or not (name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}")):
        exports = importlib.import_module("._exports", __name__)
        if name == "__all__" or name in exports.__all__:
            return getattr(exports, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
