from .diagnosis.outcomes import UnsuitableLabels as UnsuitableLabels
from .diagnosis.outcomes import as_logits as as_logits
from .diagnosis.outcomes import at_real_places as at_real_places
from .diagnosis.outcomes import divergence as divergence
