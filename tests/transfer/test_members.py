"""Tars as people have them: each gives the right samples, and restores byte for byte."""

import bz2
import gzip
import io
import lzma
import os
import subprocess
import tarfile
import warnings

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.ingest import unpacking
from chunkstore.tar import scanner
from tests.support import (
    files_at,
    make_samples,
    members_of,
    needs_gnu_tar,
    read_with_webdataset,
    run_python,
    tar_bytes,
)

COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstandard.compress,
}
FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
PUBLIC = [
    "webdataset/sample.tgz",
    "webdataset/compressed.tar",
    "webdataset/tendata.tar",
    "pytorch-data/256_ObjectCategories.tar",
]


@pytest.fixture
def load(tmp_path):
    """Import a tar's bytes, check that they restore, and return the samples."""

    def run(plain, compress=bytes, piped=False, restores=True, **options):
        (path := tmp_path / "shard.tar").write_bytes(compress(plain))
        store = cs.MemoryStorage()
        run.report = cs.import_tars(f"pipe:cat {path}" if piped else path, store, **options)
        if restores:
            cs.restore_tars(cs.open(store), tmp_path / "back", overwrite=True)
            assert (tmp_path / "back" / "shard.tar").read_bytes() == plain
        if compress is bytes and not piped:
            check_in_place(path, list(cs.open(store)), plain if restores else None, options)
        return list(cs.open(store))

    return run


def check_in_place(path, samples, restored, options):
    """Every tar of these tests is also indexed in place, with even its smallest values left in it."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(unpacking, "_LARGE_VALUE", 1)
        cs.import_tars(path, store := cs.MemoryStorage(), in_place=True, **options)
    ds = cs.open(store, source_root=path.parent)
    assert list(ds) == samples
    if restored is not None:
        (path.parent / "back" / path.name).unlink()
        cs.restore_tars(ds, path.parent / "back", overwrite=True)
        assert (path.parent / "back" / path.name).read_bytes() == restored


def sample(key, **fields):
    return {"__key__": key, **fields}


def with_sum(block, signed=False):
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(byte - 256 * (signed and byte > 127) for byte in block)
    return bytes(block)


@pytest.mark.parametrize("place", ["local", "tiny chunks", "s3"])
@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_shard_reads_as_in_webdataset_and_restores(request, testdata, tmp_path, name, place):
    url = request.getfixturevalue("s3_url") if place == "s3" else tmp_path / "data"
    wanted, data = read_with_webdataset([testdata / name]), (testdata / name).read_bytes()
    cs.import_tars(
        testdata / name, url, chunk_size=max(len(data) // 200, 20) if place == "tiny chunks" else None
    )
    ds = cs.open(url)
    assert list(ds) == ds.take([one["__key__"] for one in wanted]) == wanted
    assert read_with_webdataset(cs.export_tars(ds, tmp_path / "out-%d.tar", max_count=40).paths) == wanted
    (path,) = cs.restore_tars(ds, f"{url}-back").paths
    assert files_at(path).read_bytes(path) == (gzip.decompress(data) if name.endswith("gz") else data)
    assert len(list(ds.decode())) == len(wanted)


def test_a_shard_from_webdataset_s_own_writer(load, tmp_path):
    import webdataset

    with webdataset.TarWriter(str(tmp_path / "own.tar")) as writer:
        for one in make_samples(300):
            writer.write(one)
    assert load((tmp_path / "own.tar").read_bytes(), chunk_size=100) == make_samples(300)


@needs_gnu_tar
@pytest.mark.parametrize("format", ["v7", "ustar", "gnu", "oldgnu", "pax"])
def test_a_shard_from_gnu_tar(load, tmp_path, format):
    deep = "é" * 40 + "/" + "d" * 60 if format != "v7" else "é"
    (folder := tmp_path / "in" / deep).mkdir(parents=True)
    for name, data in members_of(make_samples(9)):
        (folder / name).write_bytes(data)
    subprocess.run(
        ["tar", f"--format={format}", "--sort=name", "-cf", "../gnu.tar", "."],
        cwd=tmp_path / "in",
        check=True,
    )
    found = load((tmp_path / "gnu.tar").read_bytes())
    assert found == read_with_webdataset([tmp_path / "gnu.tar"])
    assert found[0]["__key__"] == f"./{deep}/000000"


@needs_gnu_tar
@pytest.mark.parametrize(
    "flags", ["--format=gnu", *(f"--format=pax --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]
)
def test_sparse_members_are_expanded(load, tmp_path, flags):
    with (tmp_path / "a.bin").open("wb") as file:
        for n in range(7):
            file.seek(n * 100_000)
            file.write(b"data %d" % n)
        file.truncate(900_000)
    (tmp_path / "a.txt").write_text("after")
    subprocess.run(f"tar -S {flags} -cf sparse.tar a.bin a.txt", shell=True, cwd=tmp_path, check=True)
    assert (tmp_path / "sparse.tar").stat().st_size < 200_000
    assert load((tmp_path / "sparse.tar").read_bytes()) == [
        sample("a", bin=(tmp_path / "a.bin").read_bytes(), txt=b"after")
    ]


def test_old_header_sums_base_256_sizes_and_dirty_padding(load):
    data = bytearray(tar_bytes([("é.txt", b"1"), ("b.txt", b"22")]))
    data[:512] = with_sum(data[:512], signed=True)
    data[600] = 7
    data[1024 + 124 : 1024 + 136] = b"\x80" + (2).to_bytes(11, "big")
    data[1024:1536] = with_sum(data[1024:1536])
    assert load(bytes(data)) == [sample("é", txt=b"1"), sample("b", txt=b"22")]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_header_that_claims_a_huge_size_allocates_nothing(tmp_path, format):
    info = tarfile.TarInfo("a.bin")
    info.size = 1 << 50
    (tmp_path / "huge.tar").write_bytes(info.tobuf(format) + bytes(10240))
    code = """
import resource, sys, chunkstore
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
chunkstore.import_tars(sys.argv[1], "memory://a")"""
    assert "ShardError" in (error := run_python(code, tmp_path / "huge.tar").stderr.splitlines()[-1])
    assert "inside 'a.bin'" in error


def test_names_that_are_not_utf8_survive_a_round_trip(load, tmp_path):
    (found,) = load(tar_bytes([("caf\udce9.t\udcffxt", b"1")]))
    assert found == {"__key__": "caf\udce9", "t\udcffxt": b"1"}
    cs.export_tars([found], tmp_path / "again.tar")
    assert load((tmp_path / "again.tar").read_bytes()) == [found]


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_scattered_members_and_links_in_any_wrapping(load, compression, piped):
    members = [
        ("a.jpg", b"A"), ("d/b.jpg", b"B"), ("noext", b"N"), ("early.txt", tarfile.SYMTYPE, "late.txt"),
        ("a.cls", b""), ("d/b.cls", tarfile.LNKTYPE, "a.jpg"), ("d/c.jpg", tarfile.SYMTYPE, "../noext"),
        ("late.txt", b"L"), ("out.jpg", tarfile.SYMTYPE, "/outside.jpg"),
        ("loop.a", tarfile.SYMTYPE, "loop.a"), ("dev.bin", tarfile.CHRTYPE, ""),
    ]  # fmt: skip
    with pytest.raises(cs.ShardError, match=r"has a link, .* to something that is not in it"):
        load(tar_bytes(members), COMPRESSORS[compression], piped)
    with pytest.warns(UserWarning, match="has 2 links to what is not in it"):
        found = load(tar_bytes(members), COMPRESSORS[compression], piped, on_error="skip")
    assert found == [
        sample("a", jpg=b"A", cls=b""), sample("d/b", jpg=b"B", cls=b"A"), sample("early", txt=b"L"),
        sample("d/c", jpg=b"N"), sample("late", txt=b"L"),
    ]  # fmt: skip


def test_litter_is_counted_and_splits_no_sample(load):
    litter = [
        "._a.jpg",
        ".DS_Store",
        "__MACOSX/a.jpg",
        "d/__MACOSX/._b.jpg",
        "__meta__",
        "README",
        "a.__url__",
    ]
    members = [
        ("d.v1/a.JPG", b"1"),
        ("d.v1", tarfile.DIRTYPE, ""),
        *((name, b"x") for name in litter),
        ("d.v1/a.leaf.json", b"2"),
    ]
    assert load(tar_bytes(members)) == [{"__key__": "d.v1/a", "jpg": b"1", "leaf.json": b"2"}]
    assert load.report.skipped == 8


def test_a_repeated_id_follows_the_policy(load):
    data = tar_bytes([("a.x", b"1"), ("a.y", b"2"), ("a.x", b"3"), ("a.z", b"4")])
    assert load(data) == [sample("a", x=b"1", y=b"2"), sample("a", x=b"3", z=b"4")]
    assert load.report.duplicates == 1
    assert "1 samples have the id of an earlier one, such as 'a'" in load.report.notes[0]
    with pytest.raises(cs.SchemaError, match="'a'"):
        load(data, on_duplicate="error")
    assert load(tar_bytes([("a.x", b"1")]), on_duplicate="prefix") == [sample("shard.tar/a", x=b"1")]


def test_dots_in_ids_point_to_key_split(load):
    tracks = [(f"Track {n}.{n} (live).mp3", b"x") for n in range(300)]
    with pytest.raises(cs.SchemaError, match="key_split='last'"):
        load(tar_bytes(tracks))
    assert load(tar_bytes(tracks), key_split="last")[2] == sample("Track 2.2 (live)", mp3=b"x")
    unclear = tar_bytes([("utt_sp0.9.data", b"x")])
    with pytest.raises(cs.SchemaError, match=r"key_split='last'.*key_split='first'"):
        load(unclear)
    assert load(unclear, key_split="first") == [{"__key__": "utt_sp0", "9.data": b"x"}]
    with warnings.catch_warnings(action="error"):
        assert len(load(tar_bytes([(f"v{v}.{n}.jpg", b"x") for v in range(5) for n in range(150)]))) == 5


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_joined_tars_give_all_their_samples(load, compression):
    parts = [tar_bytes([("a.x", b"1")]), tar_bytes([]), tar_bytes([("b.x", b"2")])]
    joined = load(b"".join(parts), lambda _: b"".join(map(COMPRESSORS[compression], parts)))
    assert joined == [sample("a", x=b"1"), sample("b", x=b"2")]


def test_paths_that_climb_are_only_ids(load, tmp_path):
    assert [one["__key__"] for one in load(tar_bytes([("../x.jpg", b"1"), ("/abs/x.jpg", b"2")]))] == [
        "../x",
        "/abs/x",
    ]
    assert sorted(os.listdir(tmp_path)) == ["back", "shard.tar"]


GOOD = tar_bytes(members_of(make_samples(8)))
BAD = {
    "empty": (b"", "is empty"),
    "no members": (bytes(10240), "there are no members"),
    "no samples": (tar_bytes([("README", b"")]), "none of the 1 members"),
    "zip": (b"PK\x03\x04" + bytes(600), "zip file"),
    "html": (b"<!DOCTYPE html><title>404</title>", "HTML"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "header sum": (GOOD[:1536] + b"X" + GOOD[1537:], "damaged header at byte 1,536"),
    "no end": (GOOD[:1536], "ends at byte 1,536 with no end marker"),
    "gzip sum": (gzip.compress(GOOD)[:-8] + bytes(8), "bad checksum"),
    "long name": (tar_bytes([("n" * 70_000 + ".x", b"")], tarfile.GNU_FORMAT), "limit|more than"),
    "long field": (tar_bytes([("a." + "x" * 2000, b"")], tarfile.GNU_FORMAT), "field name"),
    **{
        f"cut {name}": (compress(GOOD)[:-3], "ends at byte")
        for name, compress in COMPRESSORS.items()
        if name != "plain"
    },
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_shard_is_refused_with_its_name_and_the_cause(tmp_path, name):
    (tmp_path / "bad.tar").write_bytes(BAD[name][0])
    with pytest.raises(cs.ShardError, match=rf"bad\.tar.*({BAD[name][1]})"):
        cs.import_tars(tmp_path / "bad.tar", tmp_path / "data")
    with pytest.raises(cs.DatasetNotFoundError):
        cs.open(tmp_path / "data")


@pytest.mark.filterwarnings("ignore:.*left out|.*were kept")
@pytest.mark.parametrize("window", [1024, 8 << 20])
def test_a_bad_shard_may_be_skipped_or_salvaged(tmp_path, monkeypatch, window):
    monkeypatch.setattr(scanner, "WINDOW", window)
    samples = [sample(f"k{n}", a=b"a", b=bytes([n]) * 900) for n in range(12)]
    for n in range(3):
        data = tar_bytes(members_of(samples[4 * n :][:4]))
        (tmp_path / f"{n}.tar").write_bytes(data[: 2560 * 3 + 2000] if n == 1 else data)
    for policy, kept in (("skip", samples[:4] + samples[8:]), ("salvage", samples[:7] + samples[8:])):
        report = cs.import_tars(
            f"{tmp_path}/{{0..3}}.tar", url := tmp_path / policy, on_error=policy, workers=1
        )
        ds = cs.open(url)
        assert list(ds) == ds.take([one["__key__"] for one in kept]) == kept
        assert ("k7" in ds, ds.fields["b"].nbytes, cs.verify(url).ok) == (False, 900 * len(kept), True)
        assert ["3.tar does not exist" in report.errors[0], "1.tar ends at byte" in report.errors[1]] == [
            True,
            True,
        ]
        assert cs.import_tars(f"{tmp_path}/{{0..3}}.tar", url, on_error=policy).unchanged


keys = st.sampled_from(["a", "b", "d.x/c", "é" * 45, "p" * 70 + "/" + "q" * 60])
contents = st.binary(max_size=9) | st.sampled_from(
    [bytes(512), b"x" * 513, bytes(3000), GOOD[:2048], b"y" * 20_000]
)
members = st.lists(st.tuples(keys, st.sampled_from(["x", "Y", "z.json"]), contents), min_size=1, max_size=12)


def plain_samples(data):
    """The plain twin of the scanner and the grouper."""
    samples, latest = [], {}
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as tar:
        for member in tar:
            folder, slash, base = member.name.rpartition("/")
            key, field = folder + slash + base.partition(".")[0], base.partition(".")[2].lower()
            if key not in latest or field in latest[key]:
                samples.append(latest.__setitem__(key, sample(key)) or latest[key])
            latest[key][field] = tar.extractfile(member).read()
    return samples


@pytest.mark.filterwarnings("ignore:.*earlier one")
@settings(max_examples=150)
@given(
    members, st.sampled_from(FORMATS), st.sampled_from([1024, 5000, 1 << 20]), st.sampled_from([300, 1 << 20])
)
def test_any_tar_agrees_with_tarfile_and_restores(load, monkeypatch, members, format, window, chunk_size):
    monkeypatch.setattr(scanner, "WINDOW", window)
    data = tar_bytes([(f"{key}.{field}", content) for key, field, content in members], format)
    assert load(data, chunk_size=chunk_size) == plain_samples(data)


@settings(max_examples=150)
@given(members, st.sampled_from(FORMATS), st.sampled_from([1024, 1 << 20]), st.floats(0, 1), st.booleans())
def test_a_tar_cut_before_its_end_marker_is_refused(
    load, monkeypatch, members, format, window, share, at_block
):
    monkeypatch.setattr(scanner, "WINDOW", window)
    data = tar_bytes([(f"{key}.{field}", content) for key, field, content in members], format)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        tar.getmembers()
        cut = int(share * (tar.offset + 1023))
    with pytest.raises(cs.ShardError):
        load(data[: cut // 512 * 512 if at_block else cut], restores=False)


@pytest.mark.parametrize("between", [0, 600])
@pytest.mark.parametrize("spellings", [("R.npy", "r.npy"), ("r.npy", "R.npy"), ("R.NPY", "R.npy")])
def test_fields_of_one_sample_that_differ_in_case_are_named(tmp_path, spellings, between):
    first, second = spellings
    others = [(f"{n}.r.npy", b"") for n in range(between)]
    (tmp_path / "s.tar").write_bytes(tar_bytes([(f"a.{first}", b"1"), *others, (f"a.{second}", b"2")]))
    with pytest.raises(cs.ShardError, match=f"'a.{first}' and 'a.{second}'"):
        cs.import_tars(tmp_path / "s.tar", cs.MemoryStorage())


def test_case_may_differ_between_samples(tmp_path):
    (tmp_path / "s.tar").write_bytes(tar_bytes([("a.JPG", b"1"), ("b.jpg", b"2"), ("b.jpg", b"3")]))
    assert cs.import_tars(tmp_path / "s.tar", tmp_path / "data").duplicates == 1
    assert [sample["jpg"] for sample in cs.open(tmp_path / "data")] == [b"1", b"2", b"3"]
    with pytest.raises(cs.UnknownKeyError, match="lower-cases fields: use 'jpg'"):
        cs.open(tmp_path / "data").select("JPG")


@pytest.mark.parametrize("key_split", ["first", "last"])
def test_what_file_managers_leave_is_skipped_and_restored(tmp_path, key_split):
    litter = ["Thumbs.db", "d/thumbs.db", "d/Desktop.ini", "a.jpg:Zone.Identifier", "$RECYCLE.BIN/S-1/x.jpg"]
    data = tar_bytes([(name, b"x") for name in [*litter, "a.jpg", "a.db", "Thumbs.jpg"]])
    (tmp_path / "s.tar").write_bytes(data)
    assert cs.import_tars(tmp_path / "s.tar", tmp_path / "data", key_split=key_split).skipped == len(litter)
    ds = cs.open(tmp_path / "data")
    assert list(ds) == [{"__key__": "a", "jpg": b"x", "db": b"x"}, {"__key__": "Thumbs", "jpg": b"x"}]
    cs.restore_tars(ds, tmp_path / "back")
    assert (tmp_path / "back/s.tar").read_bytes() == data
