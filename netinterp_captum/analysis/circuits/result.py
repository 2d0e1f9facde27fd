from .circuit import N_DRAWN as N_DRAWN  # noqa: F401  forward
from .circuit import OUTPUT as OUTPUT  # noqa: F401  forward
from .circuit import Circuit as Circuit  # noqa: F401  forward
