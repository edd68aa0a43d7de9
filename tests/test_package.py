"""The package as a whole: its layers, its public surface, and its installation."""

import ast
import inspect
import os
import shutil
import subprocess
import sys

import pytest

import chunkstore as cs
from tests.support import ROOT

LAYERS = [
    {"errors", "checks", "parallel", "progress", "permutation"}, {"format"}, {"storage"}, {"codecs"},
    {"read"}, {"write", "commit", "upkeep", "tables", "display", "api"}, {"tar"}, {"transfer"},
    {"loading", "dataset"}, {"__init__"}, {"viewer", "torch", "testing"}, {"cli"}, {"__main__"},
]  # fmt: skip


def test_imports_point_down_only():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "chunkstore").rglob("*.py"):
        own = level[path.relative_to(ROOT / "chunkstore").parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            names = (
                [alias.name for alias in node.names]
                if isinstance(node, ast.Import)
                else [getattr(node, "module", None)]
            )
            for name in filter(None, names):
                if name.split(".")[0] == "chunkstore":
                    assert level[[*name.split("."), "__init__"][1]] <= own, f"{path} imports {name}"


def test_the_public_functions_are_documented_and_take_options_by_keyword():
    for name in cs.__all__:
        thing = getattr(cs, name)
        assert thing.__doc__
        if inspect.isfunction(thing):
            loose = [
                p.name
                for p in inspect.signature(thing).parameters.values()
                if p.default is not p.empty and p.kind != p.KEYWORD_ONLY
            ]
            assert loose == (["weights"] if name == "mix" else [])


@pytest.mark.parametrize(
    ("source", "has_compiler"),
    [
        pytest.param("wheel", True, marks=pytest.mark.slow),
        pytest.param("git", True, marks=pytest.mark.slow),
        ("wheel", False),
    ],
)
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(
    tmp_path, monkeypatch, source, has_compiler
):
    def run(*command, **options):
        return subprocess.run(
            command, check=True, capture_output=True, text=True, cwd=tmp_path, **options
        ).stdout

    pytest.importorskip("hatchling")
    if not has_compiler:
        monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    shutil.copytree(
        ROOT / "chunkstore",
        tmp_path / "source/chunkstore",
        ignore=shutil.ignore_patterns("__pycache__", "*.so"),
    )
    shutil.copytree(ROOT / "tools", tmp_path / "source/tools")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    if source == "wheel":
        run(*pip, "wheel", *offline, "./source")
        (wanted,) = tmp_path.glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
        ):
            run("git", "-C", "source", *words)
        wanted = f"git+file://{tmp_path}/source"
    run(*pip, "install", *offline, "--target", "site", wanted)
    shutil.rmtree(tmp_path / "source")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert run(
        sys.executable, "-c", "import chunkstore; print(chunkstore.__file__)", env=environment
    ).startswith(str(tmp_path))
    form = run(
        sys.executable, "-c", "from chunkstore.read.compiled import FORM; print(FORM)", env=environment
    )
    assert form.startswith("compiled" if has_compiler else "not compiled")
    assert "Restored 4 shards" in run(tmp_path / "site/bin/chunkstore", "demo", env=environment)
    assert (tmp_path / "site/chunkstore/viewer/static/index.html").exists()
