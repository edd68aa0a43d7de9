"""The fuzzer's seeds and findings give a result or a `ChunkstoreError`. The targets raise on all else."""

from pathlib import Path

import pytest

from tools.fuzz_targets import TARGETS

FINDINGS = sorted((Path(__file__).parent / "fuzz_findings").glob("*-*"))


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds(name):
    target, seeds = TARGETS[name]
    assert {target(seed) for seed in seeds()} == {None}


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name[:24])
def test_a_finding_stays_mended(path):
    assert TARGETS[path.name.partition("-")[0]][0](path.read_bytes()) is None
