from .hook_point import Edit as Edit  # noqa: F401  forward
from .hook_point import HookPoint as Tap  # noqa: F401  forward
from .hook_point import editing as editing  # noqa: F401  forward
from .hook_point import read_all as read_all  # noqa: F401  forward
from .hook_point import run_edited as run_edited  # noqa: F401  forward
