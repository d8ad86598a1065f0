"""Build the C core against the stable ABI. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup

CORE = Path("src/obsbuf/_core")
if sys.platform == "win32":
    FLAGS = ["/O2", "/std:c11", "/experimental:c11atomics"]
else:
    # -O3 is repeated here because a CFLAGS variable replaces Python's own flags.
    FLAGS = ["-O3", "-std=gnu11", "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "obsbuf._core.native",
            sources=sorted(path.as_posix() for path in CORE.glob("*.c")),
            depends=sorted(path.as_posix() for path in CORE.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS,
            libraries=[] if sys.platform == "win32" else ["m", "pthread"],
            py_limited_api=True,
        )
    ],
    options={
        "bdist_wheel": {"py_limited_api": "cp311"},
        "build_ext": {"force": True},  # never reuse a module that was built with other flags
    },
)
