"""Letting threads share a model: changes that several may want at once, and whose calls a hook applies to."""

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
_shared_changes: dict[Hashable, tuple[int, ExitStack]] = {}
_scopes: ContextVar[frozenset[object]] = ContextVar("scopes")
_scopes_at_start: WeakKeyDictionary[threading.Thread, frozenset[object]] = WeakKeyDictionary()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def shared_change(key: Hashable, change: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """The first thread to enter makes the ``change``, and the last to leave undoes it."""
    with _lock:
        n_holders, undo = _shared_changes.get(key) or (0, ExitStack())
        if not n_holders:
            undo.enter_context(change())
        _shared_changes[key] = n_holders + 1, undo
    try:
        yield
    finally:
        with _lock:
            n_holders, undo = _shared_changes.pop(key)
            if n_holders > 1:
                _shared_changes[key] = n_holders - 1, undo
            else:
                undo.close()


def thread_local(hook: Callable[..., Any], in_scope: Callable[[], bool] | None = None) -> Callable[..., Any]:
    """A module's hooks fire in every thread. This one acts only in the present thread, or where ``in_scope``."""
    owner = threading.get_ident()
    applies = in_scope or (lambda: threading.get_ident() == owner)
    return lambda *args: hook(*args) if applies() else None


def _open_scopes() -> frozenset[object]:
    return _scopes.get(_scopes_at_start.get(threading.current_thread(), frozenset()))


def _run_in(scopes: frozenset[object], work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _scopes.set(scopes)
    try:
        return work(*args, **kwargs)
    finally:
        _scopes.reset(token)


@contextmanager
def _inheriting_scopes() -> Iterator[None]:
    """Threads and pools do not inherit context variables, so the calls that hand them work are wrapped."""
    plain_start, plain_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        _scopes_at_start[thread] = _open_scopes()
        plain_start(thread)

    def submit(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        task = partial(_run_in, _open_scopes(), work, *args, **kwargs)
        # A worker that the pool starts now serves other callers too, so only the task is in the scopes.
        return _run_in(frozenset(), plain_submit, pool, task)

    with patched(threading.Thread, "start", start), patched(ThreadPoolExecutor, "submit", submit):
        yield


@contextmanager
def inherited_scope() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether it is called by this block's code, or by work that the block handed on.

    That work is the threads and asyncio tasks that it starts, and what it submits to a ``ThreadPoolExecutor``.
    """
    scope = object()
    # A generator that holds the block open may be resumed in another context, so its thread counts too. An event
    # loop's thread does not, since it runs other tasks while the block waits.
    try:
        asyncio.get_running_loop()
        owner = None
    except RuntimeError:
        owner = threading.get_ident()
    _scopes.set(_open_scopes() | {scope})
    try:
        with shared_change("scopes", _inheriting_scopes):
            yield lambda: scope in _open_scopes() or threading.get_ident() == owner
    finally:
        _scopes.set(_open_scopes() - {scope})
