from .opening import OpenedCommunity as Inside  # noqa: F401  forward
from .opening import OpenedFamily as InsideFamily  # noqa: F401  forward
from .opening import outermost as outermost  # noqa: F401  forward
