from .description import DEPTH as DEPTH  # noqa: F401  forward
from .description import describe as describe  # noqa: F401  forward
