"""Changes to shared objects that several threads may want at once, and whose calls those changes apply to."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

_lock = threading.RLock()
_holders: dict[Hashable, tuple[int, ExitStack]] = {}
_blocks: ContextVar[frozenset[object]] = ContextVar(
    "blocks"
)  # Those of own_work that the running code is in.
_blocks_at_start: WeakKeyDictionary[threading.Thread, frozenset[object]] = WeakKeyDictionary()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
        yield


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


def _open_blocks() -> frozenset[object]:
    return _blocks.get(_blocks_at_start.get(threading.current_thread(), frozenset()))


def _run_inside(blocks: frozenset[object], work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _blocks.set(blocks)
    try:
        return work(*args, **kwargs)
    finally:
        _blocks.reset(token)


@contextmanager
def _passing_blocks_on() -> Iterator[None]:
    """Python does not record who started a thread or gave a pool its task, so both calls are wrapped meanwhile."""
    plain_start, plain_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        _blocks_at_start[thread] = _open_blocks()
        plain_start(thread)

    def submit(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        task = partial(_run_inside, _open_blocks(), work, *args, **kwargs)
        # A worker that the pool starts now serves other callers too, so only the task belongs to the blocks.
        return _run_inside(frozenset(), plain_submit, pool, task)

    with replaced(threading.Thread, "start", start), replaced(ThreadPoolExecutor, "submit", submit):
        yield


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def own_work() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether it is called by this block's code, or by work that this code handed on.

    That work is the threads and asyncio tasks that it starts, and what it submits to a ``ThreadPoolExecutor``.
    """
    block = object()
    # A generator that holds the block open may be resumed in another context, so its thread counts too. An event
    # loop's thread does not, since it runs other tasks while the block waits.
    owner = None if _is_in_event_loop() else threading.get_ident()
    _blocks.set(_open_blocks() | {block})
    try:
        with jointly("blocks", _passing_blocks_on):
            yield lambda: block in _open_blocks() or threading.get_ident() == owner
    finally:
        _blocks.set(_open_blocks() - {block})
