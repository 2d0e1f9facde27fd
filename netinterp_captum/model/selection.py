from .outputs import find_tensors as candidates  # noqa: F401  forward
from .outputs import children_of as children_of  # noqa: F401  forward
from .layer import tensor_path as choose  # noqa: F401  forward
from .outputs import replace_tensor as swap  # noqa: F401  forward
