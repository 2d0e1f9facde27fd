"""Writing files so that an interruption loses nothing."""

import os
import uuid
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """The old file stays whole until the new one is, whenever the process dies."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path.name}: the folder {path.parent} does not exist. Create it."
        )
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
