from .importance import class_importance as class_importance  # noqa: F401  forward
from .importance import unit_deletion as unit_deletion  # noqa: F401  forward
from .importance import unit_features as unit_features  # noqa: F401  forward
from .importance import unit_importance as unit_importance  # noqa: F401  forward
