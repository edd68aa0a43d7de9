"""The local reader, in each of its forms, agrees with the plans after any edits and any damage."""

import importlib.util
import io
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.compiled import load
from chunkstore.format.manifest import KEY_FIELD
from chunkstore.read import compiled, local, snapshot
from chunkstore.read.gathering import gather
from tests.support import build, exact


def npy_file(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


FIELDS = {
    "bin": lambda chance: chance.randbytes(chance.choice([0, 1, 30, 700, 4096, 5000])),
    "text": lambda chance: "é" * chance.randrange(5),
    "n": lambda chance: chance.randrange(-9, 9),
    "vector": lambda chance: np.full(3, chance.random(), np.float32),
    "ragged": lambda chance: np.ones((chance.randrange(3), 2), np.int16),
    "doc": lambda chance: {"k": [chance.random()]},
    "npy": lambda chance: npy_file(np.full((2, 2), chance.randrange(9), chance.choice(["i4"] * 30 + ["f4"]))),
}


@pytest.fixture(params=["plain", "compiled"])
def form(request, monkeypatch):
    reader = local.LocalReader
    if request.param == "compiled":
        if compiled.FORM != compiled.COMPILED:
            pytest.skip(f"the reader is {compiled.FORM}")
        reader = compiled.LocalReader
    monkeypatch.setattr(snapshot, "LocalReader", reader)


def planned(ds):
    """Every sample, read by the plans alone."""
    version = selection_of(ds).snapshot
    fields = (KEY_FIELD, *version.manifest.schema)
    columns = version.run(version.read_columns, np.arange(len(ds)), fields, False)
    return [
        {field.name: value for field, value in zip(fields, values, strict=True) if value is not None}
        for values in zip(*columns, strict=True)
    ]


def routes(samples, order):
    """Pairs of a way to read a dataset, and what it must give."""
    picked = [samples[n] for n in order]
    keys = [sample["__key__"] for sample in picked]
    yield (lambda ds: [ds[n] for n in order]), picked
    yield (lambda ds: [ds[key] for key in keys]), picked
    yield (lambda ds: ds.take(order)), picked
    yield (lambda ds: ds.take([*keys, "nobody"], missing="none")), [*picked, None]
    yield (lambda ds: [ds.index_of(key) for key in keys]), order
    yield list, samples
    yield (lambda ds: list(ds.subset(order))), picked
    yield (lambda ds: list(ds[::-2])), samples[::-2]
    yield (lambda ds: [sample for batch in cs.Loader(ds, 3) for sample in batch]), samples
    for name in sorted({name for sample in samples for name in sample}):
        yield (lambda ds, name=name: ds.field(name).values(order)), [sample.get(name) for sample in picked]
        having = [n for n in order if name in samples[n]]
        if name in ("n", "vector") and having:
            yield (
                (lambda ds, name=name, at=having: ds.field(name)[at]),
                np.array([samples[n][name] for n in having]),
            )


def edit(folder, model, kind, chance):
    """Make one change to the dataset, and the same to `model`, its samples by id."""
    if kind == "compact":
        cs.compact(folder)
        return
    chosen = chance.sample(list(model), min(len(model), chance.choice([1, 2, 9])))
    with cs.edit(folder) as writer:
        if kind == "append":
            # Some of these ids were deleted before.
            free = [key for key in map(str, range(len(model) + 30)) if key not in model]
            for key in free[: chance.choice([1, 4, 25])]:
                values = {name: make(chance) for name, make in FIELDS.items() if chance.random() < 0.97}
                model[key] = {"__key__": key, **values}
                writer.append(model[key])
        for key in chosen if kind == "delete" else ():
            writer.delete(key)
            del model[key]
        name = chance.choice(list(FIELDS))
        for key in chosen if kind == "update" else ():
            model[key][name] = FIELDS[name](chance)
            writer.update(key, {name: model[key][name]})
        for key in chosen if kind == "remove" else ():
            if model[key].pop(name, None) is not None:
                writer.update(key, {name: None})


def make_dataset(folder, kinds, chance, **options):
    model = {}
    with cs.create(folder, **options):
        pass
    for kind in ("append", *kinds):
        edit(folder, model, kind, chance)
    return list(model.values())


edits = st.lists(st.sampled_from(["append", "append", "delete", "update", "remove", "compact"]), max_size=7)
layouts = st.sampled_from([{}, {"chunk_size": 4096}, {"chunk_size": 5000}, {"compression": "zstd"}])


def check_every_route(kinds, layout, seed):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        samples = make_dataset(folder, kinds, chance, **layout)
        assert exact(planned(cs.open(folder))) == exact(samples)
        order = chance.sample(range(len(samples)), len(samples))
        shared = cs.open(folder)
        for read, expected in routes(samples, order):
            # A first touch, a value that is known to be sound, and one that is not mapped take other paths.
            for ds in (cs.open(folder), shared, cs.open(folder, memory_map=False)):
                assert exact(read(ds)) == exact(expected)
        if "npy" in shared.fields:
            version, field = selection_of(shared).snapshot, selection_of(shared).stored_field("npy")
            for part in (order[:2], order):
                stacked = version.run(gather, version, np.array(part, np.int64), field)
                if stacked is not None:
                    assert exact(shared.decode().field("npy")[part]) == exact(stacked)


@settings(max_examples=8)
@given(edits, layouts, st.integers(0, 1000))
def test_every_route_agrees_with_the_plans(form, kinds, layout, seed):
    check_every_route(kinds, layout, seed)


@pytest.mark.slow
@settings(max_examples=15)
@given(edits, layouts, st.integers(0, 1000))
def test_every_route_agrees_when_every_limit_is_tiny(form, tiny_thresholds, kinds, layout, seed):
    check_every_route(kinds, layout, seed)


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited")
    kinds = ["append", "append", "append", "update", "delete", "append", "remove", "update"]
    return folder, make_dataset(folder, kinds, random.Random(3), chunk_size=8192)


@settings(max_examples=25)
@given(st.sampled_from(["flip", "cut", "remove"]), st.integers(0, 10_000))
def test_damage_gives_the_right_value_or_an_error(form, edited, harm, seed):
    folder, samples = edited
    chance = random.Random(seed)
    path = chance.choice(sorted(p for p in folder.rglob("*") if p.is_file() and p.parent.name != "versions"))
    sound = path.read_bytes()
    at = chance.randrange(len(sound))
    path.unlink()
    if harm == "flip":
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
    elif harm == "cut":
        path.write_bytes(sound[:at])
    try:
        ds = cs.open(folder)
        for read, expected in routes(samples, chance.sample(range(len(samples)), len(samples))):
            with suppress(cs.CorruptionError):
                assert exact(read(ds)) == exact(expected)
        for position, sample in enumerate(samples):
            with suppress(cs.CorruptionError):
                assert exact(ds[position]) == exact(sample)
    finally:
        path.unlink(missing_ok=True)
        path.write_bytes(sound)


@pytest.mark.parametrize("size", [10, 5000, 600_000])
def test_a_flipped_byte_spoils_only_its_block_however_often_it_is_read(form, tmp_path, size):
    values = [random.Random(n).randbytes(size) for n in range(2000 if size == 10 else 4)]
    ds = build(tmp_path, [{"x": value} for value in values])
    place = ds.field("x").locate(-1)
    with open(tmp_path / place.chunk_names[-1], "r+b") as file:
        file.seek(place.end_byte - 1)
        file.write(bytes([values[-1][-1] ^ 1]))
    ds = cs.open(tmp_path)
    for _ in range(3):
        assert [ds[n]["x"] for n in range(len(values) // 2)] == values[: len(values) // 2]
        for read in (lambda: ds[-1], lambda: ds.take([-1]), lambda: list(ds), lambda: ds.field("x")[-1]):
            with pytest.raises(cs.CorruptionError, match="fails its checksum"):
                read()
    assert next(iter(ds))["x"] == values[0]


def test_a_gather_follows_a_change_of_layout(form, tmp_path):
    with cs.create(tmp_path) as writer:
        for shape in ((2, 3), (3, 2)):
            writer.extend({"x": np.arange(30_000).reshape(5000, *shape), "n": range(5000)})
            writer.commit()
    ds = cs.open(tmp_path)
    field = ds.field("x")
    assert exact(field[[4999, 1]]) == exact(np.arange(30_000).reshape(5000, 2, 3)[[4999, 1]])
    assert exact(field[[9999, 5001]]) == exact(np.arange(30_000).reshape(5000, 3, 2)[[4999, 1]])
    with pytest.raises(cs.SchemaError, match="Cannot stack"):
        field[[1, 5001]]
    assert ds.field("n")[3:].tolist() == [*range(3, 5000), *range(5000)]


@pytest.mark.parametrize("path", ["read/local.py", "gone.py"])
def test_a_build_of_other_sources_is_passed_over(monkeypatch, path):
    if importlib.util.find_spec("chunkstore.read._local") is None:
        pytest.skip("the reader is not compiled")
    built = importlib.import_module("chunkstore.read._local")
    package = Path(cs.__file__).parent
    sources = {path.relative_to(package).as_posix() for path in package.rglob("*.p[xy][dx]")}
    assert sources | {"read/local.py"} == built.SOURCES.keys()
    monkeypatch.delenv("CHUNKSTORE_PURE_PYTHON", raising=False)
    monkeypatch.setattr(built, "SOURCES", {path: 0})
    assert load(built.__name__) == (None, f"not compiled, since {path} has changed; run tools/compile")
