"""A dataset that is indexed in place is an ordinary one, and never trusts or touches its tars."""

import gzip
import io
import os
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import msgpack
import numpy as np
import pytest

import chunkstore as cs
from chunkstore.format import names
from chunkstore.ingest import unpacking
from chunkstore.jobs import units
from chunkstore.read import tar_files
from chunkstore.storage.resolve import resolve
from tests.storage.mocks import file_in, serving
from tests.support import NOW, ROOT, exact, files_at, members_of, stored_bytes, write_image_shards, write_tar
from tests.transfer.test_members import PUBLIC


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_image_shards(tmp_path / "tars")


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def every_route(ds, folder):
    keys, order = list(ds.keys()), random.Random(0).sample(range(len(ds)), len(ds))
    ds.prefetch()
    found = {
        "iterated": list(ds),
        "one by one": [ds[n] for n in order],
        "by id": [ds[key] for key in keys],
        "taken": ds.take(order),
        "view": list(ds.subset(order[::2]).with_source()),
        "pickled": list(pickle.loads(pickle.dumps(ds[1::3]))),
        "fields": {name: (ds.field(name).values(), ds.field(name).sizes()) for name in ds.field_names},
        "totals": {name: (field.length, field.nbytes) for name, field in ds.fields.items()},
        "loader": list(cs.Loader(ds, batch_size=7, shuffle=True)),
        "blocks": sorted(s["__key__"] for batch in cs.Loader(ds, 7, shuffle="blocks") for s in batch),
    }
    for seed in (None, 1):
        paths = cs.export_tars(
            ds, f"{folder}/{seed}-%d.tar", max_count=25, shuffle_seed=seed, overwrite=True
        ).paths
        found[f"export {seed}"] = [Path(path).read_bytes() for path in paths]
    return exact(found)


def check_equal_before_and_after_edits(sources, index, tmp_path, **reading):
    cs.import_tars(sources, index, in_place=True)
    cs.import_tars(sources, plain := tmp_path / "plain")

    def check():
        assert every_route(cs.open(index, **reading), tmp_path) == every_route(cs.open(plain), tmp_path)
        assert cs.verify(index, **{k: v for k, v in reading.items() if "source" in k}).problems == []

    check()
    restored = cs.restore_tars(cs.open(index, **reading), tmp_path / "back").paths
    assert stored_bytes(tmp_path / "back") == b"".join(
        Path(path).read_bytes() for path in cs.restore_tars(cs.open(plain), tmp_path / "back too").paths
    )
    largest = max(cs.open(plain).fields.values(), key=lambda field: field.nbytes).name
    for url in (index, plain):
        with cs.edit(url) as writer:
            writer.update(1, {largest: b"replaced"})
            writer.update(-1, {largest: None, "note": "n"})
            writer.delete(0)
            writer.append({"__key__": "new", largest: b"appended"})
    check()
    for url in (index, plain):
        assert cs.compact(url).changed
        assert not cs.compact(url).changed
        cs.gc(url, older_than=NOW)
    check()
    assert cs.open(index, **reading).fields[largest].stored_nbytes == len(b"replacedappended")
    return restored


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.filterwarnings("ignore")
def test_a_public_shard_reads_as_if_it_were_imported(testdata, tmp_path, monkeypatch, name):
    monkeypatch.setattr(unpacking, "_LARGE_VALUE", 1)
    data = (testdata / name).read_bytes()
    (path := tmp_path / "shard.tar").write_bytes(gzip.decompress(data) if name.endswith("gz") else data)
    check_equal_before_and_after_edits(path, tmp_path / "index", tmp_path)


@pytest.mark.parametrize("place", ["local", "unmapped", "tiny", "s3", "s3 tars", "http tars", "memory"])
def test_generated_shards_read_as_if_they_were_imported(request, shards, tmp_path, place):
    sources, index, reading = "tars", "index", {}
    if place == "unmapped":
        reading = {"memory_map": False}
    elif place == "tiny":
        request.getfixturevalue("tiny_thresholds")
    elif place == "http tars":
        server = serving(lambda asked: file_in(tmp_path, asked, asked.path))
        root = server.__enter__().url + "/tars/"
        request.addfinalizer(lambda: server.__exit__(None, None, None))
        sources, reading = root + "s-{000..002}.tar", {"source_root": root}
    elif place != "local":
        root = "memory://" + tmp_path.name if place == "memory" else request.getfixturevalue("s3_url")
        for path in shards[0]:
            files_at(root).write_bytes(f"{root}/tars/{path.name}", path.read_bytes())
        sources = f"{root}/tars"
        index, reading = ("index", {"source_root": sources}) if place == "s3 tars" else (f"{root}/index", {})
    before = stored_bytes("tars")
    check_equal_before_and_after_edits(sources, index, tmp_path, **reading)
    assert cs.open(index, **reading).remote == (place in ("s3", "s3 tars", "http tars"))
    assert stored_bytes("tars") == before == stored_bytes("back")


def test_huge_and_empty_values_arrays_and_mixed_sizes(tmp_path):
    volume = np.arange(3 << 20, dtype="f4").reshape(48, 256, 256)
    members = [("a.npy", npy(volume)), ("a.txt", b"small"), ("b.npy", b""), ("b.txt", bytes(70_000))]
    members += [(f"c{n}.npy", npy(np.full((300, 300), n, "f4"))) for n in range(3)]
    members += [(f"d{n}.txt", b"x") for n in range(5000)] + [
        (f"e{n}.bin", b"%04d" % n * 600) for n in range(5000)
    ]
    path = write_tar(tmp_path / "a.tar", members, tarfile.PAX_FORMAT)
    cs.import_tars(path, tmp_path / "index", in_place=True)
    ds = cs.open(tmp_path / "index")
    assert members_of(ds) == members
    assert {name: field.stored_nbytes for name, field in ds.fields.items()} == {
        "npy": 0,
        "txt": 5005,
        "bin": 0,
    }
    arrays = ds.decode().field("npy")
    assert (arrays["a", 40, 3:5] == volume[40, 3:5]).all()
    assert arrays[2:5][:, 0, 0].tolist() == [0, 1, 2]
    where = ds.field("bin").locate("e4999")
    assert where.chunk_names == ["../a.tar"]
    assert path.read_bytes()[where.start_byte : where.end_byte] == b"4999" * 600


def test_new_shards_are_appended_and_an_interrupted_run_goes_on(shards, monkeypatch):
    paths, samples = shards
    cs.import_tars(paths[:1], "index", in_place=True)
    opener = unpacking.open_shard

    def open_shard(shard, *arguments):
        if shard.name == "s-002.tar":
            raise KeyboardInterrupt
        return opener(shard, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(unpacking, "open_shard", open_shard)
        patch.setattr(units, "_RECEIPT_SECONDS", 0)
        cs.import_tars("tars", "index", in_place=True, append=True, workers=1)
    report = cs.import_tars("tars", "index", in_place=True, append=True)
    assert (report.samples, report.resumed, report.source_root) == (40, 1, None)
    assert (list(cs.open("index")), cs.open("index").fields["jpg"].stored_nbytes) == (samples, 0)
    with pytest.raises(cs.DatasetExistsError, match="still needs it"):
        cs.import_tars("tars", "index")


@pytest.mark.parametrize("source", ["a.tar.gz", "hidden.tar", "pipe:cat tars/s-000.tar"])
def test_a_compressed_or_piped_shard_is_refused(shards, source):
    for name in ("a.tar.gz", "hidden.tar"):
        Path(name).write_bytes(gzip.compress(shards[0][0].read_bytes()))
    with pytest.raises(cs.UsageError, match=r"cannot be indexed in place.*ordinary import"):
        cs.import_tars(source, "index", in_place=True)
    assert stored_bytes("index") == b""


def flip(path):
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(random.Random(25).randbytes(40)) + 9)
        file.write(b"??")


def replace_content(path):
    samples = [s | {"jpg": s["jpg"][::-1]} for s in write_image_shards(path.parent / "other")[1][20:40]]
    write_tar(path, members_of(samples))


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


HARMS = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, 5000),
    "replaced": replace_content,
    "another": lambda path: shutil.copy(path.with_name("s-000.tar"), path),
    "gone": Path.unlink,
    "a pipe": make_pipe,
}


@pytest.mark.parametrize("when", ["before it is opened", "after it has been read"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_tar_is_named_and_the_others_still_read(shards, harm, when):
    paths, samples = shards
    cs.import_tars("tars", "index", in_place=True)
    ds = cs.open("index")
    if when == "after it has been read":
        assert list(ds) == samples
    HARMS[harm](paths[1])
    if when == "after it has been read" and harm in ("gone", "a pipe"):
        # An open file outlives its name, and gives the right bytes.
        assert ds[25] == samples[25]
        ds.close()
    for read in (lambda: ds[25], lambda: ds["000025"], lambda: ds.take(range(60)), lambda: list(ds)):
        with pytest.raises(cs.CorruptionError, match=r"s-001\.tar"):
            read()
    assert list(ds[:20]) + list(ds[40:]) == samples[:20] + samples[40:]
    assert ds.field("txt").values() == [sample["txt"] for sample in samples]
    report = cs.verify("index")
    assert report.damaged_keys == [f"{n:06d}" for n in ([25] if harm == "flipped" else range(20, 40))]
    assert all("s-001.tar" in problem for problem in report.problems)


@pytest.mark.parametrize("harm", ["flipped", "cut", "another", "gone"])
def test_the_same_on_s3(shards, s3_url, harm):
    paths, samples = shards
    files = files_at(s3_url)
    for path in paths:
        files.write_bytes(f"{s3_url}/{path.name}", path.read_bytes())
    cs.import_tars(f"{s3_url}/*.tar", f"{s3_url}/index", in_place=True)
    HARMS[harm](paths[1])
    target = f"{s3_url}/s-001.tar"
    files.remove(target) if harm == "gone" else files.write_bytes(target, paths[1].read_bytes())
    ds = cs.open(f"{s3_url}/index")
    with pytest.raises(cs.CorruptionError, match=r"s-001\.tar"):
        ds.take(range(60))
    assert list(ds[40:]) == samples[40:]


def test_neighbours_share_a_request_and_a_second_pass_makes_none(shards, s3_proxy):
    url, (paths, samples) = s3_proxy.url, shards
    for path in paths:
        files_at(url).write_bytes(f"{url}/{path.name}", path.read_bytes())
    cs.import_tars(f"{url}/*.tar", "index", in_place=True)
    for most in (3 * 2 + 3, 0):
        before = s3_proxy.stats().requests
        assert cs.open("index", source_root=url).take(range(60)) == samples
        assert s3_proxy.stats().requests - before == most


def test_no_operation_writes_to_a_tar_even_inside_the_dataset(tmp_path):
    paths, _ = write_image_shards(tmp_path / "data" / "segments")
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    cs.import_tars(paths, url := tmp_path / "data", in_place=True)
    cs.restore_tars(cs.open(url), paths[0].parent, overwrite=True)
    (tmp_path / "link").symlink_to(paths[0].parent)
    for pattern in (f"{paths[0].parent}/s-%03d.tar", tmp_path / "link" / "s-001.tar"):
        with pytest.raises(cs.DatasetExistsError, match="never overwritten"):
            cs.export_tars(cs.open(url)[:5], pattern, overwrite=True)
    with cs.edit(url) as writer:
        writer.delete(range(30))
    cs.compact(url)
    cs.repair(url, paths)
    cs.create(url, overwrite=True).close()
    cs.gc(url, older_than=NOW)
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before
    own_name = url / names.keys_name(bytes(12))
    own_name.parent.mkdir(exist_ok=True)
    with pytest.raises(cs.UsageError, match="own objects"):
        cs.import_tars(shutil.copy(paths[0], own_name), url, in_place=True, append=True)


def test_a_takedown_leaves_the_sample_only_in_its_tar(shards):
    cs.import_tars("tars", "index", in_place=True)
    with cs.edit("index") as writer:
        writer.delete("000025")
    shutil.move("tars", "away")
    cs.compact("index")
    cs.gc("index", older_than=NOW)
    assert not any(trace in stored_bytes("index") for trace in (b"caption 25 ", b"000025"))
    assert list(cs.open("index", source_root="away")) == shards[1][:25] + shards[1][26:]


def test_more_tars_than_the_process_may_keep_open(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_files, "_MOST_DESCRIPTORS", tar_files.OpenTar.count + 3)
    paths, samples = write_image_shards(tmp_path / "tars", 12, 2)
    cs.import_tars(paths, tmp_path / "index", in_place=True)
    with cs.open(tmp_path / "index") as ds:
        assert ds.take([*range(24), *range(24)]) == samples * 2
        assert tar_files.OpenTar.count <= tar_files._MOST_DESCRIPTORS
    assert tar_files.OpenTar.count <= tar_files._MOST_DESCRIPTORS - 3


def test_only_a_dataset_with_values_in_tars_names_the_feature(shards):
    def features(url):
        return msgpack.unpackb(resolve(url).read(names.LATEST))[0]["reader_features"]

    cs.import_tars("tars", "index", in_place=True)
    cs.import_tars("tars", "small", in_place=True, fields=["txt"])
    cs.copy(cs.open("index"), "copy")
    assert (features("index"), features("small"), features("copy")) == (["tars-in-place"], [], [])
    cs.create("index", overwrite=True).close()
    assert features("index") == []
    cs.revert("index", 1)
    assert (features("index"), list(cs.open("index"))) == (["tars-in-place"], shards[1])


def test_the_stored_fixture_opens_whole(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/tars-in-place", tmp_path / "fixture")
    imported = []
    for path in sorted(folder.glob("tars/*.tar")):
        cs.import_tars(path, store := cs.MemoryStorage())
        imported += cs.open(store)
    assert list(cs.open(folder / "index", version=1)) == imported
    imported[1]["jpg"] = b"replaced"
    assert list(cs.open(folder / "index")) == imported[1:]
    cs.restore_tars(cs.open(folder / "index", version=1), tmp_path / "back")
    assert stored_bytes(tmp_path / "back") == stored_bytes(folder / "tars")
    assert cs.verify(folder / "index").ok


@pytest.mark.parametrize("case", ["dropped", "appended later", "only small values"])
def test_an_export_spares_a_tar_that_its_own_version_does_not_read(shards, case):
    fields = ["cls"] if case == "only small values" else None
    cs.import_tars("tars/s-000.tar", "index", in_place=True, fields=fields)
    ds = cs.open("index")
    cs.import_tars("tars/s-001.tar", "index", in_place=True, fields=fields, append=True)
    if case == "dropped":
        with cs.edit("index") as writer:
            writer.drop_field("jpg")
        cs.compact("index")
    before = stored_bytes("tars")
    with pytest.raises(cs.DatasetExistsError, match="never overwritten"):
        cs.export_tars(ds if case == "appended later" else ds.latest(), "tars/s-001.tar", overwrite=True)
    assert stored_bytes("tars") == before


@pytest.mark.parametrize("case", ["reverted", "deleted", "another split"])
def test_an_export_spares_a_tar_that_only_an_older_version_or_another_split_reads(shards, case):
    cs.import_tars("tars/s-000.tar", "index", in_place=True, split="train")
    split = "test" if case == "another split" else "train"
    cs.import_tars("tars/s-001.tar", "index", in_place=True, split=split, append=True)
    if case == "reverted":
        cs.revert("index", 1, split="train")
    elif case == "deleted":
        first = len(cs.open("index", split="train", version=1))
        with cs.edit("index", split="train") as writer:
            writer.delete(range(first, len(cs.open("index", split="train"))))
        cs.compact("index", split="train")
    with pytest.raises(cs.DatasetExistsError, match="never overwritten"):
        cs.export_tars(cs.open("index", split="train"), "tars/s-001.tar", overwrite=True)
