"""The processes that share one fit, over ``torch.distributed``. A lone process is the trivial case."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

CHECK_IN_SECONDS = 5.0
T = TypeVar("T")


class RankFailure(RuntimeError):
    """Another rank raised an error, died or stopped answering."""


@dataclass(frozen=True)
class _Failed:
    message: str


@dataclass(frozen=True, eq=False)
class Processes:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def _call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, group=self.group, **kwargs)
        except RuntimeError as error:
            raise RankFailure(
                f"Rank {self.rank} lost another rank, which died or did not answer in time. See that rank's log, "
                f"or raise fit's timeout if one batch takes that long. ({error})"
            ) from error

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in order of rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            self._call(dist.all_gather_object, values, value)
        for rank, other in enumerate(values):
            if isinstance(other, _Failed):
                raise RankFailure(f"Rank {rank} failed with {other.message}")
        return values

    def union(self, entries: Mapping[Any, T]) -> dict[Any, T]:
        """All the ranks' entries in one dictionary."""
        return {key: value for shard in self.exchange(entries) for key, value in shard.items()}

    def first_true(self, value: Any) -> Any:
        """The first rank's value that is neither None nor empty, as that of a rank without examples is. Else None."""
        return next(filter(None, self.exchange(value)), None)

    def from_first(self, make: Callable[[], T]) -> T:
        """What ``make`` gives on rank 0, the only one that calls it."""
        box: list[Any] = [make() if self.rank == 0 else None]
        if self.size > 1:
            self.exchange(None)
            self._call(dist.broadcast_object_list, box, src=0)
        return box[0]

    def fold(self, state: Callable[[], T], absorb: Callable[[T], None]) -> None:
        """Absorb every rank's state into rank 0, pairwise, in a logarithmic number of rounds."""
        for level in range((self.size - 1).bit_length()):
            step = 1 << level
            sends = self.rank % (2 * step) == step
            box: list[Any] = [state() if sends else None]
            self.exchange(None)
            if sends:
                self._call(dist.send_object_list, box, dst=self.rank - step)
            elif self.rank % (2 * step) == 0 and self.rank + step < self.size:
                self._call(dist.recv_object_list, box, src=self.rank + step)
                absorb(box[0])

    def paced(self, work: Iterable[T]) -> Iterator[T]:
        """Check in with the others while working, and wait for the slowest.

        So a rank with a short shard never times out, and a dead rank is noticed before the shard's end.
        """
        last = time.monotonic()
        for item in work:
            yield item
            if time.monotonic() - last > CHECK_IN_SECONDS:
                self.exchange(False)
                last = time.monotonic()
        while not all(self.exchange(True)):
            pass


ALONE = Processes()


@contextmanager
def sharing_processes(distributed: bool, timeout: float) -> Iterator[Processes]:
    """A gloo group of this fit's own, whatever the user's backend. An error on one rank is raised on all."""
    if not distributed:
        yield ALONE
        return
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "distributed=True needs a process group. Call torch.distributed.init_process_group()."
        )
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    processes = Processes(dist.get_rank(), dist.get_world_size(), group)
    try:
        yield processes
    except Exception as error:
        if not isinstance(error, RankFailure):
            with suppress(RankFailure):
                processes.exchange(_Failed(f"{type(error).__name__}: {error}"))
        raise
    finally:
        dist.destroy_process_group(group)
