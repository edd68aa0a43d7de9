"""`part=`: shares in any order, run twice or racing, commit once what one call would."""

import multiprocessing
import pickle
import random

import pytest

import chunkstore as cs
from chunkstore.jobs.parts import Part
from chunkstore.jobs.units import write_units
from chunkstore.storage.resolve import resolve
from tests.jobs.work import MAKERS, content_of, reshape
from tests.support import NOW, build


@pytest.mark.parametrize(
    ("name", "total"), [*((name, 4) for name in MAKERS), ("copy", 1), ("import_tars", 9)]
)
def test_shares_in_any_order_and_twice(name, total, inputs, tmp_path, tiny_thresholds):
    job = MAKERS[name]
    whole = job(inputs, tmp_path / "whole")
    order = random.Random(name).sample(range(total), total)
    for done, number in enumerate(order[:-1], 1):
        for workers in (1, 2)[: 1 + done % 2]:
            report = job(inputs, tmp_path / "shared", part=(number, total), workers=workers)
            assert (report.committed, report.unchanged) == (False, False)
            assert report.parts_to_come == sorted(order[done:])
        with pytest.raises(cs.DatasetNotFoundError):
            cs.open(tmp_path / "shared")
    last = job(inputs, tmp_path / "shared", part=(order[-1], total))
    assert (last.committed, last.parts_to_come, last.samples) == (True, [], whole.samples)
    late = job(inputs, tmp_path / "shared", part=(0, total))
    assert (late.committed, late.unchanged, late.parts_to_come) == (False, True, [])
    assert content_of(tmp_path / "shared") == content_of(tmp_path / "whole")
    assert cs.open(tmp_path / "shared").version == 1
    assert not list(resolve(tmp_path / "shared").list("imports/"))


def race(name, inputs, url, number, start, results):
    start.wait()
    results.put(MAKERS[name](inputs, url, part=(number, 3), workers=1).committed)


@pytest.mark.parametrize("store", ["local", pytest.param("s3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MAKERS)
def test_racing_processes_commit_once(name, store, inputs, tmp_path, tiny_thresholds, request):
    url = tmp_path / "raced" if store == "local" else request.getfixturevalue("s3_url")
    context = multiprocessing.get_context("fork")
    numbers = [0, 1, 2, 2, 1]
    start = context.Barrier(len(numbers))
    results = context.SimpleQueue()
    racers = [context.Process(target=race, args=(name, inputs, url, n, start, results)) for n in numbers]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * len(racers)
    assert sum(results.get() for _ in racers) == 1
    MAKERS[name](inputs, tmp_path / "whole")
    assert content_of(url) == content_of(tmp_path / "whole")
    assert cs.open(url).version == 1


def test_shares_that_disagree_are_refused(inputs, tmp_path):
    ds = cs.open(inputs / "source")
    cs.map(ds, reshape, tmp_path, job="a", part=(0, 2))
    with pytest.raises(cs.UsageError, match="have 2 shares, not 3"):
        cs.map(ds, reshape, tmp_path, job="a", part=(1, 3))
    for view, options in [
        (ds[1:], {}), (ds.select("txt"), {}), (ds.decode(), {}), (ds, {"job": "b"}),
        (ds, {"attrs": {"a": 1}}), (ds, {"compression": "zstd"}), (ds, {"batch_size": 2}),
        (ds, {"on_duplicate": "keep"}),
    ]:  # fmt: skip
        with pytest.raises(cs.UsageError, match="other sources or options") as caught:
            cs.map(view, reshape, tmp_path, part=(1, 2), **{"job": "a"} | options)
    assert cs.map(ds, reshape, tmp_path, job="a", part=(0, 2)).parts_to_come == [1]

    plan = str(caught.value).rpartition("remove ")[2].removesuffix(".")
    (tmp_path / plan).unlink()
    assert [cs.copy(ds, tmp_path, part=(number, 2)).committed for number in (0, 1)] == [False, True]


def test_a_share_whose_work_was_collected_is_still_to_come(inputs, tmp_path, tiny_thresholds):
    ds = cs.open(inputs / "source")
    cs.copy(ds, tmp_path, part=(0, 3))
    cs.gc(tmp_path, older_than=NOW)
    cs.copy(ds, tmp_path, part=(1, 3))
    receipt = next(path for path in tmp_path.glob("imports/*/*") if len(path.name) > 32)
    receipt.unlink()
    assert cs.copy(ds, tmp_path, part=(2, 3)).parts_to_come == [0]
    assert cs.copy(ds, tmp_path, part=(0, 3)).parts_to_come == [1]
    assert cs.copy(ds, tmp_path, part=(1, 3)).committed
    assert list(cs.open(tmp_path)) == list(ds)


def test_shares_append_once_beside_other_commits(inputs, tmp_path, tiny_thresholds):
    ds = cs.open(inputs / "source").select("txt")
    build(tmp_path, [{"__key__": "first", "txt": b"a"}])
    options = {"append": True, "on_duplicate": "keep"}
    cs.copy(ds, tmp_path, part=(0, 2), **options)
    cs.copy(build(cs.MemoryStorage(), [{"__key__": "second", "txt": b"b"}]), tmp_path, append=True)
    assert cs.copy(ds, tmp_path, part=(1, 2), **options).committed
    assert cs.copy(ds, tmp_path, part=(1, 2), **options).unchanged
    assert list(cs.open(tmp_path).keys()) == ["first", "second", *ds.keys()]


@pytest.mark.parametrize("part", [3, (3, 3), (-1, 2), (0, 0), (0.0, 2), "0/2", (0, 1, 2), (0, 10**9)])
def test_a_wrong_part_is_refused(part, inputs, tmp_path):
    with pytest.raises(cs.UsageError, match=r"part|share"):
        cs.copy(cs.open(inputs / "source"), tmp_path / "new", part=part)
    assert not (tmp_path / "new").exists()


def test_shares_cover_everything_once_and_weigh_about_the_same():
    chance = random.Random(0)
    for _ in range(200):
        weights = [chance.choice([0, 1, 5, 100]) for _ in range(chance.randrange(40))]
        total = chance.randint(1, 12)
        shares = Part(0, total).shares(weights)
        assert [index for share in shares for index in share] == list(range(len(weights)))
        assert max(sum(weights[index] for index in share) for share in shares) <= sum(weights) / total + 140


@pytest.mark.parametrize("name", MAKERS)
def test_shares_that_set_other_attrs_are_refused(name, inputs, tmp_path):
    MAKERS[name](inputs, tmp_path, part=(0, 2), attrs={"licence": "a"})
    with pytest.raises(cs.UsageError, match="other sources or options"):
        MAKERS[name](inputs, tmp_path, part=(1, 2))
    assert MAKERS[name](inputs, tmp_path, part=(1, 2), attrs={"licence": "a"}).committed
    assert cs.open(tmp_path).attrs["licence"] == "a"


@pytest.mark.parametrize("travels", [False, True])
@pytest.mark.parametrize(("part", "stays"), [(None, True), ((0, 1), False)])
def test_what_a_share_writes_leaves_the_page_cache(tmp_path, monkeypatch, part, stays, travels):
    def as_in_another_process(task, report):
        return write_units(task._replace(receipts=pickle.loads(pickle.dumps(task.receipts))), report)

    source = build(tmp_path / "source", [{"__key__": "a", "bin": bytes(2 << 20)}])
    dropped = []
    monkeypatch.setattr("chunkstore.storage.platform.drop_cached_pages", dropped.append)
    if travels:
        monkeypatch.setattr("chunkstore.jobs.runner.write_units", as_in_another_process)
    cs.copy(source, tmp_path / "copy", part=part, progress=False)
    assert (not dropped) == stays
