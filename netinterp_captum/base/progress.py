"""Progress bars, on standard error.

``shown`` is a call's ``show_progress``. With None, a bar appears only in a terminal or a notebook, once its work has
taken a moment, and is erased at the end. With True it appears at once, in a log too, and stays.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm.auto import tqdm

DELAY = 2.0  # seconds
T = TypeVar("T")


def _is_watched() -> bool:
    """Whether standard error goes to a terminal or to a notebook."""
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return is_terminal or type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))


@contextmanager
def progress_bar(
    stage: str, shown: bool | None, total: int | None = None, unit: str = "examples", **style: Any
) -> Iterator[tqdm]:
    """A bar to ``update`` as the work gets done."""
    is_automatic = shown is None
    with tqdm(
        desc=stage,
        total=total,
        unit=f" {unit}",
        disable=total == 0 or not (_is_watched() if is_automatic else shown),
        delay=DELAY if is_automatic else 0,
        leave=not is_automatic,
        miniters=0,
        smoothing=0,
        **style,
    ) as bar:
        # tqdm draws only when it is updated, so one long step would stay silent.
        reveal = threading.Timer(1.05 * DELAY, bar.update, [0])
        reveal.daemon = True
        if is_automatic and not bar.disable:
            reveal.start()
        try:
            yield bar
        finally:
            reveal.cancel()


def tracked(
    work: Iterable[T], stage: str, shown: bool | None, unit: str = "examples", total: int | None = None
) -> Iterator[T]:
    """The items of ``work``, under a bar that counts them."""
    with progress_bar(stage, shown, len(work) if isinstance(work, Sized) else total, unit) as bar:
        for item in work:
            yield item
            bar.update()


@contextmanager
def stages(first: str, shown: bool | None) -> Iterator[Callable[[str], None]]:
    """A line that names the stage of work that cannot be counted. Yields the function that announces the next."""
    with progress_bar(first, shown, bar_format="{desc} [{elapsed}]", mininterval=0) as bar:

        def announce(stage: str) -> None:
            bar.set_description_str(stage, refresh=False)
            bar.update(0)

        yield announce
