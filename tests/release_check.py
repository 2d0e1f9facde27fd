"""Install the wheel (built from the sdist) and the git URL in new environments. Run the demo and the README in each."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# Not the hub extra: see the note on torchvision in pyproject.toml.
FOR_THE_README = ("transformers", "scikit-image")
os.environ.pop("PYTHONPATH", None)  # through it, the new environments could see the checkout


def run(*command, folder):
    subprocess.run([str(part) for part in command], cwd=folder, check=True)


with tempfile.TemporaryDirectory() as scratch:
    run(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT, folder=scratch)
    for source in (*Path(scratch).glob("dist/*.whl"), f"git+{CHECKOUT.as_uri()}"):
        with tempfile.TemporaryDirectory() as home:
            install = ("env/bin/pip", "install", "-q", "-c", CHECKOUT / "constraints.txt")
            run(sys.executable, "-m", "venv", "env", folder=home)
            run(*install, source, folder=home)
            run("env/bin/netinterp", "demo", folder=home)
            assert Path(home, "netinterp-demo", "report.html").stat().st_size > 10_000
            run(*install, *FOR_THE_README, folder=home)
            run("env/bin/python", "-I", CHECKOUT / "benchmarks" / "readme.py", folder=home)
        print(f"{source} installs, and runs the demo and the README's examples")
