"""Runs that go on after their data or their mix has changed, and what they tell of their steps."""

import json
import random
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.loading import grouping, interleave, stocks
from tests.support import NOW


class Corpus:
    """A dataset that is edited at random. Each token is its document's number and its own place there."""

    def __init__(self, name, rng, count):
        self.name, self.rng, self.store = name, rng, cs.MemoryStorage()
        self.lengths, self.hidden, self.added = {}, set(), 0
        cs.create(self.store).commit()
        self.append(count)

    def append(self, count):
        with cs.edit(self.store) as writer:
            for number in range(self.added, self.added + count):
                length = self.lengths[number] = self.rng.randint(1, 9)
                tokens = np.arange(length, dtype="u4") + 10 * number + 10
                writer.append(
                    {"__key__": f"{self.name}{number}", "n": number, "b": number % 3, "tokens": tokens}
                )
        self.added += count

    def delete(self, numbers):
        with cs.edit(self.store) as writer:
            for number in numbers:
                del self.lengths[number]
                writer.delete(f"{self.name}{number}")

    def edit(self, hides=False):
        rng = self.rng
        if rng.random() < 0.6:
            self.delete(rng.sample(sorted(self.lengths), rng.randint(0, len(self.lengths) // 4)))
        if rng.random() < 0.6:
            self.append(rng.randint(1, 12))
        if rng.random() < 0.3:
            with cs.edit(self.store) as writer:
                writer.update(0, {"b": rng.randrange(3)})
        if hides:
            self.hidden = set(rng.sample(sorted(self.lengths), len(self.lengths) // 4))
        if rng.random() < 0.3:
            cs.compact(self.store)
        if rng.random() < 0.5:
            cs.gc(self.store, older_than=NOW)

    def open(self, packing=None):
        ds = cs.open(self.store)
        if self.hidden:
            ds = ds.subset([f"{self.name}{n}" for n in self.lengths if n not in self.hidden])
        return cs.pack(ds, "tokens", 12, **packing) if packing else ds

    def things(self, packing):
        """What a pass must give: samples, or tokens."""
        shown = {n: length for n, length in self.lengths.items() if n not in self.hidden}
        return (
            {10 * n + 10 + at for n, length in shown.items() for at in range(length)}
            if packing
            else set(shown)
        )


def things_in(sample):
    return (
        [token for token in sample["input_ids"].tolist() if token] if "input_ids" in sample else [sample["n"]]
    )


def keys_in(sample, name):
    if "input_ids" not in sample:
        return [sample["__key__"]]
    return [f"{name}{n}" for n in dict.fromkeys(token // 10 - 1 for token in things_in(sample))]


def run_steps(data, state, ranks, steps, **options):
    """The real samples of each step, in rank order; the loader of rank 0; and its state."""
    loaders = [cs.Loader(data, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    together = zip(*(islice(loader, steps) for loader in loaders), strict=True)
    found = [[sample for sample in chain(*step) if "__pad__" not in sample] for step in together]
    state = loaders[0].state_dict()
    assert all(loader.state_dict() == state for loader in loaders)
    return found, loaders[0], state


def in_order(steps, start, ranks):
    """The samples of steps of one size, by their positions. A pass may end within a step."""
    for step in steps:
        positions = sorted(range(start, start + len(step)), key=lambda position: position % ranks)
        yield from (sample for _, sample in sorted(zip(positions, step, strict=True)))
        start += len(step)


def random_run(seed, monkeypatch):
    rng = random.Random(seed)
    kind = ("dataset", "view", "mix", "weighted")[seed % 4]
    packing = rng.choice([None, None, {"whole": rng.random() < 0.5, "seed": rng.choice([None, 3])}])
    options = {"shuffle": rng.choice([False, True, True, "blocks"]), "seed": seed, "allow_changes": True}
    if not packing and kind != "weighted" and rng.random() < 0.4:
        monkeypatch.setattr(grouping, "WINDOW", 11)
        options |= rng.choice([{"bucket_by": "b"}, {"cost": "tokens", "max_cost": 20}])
    is_listed = (kind == "view" and not packing) or rng.random() < 0.6
    if not is_listed:
        monkeypatch.setattr(stocks, "MAX_LISTED_BYTES", 0)
        monkeypatch.setattr(stocks, "_SURELY_LISTED_RUNS", -1)
        monkeypatch.setattr(stocks, "listed", lambda runs: runs.to_bytes() if len(runs.starts) < 2 else None)
    corpora = {name: Corpus(name, rng, rng.randint(10, 60)) for name in ("abc" if seed % 4 > 1 else "a")}
    given = {name: set() for name in corpora}
    state, epoch, told = None, 0, []
    for _ in range(7):
        for corpus in rng.sample(list(corpora.values()), rng.randint(0, len(corpora))):
            corpus.edit(hides=kind == "view")
        names = rng.sample(
            list(corpora), rng.randint(1, len(corpora)) if kind == "weighted" else len(corpora)
        )
        data = {name: corpora[name].open(packing) for name in names}
        if kind == "weighted":
            data = cs.mix(data, [rng.randint(1, 4) for _ in names], epoch_size=rng.randint(200, 300))
        else:
            data = cs.mix(data) if kind == "mix" else data["a"]
        size = {"batch_size": rng.randint(1, 4)}
        ranks, start = rng.randint(1, 3), state["position"] if state else 0
        steps, loader, state = run_steps(data, state, ranks, rng.randint(0, 8), **size, **options)
        for sample in in_order(steps, start, ranks) if kind == "weighted" else chain(*steps):
            name = sample.get("__source__", "a")
            things, due = things_in(sample), corpora[name].things(packing)
            if kind == "weighted" and due <= given[name]:
                given[name] = set()
            assert things
            assert set(things) <= due - given[name]
            given[name].update(things)
        told += [[key for s in step for key in keys_in(s, s.get("__source__", "a"))] for step in steps]
        check_recall(loader, epoch, told, len(steps), corpora, names)
        if loader.epoch > epoch:
            assert kind == "weighted" or all(corpora[name].things(packing) <= given[name] for name in names)
            if kind == "weighted":
                return
            epoch, told, given = loader.epoch, [], {name: set() for name in corpora}


def check_recall(loader, epoch, told, latest, corpora, names):
    live = {f"{name}{n}" for name in names for n in corpora[name].lengths}
    for step, keys in enumerate(told):
        try:
            found = loader.keys_at(step, epoch=epoch)
        except cs.UsageError as error:
            # Batches by cost are not known from before a change, nor a sample set that no state can list.
            assert step < len(told) - latest or "before its data changed" in str(error)
            assert "by cost" in repr(loader) or not stocks.MAX_LISTED_BYTES
            return
        assert [key for key in found if key in live] == [key for key in keys if key in live]
        assert set(found) <= {*keys, None}
    for key in [key for key in chain(*told) if key in live][:1]:
        steps = [step for step in loader.steps_of(key, epoch=epoch) if step < len(told)]
        assert steps == [step for step, keys in enumerate(told) if key in keys]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 80))]
)
def test_nothing_repeats_nothing_is_missed_and_nothing_deleted_is_given(seed, monkeypatch):
    random_run(seed, monkeypatch)


def numbered(count, store=None):
    with cs.create(store := store or cs.MemoryStorage()) as writer:
        writer.extend({"n": np.arange(count)})
    return store


def delete(store, positions):
    keys = list(cs.open(store).subset(positions).keys())
    with cs.edit(store) as writer:
        writer.delete(keys)


def given(loader, steps=None):
    return [int(sample["n"]) for batch in islice(loader, steps) for sample in batch]


def resumed(data, state, size=10, **options):
    loader = cs.Loader(data, size, **{"shuffle": True, "allow_changes": True} | options)
    loader.load_state_dict(state)
    return loader


def test_the_orders_after_a_change_are_pinned():
    store = numbered(2000)
    given(loader := cs.Loader(cs.open(store), 10, shuffle=True), 100)
    delete(store, range(0, 2000, 3))
    with cs.edit(store) as writer:
        writer.extend({"n": np.arange(2000, 2500)})
    ds = cs.open(store)
    assert given(resumed(ds, loader.state_dict()), 1) == [
        2099,
        857,
        2322,
        1643,
        1244,
        1051,
        1375,
        2037,
        1598,
        193,
    ]
    mixed = cs.mix({"old": ds, "new": cs.open(numbered(7))}, [3, 1])
    assert given(resumed(mixed, loader.state_dict()), 1) == [
        2099,
        6,
        857,
        2322,
        1643,
        1244,
        1051,
        0,
        1375,
        2037,
    ]


def test_a_state_loads_on_the_same_samples_of_another_version_with_no_option():
    store = numbered(50)
    delete(store, [3, 40])
    loader = cs.Loader(cs.open(store)[::2], 4, shuffle=True)
    done, state, rest = given(loader, 2), loader.state_dict(), given(loader)[8:]
    cs.derive(cs.open(store), lambda samples: [1.0] * len(samples), into="score")
    delete(store, [47])
    cs.compact(store)
    cs.gc(store, older_than=NOW)
    assert given(resumed(cs.open(store)[::2], state, 4, allow_changes=False)) == rest
    assert len(done + rest) == 24


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_state_stays_small_and_needs_no_old_version_whatever_was_deleted(shuffle):
    rng, store = np.random.default_rng(0), numbered(60_000)
    delete(store, np.flatnonzero(rng.random(60_000) < 0.4))
    loader = cs.Loader(cs.open(store), 1000, shuffle=shuffle, allow_changes=shuffle == "blocks")
    done = given(loader, 20)
    delete(store, np.flatnonzero(rng.random(len(cs.open(store))) < 0.3))
    cs.gc(store, older_than=NOW)
    loader = resumed(cs.open(store), loader.state_dict(), 1000, shuffle=shuffle)
    assert len(json.dumps(loader.state_dict())) < 2000
    assert sorted(given(loader)) == sorted(set(cs.open(store).field("n")[:].tolist()) - set(done))


@pytest.mark.parametrize("packed", [False, True])
def test_a_scattered_view_loses_samples_exactly_or_is_refused(packed):
    rng, count = np.random.default_rng(0), 40_000
    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend({"n": np.arange(count), "tokens": np.arange(1, 2 * count + 1).reshape(-1, 2)})
    shown = rng.random(count) < 0.5

    def view(shown):
        ds = cs.open(store)
        ds = ds.subset(np.flatnonzero(shown[ds.field("n")[:]]))
        return cs.pack(ds, "tokens", 64, whole=True) if packed else ds

    def numbers(loader, steps=None):
        things = [n for batch in islice(loader, steps) for sample in batch for n in things_in(sample)]
        return [n // 2 for n in things if n % 2] if packed else things

    size = 30 if packed else 1000
    done = numbers(loader := cs.Loader(view(shown), size, shuffle=True), 17)
    state, first = loader.state_dict(), loader.keys_at(0)
    assert len(json.dumps(state)) < 20_000
    taken = rng.choice(np.flatnonzero(shown), 450, replace=False)
    delete(store, taken[:100])
    cs.gc(store, older_than=NOW)
    shown[taken] = False
    loader = resumed(view(shown), state, size)
    assert sorted(numbers(loader)) == sorted(set(np.flatnonzero(shown)) - set(done))
    assert all(now in (then, None) for now, then in zip(loader.keys_at(0, epoch=0), first, strict=True))
    shown[np.setdiff1d(np.flatnonzero(~shown), taken)[50:70]] = True
    if packed:
        rest = numbers(resumed(view(shown), state, size))
        assert sorted(rest) == sorted(set(np.flatnonzero(shown)) - set(done))
    else:
        with pytest.raises(cs.UsageError, match="gained samples that the dataset had before, such as"):
            resumed(view(shown), state, size)
    with pytest.raises(cs.UsageError, match="about 500 places"):
        resumed(view(shown & (rng.random(count) < 0.8)), state, size)


def test_a_mix_in_blocks_keeps_ranks_to_their_lanes_and_can_change_within_a_round(monkeypatch):
    monkeypatch.setattr(interleave, "_LANES", 24)
    ds = cs.open(numbered(3000))
    sources = {"a": ds[:1000], "b": ds[1000:]}
    slots = interleave.spread_in_lanes(np.arange(3000), [1000, 2000], 5)
    assert sorted(slots) == list(range(3000))
    assert np.mean((slots - 1000 * (slots >= 1000) - np.arange(3000)) % 24 == 0) > 0.99
    for steps in (1, 50, 280, 299):
        done = given(loader := cs.Loader(cs.mix(sources), 10, shuffle="blocks"), steps)
        rest = given(resumed(cs.mix(sources | {"a": ds[:900]}), loader.state_dict(), shuffle="blocks"))
        assert sorted(rest) == sorted({*range(900), *range(1000, 3000)} - set(done))


def test_a_changed_mix_has_its_new_shares_and_each_source_goes_on_across_epochs():
    ds = cs.open(numbered(1000))
    sources = {"web": ds[:900], "code": ds[900:]}
    loader = cs.Loader(cs.mix({"web": ds[:900]}, [1], epoch_size=300), 10, shuffle=True)
    before = given(loader, 10)
    loader = resumed(cs.mix(sources, [3, 1], epoch_size=200), loader.state_dict())
    epochs = [given(loader) for _ in range(5)]
    assert [sum(n >= 900 for n in epoch) for epoch in epochs] == [25, 50, 50, 50, 50]
    assert max(Counter(n for n in chain(before, *epochs) if n < 900).values()) == 1
    assert sorted([n for n in chain(*epochs) if n >= 900][:100]) == list(range(900, 1000))
    assert loader.keys_at(0, epoch=0) == [ds[n]["__key__"] for n in before[:10]]


def test_a_state_of_many_changes_stays_small_and_says_what_it_has_forgotten():
    sources, state = {"a": cs.open(numbered(300)), "b": cs.open(numbered(300))}, None
    for change in range(70):
        steps = run_steps(cs.mix(sources, [1, 1 + change % 2]), state, 1, 1, batch_size=2, allow_changes=True)
        _, loader, state = steps
    assert len(json.dumps(state)) < 4000
    assert len(loader.keys_at(30)) == 2
    with pytest.raises(cs.UsageError, match="before its data changed"):
        loader.keys_at(0)


def test_a_refusal_says_what_differs_and_whether_allow_changes_would_do():
    store = numbered(30)
    old = cs.open(store)
    delete(store, [4])
    new = cs.open(store)

    def refusal(before, after, **options):
        given(loader := cs.Loader(before, 3, shuffle=True, weights=options.get("weights")), 2)
        with pytest.raises(cs.UsageError) as caught:
            resumed(after, loader.state_dict(), 3, **options)
        return str(caught.value)

    said = refusal(old, new, allow_changes=False)
    assert all(words in said for words in ("30 samples", "29 here", "pass allow_changes=True", "version=1"))
    assert "pass allow_changes=True" in refusal(old, cs.mix([old], [1], epoch_size=9), allow_changes=False)
    for words, said in {
        "seed is 0": refusal(old, new, seed=1),
        "another dataset": refusal(old, cs.open(numbered(30))),
        "more than once": refusal(old, new.subset([1, 1])),
        "between epochs": refusal(old, new, weights="n"),
        "another name": refusal(cs.mix({"a": old}), cs.mix({"a": cs.open(numbered(30))})),
        "Name the sources": refusal(cs.mix([old[:9], old[9:]]), cs.mix([old[9:]])),
    }.items():
        assert words in said
        assert "would not do" in said


def test_packed_rows_are_refused_where_the_old_ones_cannot_be_known(monkeypatch):
    corpus = Corpus("a", random.Random(0), 900)
    list(islice(loader := cs.Loader(corpus.open({"seed": 0}), 4, shuffle=True), 5))
    corpus.delete(range(400))
    in_time = resumed(corpus.open({"seed": 0}), loader.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(stocks, "_MAX_LOST_BYTES", 0)
        forgetful = resumed(corpus.open({"seed": 0}), loader.state_dict())
    states = in_time.state_dict(), forgetful.state_dict()
    rest = [list(map(things_in, batch)) for batch in forgetful]
    second = [list(map(things_in, batch)) for batch in islice(forgetful, 2)]
    cs.gc(corpus.store, older_than=NOW)
    assert [list(map(things_in, batch)) for batch in resumed(corpus.open({"seed": 0}), states[0])] == rest
    with pytest.raises(cs.UsageError, match="changed earlier in this pass"):
        resumed(corpus.open({"seed": 0}), states[1])
    second += [
        list(map(things_in, batch)) for batch in resumed(corpus.open({"seed": 0}), forgetful.state_dict())
    ]
    assert sorted(chain(*chain(*second))) == sorted(corpus.things(packing=True))
    with pytest.raises(cs.UsageError, match=r"only version 2 .* lengths of so many deleted"):
        resumed(corpus.open({"seed": 0}), loader.state_dict())
    list(islice(loader := cs.Loader(corpus.open({"seed": 0}), 4, shuffle=True), 5))
    with cs.edit(corpus.store) as writer:
        writer.update(0, {"tokens": np.ones(20, "u4")})
    with pytest.raises(cs.UsageError, match="other lengths"):
        resumed(corpus.open({"seed": 0}), loader.state_dict())


def test_steps_of_and_keys_at_name_what_they_do_not_know():
    loader = cs.Loader(cs.open(numbered(10)), 4, drop_last=True)
    (first, *_, last) = loader.dataset.keys()
    assert (loader.steps_of(first, epoch=7), loader.steps_of(last)) == ([0], [])
    with pytest.raises(cs.UsageError, match="no step 2"):
        loader.keys_at(2)
    with pytest.raises(cs.UnknownKeyError, match="'nobody'"):
        loader.steps_of("nobody")


@pytest.mark.parametrize("damage", [{"run": "AAAA"}, {"run": None}, {"position": 99}, {"format": 3}])
def test_a_damaged_state_is_refused(damage):
    loader = cs.Loader(cs.open(numbered(10)), 4)
    with pytest.raises(cs.UsageError, match="The state"):
        loader.load_state_dict(loader.state_dict() | damage)
