"""What several test modules share: tars, reference readers, and stores that misbehave."""

import io
import random
import shutil
import subprocess
import sys
import tarfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.storage.place import Place

ROOT = Path(__file__).resolve().parent.parent
NOW = timedelta(0)

needs_gnu_tar = pytest.mark.skipif(
    not shutil.which("tar") or b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout,
    reason="GNU tar is not installed",
)


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    """A member is (name, bytes), or (name, type, link target)."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, encoding="utf-8") as tar:
        for name, content, *target in members:
            info = tarfile.TarInfo(name)
            if target:
                info.type, info.linkname = content, target[0]
            else:
                info.size = len(content)
            tar.addfile(info, None if target else io.BytesIO(content))
    return file.getvalue()


def write_tar(path, members, format=tarfile.USTAR_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, format))
    return path


def make_samples(count, start=0):
    return [
        {"__key__": f"{n:06d}", "cls": b"%d" % (n % 10), "txt": b"caption %d " % n * (n % 40)}
        for n in range(start, start + count)
    ]


def members_of(samples):
    return [
        (f"{s['__key__']}.{name}", value) for s in samples for name, value in s.items() if name != "__key__"
    ]


def write_shards(folder, shards=3, each=20):
    """Returns the paths, and the samples."""
    samples = make_samples(shards * each)
    paths = [
        write_tar(folder / f"s-{n:03d}.tar", members_of(samples[n * each :][:each])) for n in range(shards)
    ]
    return paths, samples


def write_image_shards(folder, shards=3, each=20, format=tarfile.USTAR_FORMAT):
    """The same, with a field that is large enough to stay in a shard that is indexed in place."""
    samples = make_samples(shards * each)
    for n, sample in enumerate(samples):
        sample["jpg"] = random.Random(n).randbytes(2500 + 97 * (n % 13))
    parts = [samples[n * each :][:each] for n in range(shards)]
    paths = [write_tar(folder / f"s-{n:03d}.tar", members_of(part), format) for n, part in enumerate(parts)]
    return paths, samples


def read_with_webdataset(paths, decode=False):
    import webdataset

    stream = webdataset.WebDataset([str(path) for path in paths], shardshuffle=False, empty_check=False)
    stream = stream.decode() if decode else stream
    return [
        {k: v for k, v in sample.items() if k == "__key__" or not k.startswith("__")} for sample in stream
    ]


def build(url, samples, **options):
    with cs.create(url, **options) as writer:
        for sample in samples:
            writer.append(sample)
    return cs.open(url, split=options.get("split"))


def exact(value):
    """A form in which == also compares types, dtypes, shapes and NaNs."""
    if isinstance(value, np.ndarray | np.generic):
        return (
            type(value),
            value.dtype.name,
            value.shape,
            value.astype(value.dtype.newbyteorder("=")).tobytes(),
        )
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    return type(value), repr(value)


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT, **options)


def files_at(url, options=None):
    return Place.of(url, options).files()


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file())


class Watched(cs.Storage):
    """A memory store that calls `hook(operation, name)` before each operation, and counts the bytes."""

    in_process = True

    def __init__(self, inner=None, hook=None, remote=False):
        self.inner, self.hook, self.remote = inner or cs.MemoryStorage(), hook, remote
        self.bytes_read = self.bytes_written = 0

    def _before(self, operation, name):
        if self.hook:
            self.hook(operation, name)

    def read(self, name, start=0, end=None):
        self._before("read", name)
        data = self.inner.read(name, start, end)
        self.bytes_read += len(data)
        return data

    def put(self, name, data):
        self._before("put", name)
        self.bytes_written += len(data)
        self.inner.put(name, data)

    def create(self, name, data):
        self._before("create", name)
        self.bytes_written += len(data)
        self.inner.create(name, data)

    def list(self, prefix=""):
        self._before("list", prefix)
        return self.inner.list(prefix)

    def delete(self, name):
        self._before("delete", name)
        self.inner.delete(name)

    def __str__(self):
        return str(self.inner)


class Shuffling(Watched):
    """It lists in no order, as Amazon's directory buckets do."""

    def list(self, prefix=""):
        listed = [*super().list(prefix)]
        random.Random(len(listed)).shuffle(listed)
        return iter(listed)


def copy_of(storage):
    copy = cs.MemoryStorage()
    for info in storage.list():
        copy.put(info.name, storage.read(info.name))
    return copy
