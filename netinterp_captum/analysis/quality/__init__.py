"""How good a fit's units are."""

from .measures import evaluate as evaluate
from .measures import probe as probe
