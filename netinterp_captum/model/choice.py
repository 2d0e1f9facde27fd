from .layer_choice import LayerChoice as Choice  # noqa: F401  forward
from .layer_choice import choose_layer as choose_layer  # noqa: F401  forward
from .layer_choice import choose_layers as choose_layers  # noqa: F401  forward
