"""Two writers' jobs overlap at random. The result is that of some serial order of those that got through."""

import random

import pytest

import chunkstore as cs
from tests.support import Watched, build, copy_of

NAMES = ("a", "b", "c")
REFUSALS = (cs.ConflictError, cs.UnknownKeyError, cs.SchemaError)
"""The last two are what a job gets on its own too, for a field or an id that is missing or taken."""

# Each job is a pair: what it does to a store, and what it does to a dict of samples by id.


def derive(rng, number):
    source = rng.choice(NAMES)
    into = rng.choice([name for name in NAMES if name != source])

    def function(samples):
        return [sample[source] + 10 if source in sample else None for sample in samples]

    def model(samples):
        for sample in samples.values():
            if source in sample:
                sample.setdefault(into, sample[source] + 10)

    return lambda url: cs.derive(cs.open(url).select(source), function, into=into), model


def join(rng, number):
    on, target = rng.sample(NAMES, 2)
    table = {key: rng.randrange(4) for key in rng.sample(range(4), 2)}

    def model(samples):
        for sample in samples.values():
            if sample.get(on) in table:
                sample[target] = table[sample[on]]

    return editing(lambda w, url: w.join({on: list(table), target: list(table.values())}, on=on)), model


def rename(rng, number):
    first, second = rng.sample(NAMES, 2)

    def swap(writer, url):
        for old, new in ((first, "spare"), (second, first), ("spare", second)):
            writer.rename_field(old, new)

    def model(samples):
        names = {first: second, second: first}
        for key, sample in samples.items():
            samples[key] = {names.get(name, name): value for name, value in sample.items()}

    return editing(swap), model


def some_values(rng):
    return {name: rng.randrange(4) for name in rng.sample(NAMES, 2)}


def append(rng, number):
    key = f"new{number}"
    values = some_values(rng)

    def model(samples):
        samples[key] = dict(values)

    return editing(lambda writer, url: writer.append({"__key__": key} | values)), model


def copy(rng, number):
    key = f"copied{number}"
    values = some_values(rng)
    source = build(cs.MemoryStorage(), [{"__key__": key} | values])

    def model(samples):
        samples[key] = dict(values)

    return lambda url: cs.copy(source, url, append=True), model


def update(rng, number):
    key = f"k{rng.randrange(6)}"
    values = some_values(rng)
    return editing(lambda writer, url: writer.update(key, values)), lambda samples: samples[key].update(
        values
    )


def delete(rng, number):
    name = rng.choice(NAMES)
    value = rng.randrange(4)

    def job(writer, url):
        writer.delete(cs.open(url, version=writer.version).where(f"{name} = {value}").keys())

    def model(samples):
        for key in [key for key, sample in samples.items() if sample.get(name) == value]:
            del samples[key]

    return editing(job), model


def editing(work):
    def job(url):
        with cs.edit(url) as writer:
            work(writer, url)

    return job


def contents(url):
    return {sample.pop("__key__"): sample for sample in cs.open(url)}


def attempt(job, url):
    try:
        job(url)
    except REFUSALS:
        return False
    return True


def serial_result(before, models):
    """`None` if one of them cannot run in that order."""
    samples = {key: dict(sample) for key, sample in before.items()}
    try:
        for model in models:
            model(samples)
    except KeyError:
        return None
    return samples


def steps_of(job, store):
    """The steps at which another writer can get in: all up to the commit."""
    steps = []
    attempt(job, Watched(copy_of(store), lambda operation, name: steps.append((operation, name))))
    commits = [n for n, step in enumerate(steps) if step[0] == "create" and step[1].startswith("versions/")]
    return commits[0] + 1 if commits else len(steps)


def race(seed):
    """Returns how many of two overlapping jobs got through."""
    rng = random.Random(seed)
    store = cs.MemoryStorage()
    build(store, [{"__key__": f"k{n}"} | some_values(rng) for n in range(6)] + [dict.fromkeys(NAMES, 5)])
    before = contents(store)
    kinds = rng.choices([derive, join, rename, append, copy, update, delete], k=2)
    (first, first_model), (second, second_model) = (kind(rng, n) for n, kind in enumerate(kinds))
    steps = steps_of(first, store)
    turns = iter(range(rng.choice([steps - 1, rng.randrange(steps)]), -1, -1))
    done = {}

    def hook(operation, name):
        if next(turns, None) == 0:
            done[second_model] = attempt(second, store)

    done[first_model] = attempt(first, Watched(store, hook))
    models = [model for model, is_done in done.items() if is_done]
    results = [serial_result(before, order) for order in (models, models[::-1])]
    assert contents(store) in results, (seed, [kind.__name__ for kind in kinds])
    return len(models)


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 700), marks=pytest.mark.slow)])
def test_overlapping_jobs_end_as_in_some_serial_order(seeds):
    counts = list(map(race, seeds))
    assert counts.count(2) > counts.count(1) > 0
