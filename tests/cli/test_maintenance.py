"""What `gc`, `log` and `repair` say when they cannot do all that was asked."""

from pathlib import Path

import chunkstore as cs
from chunkstore.format import names
from tests.cli.test_commands import run  # noqa: F401
from tests.support import write_tar

# ruff: noqa: F811


def test_gc_tells_what_still_stores_a_deleted_sample(run):
    run("import in data")
    cs.open("data")[:1].save_view("eval")
    with cs.edit("data") as writer:
        writer.delete(5)
    said = run("gc data --older-than 0s")
    assert "'eval' keeps version 1" in said
    assert "still stores 1 deleted sample" in said


def test_log_leaves_out_a_damaged_version_only_if_asked(run):
    run("import in data")
    run("revert data 1")
    Path("data", names.manifest_name(1)).unlink()
    assert "--skip-damaged" in run("log data", 1)
    assert [info["version"] for info in run("log data --skip-damaged --json")] == [2]


def test_repair_takes_the_tars_of_one_split_and_refuses_those_of_none(run):
    other = write_tar(Path("other/o.tar"), [("a.txt", b"a")])
    cs.import_tars(other, "data", split="test")
    cs.import_tars("in", "data", split="train")
    (name,) = cs.open("data", split="train").field("txt").locate(1).chunk_names
    Path("data", names.split_folder("train"), name).unlink()
    write_tar(Path("wrong/w.tar"), [("b.txt", b"b")])
    assert "neither a copy" in run("repair data wrong", 2)
    assert "nothing was changed" in run("repair data other --split train", 2)
    assert "from the tars" in run("repair data in")
    assert run("verify data").count("OK") == 2
