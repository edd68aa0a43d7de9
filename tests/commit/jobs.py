"""One of each kind of job that commits, a dataset that gives them all work, and what a reader sees."""

import chunkstore as cs
from tests.support import NOW, build, make_samples

KEYS = [f"{n:06d}" for n in (0, 1, 2, 3, 4, 5, 100, 101, 102, 103, 104, 105, 200)] + ["new", "late", "x"]


def prepare(url):
    """Three versions. The last has two segments, an overlay and a deleted sample."""
    build(url, make_samples(2, 200), chunk_size=2000)
    build(url, make_samples(6, 100), chunk_size=2000, overwrite=True)
    with cs.edit(url) as writer:
        writer.delete(0)
        writer.update("000104", {"txt": b"old overlay"})
        writer.append({"__key__": "late", "txt": b"second segment"})


def create(url, shards):
    with cs.create(url, overwrite=True, attrs={"made": 1}) as writer:
        writer.append({"__key__": "x", "txt": b"fresh"})


def edit(url, shards):
    with cs.edit(url) as writer:
        writer.update(0, {"txt": b"mended"})
        writer.delete([key for key in ["000105"] if key in cs.open(url, version=writer.version)])
        if "new" not in cs.open(url, version=writer.version):
            writer.append({"__key__": "new", "n": 1})


JOBS = {
    "create": create,
    "edit": edit,
    "import": lambda url, shards: cs.import_tars(shards, url, append=True, workers=1),
    "compact": lambda url, shards: cs.compact(url),
    "gc": lambda url, shards: cs.gc(url, older_than=NOW),
    "revert": lambda url, shards: cs.revert(url, 2),
}


def contents(url):
    """The newest version by position and by id, with its totals; or `None` if there is no dataset."""
    try:
        ds = cs.open(url)
    except cs.DatasetNotFoundError:
        return None
    totals = {name: (field.length, field.nbytes) for name, field in ds.fields.items()}
    return list(ds), ds.take(KEYS, missing="none"), totals, ds.attrs
