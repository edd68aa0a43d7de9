"""Ctrl-C may come at any line, and a fork at any time. The dataset is then the old version or the new."""

import gc
import os
import random
import sys
import warnings
from contextlib import suppress

import pytest

import chunkstore as cs
from chunkstore.write import thresholds
from tests.commit.jobs import JOBS, contents, prepare
from tests.support import NOW, Watched, build, copy_of, make_samples, run_python, write_shards

PACKAGE = os.path.dirname(cs.__file__)


def run_interrupted(job, stop_at=None):
    """Raise KeyboardInterrupt before that many lines of the package have run. Returns each line that ran."""
    lines = []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            if len(lines) == stop_at:
                raise KeyboardInterrupt
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    gc.disable()  # Finalizers of other tests' objects would shift the count.
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            job()
    finally:
        sys.settrace(before)
        gc.enable()
    return lines


def every_line(lines):
    """Each line where it first runs and where it last does, and every step of the code that owns objects."""
    first = {line: step for step, line in reversed(list(enumerate(lines)))}
    last = {line: step for step, line in enumerate(lines)}
    owners = ("transaction.py", "uploads.py", "writer.py", "job.py", "runner.py", "units.py", "gc.py")
    always = {step for step, (path, _) in enumerate(lines) if os.path.basename(path) in owners}
    return sorted({*first.values(), *last.values(), *always})


def a_sample(lines):
    chance = random.Random(0)
    publishing = [step for step, (path, _) in enumerate(lines) if path.endswith("transaction.py")][-25:]
    return sorted({*chance.sample(range(len(lines)), 20), *publishing, *range(len(lines))[-15:]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("choose", [a_sample, pytest.param(every_line, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*JOBS, "first create", "first import"])
def test_an_interrupt_at_any_line_leaves_the_old_version_or_the_new(tmp_path, name, choose):
    shards, start = write_shards(tmp_path, 2, 3)[0], cs.MemoryStorage()
    if not name.startswith("first"):
        prepare(start)
    job = JOBS[name.removeprefix("first ")]
    job(copy_of(start), shards)  # The first run also imports modules.
    done = copy_of(start)
    lines = run_interrupted(lambda: job(done, shards))
    old, new, seen = contents(start), contents(done), []
    for step in choose(lines):
        store = copy_of(start)
        run_interrupted(lambda store=store: job(store, shards), step)
        seen.append(contents(store))
        assert seen[-1] in (old, new), lines[step]
        assert seen[-1] is None or cs.verify(store).problems == [], lines[step]
        if step % 7 == 0:
            job(store, shards)
            assert contents(store) == new, lines[step]
    assert old in seen
    assert new in seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "call",
    [
        lambda w: w.append({"__key__": "x", "txt": b"a", "new": 1}),
        lambda w: w.update_many([0, 5], {"txt": [b"a", b"b"], "cls": [None, b"1"]}),
        lambda w: w.delete([0, 5]),
        lambda w: w.add_field("score", range(6)),
        lambda w: w.rename_field("txt", "caption"),
    ],
)
def test_a_writer_that_goes_on_after_an_interrupt_never_commits_half_a_call(call):
    prepare(start := cs.MemoryStorage())
    with cs.edit(done := copy_of(start)) as writer:
        lines = run_interrupted(lambda: call(writer))
    outcomes = [list(cs.open(start)), list(cs.open(done))]
    for step in [step for step, (path, _) in enumerate(lines) if path.endswith(("staging.py", "pending.py"))]:
        writer = cs.edit(store := copy_of(start))
        run_interrupted(lambda writer=writer: call(writer), step)
        with suppress(cs.UsageError):
            writer.close()
        assert list(cs.open(store)) in outcomes, lines[step]


FORKS = """
import os, sys, chunkstore as cs
from chunkstore.write import thresholds
thresholds.BUFFERED_BYTES = 1000
with cs.create(sys.argv[1], chunk_size=4096) as writer:
    writer.extend({"v": [bytes([n]) * 1500 for n in range(20)]})
    writer._transaction.uploader.wait()
    if os.fork() == 0:
        try:
            writer.append({"v": b"child"})
        except cs.UsageError as error:
            print(error, flush=True)
        if sys.argv[2] == "abort":
            writer.abort()
        if sys.argv[2] != "leave the block":
            sys.exit()
    else:
        os.wait()
        writer.append({"v": b"parent"})
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("ending", ["exit", "abort", "leave the block"])
def test_a_forked_child_can_neither_use_nor_abort_its_parents_writer(tmp_path, ending):
    result = run_python(FORKS, tmp_path, ending)
    assert (result.returncode, "belongs to the process that made it" in result.stdout) == (0, True)
    assert "never committed" not in result.stderr
    assert cs.open(tmp_path).field("v").values() == [*(bytes([n]) * 1500 for n in range(20)), b"parent"]
    assert (cs.open(tmp_path).version, cs.verify(tmp_path).ok) == (1, True)


def test_objects_stay_where_the_outcome_of_a_commit_is_not_known():
    """The request times out, and arrives after the writer has given up."""
    late = []

    class Slow(Watched):
        def create(self, name, data):
            late.append((name, data))
            raise cs.StorageError("The request timed out.")

    store = Slow(remote=True)
    with pytest.raises(cs.StorageError, match="may not have been committed"):
        build(store, make_samples(3))
    store.inner.create(*late[0])
    assert (list(cs.open(store.inner)), cs.verify(store.inner).ok) == (make_samples(3), True)


def test_a_writer_that_fails_or_is_aborted_leaves_nothing(monkeypatch):
    monkeypatch.setattr(thresholds, "DRAFT_KEYS", 2)
    monkeypatch.setattr(thresholds, "SEGMENT_ROWS", 3)
    prepare(store := cs.MemoryStorage())
    before = list(store.list())
    with warnings.catch_warnings(action="error"), pytest.raises(ZeroDivisionError), cs.edit(store) as writer:
        for sample in make_samples(20):
            writer.append(sample)
        raise ZeroDivisionError
    assert list(store.list()) == before
    assert cs.gc(store, keep_versions=3, older_than=NOW).objects_freed == 0
