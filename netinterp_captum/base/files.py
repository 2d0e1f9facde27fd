"""Writing files so that an interruption loses nothing."""

import glob
import os
import stat
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]


def _sweep(folder: Path, prefix: str) -> None:
    """Delete what killed writers left. A live one has locked its file before it writes; Windows does so itself."""
    for partial in folder.glob(f"{glob.escape(prefix)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if sys.platform != "win32":
                with partial.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (found := partial.stat()).st_size or time.time() - found.st_mtime > 60:
                partial.unlink()


def write_atomically(path: PathLike, content: bytes) -> None:
    """The old file stays whole until the new one is, and hands on its permissions. A pipe or a device is fed."""
    old = os.stat(path) if os.path.exists(path) else None
    if old is not None and not stat.S_ISREG(old.st_mode):
        Path(path).write_bytes(content)
        return
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path.name}: the folder {path.parent} does not exist. Create it."
        )
    prefix = f".{path.name[:56]}"
    _sweep(path.parent, prefix)
    partial = path.with_name(f"{prefix}.{uuid.uuid4().hex[:8]}.partial")
    with ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        partial.touch(0o666 if old is None else 0o600, exist_ok=False)
        with partial.open("wb") as file:
            if sys.platform != "win32":
                stack.callback(
                    os.close, held := os.dup(file.fileno())
                )  # The lock lasts through the renaming.
                with suppress(OSError):  # Not every file system has locks, or lets a file change hands.
                    fcntl.flock(held, fcntl.LOCK_EX)
                    if old is not None:
                        os.fchown(held, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if old is not None:
            partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(path)
