from .layer import Site as Site  # noqa: F401  forward
from .layer import find_layer as find_layer  # noqa: F401  forward
from .model import named_layers as named_layers  # noqa: F401  forward
