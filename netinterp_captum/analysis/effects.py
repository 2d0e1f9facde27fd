from .reporting.measurements import MeanEffects as MeanEffects
from .reporting.measurements import NoClasses as NoClasses
from .reporting.measurements import measure_effects as measure_effects
