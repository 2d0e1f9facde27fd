"""Builds the C++ solver. Everything else is declared in pyproject.toml."""

import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile("NETINTERP_BUILD_JOBS").install()

# No flag names a processor: the vector kernels are chosen when the solver runs.
# -fopenmp-simd only reads the simd pragmas; it links no OpenMP runtime.
# Python's own flags include -fwrapv, which costs two instructions for every address in the inner loops.
windows = sys.platform == "win32"
setup(
    ext_modules=[
        Pybind11Extension(
            "netinterp_captum.graph._solver",
            sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.hpp")),
            cxx_std=17,
            extra_compile_args=["/O2"]
            if windows
            else ["-O3", "-fno-wrapv", "-fno-math-errno", "-fopenmp-simd", "-pthread"],
            extra_link_args=[] if windows else ["-pthread"],
        )
    ]
)
