"""What goes in comes out, as the same type."""

import io
import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import chunkstore as cs
from chunkstore.read import slicing
from chunkstore.write import thresholds
from tests.support import Watched, build, exact

dtypes = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()
dtypes |= arrays.floating_dtypes() | arrays.complex_number_dtypes()
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)
leaves = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
nested = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)
kinds = st.one_of(
    st.sampled_from(
        [st.binary(max_size=300), st.text(), st.booleans(), st.floats(), st.lists(nested, max_size=3)]
    ),
    st.just(st.integers(-(2**63), 2**63 - 1)),
    dtypes.map(lambda dtype: arrays.arrays(dtype, shapes)),
    dtypes.map(lambda dtype: arrays.arrays(dtype, (2, 3)).map(np.transpose)),
    dtypes.map(lambda dtype: arrays.arrays(dtype, ()).map(lambda array: array[()])),
)
columns = st.integers(1, 8).flatmap(
    lambda count: st.lists(
        kinds.flatmap(lambda kind: st.lists(st.none() | kind, min_size=count, max_size=count)),
        min_size=1,
        max_size=3,
    )
)


@settings(max_examples=150)
@given(
    columns, st.sampled_from([1, 7, 64, 4096]), st.sampled_from([None, "zstd"]), st.booleans(), st.booleans()
)
def test_any_values_and_chunk_size_come_back(columns, chunk_size, compression, remote, at_once):
    given = {"__key__": [str(n) for n in range(len(columns[0]))]} | {
        f"f{n}": c for n, c in enumerate(columns)
    }
    rows = [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]
    store = Watched(remote=remote)
    with cs.create(store, chunk_size=chunk_size, compression=compression) as writer:
        writer.extend(given) if at_once else list(map(writer.append, rows))
    ds = cs.open(store, cache_dir=None)
    wanted = exact([{name: value for name, value in row.items() if value is not None} for row in rows])
    assert exact(list(ds)) == exact([ds[key] for key in given["__key__"]]) == wanted
    for name, info in ds.fields.items():
        assert exact(ds.field(name).values()) == exact(given[name])
        assert info.length == sum(value is not None for value in given[name])
    assert all(i.size <= chunk_size for i in store.list("segments/") if i.name.count("/") == 3)
    assert cs.verify(store).ok


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("chunk_size", [4096 * 25, 99_999])
def test_values_of_mixed_sizes_straddle_blocks_pages_and_chunks(tmp_path, compression, chunk_size):
    chance = random.Random(0)
    sizes = chance.choices([0, 1, 100, 4096, 5000, 262_144, 600_000], [300, 300, 300, 20, 20, 1, 1], k=5000)
    values = [chance.randbytes(size // 2) + bytes(size - size // 2) for size in sizes]
    with cs.create(tmp_path, chunk_size=chunk_size, compression=compression) as writer:
        writer.extend({"v": values})
    order = chance.sample(range(5000), 5000)
    assert [s["v"] for s in cs.open(tmp_path)] == values
    assert [s["v"] for s in map(cs.open(tmp_path).__getitem__, order)] == [values[n] for n in order]
    assert cs.open(tmp_path).field("v")[order] == [values[n] for n in order]
    info = cs.open(tmp_path).fields["v"]
    assert info.nbytes == sum(sizes)
    assert info.stored_nbytes < 0.7 * info.nbytes if compression else info.stored_nbytes == info.nbytes


def test_unfinished_chunks_wait_on_disk_when_there_are_many(monkeypatch):
    monkeypatch.setattr(thresholds, "BUFFERED_BYTES", 5000)
    samples = [{"__key__": str(n)} | {f"f{k}": bytes([n, k]) * 200 for k in range(9)} for n in range(60)]
    assert list(build(cs.MemoryStorage(), samples, chunk_size=7000)) == samples


def test_bfloat16_torch_tensors_images_and_encoders():
    torch = pytest.importorskip("torch")

    picture = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    sample = {
        "b": np.array([1.5], ml_dtypes.bfloat16),
        "t": torch.ones(2, dtype=torch.bfloat16),
        "png": picture,
    }
    ds = build(
        cs.MemoryStorage(), [sample | {"z": {3, 1}}], encoders={"z": lambda value: bytes(sorted(value))}
    )
    found = ds.decode()[0]
    assert exact([found["b"], found["t"]]) == exact([sample["b"], np.ones(2, ml_dtypes.bfloat16)])
    assert (found["png"] == np.asarray(picture)).all()
    assert found["z"] == b"\1\3"
    assert ds.field("b")[:].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, 1.5), (1, "1"), (1, True), (1, 2**63), ("a", b"a"), (0.5, 2**53 + 1), ({}, (1, 2)), ([], [{1}]),
        (np.zeros(2, "f4"), np.full(2, 0.1)), (np.zeros(2, "u1"), np.array([-1])), (np.zeros(2), 1.0),
        (b"", 3), (np.zeros(1), np.array(["a"])), (np.zeros(1), np.ma.array([1.0])), (b"", object()),
    ],
)  # fmt: skip
def test_a_value_that_does_not_fit_is_refused_and_the_writer_goes_on(first, second):
    store = cs.MemoryStorage()
    with cs.create(store) as writer:
        writer.append({"__key__": "a", "f": first})
        with pytest.raises(cs.SchemaError, match=r"'f', which holds .* sample 'b'"):
            writer.append({"__key__": "b", "other": 1, "f": second})
        with pytest.raises(cs.SchemaError, match="sample 'c'"):
            writer.extend({"__key__": ["b", "c"], "other": [1, 2], "f": [first, second]})
        with pytest.raises(cs.SchemaError, match="sample 'a'"):
            writer.update("a", {"other": 1, "f": second})
        writer.append({"__key__": "b", "f": first})
    assert exact(list(cs.open(store))) == exact([{"__key__": key, "f": first} for key in "ab"])
    assert list(cs.open(store).fields) == ["f"]


def test_a_value_that_fits_exactly_is_converted():
    first = {"f": 0.5, "a": np.zeros(1, "f4"), "cls": b"1", "json": b"{}"}
    ds = build(
        cs.MemoryStorage(),
        [first, {"__key__": "k", "f": 2, "a": np.array([0.25]), "cls": 3, "json": {"a": 1}}],
    )
    assert exact(ds["k"]) == exact(
        {"__key__": "k", "f": 2.0, "a": np.array([0.25], "f4"), "cls": b"3", "json": b'{"a": 1}'}
    )


@pytest.mark.parametrize(
    "sample",
    [{"__key__": 3}, {"__key__": ""}, {"__key__": "\ud800"}, {"__key__": "\udcc3\udca9"},
     {"__key__": "a" * 70_000}, {"": 1}, {7: 1}, {"f" * 2000: 1}, {f"f{n}": 1 for n in range(1001)}, [1]],
)  # fmt: skip
def test_wrong_ids_and_names_are_refused(sample):
    with cs.create(store := cs.MemoryStorage()) as writer, pytest.raises(cs.SchemaError):
        writer.append(sample)
    assert (len(cs.open(store)), dict(cs.open(store).fields)) == (0, {})


def test_extend_takes_whole_arrays_and_copies_them():
    matrix, store = np.arange(200_000, dtype="f4").reshape(-1, 2), cs.MemoryStorage()
    wanted = matrix.copy()
    with cs.create(store) as writer:
        writer.extend({"emb": matrix, "n": np.arange(100_000, dtype="i4"), "t": np.array(["a"] * 100_000)})
        matrix[:] = 0
        with pytest.raises(cs.SchemaError, match="2 values for 3"):
            writer.extend({"n": [1, 2, 3], "t": ["a", "b"]})
    ds = cs.open(store)
    assert exact(ds.field("emb")[:]) == exact(wanted)
    assert exact([ds[5]["n"], ds[5]["t"]]) == exact([np.int32(5), "a"])
    assert len(set(ds.keys())) == 100_000


def test_a_field_stacks_or_says_why_not():
    samples = [{"__key__": str(n), "x": np.full((n, 3), n), "n": n, "s": str(n)} for n in (1, 2, 2, 4)]
    samples[2]["__key__"], samples[3]["n"] = "twin", None
    ds = build(cs.MemoryStorage(), samples)
    x, n = ds.field("x"), ds.field("n")
    assert (ds.fields["x"].min_shape, ds.fields["x"].max_shape, ds.fields["x"].dtype) == (
        (1, 3),
        (4, 3),
        "int64",
    )
    assert (x[["2", "twin"]].shape, x.shape("4"), x[:, 0, 1].tolist(), x[[]].shape) == (
        (2, 2, 3),
        (4, 3),
        [1, 2, 2, 4],
        (0, 1, 3),
    )
    assert (n[:3].tolist(), n[3], n.values(), ds.field("s")[1:3]) == (
        [1, 2, 2],
        None,
        [1, 2, 2, None],
        ["2", "2"],
    )
    assert n.present().tolist() == [True, True, True, False]
    for field in (x, n):
        with pytest.raises(cs.SchemaError, match=r"\.values"):
            field[:]


def test_locate_gives_the_stored_bytes(tmp_path):
    values = [np.arange(n, dtype="u1") for n in (30, 250, 20, 0)]
    field = build(tmp_path, [{"x": value} for value in values], chunk_size=100).field("x")
    for n, value in enumerate(values[:3]):
        place = field.locate(n)
        chunks = [(tmp_path / name).read_bytes() for name in place.chunk_names]
        chunks[-1] = chunks[-1][: place.end_byte]
        assert (b"".join(chunks)[place.start_byte :], place.shape) == (value.tobytes(), value.shape)
    assert (len(field.locate(1).chunk_names), field.locate(2).end_byte, field.locate(3).chunk_names) == (
        3,
        100,
        [],
    )


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


VOLUME = np.arange(4 * 5 * 6, dtype=">i2").reshape(4, 5, 6)
fancy = st.sampled_from(
    [([3, 0], slice(None), [1, -1]), (..., [2, 2]), (1, ..., [[0], [4]]), (VOLUME[..., 0] > 20,), ([],)]
)


@settings(max_examples=150)
@given(arrays.basic_indices(VOLUME.shape, allow_newaxis=True) | fancy, st.sampled_from([1, 20, 1 << 18]))
def test_a_part_of_an_array_is_what_numpy_gives(monkeypatch, index, block):
    monkeypatch.setattr(slicing, "MAX_BLOCK", block)
    index = (index if isinstance(index, tuple) else (index,)) or (...,)
    sample = {"x": VOLUME, "c.npy": npy(VOLUME), "f.npy": npy(np.asfortranarray(VOLUME))}
    ds = build(cs.MemoryStorage(), [sample]).decode()
    for name in sample:
        assert exact(ds.field(name)[(0, *index)]) == exact(VOLUME[index])
        assert ds.field(name).shape(0) == VOLUME.shape


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_slice_reads_only_what_it_touches(compression):
    volume, store = np.random.default_rng(0).integers(0, 255, (32, 1024, 1024), "u1"), Watched()
    build(store, [{"x": volume, "npy": npy(volume)}], compression=compression)
    for name in ("x", "npy"):
        field, store.bytes_read = cs.open(store).decode().field(name), 0
        assert (field[0, 10, 5:9] == volume[10, 5:9]).all()
        assert (field[0, ::16, 7, ::3] == volume[::16, 7, ::3]).all()
        assert store.bytes_read < volume.nbytes / 20
        with pytest.raises(IndexError):
            field[0, 32]


def test_npy_members_gather_whether_or_not_they_are_alike():
    alike = [np.full((2, 2), n, "f4") for n in range(3)]
    odd = [np.asfortranarray(np.arange(4, dtype="f4").reshape(2, 2)), np.ones((2, 2), "i4")]
    field = build(cs.MemoryStorage(), [{"npy": npy(a)} for a in alike + odd]).decode().field("npy")
    with pytest.raises(cs.SchemaError, match="int32"):
        field[[0, 4]]
    assert exact(field[[2, 0]]) == exact(np.stack([alike[2], alike[0]]))
    assert exact(field[[3, 1]]) == exact(np.stack([odd[0], alike[1]]))


def test_a_decoding_failure_names_the_id_and_the_field():
    ds = build(cs.MemoryStorage(), [{"__key__": "k", "json": b"{", "cls": b"7"}]).decode()
    for read in (lambda: ds[0], lambda: list(ds), lambda: ds.field("json")[0]):
        with pytest.raises(cs.DecodeError, match="field 'json' of sample 'k'"):
            read()
    assert ds.field("cls")[:].tolist() == [7]


def test_write_array_appends_after_the_last_value(tmp_path):
    images, labels = np.arange(24).reshape(4, 2, 3), np.arange(6, dtype="u1")
    cs.write_array(images[:3], "image", tmp_path, batched=True, chunk_size=10)
    cs.write_array(labels[:2], "label", tmp_path, batched=True)
    cs.write_array(labels[2:], "label", tmp_path, batched=True)
    cs.write_array(images[3], "image", tmp_path)
    assert exact([cs.read_array("image", tmp_path), cs.read_array("label", tmp_path)]) == exact(
        [images, labels]
    )
    ds = cs.open(tmp_path)
    assert (len(ds), ds[3]["label"], ds[3]["image"].tolist()) == (6, 3, images[3].tolist())


def test_a_pandas_column_with_gaps_keeps_its_integers():
    import pandas as pd

    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend(
            {"n": pd.Series([2**60 + 1, None], dtype="Int64"), "t": pd.Series([None, "a"], dtype="string")}
        )
    assert exact([cs.open(store).field(name).values() for name in "nt"]) == exact(
        [[2**60 + 1, None], [None, "a"]]
    )


@pytest.mark.parametrize("kind", [np.bool_, np.uint8, np.int64, np.uint64, np.float16, np.float64])
def test_a_list_of_numpy_numbers_is_stored_as_one_by_one(kind):
    values = [kind(1), kind(0)]
    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend({"x": values})
    assert exact(cs.open(store).field("x").values()) == exact(values)
