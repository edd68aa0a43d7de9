"""Compiles the local reader with Cython. Run as a script, it puts the result in the checkout."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("chunkstore", "read")
EXTENSION = PACKAGE / f"_local{sysconfig.get_config_var('EXT_SUFFIX')}"
SOURCES = ("local.py", "local.pxd", "primitives.pxd")
DIRECTIVES = "boundscheck=True,nonecheck=True,wraparound=False,annotation_typing=False,language_level=3"


class CompileError(Exception):
    """There is no Cython or no C compiler, or one of them refused the source."""


def compile_reader(target: Path) -> None:
    """Make the module `chunkstore.read._local` at `target`.

    It has a name of its own, so that it never hides `local.py`, and it holds its sources' checksums, so
    that the package passes over it once they change.
    """
    sources = {name: (ROOT / PACKAGE / name).read_bytes() for name in SOURCES}
    digests = {name: zlib.crc32(text) for name, text in sources.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, PACKAGE)
        folder.mkdir(parents=True)
        (folder / "__init__.py").touch()
        (folder.parent / "__init__.py").touch()
        (folder / "_local.py").write_bytes(sources["local.py"] + f"\nSOURCES = {digests!r}\n".encode())
        (folder / "_local.pxd").write_bytes(sources["local.pxd"])
        (folder / "primitives.pxd").write_bytes(sources["primitives.pxd"])
        command = [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", "--directive", DIRECTIVES]
        result = subprocess.run(
            [*command, str(PACKAGE / "_local.py")],
            cwd=scratch,
            env=_compiler_environment(),
            capture_output=True,
            text=True,
            errors="replace",
        )
        built = Path(scratch, EXTENSION)
        if result.returncode or not built.exists():
            raise CompileError((result.stdout + result.stderr)[-4000:])
        # Writing into the old file would crash a process that has it loaded.
        target.unlink(missing_ok=True)
        shutil.copy(built, target)


def _compiler_environment() -> dict[str, str]:
    """Without debugging information, the build takes half the time, and the module a tenth of the space."""
    if sys.platform == "win32":
        return dict(os.environ)
    return {"CFLAGS": "-O2 -g0 -fwrapv -DNDEBUG", **os.environ}


def is_current() -> bool:
    check = "from chunkstore.read.compiled import COMPILED, FORM; raise SystemExit(FORM != COMPILED)"
    environment = {**os.environ, "CHUNKSTORE_PURE_PYTHON": "0"}
    return subprocess.run([sys.executable, "-c", check], cwd=ROOT, env=environment).returncode == 0


if __name__ == "__main__" and not is_current():
    print("Compiling the local reader", file=sys.stderr)
    try:
        compile_reader(ROOT / EXTENSION)
    except CompileError as error:
        sys.exit(f"{error}\nThe local reader could not be compiled, so chunkstore runs it as plain Python.")
