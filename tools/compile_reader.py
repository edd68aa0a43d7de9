"""Compiles the local reader and the other Cython modules. As a script, it puts them in the checkout."""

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
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
SOURCES = {
    "codecs/_resampling.pyx": "codecs/_resampling.pyx",
    "codecs/_resampling.h": "codecs/_resampling.h",
    "format/_hashing.pyx": "format/_hashing.pyx",
    "format/_hashing.pxd": "format/_hashing.pxd",
    "read/local.py": "read/_local.py",
    "read/local.pxd": "read/_local.pxd",
    "read/primitives.pxd": "read/primitives.pxd",
    "tables/_scanner.pyx": "tables/_scanner.pyx",
}
"""Each file of the package that Cython reads, and the name under which it is given to it."""
MODULES = [Path("chunkstore", name) for name in SOURCES.values() if name.endswith((".py", ".pyx"))]
EXTENSIONS = [module.with_suffix(SUFFIX) for module in MODULES]
DIRECTIVES = "boundscheck=True,nonecheck=True,wraparound=False,annotation_typing=False,language_level=3"


class CompileError(Exception):
    """There is no Cython or no C compiler, or one of them refused the source."""


def compile_reader(target: Path) -> None:
    """Make the `EXTENSIONS` below `target`.

    The reader gets a name of its own, so that it never hides `local.py`. Each module holds the sources'
    checksums, so that the package passes over it once they change.
    """
    sources = {name: (ROOT / "chunkstore" / name).read_bytes() for name in SOURCES}
    digests = {name: zlib.crc32(text) for name, text in sources.items()}
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in sources.items():
            path = Path(scratch, "chunkstore", SOURCES[name])
            path.parent.mkdir(parents=True, exist_ok=True)
            (path.parent / "__init__.py").touch()
            stamp = f"\nSOURCES = {digests!r}\n" if path.relative_to(scratch) in MODULES else ""
            path.write_bytes(text + stamp.encode())
        Path(scratch, "chunkstore", "__init__.py").touch()
        command = [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", "--directive", DIRECTIVES]
        result = subprocess.run(
            [*command, *map(str, MODULES)],
            cwd=scratch,
            env=_compiler_environment(),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode or not all(Path(scratch, extension).exists() for extension in EXTENSIONS):
            raise CompileError((result.stdout + result.stderr)[-4000:])
        for extension in EXTENSIONS:
            (target / extension).parent.mkdir(parents=True, exist_ok=True)
            # Writing into the old file would crash a process that has it loaded.
            (target / extension).unlink(missing_ok=True)
            shutil.copy(Path(scratch, extension), target / extension)


def _compiler_environment() -> dict[str, str]:
    """Without debugging information, the build takes half the time, and the module a tenth of the space."""
    if sys.platform == "win32":
        return dict(os.environ)
    return {"CFLAGS": "-O2 -g0 -fwrapv -DNDEBUG", **os.environ}


def is_current() -> bool:
    """Whether the checkout's build is of these very sources."""
    check = (
        "from chunkstore.compiled import load; module, _ = load('chunkstore.read._local'); "
        f"raise SystemExit(not module or list(module.SOURCES) != {list(SOURCES)!r})"
    )
    environment = {**os.environ, "CHUNKSTORE_PURE_PYTHON": "0"}
    return subprocess.run([sys.executable, "-c", check], cwd=ROOT, env=environment).returncode == 0


if __name__ == "__main__" and not is_current():
    print("Compiling the local reader", file=sys.stderr)
    try:
        compile_reader(ROOT)
    except CompileError as error:
        sys.exit(f"{error}\nThe local reader could not be compiled, so chunkstore runs it as plain Python.")
