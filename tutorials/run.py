"""Run the notebooks, and keep copies with their outputs: ``python -m tutorials.run [--small] [NUMBER ...]``."""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client import KernelManager
from nbclient import NotebookClient

from .size import VARIABLE

FOLDER = Path(__file__).resolve().parent
NOTEBOOKS = dict(sorted((int(path.name.split("_")[0]), path) for path in FOLDER.glob("*.ipynb")))


@contextmanager
def kernel(output: Path, small: bool) -> Iterator[KernelManager]:
    """One kernel for many notebooks, which saves importing PyTorch for each. It works in ``output``."""
    output.mkdir(parents=True, exist_ok=True)
    paths = [str(FOLDER.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {VARIABLE: str(int(small)), "PYTHONPATH": os.pathsep.join(paths)}
    if data := os.environ.get("NETINTERP_DATA"):
        settings["NETINTERP_DATA"] = str(Path(data).resolve())
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    manager.start_kernel(cwd=output, env=os.environ | settings)
    try:
        yield manager
    finally:
        manager.shutdown_kernel(now=True)


def execute(path: Path, manager: KernelManager, output: Path) -> nbformat.NotebookNode:
    """Run a notebook in an empty namespace. Its copy is written even if a cell fails."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f\n%matplotlib inline"))
    client = NotebookClient(notebook, manager, timeout=None, startup_timeout=300)
    try:
        return client.execute()
    finally:
        if client.kc is not None:
            client.kc.stop_channels()
        del notebook.cells[0]
        nbformat.write(notebook, output / path.name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the tutorials, and keep copies with their outputs.")
    parser.add_argument("numbers", nargs="*", type=int, help="the notebooks to run (default: all)")
    parser.add_argument("--small", action="store_true", help="use little data, only to see that they work")
    parser.add_argument("--output", type=Path, default=FOLDER.parent / "build" / "tutorials")
    options = parser.parse_args()
    if missing := set(options.numbers) - set(NOTEBOOKS):
        parser.error(f"there is no notebook {min(missing)}; choose among {list(NOTEBOOKS)}")
    with kernel(options.output, options.small) as manager:
        for path in map(NOTEBOOKS.get, options.numbers or NOTEBOOKS):
            started = time.perf_counter()
            execute(path, manager, options.output)
            print(f"{options.output / path.name}: {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
