"""Writing files so that an interruption loses nothing."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """The old file stays whole until the new one is, and hands on its permissions."""
    path = Path(path)
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_bytes(content)
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path.name}: the folder {path.parent} does not exist. Create it."
        )
    # tempfile would make a new file private, whatever the user's umask says.
    partial = path.with_name(f".{path.name[:56]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            if hasattr(os, "chown"):
                with suppress(OSError):  # Not every file system lets a file change hands.
                    os.chown(partial, path.stat().st_uid if os.geteuid() == 0 else -1, path.stat().st_gid)
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
