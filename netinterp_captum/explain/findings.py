from .rankings import Finding as Finding  # noqa: F401  forward
from .rankings import LeadingUnit as LeadingUnit  # noqa: F401  forward
