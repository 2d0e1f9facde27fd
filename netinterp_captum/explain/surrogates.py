from .games import lime as lime  # noqa: F401  forward
from .games import shapley as shapley  # noqa: F401  forward
