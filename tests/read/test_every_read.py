"""A file that changes under an open dataset gives the right bytes or an error, however it is read."""

import os

import numpy as np
import pytest

import chunkstore as cs
from tests.support import exact, run_python

READS = {
    "one": lambda ds: ds[0]["x"],
    "by id": lambda ds: ds["k0"]["x"],
    "take": lambda ds: ds.take([3, 0])[1]["x"],
    "scan": lambda ds: next(iter(ds))["x"],
    "column": lambda ds: ds.field("x").values([0])[0],
    "gather": lambda ds: ds.field("x")[[0, 2]][0],
    "copy": lambda ds: cs.copy(ds, store := cs.MemoryStorage()) and cs.open(store)[0]["x"],
}


@pytest.mark.parametrize("length", [1, 30, 3000, 40_000])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_block_is_checked_again_on_each_read(tmp_path, read, length):
    values = np.arange(1, 4 * length + 1).reshape(4, length)
    with cs.create(tmp_path) as writer:
        writer.extend({"__key__": [f"k{number}" for number in range(4)], "x": values})
    ds = cs.open(tmp_path)
    assert exact(read(ds)) == exact(read(ds)) == exact(values[0])
    chunk = tmp_path / ds.field("x").locate(0).chunk_names[0]
    chunk.chmod(0o644)
    with chunk.open("r+b") as file:
        file.write(b"X")
    with pytest.raises(cs.CorruptionError):
        read(ds)


@pytest.mark.skipif(os.name == "nt", reason="Windows could not delete them")
def test_stored_objects_are_read_only_and_exports_are_not(tmp_path):
    code = """
import sys, chunkstore as cs
cs.write_array([1], "x", sys.argv[1])
cs.export_tars(cs.open(sys.argv[1]), sys.argv[2])
"""
    assert run_python(code, tmp_path / "ds", tmp_path / "out.tar").returncode == 0
    assert {path.stat().st_mode & 0o222 for path in (tmp_path / "ds").rglob("*") if path.is_file()} == {0}
    assert (tmp_path / "out.tar").stat().st_mode & 0o200
