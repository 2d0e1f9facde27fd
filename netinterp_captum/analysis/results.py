from .comparison import Comparison as Comparison
from .comparison import ExampleComparison as ExampleComparison
