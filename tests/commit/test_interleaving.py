"""Two jobs at once end as they would one after the other, or one of them is refused and changes nothing."""

import threading
from itertools import count, product

import pytest

import chunkstore as cs
from tests.commit.jobs import JOBS, contents, prepare
from tests.support import Watched, copy_of, write_shards

REFUSALS = (cs.ConflictError, cs.DatasetNotFoundError, cs.DatasetExistsError)
"""The last two are what a job gets on its own, too: for an expired version, and for a dataset that exists."""


def save_view(url, shards):
    cs.open(url, version=2)[:2].save_view("old")


ALL_JOBS = JOBS | {"view": save_view}


def attempt(name, store, shards):
    try:
        ALL_JOBS[name](store, shards)
    except REFUSALS:
        return False
    return True


class Race:
    def __init__(self, start, shards, first, second):
        self.start, self.shards, self.names = start, shards, (first, second)
        self.serial = {}

    def after(self, *names):
        if names not in self.serial:
            store = copy_of(self.start)
            for name in names:
                attempt(name, store, self.shards)
            self.serial[names] = contents(store)
        return self.serial[names]

    def check(self, store, done, where):
        names = [name for name, is_done in zip(self.names, done, strict=True) if is_done]
        assert names, where
        assert contents(store) in (self.after(*names), self.after(*names[::-1])), where
        assert contents(store) is None or cs.verify(store).problems == [], where

    def run(self, first_steps, second_steps=None):
        """The first takes some steps, the second some or all of its own, the first the rest, and so on.

        Returns whether each got that far.
        """
        store, done, steps, lock = copy_of(self.start), [None, None], [count(), count()], threading.Lock()
        paused, may_go_on, stopped = threading.Event(), threading.Event(), [False, False]

        def second_hook(operation, name):
            with lock:
                if next(steps[1]) == second_steps:
                    stopped[1] = True
                    paused.set()
                    may_go_on.wait()

        def second():
            try:
                done[1] = attempt(self.names[1], Watched(store, second_hook), self.shards)
            finally:
                paused.set()

        def first_hook(operation, name, own_lock=threading.Lock()):  # noqa: B008
            with own_lock:
                if next(steps[0]) == first_steps:
                    stopped[0] = True
                    thread.start()
                    paused.wait()

        thread = threading.Thread(target=second)
        try:
            done[0] = attempt(self.names[0], Watched(store, first_hook), self.shards)
        finally:
            may_go_on.set()
        if stopped[0]:
            thread.join()
            assert None not in done, (first_steps, second_steps)
            self.check(store, done, (first_steps, second_steps))
        return stopped


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    prepare(start := cs.MemoryStorage())
    return start, write_shards(tmp_path_factory.mktemp("shards"), 2, 3)[0]


def pairs(quick):
    return [
        pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow)
        for pair in product(ALL_JOBS, repeat=2)
    ]


QUICK = [("edit", "compact"), ("compact", "gc"), ("gc", "import"), ("revert", "gc"), ("view", "gc")]


@pytest.mark.parametrize(("first", "second"), pairs(QUICK))
def test_one_job_may_run_whole_before_any_storage_step_of_another(setting, first, second):
    race = Race(*setting, first, second)
    steps = next(step for step in count() if not race.run(step)[0])
    assert steps > 5


def turning_points(name, start, shards):
    """The steps just before and after each write that others can see, or that removes something."""
    steps = []
    attempt(name, Watched(copy_of(start), lambda *step: steps.append(step)), shards)
    marks = [
        n for n, (operation, name) in enumerate(steps) if operation == "create" or name.startswith("views/")
    ]
    marks += [
        n for n, (operation, name) in enumerate(steps) if operation == "delete" and "probes" not in name
    ][:1]
    return sorted({point for mark in marks for point in (mark, mark + 1)} | {len(steps) // 2})


@pytest.mark.parametrize(("first", "second"), pairs([("gc", "edit")]))
def test_both_jobs_may_be_under_way(setting, first, second):
    race = Race(*setting, first, second)
    points = product(turning_points(first, *setting), turning_points(second, *setting))
    assert sum(all(race.run(*point)) for point in points) > 2


@pytest.mark.parametrize("name", ["create", "import"])
def test_gc_may_run_at_any_step_of_a_first_commit(setting, name):
    race = Race(cs.MemoryStorage(), setting[1], name, "gc")
    assert next(step for step in count() if not race.run(step)[0]) > 5
