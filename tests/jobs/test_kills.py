"""`kill -9` at random moments, then the same call with other workers, gives an unbroken run's result."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
from functools import partial

import pytest

import chunkstore as cs
from chunkstore.jobs import units
from chunkstore.storage.local import LocalStorage
from chunkstore.transfer import derived
from tests.jobs.work import CHANGERS, MAKERS, content_of
from tests.support import NOW

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def run_until_killed(job, writes):
    """Whether the job finished within so many writes. The kill comes before or after the next one."""

    def child():
        turns = itertools.count()

        def counting(method):
            def write(*arguments):
                for step in (lambda: method(*arguments), None):
                    if next(turns) == writes:
                        os.kill(os.getpid(), signal.SIGKILL)
                    if step:
                        step()

            return write

        for name in ("put", "put_parts", "create", "delete"):
            setattr(LocalStorage, name, counting(getattr(LocalStorage, name)))
        job()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize("name", [*MAKERS, *CHANGERS])
def test_a_killed_job_is_finished_by_the_same_call(
    name, seed, inputs, tmp_path, tiny_thresholds, monkeypatch
):
    monkeypatch.setattr(units, "_RECEIPT_SECONDS", 0)
    monkeypatch.setattr(derived, "_COMMIT_SECONDS", 0)
    chance = random.Random(f"{name} {seed}")

    def job_at(url):
        if name in MAKERS:
            return partial(MAKERS[name], inputs, url)
        return partial(CHANGERS[name], shutil.copytree(inputs / "source", url))

    job_at(tmp_path / "unbroken")(workers=1)
    job = job_at(tmp_path / "broken")
    kills = 0
    while not run_until_killed(partial(job, workers=chance.randint(1, 3)), chance.randrange(20 * 2**kills)):
        kills += 1
    assert kills
    assert content_of(tmp_path / "broken") == content_of(tmp_path / "unbroken")
    if name != "derive":
        assert cs.open(tmp_path / "broken").version == cs.open(tmp_path / "unbroken").version
    cs.gc(tmp_path / "broken", older_than=NOW)
    assert not list(LocalStorage(str(tmp_path / "broken")).list("imports/"))
    assert content_of(tmp_path / "broken") == content_of(tmp_path / "unbroken")


def test_an_interrupted_compaction_keeps_its_finished_segments(tmp_path, tiny_thresholds, monkeypatch):
    from chunkstore.upkeep import compact

    with cs.create(tmp_path) as writer:
        writer.extend({"x": list(range(170))})
    with cs.edit(tmp_path) as writer:
        writer.delete(range(0, 170, 5))
    rewrite = compact.rewrite_pack
    packs = []

    def failing_once(snapshot, pack, *others):
        packs.append(pack[0].base)
        if len(packs) == 5:
            raise RuntimeError("interrupted")
        return rewrite(snapshot, pack, *others)

    monkeypatch.setattr(compact, "rewrite_pack", failing_once)
    with pytest.raises(RuntimeError, match="interrupted"):
        cs.compact(tmp_path, workers=1)
    report = cs.compact(tmp_path, workers=2)
    assert len(packs) == report.segments_rewritten + 1
    assert cs.read_array("x", tmp_path).tolist() == [x for x in range(170) if x % 5]
