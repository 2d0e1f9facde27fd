"""Record a release: ``python -m tests.released.record N``, with the commit that wrote format N on the path.

It adds the folder ``versionN``. Never record one again.
"""

import contextlib
import json
import sys
from pathlib import Path

from .problems import PROBLEMS, description, results


def write(path, content):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def interrupted_fit(path):
    problem, rows = PROBLEMS["default"](), []

    def interrupt(_, args):
        rows.append(len(args[0]))
        if rows.count(10) > 3:
            raise KeyboardInterrupt

    with problem.model.register_forward_pre_hook(interrupt), contextlib.suppress(KeyboardInterrupt):
        problem.fit(batch_size=10, checkpoint=path, checkpoint_every=0)


if __name__ == "__main__":
    folder = Path(__file__).parent / f"version{sys.argv[1]}"
    folder.mkdir()
    interrupted_fit(folder / "checkpoint")
    for name, build in PROBLEMS.items():
        problem = build()
        concepts = problem.fit()
        concepts.save(folder / f"{name}.safetensors")
        write(folder / f"{name}.json", description(concepts) | results(concepts, problem))
