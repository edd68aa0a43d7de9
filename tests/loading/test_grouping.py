"""Batches by `cost` and `bucket_by`."""

import json
from functools import cache
from itertools import chain, combinations, islice
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.codecs.npy import encode_npy
from chunkstore.loading import grouping, order, state
from tests.support import Watched, build


@cache
def numbers():
    count = 40_000
    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend({"n": np.arange(count), "seconds": 1 + np.arange(count) * 7919 % 2900 / 100})
    return cs.open(store).select("n")


def batches(loader):
    return [[int(sample["n"]) for sample in batch] for batch in loader]


def cluster(data, ranks, saved=None, **options):
    loaders = [cs.Loader(data, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for loader in loaders if saved else ():
        loader.load_state_dict(json.loads(json.dumps(saved)))
    return loaders


def sequence(loaders, steps=None):
    """Strict zipping shows that every rank takes the same number of steps."""
    together = zip(*(islice(loader, steps) for loader in loaders), strict=True)
    return batches(batch for step in together for batch in step if "__pad__" not in batch[0])


@settings(max_examples=120)
@example([(cost, "a") for cost in [0] * 7 + [1, 2]], 2.0, None, False, True, False, (1, 2), 3, 7)
@given(
    st.lists(
        st.tuples(st.integers(0, 30) | st.floats(0, 30), st.sampled_from("abc")), min_size=1, max_size=80
    ),
    st.none() | st.floats(0.1, 100),
    st.none() | st.integers(1, 6),
    st.booleans(),
    st.sampled_from([False, True, "blocks"]),
    st.booleans(),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.integers(0, 80),
    st.sampled_from([7, 30, 1000]),
)
def test_any_cluster_gets_one_sequence_within_the_budget(
    samples, max_cost, most, bucketed, shuffle, is_mix, ranks, stop, window
):
    costs, buckets = zip(*samples, strict=True)
    data = numbers()[: len(samples)]
    if is_mix:
        data = cs.mix([data[:5], data[5:]])
    options = {"shuffle": shuffle, "batch_size": most}
    if max_cost:
        max_cost = max(max_cost, *costs)
        options |= {"cost": costs, "max_cost": max_cost}
    if bucketed or not max_cost:
        options["bucket_by"] = buckets
    with patch.object(grouping, "WINDOW", window):
        alone = cs.Loader(data, **options)
        whole, second = batches(alone), batches(alone)
        assert sorted(chain(*whole)) == sorted(chain(*second)) == list(range(len(samples)))
        for epoch in (whole, second):
            # Only the last window's batches are split, and those of one sample cannot be.
            cannot_split = max_cost and len(samples) > window and len(epoch[-1]) == 1
            assert len(epoch) == len(alone) or (len(epoch) < len(alone) and cannot_split)
        short = [buckets[batch[0]] for batch in whole if len(batch) < (most or 1)]
        assert max_cost or len(short) == len(set(short))
        for batch in whole:
            assert len(batch) <= (most or len(samples))
            assert not max_cost or len(batch) * max(costs[n] for n in batch) <= max_cost
            assert "bucket_by" not in options or len({buckets[n] for n in batch}) == 1
        loaders = cluster(data, ranks[0], **options)
        assert len(loaders[-1]) == -(-len(alone) // ranks[0])
        done = sequence(loaders, stop % (-(-len(whole) // ranks[0]) + 1))
        saved = loaders[0].state_dict()
        assert all(loader.state_dict() == saved for loader in loaders)
        resumed = cluster(data, ranks[1], saved, **options)
        assert done + sequence(resumed) == whole
        assert sequence(resumed) == second


def test_the_orders_are_pinned():
    def first(data, epoch=0, **options):
        loader = cs.Loader(data, 3, **options)
        loader.set_epoch(epoch)
        return batches(islice(loader, 2))

    cost = {"cost": "seconds", "max_cost": 50}
    assert [
        first(numbers(), **cost),
        first(numbers(), shuffle=True, **cost),
        first(numbers(), epoch=1, shuffle=True, seed=1, **cost),
        first(numbers(), epoch=2, shuffle="blocks", **cost),
        first(numbers()[:50], shuffle=True, bucket_by=np.arange(50) % 3),
        first(cs.mix([numbers()[:100], numbers()[1000:3000]], [1, 2]), epoch=1, shuffle=True, **cost),
    ] == [
        [[0, 11095, 11574], [1, 13309]],
        [[32589, 1647, 28757], [32900, 2385]],
        [[9703], [24244]],
        [[39682, 16508, 23240], [7588, 16767, 18761]],
        [[27, 15, 42], [14]],
        [[45], [1680, 1576]],
    ]


@pytest.mark.parametrize("weights", [None, pytest.param([1, 2], marks=pytest.mark.slow)])
def test_a_long_epoch_in_runs_has_each_sample_once_and_resumes(weights):
    data = cs.mix([numbers()[:1001], numbers()[1001:3003]], weights)
    options = {"cost": "seconds", "max_cost": 200, "shuffle": True}
    with patch.object(order, "_RUNS_FROM", 1000), patch.object(grouping, "WINDOW", 500):
        alone = cs.Loader(data, **options)
        whole, second = batches(alone), batches(alone)
        assert sorted(chain(*whole)) == sorted(chain(*second)) == list(range(3003))
        assert len(whole) == len(second)
        loaders = cluster(data, 2, **options)
        done = sequence(loaders, 30)
        assert done + sequence(cluster(data, 3, loaders[0].state_dict(), **options)) == whole


def test_the_order_of_a_long_epoch_is_pinned():
    loader = cs.Loader(numbers(), 3, cost="seconds", max_cost=90, shuffle=True, epoch_size=2_400_000)
    assert batches(islice(loader, 2)) == [[27798, 5051, 5931], [330, 32256, 37072]]


@pytest.mark.slow
def test_batches_are_full_have_little_padding_and_change_with_the_epoch():
    seconds = numbers().field("seconds")[:]
    loader = cs.Loader(numbers(), cost="seconds", max_cost=300, shuffle=True)
    first, second = batches(loader), batches(loader)
    padded = sum(len(batch) * seconds[batch].max() for batch in first)
    assert seconds.sum() > 0.98 * padded > 0.92 * 300 * len(first)
    assert len(first) == len(second)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.01 * len(first)
    assert len(json.dumps(loader.state_dict())) < 500


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    "cost",
    [
        "length",
        "json.audio.seconds",
        "meta.seconds",
        "tokens",
        "ragged",
        "mel.npy",
        "len.cls",
        "len.txt",
        "ids",
    ],
)
def test_every_kind_of_cost_is_read_without_the_media(cost, remote):
    lengths = [1 + n * 5 % 12 for n in range(24)]
    samples = [
        {
            "n": n,
            "length": length,
            "ids": [7] * length,
            "json": json.dumps({"audio": {"seconds": length}}).encode(),
            "meta": {"seconds": length},
            "tokens": np.zeros((length, 2), "i2"),
            "ragged": np.zeros((length, 1 + n % 3), "u1"),
            "mel.npy": encode_npy(np.zeros((length, 3))),
            "len.cls": b"%d" % length,
            "len.txt": b"%d.0\n" % length,
            "wav": bytes(20_000),
        }
        for n, length in enumerate(lengths)
    ]
    build(store := Watched(remote=remote), samples)
    view = cs.open(store, cache_dir=None)[::-1]
    loader = cs.Loader(view.select("n", "wav"), cost=cost, max_cost=24, shuffle=True)
    store.bytes_read = 0
    assert len(loader) > 1
    assert store.bytes_read < 24 * 20_000 / 2
    assert batches(loader) == batches(cs.Loader(view, cost=lengths[::-1], max_cost=24, shuffle=True))


@pytest.mark.parametrize("bucket_by", ["json.size", "shape", [[n % 2, 3] for n in range(10)]])
def test_a_bucket_may_be_any_value(bucket_by):
    samples = [{"n": n, "json": {"size": [n % 2, 3]}, "shape": np.array([n % 2, 3])} for n in range(10)]
    ds = build(cs.MemoryStorage(), samples)
    assert batches(cs.Loader(ds, 4, bucket_by=bucket_by)) == [[0, 2, 4, 6], [1, 3, 5, 7], [8], [9]]
    assert batches(cs.Loader(ds, 4, bucket_by=bucket_by, drop_last=True)) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_an_array_is_bucketed_by_its_shape():
    latents = [np.full((4, 2 + n % 2, 3 - n % 2), n, "f2") for n in range(4)]
    ds = build(cs.MemoryStorage(), [{"n": n, "x": x, "x.npy": encode_npy(x)} for n, x in enumerate(latents)])
    for name in ("x", "x.npy"):
        assert batches(cs.Loader(ds, 2, bucket_by=name)) == [[0, 2], [1, 3]]


def test_uneven_buckets_have_one_short_batch_each_and_new_mates_every_epoch():
    shares = 1 / np.arange(1, 41) ** 1.2
    buckets = np.random.default_rng(0).choice(40, 12_000, p=shares / shares.sum())
    options = {"batch_size": 16, "bucket_by": buckets, "shuffle": True}
    with patch.object(grouping, "WINDOW", 1000):
        loader = cs.Loader(numbers()[:12_000], **options)
        first, second = batches(loader), batches(loader)
        full = batches(cs.Loader(numbers()[:12_000], drop_last=True, **options))
    sizes = np.bincount(buckets)
    assert len(first) == len(second) == sum(-(-sizes // 16))
    assert np.array_equal(np.bincount(buckets[list(chain(*full))]), sizes - sizes % 16)
    mates = [
        {pair for batch in epoch for pair in combinations(sorted(batch), 2)} for epoch in (first, second)
    ]
    by_chance = sum(15 / (sizes[buckets[one]] - 1) for one, _ in mates[0])
    assert len(mates[0] & mates[1]) < 1.1 * by_chance


def test_a_resume_plans_no_earlier_window_unless_too_many_samples_wait():
    options = {"batch_size": 8, "bucket_by": "seconds", "shuffle": True}
    with patch.object(grouping, "WINDOW", 500):
        whole = batches(cs.Loader(numbers()[::10], **options))
        list(islice(loader := cs.Loader(numbers()[::10], **options), 300))
        with patch.object(state, "_MAX_BYTES", 300):
            bare = loader.state_dict()
        assert sequence(cluster(numbers()[::10], 1, bare, **options)) == whole[300:]
        with patch.object(grouping, "_cut_by_cost", wraps=grouping._cut_by_cost) as cut:
            assert sequence(cluster(numbers()[::10], 1, loader.state_dict(), **options), 1) == whole[300:301]
        assert cut.call_count <= 2


@pytest.mark.parametrize("window", [400, 16384])
@pytest.mark.parametrize(
    "options",
    [
        {"cost": "seconds", "max_cost": 200},
        {"bucket_by": np.arange(7001) % 50 // 9, "batch_size": 16},
        {"bucket_by": np.arange(7001) % 50 // 9, "batch_size": 16, "drop_last": True},
    ],
)
def test_epochs_of_other_samples_have_the_same_steps(options, window):
    mixed = cs.mix([numbers()[:300], numbers()[300:7001]], [1, 2], epoch_size=1000)
    with patch.object(grouping, "WINDOW", window):
        loader = cs.Loader(mixed, shuffle=True, **options)
        steps, epochs = len(loader), [batches(loader) for _ in range(6)]
    assert {len(epoch) for epoch in epochs} == {steps}
    assert options.get("drop_last") or {sum(map(len, epoch)) for epoch in epochs} == {1000}
    assert 55 < steps < 100


def test_drop_last_leaves_out_the_step_that_would_need_a_pad():
    loaders = cluster(numbers()[:10], 2, cost=[1] * 10, max_cost=2, drop_last=True)
    assert [batches(loader) for loader in loaders] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_a_sample_over_the_budget_is_refused_and_the_run_goes_on_with_a_larger_one():
    costs = [1] * 30 + [50] + [1] * 9
    with patch.object(grouping, "WINDOW", 10):
        loader, done = cs.Loader(numbers()[:40], cost=costs, max_cost=5), []
        with pytest.raises(cs.UsageError, match=f"{numbers()[30]['__key__']}' costs 50.*allow_changes"):
            done.extend(int(sample["n"]) for batch in loader for sample in batch)
        options = {"cost": costs, "max_cost": 50, "allow_changes": True}
        rest = sequence(cluster(numbers()[:40], 1, loader.state_dict(), **options))
    assert done
    assert sorted(chain(done, *rest)) == list(range(40))


def test_after_costs_are_edited_the_epoch_goes_on_but_is_not_planned_again():
    store = cs.MemoryStorage()
    options = {"cost": "c", "max_cost": 20, "shuffle": True}
    loader = cs.Loader(build(store, [{"n": n, "c": 1 + n % 7, "x": 0} for n in range(60)]), **options)
    done = batches(islice(loader, 5))
    with patch.object(state, "_MAX_BYTES", 0):
        bare = loader.state_dict()
    with cs.edit(store) as writer:
        writer.update(0, {"x": 1})
    assert cluster(cs.open(store), 1, bare, **options)[0].keys_at(0) == loader.keys_at(0)
    with cs.edit(store) as writer:
        for n in range(0, 60, 2):
            writer.update(n, {"c": 9})
    with pytest.raises(cs.UsageError, match="only by the old values"):
        cluster(cs.open(store), 1, bare, **options)
    (loader,) = cluster(cs.open(store), 1, loader.state_dict(), **options)
    assert sorted(chain(*done, *batches(loader))) == list(range(60))
    (loader,) = cluster(cs.open(store), 1, loader.state_dict(), **options)
    with pytest.raises(cs.UsageError, match="edited since epoch 0"):
        loader.keys_at(0, epoch=0)
    assert loader.keys_at(0) == [sample["__key__"] for sample in next(iter(loader))]


def test_an_epoch_is_never_longer_than_a_len_that_was_told():
    costs = np.ones(1000)
    costs[510:515] = 10

    def loader(**options):
        own = cs.Loader(numbers()[:1000], cost=costs, max_cost=10, epoch_size=10, **options)
        own.set_epoch(51)
        return own

    assert len(batches(loader())) == 6
    told, dropping = loader(), loader(drop_last=True)
    assert len(told) == 1
    with pytest.raises(cs.UsageError, match=r"needs 6 steps, but len.* is 1,.*drop_last"):
        batches(told)
    assert len(dropping) == len(batches(dropping))


def test_len_allows_for_sorted_data_however_long_an_epoch_is():
    loader = cs.Loader(numbers()[:900], cost=np.linspace(1, 10, 900), max_cost=40, epoch_size=300)
    with patch.object(grouping, "_SAMPLES_SURVEYED", 100):
        assert [len(loader)] * 3 == [len(batches(loader)) for _ in range(3)]


def test_an_epoch_that_needs_fewer_batches_than_others_splits_them():
    loader = cs.Loader(numbers()[:20], cost=[1] * 10 + [5] * 10, max_cost=10, epoch_size=10)
    assert len(loader) == 5
    assert batches(loader) + batches(loader) == [[n, n + 1] for n in range(0, 20, 2)]


def test_a_replacement_stays_in_its_bucket():
    def fussy(sample):
        return {"n": 1 // int(sample["n"] != 3) * sample["n"]}

    loader = cs.Loader(numbers()[:6], 3, bucket_by=[0, 1] * 3, transform=fussy, on_error="replace")
    assert batches(loader) == [[0, 2, 4], [1, 1, 5]]


def test_a_damaged_cost_follows_the_error_policy():
    samples = [{"n": n, "json": b"{" if n == 2 else b'{"d": 1}'} for n in range(5)]
    ds = build(cs.MemoryStorage(), samples).decode()
    with pytest.raises(cs.DecodeError):
        list(cs.Loader(ds, cost="json.d", max_cost=9))
    assert sequence([cs.Loader(ds, cost="json.d", max_cost=9, on_error="skip")]) == [[0, 1, 3, 4]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_cost": 5}, "needs cost"),
        ({"cost": "n"}, "needs max_cost or batch_size"),
        ({"cost": "n", "max_cost": 0}, "above 0"),
        ({"cost": "duration", "max_cost": 5}, "no field.*'json'"),
        ({"cost": "n.x", "max_cost": 5}, "not JSON"),
        ({"cost": "wav", "max_cost": 5}, "large field"),
        ({"cost": "json.d", "max_cost": 5}, "sample 'b' it is missing"),
        ({"cost": "json.e", "max_cost": 5}, "sample 'b' it is -1"),
        ({"cost": [1], "max_cost": 5}, "1 values, but there are 2"),
        ({"cost": [1, np.nan], "max_cost": 5}, r"cost\[1\]"),
        ({"bucket_by": "json.ration"}, "missing in every sample"),
        ({"cost": len, "max_cost": 5}, "must be a field"),
    ],
)
def test_a_wrong_argument_is_named(options, words):
    samples = [
        {"__key__": "a", "n": 0, "json": {"d": 1, "e": 1}, "wav": bytes(5000)},
        {"__key__": "b", "n": 1, "json": {"d": None, "e": -1}, "wav": bytes(5000)},
    ]
    with pytest.raises(cs.UsageError, match=words):
        list(cs.Loader(build(cs.MemoryStorage(), samples), **options))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"max_cost": 60}, "max_cost"),
        ({"cost": [1] * 9}, "cost"),
        ({"batch_size": 2}, "batch_size"),
        ({"bucket_by": "n"}, "bucket_by"),
        ({"cost": None, "max_cost": None}, "cost"),
    ],
)
def test_a_state_of_other_batches_is_refused(change, name):
    options = {"cost": "seconds", "max_cost": 50}
    saved = cs.Loader(numbers()[:9], **options).state_dict()
    with pytest.raises(cs.UsageError, match=f"{name} is "):
        cs.Loader(numbers()[:9], **options | change).load_state_dict(saved)
