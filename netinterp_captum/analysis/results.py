from .comparison import Comparison as Comparison  # noqa: F401  forward
from .comparison import ExampleComparison as ExampleComparison  # noqa: F401  forward
