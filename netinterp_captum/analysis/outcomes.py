from .diagnosis.outcomes import UnsuitableLabels as UnsuitableLabels  # noqa: F401  forward
from .diagnosis.outcomes import as_logits as as_logits  # noqa: F401  forward
from .diagnosis.outcomes import at_real_places as at_real_places  # noqa: F401  forward
from .diagnosis.outcomes import divergence as divergence  # noqa: F401  forward
