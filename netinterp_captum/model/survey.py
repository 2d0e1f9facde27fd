from .tracing import ModuleCall as Call  # noqa: F401  forward
from .layer_choice import layer_table as survey  # noqa: F401  forward
from .tracing import trace_calls as trace_calls  # noqa: F401  forward
