"""Batches by `cost` and `bucket_by`."""

import json
from functools import cache
from itertools import chain, islice
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.codecs.npy import encode_npy
from chunkstore.loading import grouping, order
from tests.support import Watched, build


@cache
def numbers():
    count = 40_000
    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend({"n": np.arange(count), "seconds": 1 + np.arange(count) * 7919 % 2900 / 100})
    return cs.open(store).select("n")


def batches(loader):
    return [[int(sample["n"]) for sample in batch] for batch in loader]


def cluster(data, ranks, state=None, **options):
    loaders = [cs.Loader(data, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def sequence(loaders, steps=None):
    """Strict zipping shows that every rank takes the same number of steps."""
    together = zip(*(islice(loader, steps) for loader in loaders), strict=True)
    return batches(batch for step in together for batch in step if "__pad__" not in batch[0])


@pytest.mark.filterwarnings("ignore:A sample costs")
@settings(max_examples=120)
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
        options |= {"cost": costs, "max_cost": max_cost}
    if bucketed or not max_cost:
        options["bucket_by"] = buckets
    with patch.object(grouping, "WINDOW", window):
        alone = cs.Loader(data, **options)
        whole, second = batches(alone), batches(alone)
        assert sorted(chain(*whole)) == sorted(chain(*second)) == list(range(len(samples)))
        assert len(whole) == len(second) == len(alone)
        for batch in whole:
            assert len(batch) <= (most or len(samples))
            assert len(batch) == 1 or not max_cost or len(batch) * max(costs[n] for n in batch) <= max_cost
            assert "bucket_by" not in options or len({buckets[n] for n in batch}) == 1
        loaders = cluster(data, ranks[0], **options)
        assert len(loaders[-1]) == -(-len(whole) // ranks[0])
        done = sequence(loaders, stop % (len(loaders[0]) + 1))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        resumed = cluster(data, ranks[1], state, **options)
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
        [[0, 479, 11574], [1, 13309]],
        [[5566, 31666, 17166], [32531, 10768, 21915]],
        [[38711, 28017], [32477, 10584]],
        [[8912], [35012]],
        [[27, 15, 42], [14]],
        [[2106], [1122]],
    ]


@pytest.mark.parametrize("weights", [None, [1, 2]])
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
    assert batches(islice(loader, 2)) == [[4830, 20314, 19809], [864, 33800, 38590]]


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
    ["length", "json.audio.seconds", "meta.seconds", "tokens", "ragged", "mel.npy", "len.cls", "len.txt"],
)
def test_every_kind_of_cost_is_read_without_the_media(cost, remote):
    lengths = [1 + n * 5 % 12 for n in range(24)]
    samples = [
        {
            "n": n,
            "length": length,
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


def test_a_bucket_that_no_sample_has_is_warned_of():
    ds = build(cs.MemoryStorage(), [{"n": n, "json": {"ratio": n % 2}} for n in range(4)])
    with pytest.warns(UserWarning, match="'json.ration' is missing in all of 4") as caught:
        assert batches(cs.Loader(ds, 2, bucket_by="json.ration")) == [[0, 1], [2, 3]]
    assert len(caught) == 1


def test_drop_last_leaves_out_the_step_that_would_need_a_pad():
    loaders = cluster(numbers()[:10], 2, cost=[1] * 10, max_cost=2, drop_last=True)
    assert [batches(loader) for loader in loaders] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_a_sample_over_the_budget_comes_alone_with_one_warning():
    loader = cs.Loader(numbers()[:4], cost=[1, 50, 1, 60], max_cost=10)
    with pytest.warns(UserWarning, match="over max_cost=10") as caught:
        assert batches(loader) == batches(loader) == [[0, 2], [1], [3]]
    assert len(caught) == 1


def test_an_epoch_that_is_longer_than_len_said_is_warned_of():
    loader = cs.Loader(numbers()[:20], cost=[1] * 10 + [5] * 10, max_cost=10, epoch_size=10)
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="5 batches where len"):
        loader.sampler.set_epoch(1)
    assert len(loader) == len(batches(loader)) == 5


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
    state = cs.Loader(numbers()[:9], **options).state_dict()
    with pytest.raises(cs.UsageError, match=f"{name} is "):
        cs.Loader(numbers()[:9], **options | change).load_state_dict(state)
