from .diagnosis.classes import UnsuitableLabels as UnsuitableLabels  # noqa: F401  forward
from .outputs import as_logits as as_logits  # noqa: F401  forward
from .outputs import at_real_places as at_real_places  # noqa: F401  forward
from .outputs import divergence as divergence  # noqa: F401  forward
