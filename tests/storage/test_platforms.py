"""The habits of Windows, macOS and mounted buckets. Where the system lacks one, it is imitated."""

import errno
import os
import subprocess
import sys
import tarfile
import tempfile
import time

import psutil
import pytest

import chunkstore as cs
from chunkstore.ingest.pipes import CommandInput
from chunkstore.jobs.tasks import run_tasks
from chunkstore.storage import platform
from chunkstore.storage.resolve import resolve
from chunkstore.storage.urls import local_path
from tests.storage.mocks import SAMPLES
from tests.support import NOW, ROOT, Watched, build, files_at, run_python, write_shards, write_tar


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def python_command(code):
    return f'pipe:"{sys.executable}" -c "{code}"'


@pytest.fixture
def as_windows(monkeypatch):
    monkeypatch.setattr(platform, "WINDOWS", True)
    for name in ("pread", "preadv", "writev", "killpg", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)


def test_the_main_job_needs_no_call_that_windows_lacks(tmp_path, as_windows):
    _, samples = write_shards(tmp_path / "in")
    write_tar(tmp_path / "in/s-links.tar", [("x.txt", b"a\r\nb\x1a\n"), ("y.txt", tarfile.LNKTYPE, "x.txt")])
    samples += [{"__key__": key, "txt": b"a\r\nb\x1a\n"} for key in "xy"]
    cs.import_tars(str(tmp_path / "in" / "*.tar"), tmp_path / "data")
    ds = cs.open(tmp_path / "data")
    assert [ds[sample["__key__"]] for sample in samples] == samples
    with cs.edit(tmp_path / "data") as writer:
        writer.delete(samples.pop(0)["__key__"])
    cs.compact(tmp_path / "data")
    cs.gc(tmp_path / "data", older_than=NOW)
    assert list(cs.open((tmp_path / "data").as_uri())) == samples
    assert cs.verify(tmp_path / "data").ok


def test_an_export_keeps_existing_shards_and_its_sidecars_beside_them(tmp_path):
    ds = build(tmp_path / "data", SAMPLES[:4])
    pattern = str(tmp_path / "out" / "%d.tar")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/1.tar").write_bytes(b"mine")
    with pytest.raises(cs.DatasetExistsError):
        cs.export_tars(ds, pattern, max_count=2)
    assert (tmp_path / "out/1.tar").read_bytes() == b"mine"
    cs.export_tars(ds, pattern, max_count=2, overwrite=True, sidecars=["wids"])
    assert sorted(os.listdir(tmp_path / "out")) == ["0.tar", "1.tar", "shardindex.json"]


def test_worker_processes_share_a_file_that_is_open_nowhere_else_and_then_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delattr(tempfile, "NamedTemporaryFile")
    amounts = []
    results = run_tasks(
        lambda task, report: report(1) or os.getpid(),
        range(2),
        workers=2,
        processes=True,
        advance=amounts.append,
    )
    assert len({pid for _, pid in results}) == sum(amounts) == 2
    assert not list(tmp_path.glob("chunkstore-*"))


@pytest.mark.slow
def test_a_large_import_and_export_use_several_processes(tmp_path):
    for shard in range(3):
        members = [(f"{shard}-{number}.bin", bytes([number % 256]) * 4000) for number in range(12_000)]
        write_tar(tmp_path / f"in/{shard}.tar", members)
    cs.import_tars(tmp_path / "in", tmp_path / "data", workers=3)
    ds = cs.open(tmp_path / "data")
    assert (len(ds), ds["2-257"]["bin"]) == (36_000, b"\1" * 4000)
    cs.export_tars(ds, str(tmp_path / "out" / "%d.tar"), max_count=12_000, workers=3)
    with tarfile.open(tmp_path / "out/2.tar") as tar:
        assert tar.extractfile("2-257.bin").read() == b"\1" * 4000


@pytest.mark.slow
def test_workers_end_with_a_killed_parent():
    code = """
import os, time
from chunkstore.jobs.tasks import run_tasks
def work(task, report):
    if task:
        return os.getpid()
    time.sleep(60)
for _, pid in run_tasks(work, range(2), workers=2, processes=True):
    print(pid, flush=True)"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 20
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.05)


def test_a_failing_pipe_is_named(tmp_path, as_windows):
    ds = build(tmp_path / "data", SAMPLES)
    with pytest.raises(cs.StorageError, match="status 3"):
        cs.export_tars(ds, python_command("import sys; sys.exit(3)") + " %d")
    with pytest.raises(cs.ShardError, match="status 3"):
        cs.import_tars(python_command("import sys; sys.exit(3)"), tmp_path / "imported")


def test_a_discarded_pipe_is_stopped_without_process_groups(as_windows):
    sink = CommandInput(python_command("import sys; sys.stdin.read()").removeprefix("pipe:"), "a shard")
    sink.discard()
    assert sink._process.returncode != 0


def test_a_file_url_has_its_drive_once(as_windows):
    assert platform.path_of_file_url("/C:/x") == "C:/x"
    assert platform.path_of_file_url("/x/C:") == "/x/C:"


@pytest.mark.parametrize("start", ["file://", "file:", "file://localhost", "FILE://", "local://"])
def test_the_ways_to_write_a_file_url(tmp_path, start):
    assert local_path(start + "/" + tmp_path.as_posix().lstrip("/")) == str(tmp_path)


def test_a_file_that_is_open_elsewhere_is_replaced_once_it_is_closed(tmp_path, as_windows, monkeypatch):
    def replace(source, target):
        if refusals:
            raise refusals.pop()
        really_replace(source, target)

    refusals = [PermissionError(errno.EACCES, "Access is denied")] * 3
    really_replace = os.replace
    monkeypatch.setattr(os, "replace", replace)
    resolve(tmp_path).put("a", b"x")
    assert (tmp_path / "a").read_bytes() == b"x"


def test_the_cache_keeps_its_bound_without_sparse_files(tmp_path, as_windows):
    store = Watched(remote=True)
    build(store, SAMPLES, chunk_size=500_000)
    ds = cs.open(store, cache_dir=tmp_path, cache_size=1_000_000)
    for number in reversed(range(24)):
        assert ds[number] == SAMPLES[number]
        assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.piece")) <= 1_000_000


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EPERM, errno.ENOSYS])
def test_a_disk_without_links_needs_a_single_writer(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "link", failing(number))
    with pytest.raises(cs.StorageError, match="single_writer=True"):
        cs.create(tmp_path / "data")
    assert not list(tmp_path.iterdir())
    assert list(build(tmp_path / "data", SAMPLES[:2], single_writer=True)) == SAMPLES[:2]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM])
def test_a_mount_that_cannot_rename_points_to_the_bucket(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(os, "replace", failing(number))
    calls = [
        lambda: cs.create(tmp_path / "data"),
        lambda: build(tmp_path / "data", SAMPLES[:1], single_writer=True),
        lambda: files_at(tmp_path).write_bytes(str(tmp_path / "a.tar"), b""),
    ]
    for call in calls:
        with pytest.raises(cs.StorageError, match=r"cannot rename.*s3://") as caught:
            call()
        assert "single_writer" not in str(caught.value)


def test_macos_empties_the_drive_s_cache_around_the_commit(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    steps = []
    really_link = os.link
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: steps.append(command))
    monkeypatch.setattr(os, "link", lambda *paths: steps.append("link") or really_link(*paths))
    storage = resolve(tmp_path)
    storage.put("chunk", b"x")
    storage.create("manifest", b"x")
    assert steps == [51, "link", 51]
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))
    storage.create("on a network mount", b"x")
    assert storage.read("on a network mount") == b"x"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "victim"),
    [
        ("cs.restore_tars(ds, out)", "s-001.tar"),
        ("cs.export_tars(ds, out + '/%d.tar', max_count=20, sidecars=['wids'])", "shardindex.json"),
        ("cs.export_tars(ds, out + '/%d.tar', max_count=20, sidecars=['wids'])", "1.tar"),
    ],
)
def test_a_killed_job_leaves_no_temporary_file_once_it_is_run_again(tmp_path, call, victim):
    write_shards(tmp_path / "in")
    cs.import_tars(tmp_path / "in", tmp_path / "data")
    code = f"""
import os, sys, chunkstore as cs
data, out, victim = sys.argv[1:]
replace = os.replace
os.replace = lambda old, new: os._exit(9) if os.path.basename(new) == victim else replace(old, new)
ds = cs.open(data)
{call}"""
    assert run_python(code, tmp_path / "data", tmp_path / "out", victim).returncode == 9
    assert list(tmp_path.glob("out/*.tmp"))
    result = run_python(code, tmp_path / "data", tmp_path / "out", "nothing")
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "out" / victim).exists()
    assert not list(tmp_path.glob("out/*.tmp"))


@pytest.mark.parametrize("split", [None, "train"])
def test_a_stale_handle_on_the_copy_of_the_newest_manifest_is_no_failure(tmp_path, monkeypatch, split):
    def open_file(path, *arguments, **options):
        if str(path).endswith(stale):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real_open(path, *arguments, **options)

    samples = SAMPLES[:3]
    build(tmp_path, samples, split=split)
    real_open = os.open
    stale = "latest.msgpack"
    monkeypatch.setattr(os, "open", open_file)
    assert list(cs.open(tmp_path, split=split)) == samples
    stale = ".msgpack"
    with pytest.raises(cs.StorageError, match="Stale"):
        cs.open(tmp_path, split=split)
