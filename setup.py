"""Build the C core against the stable ABI. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup

CORE = Path("src/obsbuf/_core")
MSVC_FLAGS = ["/O2", "/std:c11", "/experimental:c11atomics"]
GCC_FLAGS = [
    "-O3",  # repeated here because a CFLAGS variable replaces Python's own flags
    "-std=gnu11",
    "-ffp-contract=off",  # a fused multiply-add would make sums depend on the CPU
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fvisibility=hidden",
]


def core(*, msvc):
    """tests/platforms.py cross-compiles from this too."""
    return Extension(
        "obsbuf._core.native",
        sources=sorted(path.as_posix() for path in CORE.glob("*.c")),
        depends=sorted(path.as_posix() for path in CORE.glob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=MSVC_FLAGS if msvc else GCC_FLAGS,
        libraries=[] if msvc else ["m", "pthread"],
        py_limited_api=True,
    )


if __name__ == "__main__":
    setup(
        ext_modules=[core(msvc=sys.platform == "win32")],
        options={
            "bdist_wheel": {"py_limited_api": "cp311"},
            "build_ext": {"force": True},  # never reuse a module that was built with other flags
        },
    )
