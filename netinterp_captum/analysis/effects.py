from .reporting.measurements import MeanEffects as MeanEffects  # noqa: F401  forward
from .reporting.measurements import NoClasses as NoClasses  # noqa: F401  forward
from .reporting.measurements import measure_effects as measure_effects  # noqa: F401  forward
