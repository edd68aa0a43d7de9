"""Chooses cases, runs them one after another, and saves each row as it comes."""

from __future__ import annotations

import os
import platform
import time
import traceback
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib import import_module, metadata
from itertools import groupby
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.harness import Bench, Case
from benchmarks.results import OURS, Outcome, Results
from benchmarks.workloads import SAMPLES
from chunkstore.read.compiled import FORM

SUITES = (
    "local",
    "s3",
    "in_place",
    "edits",
    "long_jobs",
    "scale",
    "tables",
    "imports",
    "exports",
    "training",
    "crops",
    "page",
)
PACKAGES = (
    "numpy",
    "webdataset",
    "bagz",
    "lmdb",
    "array-record",
    "pylance",
    "duckdb",
    "grain",
    "mosaicml-streaming",
    "wids",
    "s3fs",
)


def load_cases(suites: Iterable[str]) -> dict[str, Case]:
    return {
        f"{suite}/{name}": case
        for suite in suites
        for name, case in import_module(f"benchmarks.{suite}").CASES.items()
    }


def choose(cases: dict[str, Case], workloads: Collection[str], rows: Collection[str]) -> dict[str, Case]:
    """Keep the cases that use no other workload and, if there are `rows`, hold one as whole parts."""
    unwanted = set(SAMPLES) - set(workloads)
    return {
        name: case
        for name, case in cases.items()
        if unwanted.isdisjoint(name.split("/"))
        and (not rows or any(f"/{row}/" in f"/{name}/" for row in rows))
    }


def prepare(bench: Bench, workloads: Iterable[str]) -> None:
    for name in workloads:
        for peer in bench.contenders("write"):
            if peer != OURS:
                print(bench.store(peer, name), flush=True)


def run(bench: Bench, cases: dict[str, Case], results_file: Path) -> bool:
    """Replace these cases in the file, and keep the others. One that fails does not stop the rest."""
    results = Results.load(results_file) if results_file.exists() else Results()
    results.machine = describe_machine()
    for _, names in groupby(cases, lambda name: name.partition("/")[0]):
        try:
            for name in names:
                _run_case(bench, name, cases[name], results, results_file)
        finally:
            bench.end_suite()
    print(f"Saved in {results_file}")
    if failures := [name for name in cases if results.cases[name].failed]:
        print("Failed, or missed a must:", ", ".join(failures))
    return not failures


def _run_case(bench: Bench, name: str, case: Case, results: Results, results_file: Path) -> None:
    print(name, flush=True)
    outcome = results.cases[name] = Outcome(scale=bench.scale, error="interrupted")
    start = time.perf_counter()
    try:
        for row in case(bench):
            outcome.rows.append(row)
            results.save(results_file)
            print(report.progress_lines(row), flush=True)
        outcome.error = None
    except Exception as error:
        traceback.print_exc()
        outcome.error = f"{type(error).__name__}: {error}"
    outcome.seconds = time.perf_counter() - start
    results.save(results_file)
    print(f"  took {outcome.seconds:.0f} s", flush=True)


def describe_machine() -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    memory = psutil.virtual_memory().total / (1 << 30)
    return {
        "Hardware": f"{os.cpu_count()} cores of {processor}, {memory:.0f} GiB, {platform.system()}",
        "Software": ", ".join(versions),
        "The local reader": FORM,
    }
