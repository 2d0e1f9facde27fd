from .excerpt_kinds import can_be_pictured as can_be_pictured  # noqa: F401  forward
from .excerpt_kinds import with_kind as with_kind  # noqa: F401  forward
