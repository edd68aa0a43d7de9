"""Every operation, against a plain model, at every version that is kept."""

import mmap
import tempfile
from copy import deepcopy
from itertools import count

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.commit import apply, paging
from chunkstore.write import key_merging
from chunkstore.write.folder_writer import ColumnWriter, FolderWriter
from chunkstore.write.pending import Pending
from tests.support import NOW, Shuffling, exact

MAKERS = {
    "b": lambda n: b"x" * (n % 5) + b"%d" % n * (n % 3),
    "c": lambda n: b"%d" % n * (1500 if n % 11 == 10 else 0 if n % 4 == 3 else 45 if n % 4 == 1 else 1),
    "n": lambda n: n,
    "a": lambda n: np.arange(n % 4),
}
numbers = st.integers(0, 1000)
names = st.sampled_from(list(MAKERS))
values = st.dictionaries(names, st.none() | numbers)
operations = st.one_of(
    st.tuples(st.just("append"), st.lists(values, min_size=1, max_size=6)),
    st.tuples(st.just("extend"), st.integers(1, 12), names),
    st.tuples(st.just("update"), numbers, values, st.booleans()),
    st.tuples(st.just("update_many"), st.lists(numbers, max_size=20), names),
    st.tuples(st.just("delete"), st.lists(numbers, max_size=5), st.booleans()),
    st.tuples(st.just("add_field"), names),
    st.tuples(st.just("drop_field"), names),
    st.tuples(st.just("swap_names")),
    st.tuples(st.just("attrs"), numbers),
)


def made(given):
    return {name: None if n is None else MAKERS[name](n) for name, n in given.items()}


class Machine(RuleBasedStateMachine):
    kind = None

    @initialize(compression=st.sampled_from([None, None, "zstd"]), first=st.sampled_from([0, 0, 3, 40]))
    def start(self, compression, first):
        self.keys, self.chunk_size = map(str, count()), 50
        if self.kind == "mapped":
            self.folder = tempfile.TemporaryDirectory()
            self.store, self.chunk_size = self.folder.name, mmap.PAGESIZE
        else:
            self.store = Shuffling(remote=self.kind == "remote")
        with cs.create(self.store, chunk_size=self.chunk_size, compression=compression) as writer:
            samples = [{"__key__": next(self.keys), "c": MAKERS["c"](n)} for n in range(first)]
            for sample in samples:
                writer.append(sample)
        assert (selection_of(self.open()).snapshot.why_unmapped is None) == (self.kind == "mapped")
        self.versions, self.views, self.checked = {1: (samples, {})}, {}, set()

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def open(self, **options):
        return cs.open(self.store, cache_dir=None, **options)

    @property
    def newest(self):
        return deepcopy(self.versions[max(self.versions)])

    @rule(steps=st.lists(operations, min_size=1, max_size=6))
    def edit(self, steps):
        samples, attrs = self.newest
        start, fields = list(samples), set(self.open().fields)

        def pick(numbers, by_id):
            pool = [(s["__key__"], s) for s in samples] if by_id else list(enumerate(start))
            pool = [(name, s) for name, s in pool if any(s is other for other in samples)]
            return [pool[n % len(pool)] for n in numbers if pool]

        def change(sample, new):
            fields.update(name for name, value in new.items() if value is not None)
            sample.update(new)
            for name in [name for name, value in new.items() if value is None]:
                del sample[name]
            return sample

        appended = False
        with cs.edit(self.store) as writer:
            for step in steps:
                match step:
                    case "append", given:
                        for sample in ({"__key__": next(self.keys)} | made(one) for one in given):
                            writer.append(sample)
                            samples.append(change({}, sample))
                        appended = True
                    case "extend", size, name:
                        keys, column = (
                            [next(self.keys) for _ in range(size)],
                            list(map(MAKERS[name], range(size))),
                        )
                        writer.extend({"__key__": keys, name: column})
                        samples += [
                            change({}, {"__key__": k, name: v}) for k, v in zip(keys, column, strict=True)
                        ]
                        appended = True
                    case "update", number, given, by_id:
                        new = {name: v for name, v in made(given).items() if v is not None or name in fields}
                        for name, sample in pick([number], by_id):
                            writer.update(name, new)
                            change(sample, new)
                    case "update_many", picks, name:
                        chosen = pick(picks, True)
                        column = [MAKERS[name](n) for n in range(len(chosen))]
                        writer.update_many([key for key, _ in chosen], {name: column})
                        for (_, sample), value in zip(chosen, column, strict=True):
                            change(sample, {name: value})
                    case "delete", picks, by_id:
                        chosen = pick(picks, by_id)
                        writer.delete([name for name, _ in chosen])
                        samples = [s for s in samples if not any(s is gone for _, gone in chosen)]
                    case "add_field", name if name not in fields and not appended:
                        writer.add_field(name, map(MAKERS[name], range(len(start))))
                        for n, sample in enumerate(start):
                            change(sample, {name: MAKERS[name](n)})
                    case "drop_field", name if name in fields:
                        writer.drop_field(name)
                        fields.remove(name)
                        for sample in samples:
                            sample.pop(name, None)
                    case ("swap_names",) if {"b", "c"} <= fields:
                        for old, new in (("b", "spare"), ("c", "b"), ("spare", "c")):
                            writer.rename_field(old, new)
                            for sample in samples:
                                if old in sample:
                                    sample[new] = sample.pop(old)
                    case "attrs", n:
                        writer.attrs["note"] = attrs["note"] = "x" * 7 * n
        if writer.version in self.versions:
            assert exact(self.versions[writer.version]) == exact((samples, attrs))
        self.versions[writer.version] = samples, attrs

    @rule(picks=st.lists(st.tuples(numbers, st.none() | numbers), min_size=3, max_size=5), name=names)
    def small_commits(self, picks, name):
        for number, value in picks:
            self.edit([("update", number, {name: value}, False)])

    @rule()
    def overwrite(self):
        with cs.create(self.store, overwrite=True, chunk_size=self.chunk_size) as writer:
            writer.append({"__key__": "fresh", "n": 1})
        self.versions[writer.version] = [{"__key__": "fresh", "n": 1}], {}

    @rule()
    def compact(self):
        self.versions[cs.compact(self.store).version] = self.newest
        assert not cs.compact(self.store).changed
        assert all(f.compression or f.stored_nbytes == f.nbytes for f in self.open().fields.values())

    @rule(number=numbers)
    def revert(self, number):
        old = sorted(self.versions)[number % len(self.versions)]
        self.versions[cs.revert(self.store, old)] = self.versions[old]

    @rule(name=st.sampled_from("vw"), step=st.integers(1, 3))
    def save_view(self, name, step):
        ds = self.open()
        ds.subset(range(0, len(ds), step)).save_view(name, overwrite=True)
        self.views[name] = ds.version, step

    @rule(keep=st.integers(1, 3))
    def gc(self, keep):
        newest, wanted = (
            self.newest,
            [v.version for v in cs.history(self.store) if v.operation != "gc"][-keep:],
        )
        planned = cs.gc(self.store, keep_versions=keep, older_than=NOW, dry_run=True)
        report = cs.gc(self.store, keep_versions=keep, older_than=NOW)
        assert (planned.expired_versions, planned.bytes_freed) == (
            report.expired_versions,
            report.bytes_freed,
        )
        self.versions[self.open().version] = newest
        for version in report.expired_versions:
            del self.versions[version]
            with pytest.raises(cs.DatasetNotFoundError, match="expired"):
                self.open(version=version)
        assert set(wanted) <= self.versions.keys()
        self.checked.clear()
        assert cs.verify(self.store).problems == []

    @rule(one=numbers, other=numbers, step=st.integers(1, 3))
    def compare(self, one, other, step):
        old, new = (sorted(self.versions)[n % len(self.versions)] for n in (one, other))
        before, after = ({s["__key__"]: s for s in self.versions[version][0]} for version in (old, new))
        old, new = self.open(version=old), self.open(version=new)
        changed = {
            name: [
                k for k in after if k in before and exact(before[k].get(name)) != exact(after[k].get(name))
            ]
            for name in new.fields
            if name in old.fields
        }
        assert cs.diff(old, new) == cs.Diff(
            added=[key for key in after if key not in before],
            removed=[key for key in before if key not in after],
            changed={name: keys for name, keys in changed.items() if keys},
            added_fields=[name for name in new.fields if name not in old.fields],
            dropped_fields=[name for name in old.fields if name not in new.fields],
        )
        kept = [after[key] for key in list(before)[::-step] if key in after]
        assert exact(list(old[::-step].at(new.version))) == exact(kept)
        cs.copy(old[::step], copy := cs.MemoryStorage(), workers=1)
        assert exact(list(cs.open(copy))) == exact(list(before.values())[::step])

    @invariant()
    def every_version_agrees(self):
        assert [info.version for info in cs.history(self.store)] == sorted(self.versions)
        for version in self.versions.keys() - self.checked:
            (samples, attrs), ds = self.versions[version], self.open(version=version)
            keys = [sample["__key__"] for sample in samples]
            assert (
                exact(list(ds))
                == exact([ds[n] for n in range(len(ds))])
                == exact(ds.take(keys))
                == exact(samples)
            )
            assert [key for key in map(str, range(40)) if key in ds] == [
                key for key in map(str, range(40)) if key in keys
            ]
            assert ds.attrs == attrs
            for name, info in ds.fields.items():
                sizes = ds.field(name).sizes()
                assert exact(ds.field(name).values()) == exact([sample.get(name) for sample in samples])
                assert (info.length, info.nbytes) == ((sizes >= 0).sum(), sizes[sizes >= 0].sum())
            assert cs.verify(self.store, version=version).problems == []
            self.checked.add(version)
        for name, (version, step) in self.views.items():
            assert exact(list(self.open(view=name))) == exact(self.versions[version][0][::step])


@pytest.mark.usefixtures("tiny_thresholds")
@pytest.mark.parametrize("examples", [10, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["mapped", "unmapped", "remote"])
def test_every_version_agrees_with_the_model(kind, examples):
    machine = type("Machine", (Machine,), {"kind": kind})
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=14))


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_thresholds")
@pytest.mark.parametrize("kind", ["mapped", "unmapped", "remote"])
def test_a_history_with_every_overflow_agrees_with_the_model(monkeypatch, kind):
    """Hypothesis draws on the source's constants, so which of these its histories reach varies."""
    reached = set()

    def watch(owner, name, counts=lambda result, *arguments: True):
        original = getattr(owner, name)

        def watching(*arguments):
            result = original(*arguments)
            if counts(result, *arguments):
                reached.add(name)
            return result

        monkeypatch.setattr(owner, name, watching)
        return name

    overflows = {
        watch(FolderWriter, "unspill"),
        watch(FolderWriter, "add_blob", lambda blob, *_: "blobs/" in blob.name),
        watch(ColumnWriter, "add_stream"),
        watch(Pending, "older_places", lambda places, *_: places),
        watch(
            Pending,
            "_end_overlays",
            lambda _, own: any(len(e.overlays) > 2 for e in own._stored_edits.values()),
        ),
        watch(key_merging, "_merge_round", lambda runs, *_: len(runs) > 1),
        watch(key_merging, "_plan_parts", lambda tasks, *_: len(tasks) > 1),
        watch(paging, "store_page"),
        watch(apply, "fold_overlays", lambda layers, *_: layers[0]),
    }
    machine = Machine()
    machine.kind = kind
    machine.start(None, 40)
    wide = [{"b": n, "c": n, "n": n, "a": n} for n in range(5, 11)]
    machine.edit([("append", wide), *[("extend", 12, "c")] * 4, ("update_many", range(40, 60), "b")])
    machine.edit([("update", 1, {"c": n}, False) for n in range(1, 11)] + [("attrs", 1000)])
    machine.edit([("update_many", range(0, 40, 2), "c")] * 4)
    machine.small_commits([(2, n) for n in range(1, 9)], "c")
    machine.edit([("delete", range(0, 90, 3), True)])
    machine.compact()
    machine.every_version_agrees()
    machine.gc(1)
    machine.every_version_agrees()
    machine.teardown()
    assert reached == overflows
