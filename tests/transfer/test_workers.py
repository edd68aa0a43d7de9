import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from chunkstore.errors import ChunkstoreError, ShardError, UsageError
from chunkstore.jobs.tasks import run_tasks
from chunkstore.jobs.workers import Workers

MODES = [{"workers": 1}, {"workers": 3}, {"workers": 2, "processes": True}]


@pytest.mark.parametrize("mode", MODES)
def test_every_task_runs_once_and_all_progress_arrives(mode):
    def square(task, report):
        report(task)
        report(1)
        return task * task

    amounts = []
    results = list(run_tasks(square, range(9), advance=amounts.append, **mode))
    assert sorted(results) == [(n, n * n) for n in range(9)]
    assert sum(amounts) == sum(range(9)) + 9


def test_progress_from_another_process_arrives_while_its_task_runs(tmp_path):
    seen = tmp_path / "seen"

    def wait_until_seen(task, report):
        report(task)
        while not seen.exists():
            time.sleep(0.01)
        return os.getpid()

    results = run_tasks(wait_until_seen, [0, 5], workers=2, processes=True, advance=lambda _: seen.touch())
    assert len({pid for _, pid in results}) == 2


@pytest.mark.parametrize("mode", MODES[1:])
def test_an_error_unwinds_the_tasks_that_still_run(mode, tmp_path):
    def work(task, report):
        while task == "fail" and not (tmp_path / "started").exists():
            time.sleep(0.01)
        if task == "fail":
            raise ShardError("bad shard")
        try:
            (tmp_path / "started").touch()
            while True:
                report(0)
                time.sleep(0.01)
        finally:
            (tmp_path / "unwound").touch()

    with pytest.raises(ShardError, match="bad shard"):
        list(run_tasks(work, ["fail", "endless"], **mode))
    assert (tmp_path / "unwound").exists()


def test_a_dead_worker_is_a_clear_error():
    parent = os.getpid()
    with pytest.raises(ChunkstoreError, match="worker process died"):
        list(run_tasks(lambda *_: os.getpid() == parent or os._exit(9), [0, 1], workers=2, processes=True))


def test_tasks_that_do_not_pickle_run_on_threads():
    locks = [threading.Lock(), threading.Lock()]
    results = run_tasks(lambda *_: os.getpid(), locks, workers=2, processes=True)
    assert {pid for _, pid in results} == {os.getpid()}


def test_the_callers_executor_runs_even_one_task_and_stays_open():
    with ThreadPoolExecutor(1, "theirs") as executor:
        [(_, name)] = run_tasks(lambda *_: threading.current_thread().name, [0], 1, executor)
        assert name.startswith("theirs")
        assert executor.submit(int, "3").result() == 3


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1.5}, {"workers": True}, {"executor": "x"}])
def test_wrong_arguments_are_refused(options):
    with pytest.raises(UsageError):
        list(Workers(**{"workers": 1, "executor": None, "progress": False} | options).map(print, [0]))
