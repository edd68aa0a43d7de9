import json
import weakref
from collections import Counter
from functools import cache
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.loading.blocks import BlockShuffle, shuffled
from chunkstore.loading.sources import Sources
from chunkstore.permutation import permute
from tests.support import Watched, build

shuffles = st.sampled_from([False, True, "blocks"])


@cache
def numbers():
    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend({"__key__": list(map(str, range(5000))), "n": list(range(5000))})
    return cs.open(store)


def cluster(ds, size, ranks, state=None, **options):
    loaders = [cs.Loader(ds, size, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def global_batches(loaders, steps=None):
    """Strict zipping shows that every rank takes the same number of steps."""
    together = zip(*(islice(loader, steps) for loader in loaders), strict=True)
    return [sorted(s["n"] for batch in step for s in batch if "__pad__" not in s) for step in together]


@settings(max_examples=200)
@given(
    st.integers(1, 300),
    st.integers(1, 9),
    st.integers(1, 6),
    shuffles,
    st.booleans(),
    st.integers(0, 40),
    st.integers(1, 6),
)
def test_any_cluster_sees_each_sample_once_and_resumes_on_any_other(
    length, size, ranks, shuffle, drop_last, stop, other
):
    ds, options = numbers()[:length], {"shuffle": shuffle, "drop_last": drop_last, "seed": length}
    loaders = cluster(ds, size * other, ranks, **options)
    whole, second, total = global_batches(loaders), global_batches(loaders), size * other * ranks
    seen = list(chain(*whole))
    assert len(whole) == len(loaders[0]) == (length // total if drop_last else -(-length // total))
    assert len(seen) == len(set(seen)) == (length - length % total if drop_last else length)
    if not whole:
        return
    loaders = cluster(ds, size * other, ranks, **options)
    done = global_batches(loaders, stop % len(whole))
    state = loaders[0].state_dict()
    assert all(loader.state_dict() == state for loader in loaders)
    resumed = cluster(ds, size * ranks, other, state, **options)
    for loader in resumed:
        loader.set_epoch(0)
    assert done + global_batches(resumed) == whole
    assert global_batches(resumed) == second
    if not drop_last:
        rest = global_batches(cluster(ds, size + 1, other, state, **options))
        assert sorted(chain(*done, *rest)) == list(range(length))


def test_a_rank_with_nothing_left_gets_one_marked_repeat():
    last = [list(loader)[-1] for loader in cluster(numbers()[:2], 4, 3)]
    assert [[sample.get("__pad__", False) for sample in batch] for batch in last] == [
        [False],
        [False],
        [True],
    ]


@pytest.mark.parametrize("length", [1, 2, 1024, 1025, 4097, 65_537])
def test_the_permutation_is_one(length):
    assert sorted(permute(np.arange(length), length, 7).tolist()) == list(range(length))
    for shuffle, block_rows in ((True, 1), (True, 16), ("blocks", 8)):
        rows = shuffled(np.arange(length), length, shuffle, block_rows, 7)
        assert np.array_equal(
            shuffled(rows, length, shuffle, block_rows, 7, backward=True), np.arange(length)
        )


def first(loader, epoch=0):
    loader.set_epoch(epoch)
    return [sample["n"] for sample in next(iter(loader))]


def test_the_orders_are_pinned():
    mixed = cs.mix([numbers()[:100], numbers()[1000:3000]], [1, 2])
    assert [
        first(cs.Loader(numbers()[:10], 6, shuffle=True)),
        first(cs.Loader(numbers(), 6, shuffle=True, seed=1), epoch=2),
        first(cs.Loader(numbers(), 6, shuffle=True, seed=2), epoch=1),
        first(cs.Loader(numbers(), 6, shuffle="blocks")),
        first(cs.Loader(mixed, 6)),
        first(cs.Loader(mixed, 6, shuffle=True), epoch=1),
        permute(np.arange(3), 10**9, 0).tolist(),
        BlockShuffle(10**9, 64, 0)(np.arange(3)).tolist(),
    ] == [
        [6, 4, 1, 7, 9, 8],
        [561, 3086, 2726, 2628, 4655, 4426],
        [360, 1177, 513, 4875, 4066, 1067],
        [1455, 3648, 1571, 2340, 631, 1975],
        [0, 1000, 1001, 1, 1002, 1003],
        [77, 1423, 2627, 2763, 1488, 82],
        [348508536, 637776783, 220716955],
        [595066056, 120017092, 608995029],
    ]


def test_a_state_from_another_order_is_refused_by_name():
    ds = build(store := cs.MemoryStorage(), [{"n": n, "m": n} for n in range(9)])
    state = cs.Loader(ds, 2, shuffle=True).state_dict()
    with cs.edit(store) as writer:
        writer.delete(0)
    others = {
        "version": (ds.latest(), {}),
        "view": (ds[::-1], {}),
        "seed": (ds, {"seed": 1}),
        "dataset": (numbers()[:9], {}),
    }
    others |= {
        "shuffle": (ds, {"shuffle": "blocks"}),
        "epoch_size": (ds, {"epoch_size": 5}),
        "fields": (ds.select("n"), {}),
    }
    for name, (other, options) in others.items():
        with pytest.raises(cs.UsageError, match=f"{name} is "):
            cs.Loader(other, 2, **{"shuffle": True} | options).load_state_dict(state)
    with pytest.raises(cs.UsageError, match="open it with version=1"):
        cs.Loader(ds.latest(), 2, shuffle=True).load_state_dict(state)


def test_short_epochs_go_through_all_samples_in_turn():
    loader = cs.Loader(numbers()[:30], 4, shuffle=True, epoch_size=10)
    assert sorted(s["n"] for _ in range(3) for batch in loader for s in batch) == list(range(30))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("epoch_size", [21, 36, 75])
def test_a_pass_ends_before_the_next_begins_and_each_epoch_is_even(shuffle, epoch_size):
    loader = cs.Loader(numbers()[:30], 4, shuffle=shuffle, epoch_size=epoch_size)
    epochs = [[s["n"] for batch in loader for s in batch] for _ in range(10)]
    passes = np.reshape(epochs, (-1, 30))
    assert (np.sort(passes) == np.arange(30)).all()
    assert len(set(map(tuple, passes))) == len(passes)
    assert max(np.ptp(np.bincount(epoch, minlength=30)) for epoch in epochs) == 1


def test_ranks_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert first(cs.Loader(numbers(), 2)) == [1, 4]


def fussy(sample):
    return {"n": 1 // (sample["n"] % 5 > 0) * sample["n"]}


def test_the_error_policies_keep_the_step_count(caplog):
    def run(**options):
        return [
            [s["n"] for s in batch]
            for batch in cs.Loader(numbers()[:20], 4, shuffle=True, transform=fussy, **options)
        ]

    with pytest.raises(ZeroDivisionError):
        run()
    skipped, replaced = run(on_error="skip"), run(on_error="replace")
    assert (len(skipped), sorted(chain(*skipped))) == (5, [n for n in range(20) if n % 5])
    assert replaced == run(on_error="replace")
    assert [len(batch) for batch in replaced] == [4] * 5
    assert "sample '15'" in caplog.text
    with pytest.raises(cs.ChunkstoreError, match="max_errors=2"):
        run(on_error="skip", max_errors=2)


@pytest.mark.parametrize("remote", [False, True])
def test_a_damaged_sample_is_skipped(remote):
    ds = build(
        store := Watched(remote=remote), [{"n": n, "bin": bytes(4096)} for n in range(40)], chunk_size=4096
    )
    store.delete(ds.field("bin").locate(7).chunk_names[0])
    batches = list(cs.Loader(cs.open(store), 8, shuffle="blocks", on_error="skip"))
    assert sorted(s["n"] for batch in batches for s in batch) == [n for n in range(40) if n != 7]


def test_blocks_mix_sorted_data_and_fetch_it_once(tmp_path):
    store, requests = Watched(remote=True), Counter()
    with cs.create(store) as writer:
        writer.extend({"n": np.arange(12_000) // 120, "x": np.zeros((12_000, 4096), "u1")})
    store.hook, store.bytes_read = lambda operation, name: requests.update([operation]), 0
    ranks = [
        cs.Loader(cs.open(store, cache_dir=tmp_path / str(r)), 64, shuffle="blocks", rank=r, world_size=4)
        for r in range(4)
    ]
    classes = [len({sample["n"] for sample in batch}) for loader in ranks for batch in loader]
    assert np.mean(classes) > 0.8 * 100 * (1 - 0.99**64)
    assert store.bytes_read < 1.3 * 12_000 * 4096
    assert requests["read"] < 0.25 * 12_000


def test_a_batch_that_the_caller_has_dropped_is_not_kept():
    made = []
    alive = []

    def transform(sample):
        alive.append(sum(reference() is not None for reference in made))
        array = np.array([sample["n"]])
        made.append(weakref.ref(array))
        return array

    assert list(map(len, cs.Loader(numbers()[:6], 2, transform=transform))) == [2, 2, 2]
    assert alive == [0, 1] * 3


def test_the_first_batch_waits_for_no_other_and_later_ones_are_asked_for_ahead(monkeypatch):
    asked = []
    monkeypatch.setattr(Sources, "ask_ahead", lambda _, rows: asked.extend(rows.tolist()))
    batches = iter(cs.Loader(numbers(), 4))
    next(batches)
    assert asked == [0, 1, 2, 3]
    next(batches)
    assert asked[:16] == list(range(16))
