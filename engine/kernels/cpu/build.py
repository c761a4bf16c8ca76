"""Compiles the C kernels, once for each instruction set.

The package's build runs this file by path, so it imports only the standard library.
"""

import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).parent / "csrc" / "kernels.c"
LIBRARIES = Path(__file__).parent / "lib"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# From the most portable to the fastest. Each needs every CPU feature that the previous one needs.
VARIANTS = {
    "portable": [],
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_bf16": [*_AVX512, "-mavx512bf16", "-mavx512vnni"],
}


def compile_library(target: Path, flags: list[str]) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"Baton's kernels need a C compiler, and {compiler[0]!r} was not found. Install "
            "build-essential (Debian, Ubuntu) or gcc (Fedora, RHEL), or set CC."
        )
    common = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wno-psabi"]
    # A running worker may have the old file mapped, so it is replaced and not overwritten.
    partial = target.with_suffix(".partial")
    link = ["-shared", "-fPIC", "-pthread", "-o", str(partial), "-lm"]
    subprocess.run([*compiler, *common, *flags, str(SOURCE), *link], check=True)
    return partial.replace(target)


def build() -> None:
    names = list(VARIANTS) if platform.machine() == "x86_64" else ["portable"]
    LIBRARIES.mkdir(exist_ok=True)
    with ThreadPoolExecutor() as threads:
        targets = [LIBRARIES / f"{name}.so" for name in names]
        list(threads.map(compile_library, targets, [VARIANTS[name] for name in names]))


if __name__ == "__main__":
    build()
