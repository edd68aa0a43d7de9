"""The package as a whole: its layers, its public surface, and its installation."""

import ast
import graphlib
import inspect
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache

import pytest

import chunkstore as cs
from tests.support import ROOT

LAYERS = [
    {"errors", "checks", "threads", "progress", "permutation", "compiled"}, {"format"}, {"storage"},
    {"tar"}, {"codecs"},
    {"read"}, {"write"}, {"commit"}, {"jobs"}, {"upkeep"}, {"tables"}, {"display"}, {"api"},
    {"ingest"}, {"transfer"}, {"repair"},
    {"loading"}, {"frameworks"}, {"loader"}, {"__init__"},
    {"viewer", "torch", "testing"}, {"cli"}, {"__main__"},
]  # fmt: skip
BELOW_TAR = {"errors", "checks", "progress", "format", "storage"}
"""All that the code for tars may know: no dataset."""


@cache
def module_imports():
    """Each module, with those of the package that it imports anywhere, inside functions too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "chunkstore").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for full in (f"{node.module}.{alias.name}" for alias in node.names):
                    graph[module] |= {full if full in paths else node.module} & paths.keys()
    return graph


def test_every_folder_imports_only_those_before_it():
    def folder(module):
        return [*module.split("."), "__init__"][1]

    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    graph = module_imports()
    assert set(map(folder, graph)) == level.keys()
    pairs = [(module, other) for module, imported in graph.items() for other in imported]
    assert [pair for pair in pairs if level[folder(pair[1])] > level[folder(pair[0])]] == []
    assert {folder(other) for module, other in pairs if folder(module) == "tar"} <= {"tar", *BELOW_TAR}


def test_no_modules_import_each_other_in_a_cycle():
    graph = module_imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_two_classes_share_a_public_name():
    classes = Counter(
        node.name
        for path in (ROOT / "chunkstore").rglob("*.py")
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in classes.items() if count > 1] == []


def test_the_public_functions_take_options_by_keyword():
    for name in cs.__all__:
        thing = getattr(cs, name)
        if inspect.isfunction(thing):
            loose = [
                p.name
                for p in inspect.signature(thing).parameters.values()
                if p.default is not p.empty and p.kind != p.KEYWORD_ONLY
            ]
            assert loose == {"mix": ["weights"], "repair": ["source"]}.get(name, [])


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
