"""How good a fit's units are."""

from .measures import evaluate as evaluate  # noqa: F401  forward
from .measures import probe as probe  # noqa: F401  forward
