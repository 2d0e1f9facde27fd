"""Changes to shared objects that several threads may want at once."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_lock = threading.RLock()
_holders: dict[Hashable, tuple[int, ExitStack]] = {}


@contextmanager
def jointly(key: Hashable, change: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """The first to enter makes the ``change``, and the last to leave undoes it."""
    with _lock:
        count, stack = _holders.get(key) or (0, ExitStack())
        if not count:
            stack.enter_context(change())
        _holders[key] = count + 1, stack
    try:
        yield
    finally:
        with _lock:
            count, stack = _holders.pop(key)
            if count > 1:
                _holders[key] = count - 1, stack
            else:
                stack.close()


def this_thread() -> Callable[[], bool]:
    """A function that says whether it runs in the thread that made it."""
    owner = threading.get_ident()
    return lambda: threading.get_ident() == owner


def only_here(hook: Callable[..., Any], is_ours: Callable[[], bool] | None = None) -> Callable[..., Any]:
    """A module's hooks fire in every thread that calls it. This one leaves the others' calls alone."""
    is_ours = is_ours or this_thread()
    return lambda *args: hook(*args) if is_ours() else None
