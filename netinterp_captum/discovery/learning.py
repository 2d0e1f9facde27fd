from .dictionary_learning.training_rows import TrainingRows as TrainingRows  # noqa: F401  forward
from .dictionary_learning.directions import sums_by_latent as sums_by_latent  # noqa: F401  forward
