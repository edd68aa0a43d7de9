"""Exports in shares, and exports that are killed: each ends as one unbroken call does."""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest

import chunkstore as cs
from chunkstore.storage import disk
from tests.support import ROOT, build, files_at

ENDINGS = ["tar", "parquet", "jsonl.gz"]


@pytest.fixture
def ds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = [{"__key__": f"k{n}", "txt": f"text {n}", "meta": {"n": n} if n else {}} for n in range(22)]
    return build(tmp_path / "data", samples)


def export(ds, folder, ending="tar", **options):
    options = {"max_count": 4, "shuffle_seed": 1, "workers": 1} | options
    if ending == "tar":
        return cs.export_tars(ds, f"{folder}/%02d.tar", **({"sidecars": ["wids"]} | options))
    return cs.export_tables(ds, f"{folder}/%02d.{ending}", **options)


def content(folder):
    """Hidden files too."""
    files = files_at(str(folder))
    return {name: files.read_bytes(f"{folder}/{name}") for name in files.children(str(folder))}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("order", [[2, 0, 2, 1, 0], [7, 6, 5, 4, 3, 2, 1, 0, 0]])
def test_shares_in_any_order_and_twice_give_what_one_call_gives(ds, ending, order):
    whole = export(ds, "whole", ending)
    total = max(order) + 1
    for turn, number in enumerate(order):
        report = export(ds, "out", ending, part=(number, total))
        assert report.parts_to_come == sorted(set(range(total)) - set(order[: turn + 1]))
        assert report.committed == (turn == len(order) - 2)
        if report.committed:
            assert (report.samples, report.nbytes, len(report.paths)) == (22, whole.nbytes, 6)
        assert os.path.exists("out/shardindex.json") == (ending == "tar" and not report.parts_to_come)
    assert content("out") == content("whole")


def test_shares_that_disagree_are_refused(ds):
    export(ds, "out", part=(0, 2))
    before = content("out")
    with cs.edit("data") as writer:
        writer.update("k1", {"txt": "new"})
    for view, options, cause in [
        (ds, {"part": (1, 3)}, "are 2 in all, not 3"),
        (ds, {"shuffle_seed": 2}, "other samples or options"),
        (ds, {"max_count": 5, "overwrite": True}, "other samples or options"),
        (ds, {"sidecars": []}, "other samples or options"),
        (ds.select("txt"), {}, "other samples or options"),
        (ds.latest(), {}, "another version"),
    ]:
        with pytest.raises(cs.UsageError, match=cause) as refusal:
            export(view, "out", **({"part": (1, 2)} | options))
    assert content("out") == before
    os.remove(str(refusal.value).rpartition("remove ")[2].removesuffix("."))
    assert [export(ds.latest(), "out", part=(n, 2), overwrite=True).committed for n in (1, 0)] == [
        False,
        True,
    ]
    export(ds.latest(), "whole")
    assert content("out") == content("whole")


def test_part_needs_a_dataset_and_a_folder(ds):
    with pytest.raises(cs.UsageError, match="Pass a Dataset"):
        export(list(ds), "out", part=(0, 2))
    with pytest.raises(cs.UsageError, match="a pipe has not"):
        cs.export_tars(ds, "pipe:cat > %d.tar", part=(0, 2))
    with pytest.raises(cs.UsageError, match="no share 2 of 2"):
        export(ds, "out", part=(2, 2))


@pytest.mark.parametrize("theirs", [slice(None), slice(4)])
def test_another_exports_files_are_not_taken_or_replaced(ds, theirs):
    export(ds[theirs], "out", shuffle_seed=2)
    before = content("out")
    for number in range(8):
        with pytest.raises(cs.DatasetExistsError):
            export(ds, "out", part=(number, 8))
    assert content("out") == before


@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: Path(path).write_bytes(Path("out/01.tar").read_bytes())]
)
def test_a_share_whose_shard_was_lost_is_still_to_come(ds, harm):
    export(ds, "whole")
    export(ds, "out", part=(0, 2))
    harm("out/00.tar")
    report = export(ds, "out", part=(1, 2))
    assert (report.committed, report.parts_to_come) == (False, [0])
    report = export(ds, "out", part=(0, 2), overwrite=True)
    assert (report.committed, report.resumed) == (True, 2)
    assert content("out") == content("whole")


def test_post_may_move_each_shard_away(ds):
    reports = [export(ds, "out", part=(n, 2), post=os.remove) for n in range(2)]
    assert (reports[1].committed, reports[1].samples, os.listdir("out")) == (True, 22, ["shardindex.json"])


def test_one_call_finishes_what_shares_began_and_the_reverse(ds):
    def stop(path):
        raise KeyboardInterrupt

    export(ds, "whole")
    export(ds, "first", part=(1, 2))
    assert export(ds, "first").resumed == 3
    with pytest.raises(KeyboardInterrupt):
        export(ds, "second", post=stop)
    assert [export(ds, "second", part=(n, 2)).resumed for n in (1, 0)] == [0, 1]
    assert content("first") == content("second") == content("whole")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_of_a_share_may_finish_at_any_moment_of_the_first(ds, monkeypatch, overwrite):
    run = partial(export, ds, max_count=6, overwrite=overwrite)
    run("whole")
    sync = disk.PendingFile.sync
    for moment in count():
        reports = [run(moment, part=(0, 2))]
        syncs = count()

        def overtaken(file, moment=moment, syncs=syncs, reports=reports, **options):
            sync(file, **options)
            if next(syncs) == moment:
                reports.append(run(moment, part=(1, 2)))

        with monkeypatch.context() as patch:
            patch.setattr(disk.PendingFile, "sync", overtaken)
            reports.append(run(moment, part=(1, 2)))
        assert [report.committed for report in reports].count(True) == 1
        assert reports[-1].parts_to_come == []
        assert content(moment) == content("whole")
        if len(reports) == 2:
            break
    assert moment > 5


def test_the_last_share_may_die_at_any_step_of_tidying_up(ds, monkeypatch):
    export(ds, "whole", max_count=11)
    unlink = os.unlink
    for moment in count():
        export(ds, moment, max_count=11, part=(0, 2))
        Path(str(moment), disk.temporary_name("01.tar")).touch()
        steps = count()

        def dying(path, moment=moment, steps=steps):
            if next(steps) >= moment:
                raise KeyboardInterrupt
            unlink(path)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "unlink", dying)
            export(ds, moment, max_count=11, part=(1, 2))
            break
        assert export(ds, moment, max_count=11, part=(1, 2)).parts_to_come == []
        assert content(moment) == content("whole")
    assert moment > 5


@pytest.mark.slow
def test_a_shard_that_is_lost_on_s3_is_still_to_come(ds, s3_url):
    export(ds, s3_url, part=(0, 2))
    files_at(s3_url).remove(f"{s3_url}/00.tar")
    assert export(ds, s3_url, part=(1, 2)).parts_to_come == [0]
    assert export(ds, s3_url, part=(0, 2)).committed


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_racing_threads_finish_once(ds, seed):
    export(ds, "whole")
    numbers = random.Random(seed).sample([0, 1, 2] * 2, 6)
    with ThreadPoolExecutor(6) as pool:
        reports = list(pool.map(lambda number: export(ds, "out", part=(number, 3)), numbers))
    assert sum(report.committed for report in reports) == 1
    assert content("out") == content("whole")


def start(folder, ending, *flags):
    command = [sys.executable, "-m", "chunkstore", "export", "data", f"{folder}/%02d.{ending}", "--json"]
    command += ["--shuffle-seed", "1", *flags, *(["--sidecars", "wids"] if ending == "tar" else [])]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(ROOT)})


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "place"), [("tar", "local"), ("parquet", "s3")])
def test_racing_processes_finish_once(ds, ending, place, request):
    folder = request.getfixturevalue("s3_url") if place == "s3" else "out"
    export(ds, "whole", ending)
    racers = [start(folder, ending, "--max-count", "4", "--part", f"{n}/3") for n in (2, 0, 1, 2, 0)]
    reports = [json.loads(racer.communicate(timeout=120)[0]) for racer in racers]
    assert sum(report["committed"] for report in reports) == 1
    assert content(folder) == content("whole")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("parts", [None, 2])
def test_a_killed_export_is_finished_by_other_workers(tmp_path, monkeypatch, ending, parts):
    monkeypatch.chdir(tmp_path)
    chance = random.Random(f"{ending}{parts}")
    ds = build("data", ({"__key__": f"k{n}", "txt": chance.randbytes(900).hex()} for n in range(1500)))
    export(ds, "whole", ending, max_count=15)
    for workers in (3, 1):
        goal = len(list(Path("out").glob("[0-9]*"))) + chance.randrange(1, 12)
        flags = ["--part", f"0/{parts}"] if parts else []
        with start("out", ending, "--max-count", "15", "--workers", str(workers), *flags) as process:
            while process.poll() is None and len(list(Path("out").glob("[0-9]*"))) < goal:
                time.sleep(0.001)
            process.kill()
        assert process.returncode
    shares = [(number, parts) for number in (1, 0)] if parts else [None]
    *_, report = [export(ds, "out", ending, max_count=15, workers=2, part=part) for part in shares]
    assert (report.committed, report.samples) == (True, 1500)
    assert content("out") == content("whole")
