import threading
from itertools import chain, islice

import pytest

import chunkstore as cs
from tests.support import build

DS = build(cs.MemoryStorage(), [{"n": n} for n in range(30)])


def draw(sample, rng):
    return sample["n"], int(rng.integers(1 << 60))


def draws(loader, steps=None):
    return list(chain.from_iterable(islice(loader, steps)))


def test_the_draws_are_pinned():
    assert draws(cs.Loader(DS[:2], random_transform=draw)) == [
        (0, 943761071142301310),
        (1, 830896800215857895),
    ]


@pytest.mark.parametrize("batching", [{"batch_size": 5}, {"cost": [1] * 30, "max_cost": 5}])
def test_draws_depend_on_neither_ranks_nor_threads_nor_a_resume(batching):
    options = {"shuffle": True, "random_transform": draw, **batching}
    whole = draws(cs.Loader(DS, **options))
    assert draws(cs.Loader(DS, threads=3, **options)) == whole
    ranks = [draws(cs.Loader(DS, rank=rank, world_size=3, **options)) for rank in range(3)]
    assert sorted(chain(*ranks)) == sorted(whole)
    stopped = cs.Loader(DS, threads=2, **options)
    done = draws(stopped, 2)
    resumed = cs.Loader(DS, **options)
    resumed.load_state_dict(stopped.state_dict())
    assert done + draws(resumed) == whole


def test_draws_differ_between_epochs_repeats_and_seeds():
    loaders = [cs.Loader(DS[:3], 4, epoch_size=9, seed=seed, random_transform=draw) for seed in (0, 1)]
    assert len({pair for loader in loaders * 2 for pair in draws(loader)}) == 36


def test_the_random_transform_follows_the_other():
    loader = cs.Loader(DS[:2], transform=lambda sample: {"n": -sample["n"]}, random_transform=draw)
    assert [n for n, _ in draws(loader)] == [0, -1]


def test_threads_work_at_once():
    meeting = threading.Barrier(3, timeout=30)
    assert sorted(draws(cs.Loader(DS[:3], threads=3, transform=lambda _: meeting.wait()))) == [0, 1, 2]


def fussy(sample):
    return 1 // (sample["n"] % 7 != 6) * sample["n"]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_threads_keep_the_error_policy(on_error):
    options = {"transform": fussy, "on_error": on_error, "shuffle": True}
    assert list(cs.Loader(DS, 4, threads=2, **options)) == list(cs.Loader(DS, 4, **options))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_threads_that_decode_in_parts_give_the_same_batches(on_error):
    samples = [{"n": n, "json": b"{" if n % 9 == 5 else b"1"} for n in range(30)]
    ds = build(cs.MemoryStorage(), samples).decode()
    options = {"random_transform": draw, "on_error": on_error, "shuffle": True}
    assert list(cs.Loader(ds, 11, threads=2, **options)) == list(cs.Loader(ds, 11, **options))


def test_an_error_in_a_thread_comes_in_its_turn():
    batches = iter(cs.Loader(DS, 4, threads=2, transform=fussy))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_seed_globals_is_refused_with_threads():
    with pytest.raises(cs.UsageError, match="random_transform"):
        cs.Loader(DS, seed_globals=True, threads=2)
